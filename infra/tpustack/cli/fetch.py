"""tpustack fetch"""

from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Annotated

import typer

from tpustack.cli.meter import show_transfer
from tpustack.cli.options import (
    OfOption,
    ProjectOption,
    StackOption,
    WorkerOption,
    parse_archived_workers,
    parse_workers,
)
from tpustack.cli.output import terminal
from tpustack.cli.sources import Source, open_source
from tpustack.core.errors import SliceLostError, TpustackError
from tpustack.core.files import path_inside
from tpustack.core.protocol import STATUS, AskStatus, SendFiles
from tpustack.core.workers import name_workers
from tpustack.hooks import transfer
from tpustack.hooks.pod import Pod
from tpustack.store.archive import download_artifacts, download_output
from tpustack.store.records import Records

_ORIGIN_FILE = ".fetched-from"


def fetch(
    path: Annotated[
        str | None, typer.Argument(help="A path or pattern on the workers. The job's artifacts by default.")
    ] = None,
    destination: Annotated[Path, typer.Argument(help="Gets one folder per worker.")] = Path("fetched"),
    stack: StackOption = None,
    worker: WorkerOption = None,
    name: Annotated[
        str | None,
        typer.Option(metavar="JOB", help="The artifacts of these jobs: a name, or a pattern such as 'lr-*'."),
    ] = None,
    attempt: Annotated[int | None, typer.Option(min=1, metavar="N", help="The latest by default.")] = None,
    output: Annotated[
        bool, typer.Option("--output", help="Copy from $TPUSTACK_OUTPUT, such as checkpoints. PATH is within it.")
    ] = False,
    of: OfOption = None,
    project: ProjectOption = None,
) -> None:
    """Copy files from every worker that has them. Artifacts that the workers no longer have come from the bucket."""
    if output and attempt:
        raise TpustackError("All attempts of a job share one output folder. Leave out --attempt.")
    if path and not output and (name is not None or attempt):
        raise TpustackError(
            "--name and --attempt choose artifacts, not a path. For another folder, use `fetch '' FOLDER`. "
            "For a checkpoint, add --output."
        )
    if path and path.startswith(("$TPUSTACK_OUTPUT", "${TPUSTACK_OUTPUT")):
        raise TpustackError("For a file in the job's output, give its path within that folder, and add --output.")
    # Only a login shows that the cache is stale, and --output may need none.
    source, existed = open_source(stack, of, project, cached=not output), destination.exists()
    fetcher = _Fetcher(source, worker, needs_workers=not output)
    if path and not (output or fetcher.pod):
        raise SliceLostError(source.absence or "--of reads a bucket. For a path in the job's output, add --output.")
    try:
        if output:
            fetcher.fetch_output(name, path, destination)
        elif name is None:
            fetcher.fetch(SendFiles(path or None, None, attempt), destination)
        else:
            fetcher.fetch_jobs(name, attempt, destination)
    finally:
        if not existed and destination.is_dir():  # even in part, or the next `run` might send it back as code
            (destination / ".gitignore").write_text("*\n")


class _NothingFoundError(TpustackError):
    pass


class _Fetcher:
    def __init__(self, source: Source, selection: str | None, needs_workers: bool) -> None:
        self._source = source
        self._selection = selection
        self._has_bucket = not source.session or source.session.handle.records is not None
        self.pod: Pod | None = None
        if self._has_bucket and not needs_workers:
            return
        try:
            self.pod = source.session.open()[0] if source.session else None
        except SliceLostError as error:
            source.absence = str(error)

    def fetch_jobs(self, pattern: str, attempt: int | None, destination: Path) -> None:
        """Give each job that matches a folder of its own."""
        names, missed = self._jobs_matching(pattern), []
        for name in names:
            try:
                self.fetch(SendFiles(None, name, attempt), path_inside(destination, name))
            except _NothingFoundError:
                if len(names) == 1:
                    raise
                missed.append(name)
        if missed == names:
            raise TpustackError(f"None of the {len(names)} jobs that match {pattern} has any artifacts.")
        if missed:
            terminal.note(f"No artifacts: {', '.join(missed)}.")

    def fetch_output(self, pattern: str | None, path: str | None, destination: Path) -> None:
        """Copy from the output folder of each job that matches, or of the current job."""
        if self._has_bucket and self._selection is not None:
            raise TpustackError("All workers share one output folder in the bucket. Leave out --worker.")
        path = "/".join(PurePosixPath((path or "").lstrip("/")).parts)  # so that `.` and `./a/` work
        names = [self._current_job()] if pattern is None else self._jobs_matching(pattern)
        missed = []
        for name in names:
            folder = path_inside(destination, f"{name}/output")
            if self._copy_output(name, path, folder):
                terminal.note(f"Fetched the output of job {name} into {folder}.")
            else:
                missed.append(name)
        wanted = f"No {path}" if path else "Nothing"
        problem = f"{wanted} is in the output of {', '.join(missed)}."
        if missed == names:
            raise TpustackError(problem)
        if missed:
            terminal.note(problem)

    @cached_property
    def _records(self) -> Records | None:
        return self._source.records()

    def _copy_output(self, name: str, path: str, folder: Path) -> bool:
        if self._has_bucket and (records := self._records):
            return download_output(records, name, path, folder) > 0
        found = []
        for pattern in [path] if path else ["*", ".*"]:
            found += self._from_workers(SendFiles(f"~/.tpustack/output/{name}/{pattern}"), folder, lambda *_: None)
        return bool(found)

    def _current_job(self) -> str:
        run = self.pod.ask(STATUS, AskStatus()).run if self.pod else None
        return run.attempt.job.name if run else self._source.archive(None, is_lost=not self.pod).name

    def _jobs_matching(self, pattern: str) -> list[str]:
        names = sorted(name for name in self._job_names() if fnmatchcase(name, pattern))
        if not names:
            raise TpustackError(f"No job that has run matches {pattern}. `tpustack jobs` lists the jobs.")
        return names

    def _job_names(self) -> list[str]:
        if self.pod and not self._has_bucket:
            return list(self.pod.ask(STATUS, AskStatus()).attempts)
        records = self._records
        if not records:
            raise TpustackError(f"{self._source.absence} Artifacts outlive a slice only with a bucket.")
        return records.bucket.folders(records.layout.jobs)

    def fetch(self, request: SendFiles, destination: Path) -> None:
        origins: list[str] = []

        def announce(job: str, attempt: int) -> None:
            origins.append(f"job {job}, attempt {attempt}, of stack {self._source.stack}")
            earlier = _earlier_origin(destination)
            if earlier not in (None, origins[-1]):
                terminal.warn(
                    f"{destination} already holds artifacts of {earlier}, and files of the same name are replaced. "
                    "To keep them apart, give --name, or a folder for each: tpustack fetch '' FOLDER"
                )

        found = self._from_workers(request, destination, announce)
        is_past = bool(request.name or request.number) and self._has_bucket
        if not found and self.pod and not is_past:
            look = f"Look with: tpustack exec -s {terminal.stack or self._source.stack} -- ls"
            raise _NothingFoundError(f"No worker has {request.path or 'any artifacts'}. {look}")
        found = found or self._from_bucket(request, destination, announce)
        if origins:
            (destination / _ORIGIN_FILE).write_text(f"{origins[-1]}\n")
        whose = f" They are the artifacts of {origins[-1]}." if origins else ""
        folder = f"{destination}/worker-{'N' if found[1:] else found[0]}"
        terminal.note(f"Fetched from {name_workers(found)} into {folder}.{whose}")

    def _from_workers(self, request: SendFiles, destination: Path, announce: Callable[[str, int], None]) -> list[int]:
        if not self.pod:
            return []
        chosen = parse_workers(self._selection, len(self.pod.everyone))
        try:
            with show_transfer("fetching") as meter:
                return transfer.fetch(self.pod, chosen, request, destination, meter, announce)
        except SliceLostError as error:
            if request.path:
                raise
            self.pod, self._source.absence = None, str(error)
            return []

    def _from_bucket(self, request: SendFiles, destination: Path, announce: Callable[[str, int], None]) -> list[int]:
        archive = self._source.archive(request.name, is_lost=not self.pod)
        job, attempt = archive.name, request.number or archive.latest_number()
        announce(job, attempt)
        found = download_artifacts(archive.records, job, attempt, parse_archived_workers(self._selection), destination)
        if not found:
            problem = f"{self._source.absence} The bucket has no artifacts of job {job}, attempt {attempt}."
            raise _NothingFoundError(problem.strip())
        return found


def _earlier_origin(destination: Path) -> str | None:
    try:
        return (destination / _ORIGIN_FILE).read_text(errors="replace").strip()[:200]
    except OSError:
        return None
