"""tpustack logs"""

from typing import TYPE_CHECKING, Annotated

import typer

from tpustack.cli.options import StackOption, WorkerOption, parse_workers
from tpustack.errors import SliceLostError, TpustackError

if TYPE_CHECKING:
    from tpustack.cli.session import Session
    from tpustack.cloud.records import JobRecord, Records
    from tpustack.engine.workspace import Workspace
    from tpustack.hooks.lines import Sink
    from tpustack.hooks.pod import Pod
    from tpustack.hooks.worker import Worker

_MOST_WORKERS = 1 << 16


def logs(
    stack: StackOption = None,
    worker: WorkerOption = None,
    attempt: Annotated[int | None, typer.Option(min=1, metavar="N", help="The latest by default.")] = None,
    name: Annotated[str | None, typer.Option(metavar="JOB", help="The current job by default.")] = None,
    follow: Annotated[bool, typer.Option(help="Go on until the job ends.")] = True,
) -> None:
    """Show the job's output from all workers. Once the slice is gone, it is read from the bucket."""
    from tpustack.cli.output import terminal
    from tpustack.cli.session import Session
    from tpustack.engine.workspace import open_workspace

    workspace, session = open_workspace(stack), None
    try:
        session = Session(workspace)
        if _from_workers(session, worker, name, attempt, follow):
            return
        absence = "The workers hold no such log."
    except SliceLostError as error:
        absence = str(error)
    records, job = _archive(workspace, session, name, absence)
    terminal.note(f"Reading from gs://{records.bucket.name}.")
    _from_bucket(records, job, attempt, worker, absence)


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


def _archive(
    workspace: "Workspace", session: "Session | None", name: str | None, absence: str
) -> tuple["Records", str]:
    """The bucket and the job's name. After `destroy`, only the stack file still knows them."""
    from tpustack import targets
    from tpustack.cloud.records import Records
    from tpustack.config.stack_file import read_stack
    from tpustack.plan import make_plan

    records = session.records() if session else None
    current = records and records.job()
    if records and current:
        return records, name or current.name
    plan = make_plan(workspace.root, read_stack(workspace.root, workspace.name))
    name = name or (plan.job.name if plan.job else None)
    if not (plan.bucket and name):
        raise TpustackError(f"{absence} Logs outlive a slice only with a bucket and a workload.")
    cloud = targets.connect(plan.stack.config.target, plan.stack.required_project(), plan.stack.impersonate)
    return Records(cloud, plan.bucket, workspace.name, ""), name


def _from_bucket(records: "Records", job: str, attempt: int | None, selection: str | None, absence: str) -> None:
    from tpustack.cli.output import print_lines
    from tpustack.cloud.records import OutputClaim
    from tpustack.hooks.logs import replay

    claim = records.read(records.claim_name(job), OutputClaim)
    attempt = attempt or (claim.attempt if claim else 1)
    if not replay(records, job, attempt, parse_workers(selection, _MOST_WORKERS) if selection else None, print_lines):
        raise TpustackError(f"{absence} The bucket has no log of job {job}, attempt {attempt}.")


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
