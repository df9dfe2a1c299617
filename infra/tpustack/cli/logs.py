"""tpustack logs"""

from typing import TYPE_CHECKING, Annotated

import typer

from tpustack.cli.options import StackOption, WorkerOption
from tpustack.core.errors import SliceLostError, TpustackError

if TYPE_CHECKING:
    from tpustack.hooks.lines import Sink
    from tpustack.hooks.pod import Pod
    from tpustack.hooks.worker import Worker
    from tpustack.project.session import Session
    from tpustack.store.records import JobRecord


def logs(
    stack: StackOption = None,
    worker: WorkerOption = None,
    attempt: Annotated[int | None, typer.Option(min=1, metavar="N", help="The latest by default.")] = None,
    name: Annotated[str | None, typer.Option(metavar="JOB", help="The current job by default.")] = None,
    follow: Annotated[bool, typer.Option("--follow/--no-follow", "-f", help="Go on until the job ends.")] = True,
) -> None:
    """Show the job's output from all workers. Once the slice is gone, it is read from the bucket."""
    from tpustack.cli.output import print_lines
    from tpustack.project.session import Session
    from tpustack.project.workspace import open_workspace

    workspace, session = open_workspace(stack), None
    try:
        session = Session(workspace)
        if _from_workers(session, worker, name, attempt, follow):
            return
        absence = "The workers hold no such log."
    except SliceLostError as error:
        absence = str(error)
    from tpustack.hooks.logs import replay
    from tpustack.project.archived import archived_workers, latest_attempt

    records, job, latest = latest_attempt(workspace, session, name, absence)
    if not replay(records, job, attempt or latest, archived_workers(worker), print_lines):
        raise TpustackError(f"{absence} The bucket has no log of job {job}, attempt {attempt or latest}.")


def _from_workers(session: "Session", selection: str | None, name: str | None, attempt: int | None, wait: bool) -> bool:
    from tpustack.cli.output import print_lines, terminal
    from tpustack.hooks import logs as streams
    from tpustack.hooks.pod import WorkersError

    pod, chosen, errors = session.reach(selection)
    reachable = [worker for worker in chosen if worker.index not in errors]
    if errors:
        terminal.warn(str(WorkersError("connecting", errors)))
    if not reachable:
        return False
    session.keep_watch(pod)
    # All are asked, so that their agents have started and identical lines then arrive together.
    seen = pod.each("looking", lambda worker: worker.call("jobs.inspect", {"with_memo": False}), reachable)
    known = seen[reachable[0].index]
    name = name or known["job"].get("name")
    attempt = attempt or known["attempts"].get(name)
    if not (name and attempt):
        return False
    try:
        record = streams.follow(pod, reachable, name, attempt, print_lines, wait)
    except SliceLostError as error:
        raise TpustackError(f"{error} `tpustack logs` now reads from the bucket.") from None
    if record:
        terminal.note(record.describe())
    return record is not None


def exit_code(record: "JobRecord | None") -> int:
    return 0 if record and record.status == "succeeded" else (record and record.code) or 1


def follow_to_end(pod: "Pod", workers: "list[Worker]", name: str, attempt: int, sink: "Sink | None" = None) -> int:
    """Returns the job's exit code."""
    from tpustack.cli.output import print_lines, terminal
    from tpustack.hooks import logs as streams

    record = streams.follow(pod, workers, name, attempt, sink or print_lines)
    if record:
        terminal.note(record.describe())
    return exit_code(record)
