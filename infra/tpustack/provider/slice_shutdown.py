"""Ends the job on a slice that is about to be deleted.

`watch` or a keeper may have bought that slice after the last `up`, so this also learns its workers, as a refresh does.
"""

from dataclasses import replace

from tpustack.capacity import access
from tpustack.capacity.backend import Phase, SliceStatus
from tpustack.capacity.spec import SliceSpec
from tpustack.control.handle import StackHandle, briefly
from tpustack.core.durations import STOP_GRACE, WITHDRAW_GRACE
from tpustack.core.errors import CancelledError, TpustackError
from tpustack.core.pod import PodInfo
from tpustack.core.records import Desired
from tpustack.provider.lifecycle import Properties
from tpustack.provider.slice_state import SliceState


def learn_workers(handle: StackHandle, old: SliceState, spec: SliceSpec, status: SliceStatus) -> PodInfo:
    """Return the workers of a ready slice that the state does not describe."""
    from tpustack.control.roll_call import number_workers  # a `pulumi up` with nothing to do needs no SSH library

    known = PodInfo.load(old.pod) if old.pod else None
    user = known.user if known else access.login_user(handle.backend, spec, old.os_login)
    return number_workers(handle, access.describe_pod(handle.backend, spec, status, user), known)


def end_jobs(handle: StackHandle, old: SliceState, inputs: Properties, desired: Desired) -> None:
    """Give the job its time to save, and its files their time to upload. No failure here may keep the TPU billing."""
    if desired.jobs and not desired.has_queue:  # the hardware is being replaced under a job that stays declared
        return
    try:
        _end_jobs(replace(handle, private_key=inputs["private_key"]), old, inputs, desired)
    except CancelledError:
        raise
    except Exception as error:
        cause = str(error) if isinstance(error, TpustackError) else repr(error)
        handle.progress.warn(f"The job could not be stopped before its slice is deleted: {cause}")


def _end_jobs(handle: StackHandle, old: SliceState, inputs: Properties, desired: Desired) -> None:
    from tpustack.control.stop import set_queue_aside, stop_withdrawn_job

    brief = briefly(handle)
    known = PodInfo.load(old.pod) if old.pod else None
    newer = _newer_workers(brief, old, inputs)
    if desired.has_queue and (info := newer or known):
        with brief.open_pod(info) as pod:
            set_queue_aside(handle, pod, STOP_GRACE, desired)
    elif newer:  # `Job` has withdrawn it, and could tell only the slice that it knew
        with brief.open_pod(newer) as pod:
            stop_withdrawn_job(pod, WITHDRAW_GRACE, desired)


def _newer_workers(handle: StackHandle, old: SliceState, inputs: Properties) -> PodInfo | None:
    # A slice that has yet to publish its host keys runs no job, so they are not waited for.
    timing = replace(handle.cloud.timing, ssh=handle.cloud.timing.connect)
    handle = replace(handle, cloud=replace(handle.cloud, timing=timing))
    try:
        status = old.locate(handle.backend)
        if status.phase is not Phase.READY or old.has_workers_of(handle.backend, status):
            return None
        return learn_workers(handle, old, SliceSpec.load(inputs, "Slice's inputs"), status)
    except CancelledError:
        raise
    except TpustackError as error:
        handle.progress.status(f"the workers were not found: {error}")
        return None
