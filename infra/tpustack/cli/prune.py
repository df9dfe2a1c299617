"""tpustack prune"""

from collections import Counter
from typing import Annotated

import typer

from tpustack.capacity.backends import open_survey
from tpustack.cli.layout import table
from tpustack.cli.options import OfOption, ProjectOption, StackOption, parse_duration
from tpustack.cli.output import print_result, terminal
from tpustack.cli.sources import open_project, open_source
from tpustack.cli.stacks import find_workspace
from tpustack.config.stack_file import read_stack
from tpustack.control import pruning
from tpustack.core.errors import TpustackError
from tpustack.core.sizes import format_bytes
from tpustack.gcp.storage import Bucket, ListedObject
from tpustack.store.records import Records

_ROWS_SHOWN = 20
_DEFAULT_AGE = "30d"


def prune(
    stack: StackOption = None,
    older_than: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help=f"The age of the attempts that go. {_DEFAULT_AGE} by default."),
    ] = None,
    bucket: Annotated[
        str | None, typer.Option(metavar="NAME", help="Instead, delete a kept bucket with all that it holds.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    of: OfOption = None,
    project: ProjectOption = None,
) -> None:
    """Delete old attempts' logs and artifacts, and code that no job needs. It shows them first, and asks."""
    if bucket is not None:
        if older_than or of:
            raise TpustackError("--bucket deletes all of a bucket, so it does not go with --older-than or --of.")
        _delete_bucket(stack, project, bucket.removeprefix("gs://").rstrip("/"), yes)
        return
    age = parse_duration("--older-than", _DEFAULT_AGE if older_than is None else older_than) or 0
    records = open_source(stack, of, project, cached=False).records()
    if not records:
        raise TpustackError("The stack has no bucket, so there is nothing to prune.")
    _prune(records, age, yes)


def _prune(records: Records, age: float, yes: bool) -> None:
    terminal.status(f"looking through gs://{records.bucket.name}")
    found = pruning.find_prunable(records, age)
    terminal.clear()
    if not found.objects:
        print_result(f"Nothing in gs://{records.bucket.name} is old or unused. --older-than sets the age of attempts.")
        return
    groups = {
        f"logs and artifacts of {name}, attempt {number}": each for (name, number), each in found.attempts.items()
    }
    _show(f"This deletes from gs://{records.bucket.name}:", {"code that no job needs": found.code, **groups})
    print_result(terminal.for_stack("Checkpoints in $TPUSTACK_OUTPUT stay, and so does what `tpustack jobs` shows."))
    _confirm("Delete them?", yes)
    # Looked for again, since a job may have come to need some of it while the question was open.
    deleted = pruning.prune(records.bucket, pruning.find_prunable(records, age), {each.name for each in found.objects})
    terminal.note(f"Deleted {_describe(deleted)}.")


def _delete_bucket(stack: str | None, project: str | None, name: str, yes: bool) -> None:
    cloud, _ = open_project(stack, project)
    if stack or not project:
        _refuse_borrowed(stack, name)
    backend, bucket = open_survey(cloud, terminal), Bucket(cloud, name, terminal)
    owners = pruning.require_kept(backend, name)
    terminal.status(f"looking through gs://{name}")
    objects = pruning.contents(bucket)
    folders: dict[str, list[ListedObject]] = {}
    for each in objects:
        folder = "logs, artifacts and records" if each.name.startswith(".tpustack/") else _top_folders(each.name)
        folders.setdefault(folder, []).append(each)
    terminal.clear()
    _show(f"This deletes the bucket gs://{name}, with its checkpoints and all else that it holds:", folders)
    if doubtful := sorted({owner.records.layout.stack for owner in owners if not owner.is_destroyed}):
        terminal.warn(f"Stack {doubtful[0]} has no slice, but its records do not say whether it has been destroyed.")
        if yes:
            raise TpustackError("Nothing was deleted. Make sure that it has been, and run this again without --yes.")
    _confirm("Delete the bucket?", yes)
    pruning.delete_bucket(backend, bucket, objects)
    terminal.note(f"Deleted gs://{name}, with {_describe(objects)}.")


def _refuse_borrowed(stack: str | None, name: str) -> None:
    """Refuse a bucket that the stack's file names as one that is not tpustack's to delete."""
    workspace = find_workspace(stack)
    config = read_stack(workspace.root, workspace.name).config
    is_existing = config.bucket is not None and config.bucket.existing and config.bucket.name == name
    if is_existing or name in config.data_buckets:
        use = "an existing bucket, which is never deleted" if is_existing else "data"
        raise TpustackError(f"Stack {workspace.name} names gs://{name} as {use}. Nothing was deleted.")


def _top_folders(name: str) -> str:
    return "/".join(name.split("/")[:-1][:2]) + "/" if "/" in name else name


def _describe(objects: list[ListedObject]) -> str:
    count = "1 object" if len(objects) == 1 else f"{len(objects):,} objects"
    return f"{count}, {format_bytes(sum(each.size for each in objects))}"


def _show(title: str, groups: dict[str, list[ListedObject]]) -> None:
    sizes = Counter({name: sum(each.size for each in objects) for name, objects in groups.items() if objects})
    largest = {name for name, _ in sizes.most_common(_ROWS_SHOWN)}
    rows = [["", name, _describe(objects)] for name, objects in groups.items() if name in largest]
    if rest := [name for name in sizes if name not in largest]:
        rows.append(["", f"and {len(rest):,} smaller", _describe([each for name in rest for each in groups[name]])])
    print_result(f"{title}\n{table(rows)}")


def _confirm(question: str, yes: bool) -> None:
    """Unlike other questions, this one takes no answer for a no."""
    try:
        if yes or typer.confirm(question, err=True):
            return
    except typer.Abort:
        terminal.note("")
    raise TpustackError("Nothing was deleted. To go on with no question, add --yes.")
