"""Job: the running command. The truth about it is on worker 0 and in the bucket, since `run` starts no engine."""

import time

from tpustack.control.declared_jobs import compare
from tpustack.control.handle import briefly
from tpustack.control.queue import queue_in_bucket
from tpustack.control.stop_notes import forget_stop, is_stop_noted
from tpustack.core.durations import WITHDRAW_GRACE
from tpustack.core.errors import CancelledError, TpustackError
from tpustack.core.pod import PodInfo
from tpustack.core.records import Attempt, Desired, Intent, Status
from tpustack.provider.job_launch import KEEPER_COMMANDS, JobLaunch, stored_job
from tpustack.provider.job_state import NOT_STARTED, JobInputs, JobState
from tpustack.provider.lifecycle import Change, Properties, UnfinishedError, has_unknowns, unknown_keys
from tpustack.provider.setup import disks_of
from tpustack.provider.training import OnWorkers, TrainingInputs
from tpustack.store.history import latest_attempts
from tpustack.store.records import Records


def _current(records: Records) -> tuple[Desired, Attempt | None]:
    """Return the desired record, and the latest attempt of a job that `up` or `run` launched."""
    desired = records.read_desired().record or Desired()
    attempts = latest_attempts(records, [job for job in desired.jobs if job.launcher != "submit"])
    return desired, max(attempts.values(), key=lambda attempt: attempt.created, default=None)


class Job(OnWorkers):
    def diff(self, state: Properties, inputs: Properties) -> Change:
        if has_unknowns(inputs):
            return Change(unknown_keys(inputs))
        old, new = JobState.load(state, "Job's state"), JobInputs.load(inputs, "Job's inputs")
        records = self.records(new)
        uses_queue = new.uses_queue(records.read_desired().record if records and (new.pod or new.awaited) else None)
        if new.awaited:
            is_there = not self._compare_with_queue(new) if uses_queue else stored_job(records, new) is not None
            is_stored = is_there and old.done == new.wanted()
            return Change([] if is_stored and new.detach else ["status"])
        if not new.pod:
            return Change()
        changed = [key for key, digest in new.wanted().items() if old.done.get(key) != digest]
        if old.keeper != new.keeper:  # a destroy goes by the stored inputs
            changed.append("keeper")
        if not changed and old.disks not in (None, disks_of(new.pod)) and not self._has_succeeded(old, records):
            changed = ["pod"]
        if old.bucket != new.bucket and old.status == Status.RUNNING.value:
            self.progress.warn(f"The bucket changes, so job {old.name} is started again if it is still running.")
        if not records:
            if not changed and is_stop_noted(new.owner):
                return Change(["status"])
            is_awaited = new.wait and old.status == Status.RUNNING.value
            return Change(changed or (["wait"] if is_awaited else []))
        differences = self._compare_with_queue(new) if uses_queue else self._compare_with_bucket(records, new)
        return Change(differences or changed)

    def _compare_with_queue(self, new: JobInputs) -> list[str]:
        queue = queue_in_bucket(self.handle_of(new), new.nodes or None)
        found = compare(queue, new.declaration)
        for job in found.undeclared:
            if job.id == queue.running:
                self.progress.warn(f"This stops job {job.name}, which an earlier `pulumi up` launched.")
        if found.missing or found.undeclared:
            return ["job"]
        return ["status"] if found.present and (new.wait or queue.is_held(queue.desired)) else []

    def _has_succeeded(self, old: JobState, records: Records | None) -> bool:
        attempt = _current(records)[1] if records else None
        return (attempt.status.value if attempt else old.status) == Status.SUCCEEDED.value

    def _compare_with_bucket(self, records: Records, new: JobInputs) -> list[str]:
        desired, attempt = _current(records)
        is_alive = bool(
            attempt
            and not attempt.ending
            and attempt.nodes == new.nodes
            and desired.intent is Intent.RUN
            and time.time() - attempt.updated < records.cloud.timing.stale_record
        )
        if attempt and attempt.job.digest == new.job.digest:
            is_settled = attempt.status is Status.SUCCEEDED or (is_alive and not new.wait)
            return [] if is_settled else ["status"]
        if attempt and is_alive:
            self.progress.warn(attempt.stop_warning())
        return ["job"]

    def apply(self, state: Properties | None, inputs: Properties) -> Properties:
        new = JobInputs.load(inputs, "Job's inputs")
        current = JobState(**new.location(), name=new.job.name)
        if not (new.pod or new.awaited):
            return self.read("", current.model_dump(), inputs)
        forget_stop(new.owner)
        try:
            launch = JobLaunch(self.handle_of(new), self.root, new, current)
            if new.awaited:
                launch.leave_to_keeper(new.awaited)
            else:
                with self.connected(launch.handle, new) as pod:
                    launch.run(pod)
        except TpustackError as error:
            is_detached = isinstance(error, CancelledError) and current.status != NOT_STARTED
            words = "Stopped waiting; the job goes on. See `tpustack logs` and `tpustack stop`."
            if new.awaited:
                words = f"Stopped waiting; the keeper carries on. {KEEPER_COMMANDS}"
            raise UnfinishedError(words if is_detached else str(error), current) from None
        current.done, current.disks = new.wanted(), disks_of(new.pod)
        return current.model_dump()

    def read(self, identity: str, state: Properties, inputs: Properties) -> Properties:
        old = JobState.load(state, "Job's state")
        records = self.records(old)
        if attempt := records and _current(records)[1]:
            old.show(attempt)
        return old.model_dump()

    def delete(self, state: Properties, inputs: Properties) -> None:
        from tpustack.control.stop import withdraw_jobs

        handle = self.handle_of(TrainingInputs.load(inputs, "Job's inputs"))
        forget_stop(handle.owner)
        if not inputs.get("pod"):
            withdraw_jobs(handle, None, WITHDRAW_GRACE)
            return
        with briefly(handle).open_pod(PodInfo.load(inputs["pod"])) as pod:
            withdraw_jobs(handle, pod, WITHDRAW_GRACE)
