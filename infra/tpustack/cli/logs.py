"""tpustack logs"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from tpustack.cli.options import (
    OfOption,
    ProjectOption,
    StackOption,
    WorkerOption,
    parse_archived_workers,
    parse_workers,
)
from tpustack.cli.output import print_lines, terminal
from tpustack.cli.sources import open_source
from tpustack.control.follow import wait_for_start
from tpustack.core.errors import SliceLostError, TpustackError
from tpustack.core.protocol import READ_AGENT_LOG, STATUS, AskStatus, Empty, Overview
from tpustack.core.records import Intent, Job
from tpustack.core.terminal_text import only_colour
from tpustack.core.workers import WorkersError, name_workers
from tpustack.hooks import logs as streams
from tpustack.project.session import Session
from tpustack.store.archive import agent_logs
from tpustack.store.records import Records

_BUCKET_WAIT = 3  # for the logs of workers that do not answer, while those of the rest are at hand


def logs(
    job: Annotated[str | None, typer.Argument(help="A job's name, as with --name.")] = None,
    stack: StackOption = None,
    worker: WorkerOption = None,
    attempt: Annotated[int | None, typer.Option(min=1, metavar="N", help="The latest by default.")] = None,
    name: Annotated[str | None, typer.Option(metavar="JOB", help="The current job by default.")] = None,
    follow: Annotated[bool, typer.Option("--follow/--no-follow", "-f", help="Go on until the job ends.")] = True,
    tail: Annotated[
        int | None, typer.Option("--tail", "-n", min=0, metavar="N", help="Each worker's last lines.")
    ] = None,
    agent: Annotated[bool, typer.Option("--agent", help="Show what tpustack's own agents logged, and exit.")] = False,
    of: OfOption = None,
    project: ProjectOption = None,
) -> None:
    """Show the job's output from all workers. Once the slice is gone, it is read from the bucket."""
    if job and name and job != name:
        raise TpustackError(f"Both {job} and --name {name} name a job. Give one of the two.")
    name = name or job
    source = open_source(stack, of, project)
    try:
        if source.session and agent and not attempt and _agent_logs_from_workers(source.session, worker, tail):
            return
        if source.session and not agent and _job_log_from_workers(source.session, worker, name, attempt, follow, tail):
            return
    except SliceLostError as error:
        source.absence = str(error)
    is_lost = bool(source.absence)
    if source.session and not is_lost:
        source.absence = "The workers hold no such log."
    archive, absence = source.archive(name, is_lost), source.absence
    workers = parse_archived_workers(worker)
    if agent:
        node = archive.first_node(attempt)
        if not (node and _print_agent_logs(agent_logs(archive.records, node, workers), tail)):
            raise TpustackError(f"{absence} The bucket has no log of the agents.".strip())
        return
    number = attempt or archive.latest_number()
    has_log = streams.replay(archive.records, archive.name, number, workers, print_lines, tail)
    verdict = archive.verdict(number)
    if not (has_log or (verdict and not workers)):
        raise TpustackError(f"{absence} The bucket has no log of job {archive.name}, attempt {number}.".strip())
    if not has_log:
        terminal.note("The bucket has no output of it: there was none, or it has been pruned.")
    if verdict:
        terminal.note(verdict)


def _job_log_from_workers(
    session: Session, selection: str | None, name: str | None, number: int | None, wait: bool, tail: int | None
) -> bool:
    pod, greetings = session.open()
    workers = parse_workers(selection, len(pod.everyone))
    overview = greetings.results[0].overview if greetings.results else None
    current = overview.attempt if overview else None
    waiting = _waiting_job(overview, name) if overview and not number else None
    try:
        if waiting and not wait:
            terminal.note(f"Job {waiting.name} is queued.")
            return True
        if waiting:
            terminal.note(f"Job {waiting.name} is queued. Waiting for its turn.")
            wait_for_start(pod, waiting)
        elif current and name in (None, current.job.name) and not number and not current.started:
            if current.ending or not wait:
                terminal.note(current.describe())
                return True
            wait_for_start(pod, current.job)
        outcomes = pod.each("looking", STATUS, AskStatus, workers)
        latest = streams.best_account(reply.run for reply in outcomes.results.values())
        name = name or (latest.job.name if latest else None)
        number = number or max((reply.attempts.get(name or "", 0) for reply in outcomes.results.values()), default=0)
        if outcomes.errors:
            terminal.warn(str(WorkersError("connecting", outcomes.errors)))
        if not (name and number and outcomes.results):
            return False
        if outcomes.errors and (records := _records_for(session, outcomes.errors)):
            with _tolerating_the_bucket():
                streams.replay(records, name, number, sorted(outcomes.errors), print_lines, tail)
        attempt = streams.follow(pod, sorted(outcomes.results), name, number, print_lines, wait, tail)
    except SliceLostError as error:
        raise TpustackError(f"{error} `tpustack logs` now reads from the bucket.") from None
    if attempt:
        terminal.note(attempt.describe())
    return attempt is not None


def _waiting_job(overview: Overview, name: str | None) -> Job | None:
    """Return the job of that name if it is in the queue, and has yet to be tried on this slice."""
    desired, current = overview.desired, overview.attempt
    if not (name and desired and desired.intent is Intent.RUN) or (current and current.job.name == name):
        return None
    return next((job for job in overview.results.unfinished(desired.jobs) if job.name == name and job.queued), None)


def _agent_logs_from_workers(session: Session, selection: str | None, tail: int | None) -> bool:
    pod, _ = session.open()
    outcomes = pod.each("reading the agents' logs", READ_AGENT_LOG, Empty, parse_workers(selection, len(pod.everyone)))
    texts = {worker: reply.text for worker, reply in outcomes.results.items()}
    if outcomes.errors:
        terminal.warn(str(WorkersError("connecting", outcomes.errors)))
        if texts and (records := _records_for(session, outcomes.errors)):
            with _tolerating_the_bucket():
                texts |= agent_logs(records, pod.info.node_ids[0], sorted(outcomes.errors))
    return _print_agent_logs(texts, tail)


def _records_for(session: Session, unreachable: Iterable[int]) -> Records | None:
    """Return the bucket, if there is one, and say that it stands in for these workers."""
    records = session.handle.records
    if not records:
        return None
    terminal.note(f"For {name_workers(unreachable)}, showing what has reached gs://{records.bucket.name}.")
    return records.retrying_for(_BUCKET_WAIT)


@contextmanager
def _tolerating_the_bucket() -> Iterator[None]:
    try:
        yield
    except TpustackError as error:
        terminal.warn(f"The bucket could not be read. {error}")


def _print_agent_logs(texts: dict[int, str], tail: int | None) -> bool:
    """Print the entries of all workers in order of time. Returns whether there were any logs."""
    entries = []
    for worker, text in texts.items():
        stamp = ""
        lines = text.splitlines()
        for line in lines if tail is None else lines[max(0, len(lines) - tail) :]:
            stamp = line[:20] if line[:4].isdecimal() and line[19:21] == "Z " else stamp  # an entry can span lines
            entries.append((stamp, worker, line))
    for _, worker, line in sorted(entries, key=lambda entry: entry[:2]):
        print_lines([worker], [only_colour(line.encode(errors="replace"))])
    return bool(texts)
