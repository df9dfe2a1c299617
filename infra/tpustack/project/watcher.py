"""The loop behind `watch`: repeats the recovery pass, and hands the job to each new slice. It never runs Pulumi."""

import time
from dataclasses import replace

from tpustack.capacity.backend import Phase
from tpustack.capacity.purchase import Purchase, unusable
from tpustack.capacity.spec import order_of
from tpustack.control.agents import prepare_slice, wait_for_ssh
from tpustack.control.submit import is_relaunch
from tpustack.control.watching import Recovery, Situation, WatchRecord
from tpustack.core.errors import CancelledError, ConfigError, NewerFormatError, SliceLostError, TpustackError
from tpustack.core.policy import Action
from tpustack.core.protocol import AWAIT_JOB, SET_DESIRED, STAGE, AwaitJob, SetDesired, Stage
from tpustack.core.records import Intent, Job
from tpustack.environment.job import secret_values
from tpustack.gcp.errors import ApiError, Kind
from tpustack.project.deployment import secrets_of
from tpustack.project.session import NotUpError, Session
from tpustack.project.workspace import PulumiError

MOST_FAILED_RECOVERIES = 5


class _GiveUpError(TpustackError):
    """Nothing that `watch` could do would help."""


class Watcher:
    def __init__(self, session: Session, once: bool = False) -> None:
        """With `once`, it stops as soon as the job needs nothing of it."""
        self._session = session
        self._progress = session.progress
        self._once = once
        self._said = ""
        self._job: Job | None = None
        self._has_bought = False  # a slice that has not been given the job yet
        self._is_recovering = False
        self._recovery = self._read_state()

    def _read_state(self) -> Recovery:
        session, handle = self._session, self._session.handle
        if not handle.records:
            raise _GiveUpError("`watch` recovers from the bucket. Add `tpustack:bucket: {}` and run `pulumi up`.")
        spec = session.slice_spec()
        order = order_of(spec, handle.cloud, session.deployment.zones)
        return Recovery(handle.backend, handle.records, order, spec.policy.limits)

    def run(self) -> int:
        """Return the exit code."""
        while True:
            try:
                code = self._pass()
            except NotUpError:
                code = self._without_a_slice_in_state()
            except TpustackError as error:
                self._tolerate(error)
                code = None
            if code is not None:
                return code
            poll = self._session.handle.cloud.timing.poll
            self._progress.sleep(poll if self._is_recovering else poll * 3)

    def _say(self, text: str) -> None:
        if text != self._said:
            self._progress.note(f"{time.strftime('%F %T')} {text}")
            self._said = text

    def _without_a_slice_in_state(self) -> int | None:
        if self._session.has_stack:
            self._say("Pulumi is replacing or destroying the slice.")
            return 0 if self._once else None
        self._say("The stack was destroyed.")
        return 0

    def _tolerate(self, error: TpustackError) -> None:
        """Go on after a fault that waiting may mend. Others count, and too many in a row end the watch."""
        if isinstance(error, _GiveUpError | CancelledError | NewerFormatError | ConfigError):
            raise error
        kind = error.kind if isinstance(error, ApiError) else None
        is_transient = kind in (Kind.TRANSIENT, Kind.CAPACITY) or isinstance(error, SliceLostError | PulumiError)
        if not is_transient:
            if not self._job:
                raise error
            self._count_failure(self._job, error)
        if self._once:
            raise error
        self._say(f"{error} Trying again.")

    def _count_failure(self, job: Job, error: TpustackError) -> None:
        if not self._is_recovering:  # a look that failed is no failed recovery, and the next one may work
            return
        try:
            record = self._recovery.record(job.id)
            self._recovery.save(replace(record, failures=record.failures + 1, last_error=str(error)), record)
        except TpustackError as second:
            self._say(f"The failure could not be counted: {second}")

    def _pass(self) -> int | None:
        """Return the exit code, once there is one."""
        if not self._job:
            self._begin()
        was_recovering, self._is_recovering = self._is_recovering, False
        situation = self._recovery.look()
        if situation.decision.action is not Action.WAIT or situation.desired.buying_suspended or was_recovering:
            situation = self._look_on_fresh_state(situation)
        job, decision = situation.desired.job, situation.decision
        if job and not self._may_follow(job):
            return 1
        if decision.action in (Action.FINISH, Action.GIVE_UP):
            return self._finish(situation)
        assert job
        if decision.action in (Action.BUY, Action.START) or self._has_gone_quiet(situation):
            return self._recover(job, situation)
        self._say(decision.reason)
        if situation.attempt and not situation.attempt.ending:
            self._has_bought = self._recovery.has_filed = False
            self._recovery.save(WatchRecord(job.id), self._recovery.record(job.id))
        return 0 if self._once else None

    def _begin(self) -> None:
        """Check what a recovery will need while there is still somebody to tell."""
        desired = self._session.handle.read_desired().record
        if not (desired and (desired.job or desired.intent is Intent.GO or desired.buying_suspended)):
            raise _GiveUpError("No job has been launched yet. Run `pulumi up`, then `tpustack watch`.")
        if desired.job:
            self._secrets(desired.job)
        self._job = desired.job

    def _look_on_fresh_state(self, situation: Situation) -> Situation:
        """Read the state again before acting: the stack may have been destroyed, or given another bucket or zone."""
        before = self._session.deployment
        try:
            self._session.export()
        except (PulumiError, NotUpError):
            if situation.decision.action is Action.FINISH:  # which buys nothing, whatever the state says
                return situation
            raise
        now = self._session.deployment
        if situation.desired.intent is Intent.GO and not now.slice_inputs:
            return situation
        if (now.slice_inputs, now.zones, now.bucket) == (before.slice_inputs, before.zones, before.bucket):
            return situation
        self._recovery = self._read_state()
        return self._recovery.look()

    def _may_follow(self, job: Job) -> bool:
        """Follow a relaunch of the job that we watch. Another job's success would not be this one's."""
        earlier = self._job
        if earlier and earlier.id != job.id:
            if not (is_relaunch(earlier, job.name, job.submitter) or earlier.digest == job.digest):
                self._say(f"Job {earlier.name} was replaced by job {job.name}, which {job.submitter} launched.")
                return False
            self._secrets(job)
        self._job = job
        return True

    def _finish(self, situation: Situation) -> int | None:
        job = self._job
        if job and situation.desired.intent is not Intent.RUN and self._bought_for_nothing(job, situation):
            self._is_recovering = True
            self._say("The job is no longer wanted, so the slice that was requested for it is given back.")
            if not self._recovery.cancel_purchase():
                return None
        self._say(situation.decision.reason)
        return 1 if situation.decision.action is Action.GIVE_UP else 0

    def _bought_for_nothing(self, job: Job, situation: Situation) -> bool:
        attempt, status = situation.attempt, situation.slice
        if status.phase is Phase.ABSENT or (attempt and attempt.nodes == status.node_ids):
            return False
        return self._has_bought or self._recovery.record(job.id).purchase.filed

    def _has_gone_quiet(self, situation: Situation) -> bool:
        """Whether worker 0 has stopped refreshing a live attempt. That only makes us log in and look."""
        attempt, timing = situation.attempt, self._session.handle.cloud.timing
        if not attempt or situation.slice.phase is not Phase.READY or situation.desired.buying_suspended:
            return False
        allowed = timing.stale_record + (timing.provisional if attempt.ending else 0)
        return time.time() - attempt.updated > allowed

    def _recover(self, job: Job, situation: Situation) -> int | None:
        record, backend = self._recovery.record(job.id), self._session.handle.backend
        if record.failures >= MOST_FAILED_RECOVERIES:
            bills = "" if situation.slice.lost else " The slice still exists, and bills."
            raise _GiveUpError(
                f"{record.failures} recoveries in a row have failed.{bills} Mend the cause, then run `pulumi up`. "
                f"The last error was: {record.last_error}"
            )
        if situation.slice.lost and not backend.buys:
            raise _GiveUpError(str(unusable(backend, situation.slice)))
        if not self._recovery.is_declared(situation.desired):
            self._say("Pulumi is replacing the slice.")
            return 0 if self._once else None
        self._is_recovering = True
        self._say(situation.decision.reason)
        if situation.slice.phase is Phase.READY:
            self._hand_over(job, situation)
            self._recovery.save(replace(record, purchase=Purchase()), record)
            return 0 if self._once else None
        try:
            self._recovery.buy(job.id)
        finally:
            self._has_bought = self._has_bought or self._recovery.has_filed
        return None

    def _secrets(self, job: Job) -> dict[str, str]:
        """Return the job's secrets. Its spec is in the bucket, so only the names that Pulumi's state lists count."""
        records, declared = self._session.handle.records, secrets_of(self._session.resources)
        assert records
        names = records.spec(job.id).secrets
        if undeclared := [name for name in names if name not in declared.names]:
            raise _GiveUpError(
                f"Job {job.name} needs the secret {', '.join(undeclared)}, which the last `pulumi up` did not declare, "
                "so `watch` cannot supply it. Run `pulumi up`."
            )
        return secret_values(names, declared.values)

    def _hand_over(self, job: Job, situation: Situation) -> None:
        """Give the slice its agents and the job's secrets. Worker 0 takes the rest from the bucket."""
        session, attempt = self._session, situation.attempt
        secrets, handle = self._secrets(job), session.handle
        is_new = not attempt or attempt.nodes != situation.slice.node_ids
        with handle.open_pod(session.adopt(situation.slice, log_in=True)) as pod:
            if is_new:
                wait_for_ssh(pod)
            pod.reconnect_timeout = pod.timing.ssh
            prepare_slice(handle, pod, session.slice_spec().policy.limits, declare=False)
            desired = self._recovery.look().desired  # all that took a while, and a stop may have come since
            if desired.intent is not Intent.RUN or desired.job != job:
                return
            pod.ask(SET_DESIRED, SetDesired(desired))
            pod.ask(STAGE, Stage(job, None, secrets))
            after = attempt.sequence if attempt and attempt.ending else 0
            state = pod.ask(AWAIT_JOB, AwaitJob(job.id, after))
        self._has_bought = self._recovery.has_filed = False
        for notice in state.notices:
            self._say(notice.text)
        if state.attempt:
            self._say(state.attempt.describe())
