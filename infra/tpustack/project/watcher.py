"""The loop behind `watch`: repeats the recovery pass, and hands the job to each new slice.

Of Pulumi it needs only `stack export`, so it takes no lock and changes no state.
"""

import threading
import time

from tpustack.capacity.backend import Phase, SliceStatus
from tpustack.capacity.locate import has_new_disks
from tpustack.capacity.order import order_of
from tpustack.capacity.purchase import unusable
from tpustack.capacity.sweep import sweep
from tpustack.config.stack import NotifyConfig
from tpustack.control.agents import prepare_slice
from tpustack.control.launch import is_relaunch
from tpustack.control.messages import messages_of, send_messages
from tpustack.control.notify import webhook_of
from tpustack.control.output import OutputInUseError, keep_output
from tpustack.control.recovery import Recovery, Situation, WatchRecord, undeclared_secrets, waiting_may_mend
from tpustack.control.slices import withdraw_request
from tpustack.core import events
from tpustack.core.errors import CancelledError, ConfigError, NewerFormatError, TpustackError
from tpustack.core.pod import PodInfo
from tpustack.core.policy import Action
from tpustack.core.protocol import AWAIT_JOB, SET_DESIRED, STAGE, TAKE_UP_QUEUE, AwaitJob, Secrets, SetDesired, Stage
from tpustack.core.records import Intent, Job, Status
from tpustack.core.threads import spawn
from tpustack.core.webhook import Message, Webhook
from tpustack.environment.job import secret_values
from tpustack.project.deployment import inputs_of, outputs_of, secrets_of
from tpustack.project.keeper_watch import watch_as_keeper
from tpustack.project.session import NotUpError, Session
from tpustack.project.workspace import TWIN_SUFFIX, PulumiError

_SENDING_WAIT = 30
_DESTROYED = "The stack was destroyed."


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
        self._checked: Job | None = None  # whose secrets are at hand
        self._has_bought = False  # a slice that has not been given the job yet
        self._is_recovering = False
        self._served: PodInfo | None = None  # the workers that we last gave the job to
        self._was_wiped = False  # whether their disks are gone since
        self._last_seen: SliceStatus | None = None
        self._sent: set[str] = set()
        self._sending: list[threading.Thread] = []
        self._use_state()

    def _use_state(self) -> None:
        session, handle = self._session, self._session.handle
        if not handle.records:
            raise _GiveUpError("`watch` recovers from the bucket. Add `tpustack:bucket: {}` and run `pulumi up`.")
        spec = session.slice_spec()
        order = order_of(spec, handle.cloud, session.deployment.zones)
        self._recovery = Recovery(handle.backend, handle.records, order, spec.policy.limits, session.deployment.pod)
        self._declared = session.deployment

    def _read_state(self) -> bool:
        """Read Pulumi's state again. Returns whether it declares another slice, bucket or zone than it did."""
        self._session.export()
        before, now = self._declared, self._session.deployment
        if (now.slice_inputs, now.zones, now.bucket) == (before.slice_inputs, before.zones, before.bucket):
            return False
        self._use_state()
        return True

    def run(self) -> int:
        """Return the exit code."""
        try:
            return self._repeat_passes()
        finally:
            for thread in self._sending:
                thread.join(_SENDING_WAIT)
            if self._has_bought and withdraw_request(self._session.handle, self._recovery.order):
                self._progress.note("The request for a new slice would never expire, so it is cancelled.")
            elif self._has_bought:
                self._progress.warn(
                    "A slice was requested for the job, and bills once it is granted. "
                    "`tpustack status` shows it, and `pulumi destroy` frees it."
                )
            elif (last := self._last_seen) and last.phase is Phase.DEAD and last.bills_when_dead:
                self._progress.warn(f"Any disks and VMs that are left of {last.name} bill until `pulumi destroy`.")

    def _repeat_passes(self) -> int:
        while True:
            if self._session.deployment.keeper:  # from the start, or since an update
                self._has_bought, self._last_seen = False, None
                return watch_as_keeper(self._session, self._once, self._say)
            try:
                code = self._pass()
            except TpustackError as error:
                if self._has_rehearsal_ended():
                    self._has_bought, self._last_seen = False, None
                    self._say(_DESTROYED)
                    return 0
                self._tolerate(error)
                code = None
            if code is not None:
                return code
            poll = self._session.handle.cloud.timing.poll
            self._progress.sleep(poll if self._is_recovering else poll * 3)

    def _has_rehearsal_ended(self) -> bool:
        """Whether this is a rehearsal whose cloud has gone. Unlike that of a local stack, it never comes back."""
        has_ended = self._session.handle.cloud.has_ended
        return self._session.workspace.stack.endswith(TWIN_SUFFIX) and has_ended is not None and has_ended()

    def _say(self, text: str) -> None:
        if text != self._said:
            self._progress.note(f"{time.strftime('%F %T')} {text}")
            self._said = text

    def _without_a_slice_in_state(self) -> int | None:
        if self._session.has_stack:
            self._say("Pulumi is replacing or destroying the slice.")
            return 0 if self._once else None
        if self._has_bought:  # by a call so slow that the destroy did not wait for it
            sweep(self._session.handle.backend, self._recovery.order.known_zones)
            self._has_bought = False
        self._say(_DESTROYED)
        return 0

    def _tolerate(self, error: TpustackError) -> None:
        """Go on after a fault that waiting may mend. Others count, and too many in a row end the watch."""
        if isinstance(error, _GiveUpError | OutputInUseError | CancelledError | NewerFormatError | ConfigError):
            raise error
        if not (waiting_may_mend(error) or isinstance(error, PulumiError)):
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
            self._recovery.count_failure(job.id, str(error))
        except TpustackError as second:
            self._say(f"The failure could not be counted: {second}")

    def _pass(self) -> int | None:
        """Return the exit code, once there is one."""
        if not self._job:
            self._begin()
        was_recovering, self._is_recovering = self._is_recovering, False
        try:
            situation = self._recovery.look()
            self._was_wiped = self._has_new_disks(situation.slice)
            if was_recovering or not self._is_under_way(situation):
                situation = self._look_on_fresh_state(situation)
            self._last_seen = situation.slice
            return self._act(situation)
        except NotUpError:
            self._last_seen = None
            return self._without_a_slice_in_state()

    def _has_new_disks(self, status: SliceStatus) -> bool:
        pods = [pod for pod in (self._served, self._session.deployment.pod) if pod and pod.node_ids == status.node_ids]
        if status.phase is not Phase.READY or not pods:
            return False
        return has_new_disks(self._session.handle.backend, status, pods[0])

    def _is_under_way(self, situation: Situation) -> bool:
        """Whether the job that we know simply runs on, so that there is no need to read the state."""
        attempt, desired = situation.attempt, situation.desired
        if situation.decision.action is not Action.WAIT or desired.buying_suspended or situation.job != self._job:
            return False
        return attempt is not None and not attempt.ending and not self._has_gone_quiet(situation)

    def _act(self, situation: Situation) -> int | None:
        job, decision = situation.job, situation.decision
        if job and self._job and not (situation.desired.has_queue or self._is_same_work(self._job, job)):
            return self._give_way(self._job, job)
        if job and job != self._job:
            # Whoever launched it has taken the slice over, unless it is only the next in the queue.
            self._job, self._has_bought = job, self._has_bought and job.queued
        if situation.slice.lost and not situation.desired.buying_suspended:
            self._send(messages_of(situation, gave_up=decision.action is Action.GIVE_UP and not situation.release))
        if decision.action in (Action.FINISH, Action.GIVE_UP):
            return self._finish(situation)
        assert job
        if job != self._checked:  # now, while there is still somebody to tell
            self._secrets(job)
            self._checked = job
        if decision.action in (Action.BUY, Action.START) or self._has_gone_quiet(situation):
            return self._recover(job, situation)
        if situation.slice.in_maintenance:
            self._say(f"Waiting: {situation.slice.detail}. The job resumes after it.")
            return 0 if self._once else None
        self._say(decision.reason)
        if situation.attempt and not situation.attempt.ending:
            self._has_bought = False
            self._recovery.save(WatchRecord(job.id), self._recovery.record(job.id))
        return 0 if self._once else None

    def _begin(self) -> None:
        desired = self._session.handle.read_desired().record
        if not (
            desired and (desired.job or desired.cancelled or desired.intent is Intent.GO or desired.buying_suspended)
        ):
            raise _GiveUpError("No job has been launched yet. Run `pulumi up`, then `tpustack watch`.")
        self._job = desired.job

    def _look_on_fresh_state(self, situation: Situation) -> Situation:
        """Read the state again before acting: the stack may have been destroyed, or given another bucket or zone."""
        try:
            has_changed = self._read_state()
        except (PulumiError, NotUpError):
            has_succeeded = situation.attempt is not None and situation.attempt.status is Status.SUCCEEDED
            is_called_off = situation.desired.intent is not Intent.RUN and not self._has_bought
            if has_succeeded or is_called_off:  # nothing is bought, whatever the state says
                return situation
            raise
        if has_changed:
            situation = self._recovery.look()
        if not situation.has_record and situation.slice.phase is Phase.READY:
            situation = self._await_record()
        if not situation.has_record:
            raise _GiveUpError("The bucket no longer says what should run. Run `pulumi up`, then `tpustack watch`.")
        return self._recovery.store_loss(situation)

    def _await_record(self) -> Situation:
        """Give worker 0 time to put back a desired record that was deleted, as by a lifecycle rule."""
        handle = self._session.handle
        assert handle.records
        for _ in self._progress.polls(handle.cloud.timing.poll, handle.cloud.timing.stale_record):
            if handle.records.read_desired().record:
                break
        return self._recovery.look()

    @staticmethod
    def _is_same_work(earlier: Job, job: Job) -> bool:
        return earlier.queued or earlier.digest == job.digest or is_relaunch(earlier, job.name, job.submitter)

    def _give_way(self, earlier: Job, job: Job) -> int:
        """End the watch of a job that another has followed. The other's success would not be this one's."""
        records = self._session.handle.records
        assert records
        last = records.latest_attempt(earlier.id)
        if last and last.status is Status.SUCCEEDED:
            self._say(f"{last.describe()} Job {job.name}, which {job.submitter} launched since, is not watched.")
            return 0
        self._say(f"Job {earlier.name} was replaced by job {job.name}, which {job.submitter} launched.")
        return 1

    def _finish(self, situation: Situation) -> int | None:
        job, desired = self._job, situation.desired
        has_no_job = situation.decision.action is Action.FINISH and desired.is_between_jobs
        if has_no_job and outputs_of(self._session.resources, "Job"):
            self._say("Pulumi is replacing or removing the job.")
            return 0 if self._once else None
        is_called_off = desired.intent is not Intent.RUN or (job is not None and job.id in desired.cancelled)
        if job and is_called_off and self._bought_for_nothing(job, situation):
            self._is_recovering = True
            self._say("The job is no longer wanted, so the slice that was requested for it is given back.")
            if not self._recovery.cancel_purchase():
                return None
        if is_called_off:
            self._has_bought = False
        self._say(situation.decision.reason)
        return 1 if situation.decision.action is Action.GIVE_UP or situation.has_failed_jobs else 0

    def _bought_for_nothing(self, job: Job, situation: Situation) -> bool:
        status = situation.slice
        if status.phase is Phase.ABSENT or any(each.nodes == status.node_ids for each in situation.attempts):
            return False
        in_state = self._session.deployment.pod
        if in_state and in_state.node_ids == status.node_ids:  # Pulumi has adopted it, so it is a person's to free
            return False
        return self._has_bought or self._recovery.record(job.id).purchase.filed

    def _has_gone_quiet(self, situation: Situation) -> bool:
        """Whether worker 0 has stopped refreshing a live attempt. That only makes us log in and look."""
        attempt, timing = situation.attempt, self._session.handle.cloud.timing
        if not attempt or situation.slice.phase is not Phase.READY or situation.desired.buying_suspended:
            return False
        allowed = timing.stale_record + (timing.provisional if attempt.ending else 0)
        return self._was_wiped or time.time() - attempt.updated > allowed

    def _recover(self, job: Job, situation: Situation) -> int | None:
        record, backend = self._recovery.record(job.id), self._session.handle.backend
        if reason := record.too_many_failures(situation):
            self._send([events.gave_up(job, reason)])
            raise _GiveUpError(reason)
        if situation.slice.lost and not backend.buys:
            raise _GiveUpError(str(unusable(backend, situation.slice)))
        if not self._recovery.is_declared(situation.desired):
            self._say("Pulumi is replacing the slice.")
            return 0 if self._once else None
        # Both before anything is bought for a job that could not start.
        self._secrets(job)
        if not situation.attempt or situation.attempt.nodes != situation.slice.node_ids:
            assert self._session.handle.records
            keep_output(backend, self._session.handle.records, job.name, situation.slice)
        self._is_recovering = True
        self._say("The TPU came back with empty disks." if self._was_wiped else situation.decision.reason)
        if situation.slice.phase is Phase.READY:
            if not self._hand_over(job, situation):
                return None
            self._has_bought = False
            self._recovery.save(WatchRecord(job.id), record)
            return 0 if self._once else None
        self._recovery.buy(job.id, self._note_purchase)
        return None

    def _note_purchase(self) -> None:
        self._has_bought = True

    def _secrets(self, job: Job) -> dict[str, str]:
        """Return the job's secrets. Its spec is in the bucket, so only the names that Pulumi's state lists count."""
        records, declared = self._session.handle.records, secrets_of(self._session.resources)
        assert records
        if problem := undeclared_secrets(records, job, declared.names):
            raise _GiveUpError(problem)
        self._webhook()
        return secret_values(records.spec(job.id).secrets, declared.values)

    def _webhook(self) -> Webhook | None:
        inputs = inputs_of(self._session.resources, "Setup")
        notify = NotifyConfig.model_validate(inputs["notify"]) if "notify" in inputs else None
        return webhook_of(notify, inputs.get("webhook_url"))

    def _send(self, messages: list[Message]) -> None:
        """Send messages in the background, so that a dead webhook does not hold a recovery up."""
        records, webhook = self._session.handle.records, self._webhook()
        fresh = [message for message in messages if message.key not in self._sent]
        if records and webhook and fresh:
            self._sent.update(message.key for message in fresh)
            self._sending.append(spawn(lambda: send_messages(records, lambda: webhook, fresh)))

    def _hand_over(self, job: Job, situation: Situation) -> bool:
        """Give the slice its agents and the job's secrets. Worker 0 takes the rest from the bucket.

        Returns False if the stack was changed meanwhile, and the job was not handed over.
        """
        session, attempt = self._session, situation.attempt
        secrets, handle = self._secrets(job), session.handle
        is_new = not attempt or attempt.nodes != situation.slice.node_ids
        info = session.meet(situation.slice)
        if is_new and self._read_state():  # or the agents would get the settings that an update has just replaced
            return False
        with handle.open_pod(info) as pod:
            pod.reconnect_timeout = pod.timing.ssh
            prepare_slice(handle, pod, session.slice_spec().policy.limits, declare=False, webhook=self._webhook())
            now = self._recovery.look()  # all that took a while, and a stop may have come since
            if now.desired.intent is not Intent.RUN or now.desired.buying_suspended or now.job != job:
                return False
            pod.ask(SET_DESIRED, SetDesired(now.desired))
            if now.desired.has_queue:
                declared = secrets_of(session.resources)
                pod.ask(TAKE_UP_QUEUE, Secrets(secret_values(declared.names, declared.values)))
            pod.ask(STAGE, Stage(job, None, secrets))
            after = attempt.sequence if attempt and attempt.ending else 0
            state = pod.ask(AWAIT_JOB, AwaitJob(job.id, after))
        self._served, self._was_wiped = info, False
        for notice in state.notices:
            self._say(notice.text)
        if state.attempt:
            self._say(state.attempt.describe())
        return True
