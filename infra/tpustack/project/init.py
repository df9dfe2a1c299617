"""What `tpustack init` does: settle the folder and the keys, write the files, and create the Pulumi stack."""

import os
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from tpustack.config import catalog, names
from tpustack.config.document import MAX_BYTES, Document
from tpustack.config.stack import StackConfig
from tpustack.config.stack_file import PREFIX, Stack, read_stack, stack_names, stack_path
from tpustack.core.errors import ConfigError, TpustackError
from tpustack.core.files import (
    EXAMPLE_FOLDER,
    PROJECT_FOLDERS,
    REPOSITORY_FOLDER,
    is_project,
    nearest_project,
)
from tpustack.core.progress import Progress
from tpustack.project import backend, scaffold
from tpustack.project.binary import NoEngineError, link_into_environment
from tpustack.project.gcloud import flag_of, translate
from tpustack.project.gcloud_flags import Translation
from tpustack.project.next_steps import next_steps
from tpustack.project.own_workload import OwnWorkload, describe_own_workload, report_workload
from tpustack.project.stack_text import stack_text
from tpustack.project.workspace import TWIN_SUFFIX, Workspace, init_command, is_fresh_clone

# Code that has never run on a slice is seldom written for several processes. The example is.
_ONE_WORKER, _FOUR_WORKERS = "v5litepod-4", "v5litepod-16"
_ROOM_TO_SPARE = 1024  # in a stack file, for its first line and for what Pulumi adds
_KEY = re.compile(r"the new stack(?=: tpustack:(\w+\.\w+))")


@dataclass(frozen=True)
class Choices:
    accelerator: str | None
    zone: str | None
    capacity: str | None
    project: str | None
    private: bool
    workload: str | None
    gcloud: str | None
    keeper: bool = False
    run: str | None = None


@dataclass(frozen=True)
class Created:
    written: list[Path]
    next_steps: list[list[str]]  # a command, and a comment on it


def initialise(folder: Path | None, stack: str | None, choices: Choices, progress: Progress) -> Created:
    root = _choose_folder(folder, EXAMPLE_FOLDER if choices.run is None else REPOSITORY_FOLDER)
    workspace = Workspace(root, stack or _usual_stack(root, choices))
    if not re.fullmatch(r"\w[\w.-]{0,99}", workspace.name, re.ASCII) or workspace.stack.endswith(TWIN_SUFFIX):
        raise TpustackError(f"-s {stack}: use letters, digits, dots, - and _, and do not end in {TWIN_SUFFIX}.")
    path = stack_path(root, workspace.name)
    if path.exists() and (any(astuple(choices)) or choices.run is not None):
        raise TpustackError(
            f"{os.path.relpath(path)} exists already. Edit it, or name another stack with -s. "
            f"To finish setting it up as it is, run: {init_command(workspace)}"
        )
    if choices.run is not None and choices.workload:
        raise TpustackError("--run writes a workload, and --workload names one that exists. Give one of the two.")
    own = None if choices.run is None else describe_own_workload(workspace, choices.run)
    wanted = None if path.exists() else _stack_keys(root, choices, own)
    try:
        return _create(workspace, wanted, own, progress)
    except OSError as error:
        raise TpustackError(f"Cannot write {error.filename or root}: {error.strerror}. Name another folder.") from None


def _choose_folder(named: Path | None, subfolder: str) -> Path:
    here = Path.cwd()
    empty = all(path.name in (".venv", ".git", ".DS_Store") for path in here.iterdir())
    if named:
        folder = named.resolve()
    elif nearest := nearest_project():
        folder = nearest
    else:
        folder = here if empty else here / subfolder
    theirs = [name for name in ("Pulumi.yaml", "Pulumi.yml", "infra") if (folder / name).exists()]
    crowded = not named and folder != here and folder.is_dir() and any(folder.iterdir())
    if (theirs or crowded) and not is_project(folder):
        held = theirs[0] if theirs else "other files"
        raise TpustackError(f"{folder} already holds {held}. Name a new folder: tpustack init FOLDER")
    return folder


def _usual_stack(root: Path, choices: Choices) -> str:
    """A bare `init` in a fresh clone readies a stack that the project has, rather than add one."""
    existing = stack_names(root)
    if not existing or "dev" in existing or any(astuple(choices)) or not is_fresh_clone(root):
        return "dev"
    if len(existing) > 1:
        raise TpustackError(
            f"Which stack will you work on? Run `tpustack init -s STACK` with one of: {', '.join(existing)}"
        )
    return existing[0]


def _stack_keys(root: Path, choices: Choices, own: OwnWorkload | None) -> Translation:
    """Return the new stack's keys, validated first so that a mistake leaves no file behind."""
    accelerator = _ONE_WORKER if own or root.name == REPOSITORY_FOLDER else _FOUR_WORKERS
    start = {"tpustack:tpu": {"accelerator": accelerator, "zone": None, "capacity": _usual_capacity(choices)}}
    wanted = Translation(start) if choices.gcloud is None else translate(choices.gcloud)
    keys: dict[str, Any] = wanted.config
    tpu = keys["tpustack:tpu"]
    tpu |= {key: value for key in ("accelerator", "zone", "capacity") if (value := getattr(choices, key))}
    tpu["zone"] = tpu["zone"] or _usual_zone(tpu["accelerator"], tpu["capacity"])
    if choices.private:
        keys["tpustack:network"] = keys.get("tpustack:network", {}) | {"access": "iap", "nat": True}
    if (
        project := choices.project
        or keys.get("gcp:project")
        or _shared_by_stacks(root, lambda stack: stack.gcp.get("project"))
    ):
        keys["gcp:project"] = project
    workload = own.name if own else None
    if root.name == REPOSITORY_FOLDER and not (own or choices.workload):
        workload = _shared_by_stacks(root, lambda stack: stack.config.workload)
    workload = workload or _workload(root, choices.workload or scaffold.EXAMPLE)
    keys |= {"tpustack:bucket": {}, "tpustack:workload": workload}
    if choices.keeper:
        keys |= {"tpustack:keeper": {}, "tpustack:job": keys.get("tpustack:job", {}) | {"idle": "30m"}}
    ours = {key.removeprefix(PREFIX): value for key, value in keys.items() if key.startswith(PREFIX)}
    try:
        Document("the new stack", ours, key_prefix=PREFIX).parse(StackConfig)
    except ConfigError as error:
        raise ConfigError(_KEY.sub(lambda key: _flag_behind(key[1], choices), str(error))) from None
    wanted.config = dict(sorted(keys.items(), key=lambda item: item[0].startswith(PREFIX)))
    if len(stack_text(wanted.config).encode()) > MAX_BYTES - _ROOM_TO_SPARE:
        raise ConfigError(f"The stack file would pass the limit of {MAX_BYTES >> 10} KiB. Shorten the startup script.")
    return wanted


def _shared_by_stacks(root: Path, value_of: Callable[[Stack], str | None]) -> str | None:
    """Return the value that the project's stacks have, unless they differ."""
    values = set()
    for name in stack_names(root):
        with suppress(ConfigError):  # `check` reports it
            values.add(value_of(read_stack(root, name)))
    values.discard(None)
    return values.pop() if len(values) == 1 else None


def _flag_behind(key: str, choices: Choices) -> str:
    own = key.partition(".")[2]
    return f"--{own}" if choices.gcloud is None or getattr(choices, own, None) else flag_of(key)


def _usual_capacity(choices: Choices) -> str:
    with suppress(ValueError):  # the model says what is wrong with the type
        if catalog.accelerator(catalog.canonical_accelerator(choices.accelerator or "")).family in catalog.ALLOWLISTED:
            return "on-demand"
    return "spot"


def _usual_zone(accelerator: str, capacity: str) -> str:
    with suppress(ValueError):  # the model says what is wrong with the type
        if zone := catalog.accelerator(catalog.canonical_accelerator(accelerator)).cheapest_zone(capacity):
            return zone
    return "us-west4-a"


def _workload(root: Path, name: str) -> str:
    if name == scaffold.EXAMPLE or (root / "workloads" / name / "workload.yaml").is_file():
        return name
    if Path(name, "workload.yaml").is_file():
        return os.path.relpath(name, root)
    raise TpustackError(f"--workload {name}: no workload.yaml is there. Leave the option out to get an example.")


def _create(workspace: Workspace, wanted: Translation | None, own: OwnWorkload | None, progress: Progress) -> Created:
    root = workspace.root
    kept = next(folder for folder in (root, *root.parents) if folder.exists())
    extras = [path for path in (root / ".venv", root / "stacks") if not os.path.lexists(path)]
    written: list[Path] = []
    try:
        home = root.parent if root.name in PROJECT_FOLDERS else root
        written += scaffold.write_project(root, names.new_project_name(home.name))
        written += scaffold.write_aids(root)
        exists = _find_stack(workspace, progress)
        if wanted and exists:
            raise TpustackError(
                f"Your Pulumi backend already has a stack {workspace.stack} of this project, perhaps from another "
                f"checkout. Choose another name: tpustack init {shlex.quote(os.path.relpath(root))} -s NAME"
            )
        if own:
            written += scaffold.write_new(root / "workloads" / own.name, {"workload.yaml": own.text})
        if wanted:
            written += _write_stack(workspace, wanted, is_example=not own, progress=progress)
    except BaseException:
        scaffold.remove_written([*written, *extras], kept)
        raise
    if not (root / ".venv" / "bin" / "pulumi-resource-tpustack").exists():
        progress.warn(f"Pulumi runs {root / '.venv'}, which lacks tpustack. Install it there.")
    if own:
        report_workload(workspace, own, progress)
    empty_passphrase = exists is not None and backend.select_or_create(workspace, exists)
    return Created(written, next_steps(workspace, exists is not None, empty_passphrase))


def _find_stack(workspace: Workspace, progress: Progress) -> bool | None:
    """Whether the backend has the stack; None when there is no Pulumi CLI to ask."""
    try:
        link_into_environment()
    except NoEngineError as error:
        progress.warn(f"{error}\n`check` and `rehearse` work without it.")
        return None
    backend.log_in(workspace, progress)
    return backend.has_stack(workspace)


def _write_stack(workspace: Workspace, wanted: Translation, is_example: bool, progress: Progress) -> list[Path]:
    example = is_example and wanted.config["tpustack:workload"] == scaffold.EXAMPLE
    written = scaffold.write_example(workspace.root) if example else []
    text = scaffold.schema_line("../schemas/stack.json") + stack_text(wanted.config)
    path = stack_path(workspace.root, workspace.name)
    for note in wanted.notes:
        progress.note(note)
    if wanted.dropped:
        progress.warn(f"Not carried over, since no key holds them: {', '.join(wanted.dropped)}.")
    return written + scaffold.write_new(path.parent, {path.name: text})
