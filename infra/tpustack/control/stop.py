"""Stops a stack's job, and records that wish even when there is no slice to tell."""

from collections.abc import Callable
from dataclasses import replace

from tpustack.control.agents import change_and_tell, ensure_agents, greet, needs_agent, read_desired
from tpustack.control.handle import StackHandle
from tpustack.core.channel import ConnectionLostError, UnreachableError
from tpustack.core.errors import SliceLostError, TpustackError
from tpustack.core.protocol import AWAIT_UPLOADS, SET_DESIRED, STOP_HERE, STOP_JOB, AskUploads, SetDesired, Stop
from tpustack.core.records import Attempt, Desired, Intent
from tpustack.core.workers import WorkersError
from tpustack.hooks.pod import Pod
from tpustack.store.desired import change_desired

_BUCKET_WAIT = 10  # somebody wants the job stopped now
_UPLOAD_WAIT = 60
_NAMES_SHOWN = 5


def record_stop(handle: StackHandle, nodes: list[str] | None = None) -> Desired | None:
    """Put the stack on hold in the bucket, so that nothing starts its job again. Returns None with no bucket.

    `nodes` are those of a slice that is up, which a keeper then leaves alone.
    """

    def hold(desired: Desired) -> Desired:
        if not (desired.job and desired.intent is Intent.RUN):
            return desired
        return replace(desired, intent=Intent.HOLD, adopted=nodes or desired.adopted)

    return _change_in_bucket(handle, hold)


def _change_in_bucket(handle: StackHandle, change: Callable[[Desired], Desired]) -> Desired | None:
    brief = replace(handle, cloud=handle.cloud.retrying_for(_BUCKET_WAIT))
    return change_desired(brief.records, change, brief.read_desired()) if brief.records else None


def stop_on_workers(pod: Pod, grace: float, desired: Desired | None) -> Attempt | None:
    """Return the last attempt once it has ended. Without the coordinator, each worker is stopped by itself."""
    request = Stop(grace, desired)
    outcomes = pod.each("stopping", STOP_JOB, lambda: request, [0])
    if 0 in outcomes.results:
        return outcomes.results[0].attempt
    if not isinstance(outcomes.errors[0], UnreachableError | ConnectionLostError):
        raise WorkersError("stopping", outcomes.errors)
    outcomes = pod.each("stopping", STOP_HERE, lambda: request)
    if not outcomes.results:
        pod.require("stopping", outcomes)
    if outcomes.errors:
        pod.progress.warn(str(WorkersError("stopping", outcomes.errors)))
    attempts = [reply.attempt for reply in outcomes.results.values() if reply.attempt]
    return max(attempts, key=lambda attempt: attempt.created, default=None)


def _without_launched_jobs(desired: Desired) -> Desired:
    return replace(desired, jobs=[job for job in desired.jobs if job.launcher == "submit"], cancelled=[])


def withdraw_jobs(handle: StackHandle, pod: Pod | None, grace: float) -> None:
    """Take out, and end, every job but those that people submitted. What cannot be reached is skipped."""
    desired = None
    try:
        desired = _change_in_bucket(handle, _without_launched_jobs)
    except TpustackError as error:
        handle.progress.status(f"the bucket was not told: {error}")
    if not pod:
        return
    try:
        _withdraw_on_workers(handle, pod, grace, desired)
    except TpustackError as error:
        _say_not_told(pod, error)


def stop_withdrawn_job(pod: Pod, grace: float, desired: Desired) -> None:
    """End the job that runs, which the desired record no longer lists. A failure to reach the workers is only shown."""
    try:
        _stop_and_warn(pod, grace, desired)
    except TpustackError as error:
        _say_not_told(pod, error)


def _stop_and_warn(pod: Pod, grace: float, desired: Desired | None) -> None:
    last = stop_on_workers(pod, grace, desired)
    if last and last.ending and last.ending.unsaved:
        pod.progress.warn(last.describe())


def _say_not_told(pod: Pod, error: TpustackError) -> None:
    """Show the error, unless it is only that the slice has gone. Its addresses may be another's by now."""
    try:
        pod.require_alive()
    except SliceLostError:
        return
    except TpustackError:
        pass  # the first error says more
    pod.progress.status(f"the workers were not told: {error}")


def _withdraw_on_workers(handle: StackHandle, pod: Pod, grace: float, desired: Desired | None) -> None:
    greetings = greet(pod, [0])
    overview = greetings.results[0].overview if greetings.results else None
    if any(map(needs_agent, greetings.errors.values())):  # a job of format 1 may be running
        overview = ensure_agents(handle, pod)
    listed = desired or (overview.desired if overview else None) or Desired()
    if not _without_launched_jobs(listed).jobs:
        _stop_and_warn(pod, grace, desired)
    elif desired:  # worker 0 ends a job that is no longer listed, and goes on with the queue
        pod.ask(SET_DESIRED, SetDesired(desired))
    if overview and not handle.records:
        change_and_tell(handle, pod, _without_launched_jobs, read_desired(handle, overview))


def set_queue_aside(handle: StackHandle, pod: Pod, grace: float, desired: Desired | None) -> None:
    """If there is a queue, end the job that runs so that it goes on with the next slice at no cost in retries."""
    try:
        attempt = pod.ask(STOP_JOB, Stop(grace, desired, requeue=True)).attempt
        if attempt and attempt.bucket == handle.bucket and handle.records:
            handle.records.retrying_for(_BUCKET_WAIT).save_ending(attempt)
        _await_uploads(pod)
    except TpustackError as error:
        _say_not_told(pod, error)


def _await_uploads(pod: Pod) -> None:
    """Give the files of every job a last minute to reach the bucket, and name those that do not."""
    behind = {}
    for _ in pod.progress.polls(0.05, _UPLOAD_WAIT):
        replies = pod.each("", AWAIT_UPLOADS, lambda: AskUploads(wait=0.5)).results
        behind = {worker: uploads for worker, uploads in sorted(replies.items()) if uploads.count}
        if all(uploads.stalled_seconds > pod.timing.upload for uploads in behind.values()):
            break
        pod.progress.status(f"uploading {sum(uploads.count for uploads in behind.values())} files")
    if names := [f"{name} (worker {worker})" for worker, uploads in behind.items() for name in uploads.names]:
        pod.progress.warn(f"Not in the bucket, and lost with the slice: {', '.join(names[:_NAMES_SHOWN])}.")
