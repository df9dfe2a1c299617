"""One pass of a keeper: the steps of recovery, for a slice that restores itself and cannot delete itself.

Cloud Run runs this on a schedule, and `watch` runs it too. Each step is taken under the lease, so passes may overlap.
This module and all that it imports are standard library.
"""

import time
from dataclasses import dataclass, replace

from tpustack.capacity.backend import Phase, SliceStatus
from tpustack.capacity.backends import open_backend
from tpustack.capacity.locate import locate
from tpustack.capacity.purchase import Purchase
from tpustack.control.keeper_config import KeeperConfig
from tpustack.control.keeper_counts import apply_own_counts, give_up_on_all, remember_giving_up
from tpustack.control.keeper_journal import Journal
from tpustack.control.messages import messages_of
from tpustack.control.output import OutputInUseError, keep_output
from tpustack.control.recovery import Recovery, Situation, undeclared_secrets, waiting_may_mend
from tpustack.core import events, keeper_policy
from tpustack.core.codec import DamagedRecordError
from tpustack.core.digests import digest_of
from tpustack.core.errors import CancelledError, NewerFormatError, TpustackError
from tpustack.core.keeper_policy import LiveSlice
from tpustack.core.policy import TTL_REASON, Action, Decision
from tpustack.core.progress import Progress
from tpustack.core.records import Desired, Intent, Job, Release
from tpustack.core.threads import spawn
from tpustack.gcp.context import Cloud
from tpustack.gcp.errors import ApiError, Kind
from tpustack.gcp.keeper import KeeperApi
from tpustack.store.records import Records

_ENDED = (Action.FINISH, Action.GIVE_UP)


@dataclass(frozen=True)
class Step:
    """What a step found, or did."""

    text: str
    is_urgent: bool = False  # the next step should not wait for the next pass
    is_at_rest: bool = False  # there is no slice, and none is wanted
    awaits_up: bool = False
    situation: Situation | None = None
    error: TpustackError | None = None


class Keeper:
    def __init__(self, cloud: Cloud, config: KeeperConfig, definition: str, progress: Progress, in_cloud: bool) -> None:
        """`definition` is the digest of this code and config, which the desired record must name for a purchase."""
        access = config.access
        assert access.keeper
        self._config = config
        self._definition = definition
        self._progress = progress
        self._timing = cloud.timing
        self._backend = open_backend("queued", cloud, access.owner, progress, config.apis)
        self._records = Records(cloud, access.bucket, access.stack, access.owner, progress, access.keeper.bucket)
        self._recovery = Recovery(self._backend, self._records, config.order, config.limits, None)
        self._api = KeeperApi(cloud, access.keeper, progress)
        self._journal = Journal(self._records, self._api, config, definition if in_cloud else None)

    def run_pass(self) -> Step:
        """Take steps until the next is not urgent, send the messages, and set the schedule. Returns the last step."""
        step, sending = Step(""), None
        for _ in self._progress.polls(self._timing.poll, self._timing.keeper_pass):
            step = self._step()
            self._progress.status(step.text)
            if not step.is_urgent:
                break
            if not (sending and sending.is_alive()):  # beside the steps, so that a dead webhook holds none up
                sending = spawn(self._journal.send_messages)
        if sending:
            sending.join()
        is_all_sent = self._journal.send_messages()
        self._set_schedule(replace(step, is_at_rest=step.is_at_rest and is_all_sent))
        return step

    def _set_schedule(self, step: Step) -> None:
        if not step.is_at_rest:
            self._api.resume()
            return
        self._api.pause()
        # A command may have brought work since the step, and found the schedule still on.
        seen = step.situation.desired if step.situation and step.situation.has_record else None
        is_still_at_rest = False
        try:
            is_still_at_rest = self._records.read_desired().record == seen and self._locate().phase is Phase.ABSENT
        finally:
            if not is_still_at_rest:
                self._api.resume()

    def _locate(self) -> SliceStatus:
        return locate(self._backend, self._config.order.name, self._config.order.known_zones)

    def _step(self) -> Step:
        with self._recovery.lease.take() as held:
            if not held:
                return Step("Another process is taking a step.", is_urgent=True)
            recovery, record = self._recovery, self._journal.load()
            recovery.last_zone, recovery.last_api, recovery.last_nodes = (
                record.zone or None,
                record.api,
                record.node_ids,
            )
            try:
                step = self._enforce_ttl() or self._act(self._look())
            except CancelledError:
                raise
            except TpustackError as error:
                step = Step(str(error), error=error)
            self._journal.save(step.text, step.error, step.awaits_up, recovery)
            return step

    def _enforce_ttl(self) -> Step | None:
        """Free a slice that has outstayed job.ttl. This comes before all that a job could have written."""
        ttl = self._config.limits.ttl
        status = self._locate() if ttl is not None else None
        # The workers go first, since they end the job gently.
        if ttl is None or not status or not status.nodes:
            return None
        if time.time() - status.nodes[0].created <= ttl + self._timing.backstop:
            return None
        desired = self._records.read_desired().record or Desired()
        give_up_on_all(self._recovery, desired.jobs, f"The slice was released ({TTL_REASON}) and is not bought again.")
        return self._release(desired, status, TTL_REASON)

    def _look(self) -> Situation:
        try:
            situation = self._recovery.look()
        except (DamagedRecordError, NewerFormatError) as error:
            # A live worker 0 writes its records again. With no slice nothing will, and the schedule would never pause.
            desired, status = self._records.read_desired().record, self._locate()
            if not (desired and status.lost):
                raise
            return Situation(desired, desired.job, None, status, Decision(Action.GIVE_UP, str(error)))
        return self._recovery.store_loss(situation) if self._is_declared(situation) else situation

    def _is_declared(self, situation: Situation) -> bool:
        return situation.desired.keeper == self._definition and not situation.desired.buying_suspended

    def _act(self, situation: Situation) -> Step:
        desired, status = situation.desired, situation.slice
        if situation.job and self._is_declared(situation):
            situation = apply_own_counts(self._recovery, self._config.limits, situation.job, situation)
        if not desired.buying_suspended:
            has_given_up = situation.decision.action is Action.GIVE_UP and not situation.release
            self._journal.say(messages_of(situation, has_given_up, self._journal.in_charge_since()))
        if situation.release and status.phase is not Phase.ABSENT:
            step = self._delete(status, situation.release.reason)
        elif not (self._is_declared(situation) or (situation.has_record and desired.intent is Intent.GO)):
            step = self._while_pulumi_works(situation)
        else:
            step = self._without_a_slice(situation) if status.lost else self._with_a_slice(situation)
        return replace(step, situation=situation)

    def _while_pulumi_works(self, situation: Situation) -> Step:
        desired, status = situation.desired, situation.slice
        if status.phase is Phase.DEAD or self._has_outwaited(status):
            self._recovery.delete()
        elif desired.intent is Intent.HOLD and not status.lost:
            facts = (situation.attempt, situation.decision.action, self._describe(situation), self._timing)
            if reason := keeper_policy.unwanted_reason(desired, *facts):
                return self._delete(status, reason)
        # This may be the last pass of an old definition, which must not pause the schedule of the new one.
        has_no_work = desired.buying_suspended or situation.decision.action in _ENDED
        text = "Pulumi is changing the stack, so nothing is bought. If it has ended, run `pulumi up`."
        is_at_rest = has_no_work and status.phase is Phase.ABSENT
        return Step(text, is_at_rest=is_at_rest, awaits_up=not is_at_rest)

    def _without_a_slice(self, situation: Situation) -> Step:
        job, decision = situation.job, situation.decision
        if job and decision.action is Action.BUY:
            return self._buy(job, situation)
        if not self._recovery.delete():  # a dead request holds quota
            return Step(f"{decision.reason} Deleting what is left of the slice.", is_urgent=True)
        return Step(decision.reason, is_at_rest=decision.action in _ENDED)

    def _with_a_slice(self, situation: Situation) -> Step:
        desired, status, decision = situation.desired, situation.slice, situation.decision
        job, live = situation.job, self._describe(situation)
        limits = replace(self._config.limits, teardown=desired.limits.teardown)  # `submit` may have set it
        facts = (situation.attempt, decision.action, live, self._timing)
        if reason := keeper_policy.unwanted_reason(desired, *facts):
            if job and decision.action is Action.GIVE_UP:  # or the loss of the slice could pass for a preemption
                remember_giving_up(self._recovery, job, decision.reason)
            return self._delete(status, reason)
        if job and (reason := keeper_policy.broken_reason(desired, *facts)):
            step = self._delete(status, f"it is of no use to the job. {reason.rstrip('.')}")
            self._recovery.count_failure(job.id, reason)
            return step
        if reason := keeper_policy.silent_release_reason(desired, limits, *facts, situation.results.has_failures):
            return self._release(desired, status, reason)
        if job and decision.action is Action.BUY:
            return self._buy(job, situation)
        if self._has_outwaited(status):
            return self._delete(status, "it was not granted within tpu.queue_limit, and no job waits for it")
        if not self._recovery.delete_strays(status):
            return Step("Deleting a second request.", is_urgent=True)
        if status.phase is not Phase.READY:
            return Step(f"Waiting in {status.zone}: {status.detail}.")
        if job and decision.action is Action.START:
            self._keep_output(job, situation)
            return Step(f"{decision.reason} The slice is setting itself up.")
        return Step(decision.reason)

    def _has_outwaited(self, status: SliceStatus) -> bool:
        return status.has_outwaited(self._config.order.queue_limit, time.time())

    def _describe(self, situation: Situation) -> LiveSlice:
        status, attempt, age = situation.slice, situation.attempt, time.time() - situation.slice.created
        has_run = any(each.started and each.nodes == status.node_ids for each in situation.attempts)
        if status.phase is not Phase.READY:
            return LiveSlice(status.node_ids, age, self._journal.silence(None), None, has_run)
        sign = digest_of(status.node_ids, self._records.slice_record_version(), attempt.updated if attempt else 0)
        return LiveSlice(status.node_ids, age, self._journal.silence(sign), self._failure_of(situation), has_run)

    def _failure_of(self, situation: Situation) -> str | None:
        """Return why the slice could not restore itself, unless worker 0 has been at work on the job since."""
        try:
            failure = self._records.restore_failure(situation.slice.node_ids)
        except (DamagedRecordError, NewerFormatError):  # then silence decides
            return None
        last_heard = situation.attempt.updated if situation.attempt and situation.has_attempt_here else 0
        return failure.error if failure and failure.time > last_heard + 3 * self._timing.heartbeat else None

    def _keep_output(self, job: Job, situation: Situation) -> None:
        try:
            keep_output(self._backend, self._records, job.name, situation.slice)
        except OutputInUseError as error:
            remember_giving_up(self._recovery, job, str(error))
            raise

    def _buy(self, job: Job, situation: Situation) -> Step:
        try:
            # Both before anything is bought for a job that could not start.
            if problem := undeclared_secrets(self._records, job, self._config.secrets):
                remember_giving_up(self._recovery, job, problem)
                return Step(problem, is_urgent=True)
            self._keep_output(job, situation)
            self._recovery.buy(job.id, lambda: None)
        except CancelledError:
            raise
        except TpustackError as error:
            if isinstance(error, ApiError) and error.kind is Kind.CAPACITY:
                return Step(f"{error.kind.value[0]}: {error.words}. Asking again.", is_urgent=True)
            if not (waiting_may_mend(error) or self._journal.may_be_a_new_grant(error)):
                self._recovery.count_failure(job.id, str(error))
            raise
        return self._after_buying(situation, self._recovery.record(job.id).purchase)

    def _after_buying(self, situation: Situation, purchase: Purchase) -> Step:
        reason, status, now = situation.decision.reason, situation.slice, time.time()
        if purchase.not_before > now and not purchase.zone:
            shortages = "; ".join(f"{label}: {words}" for label, words in purchase.shortages.items())
            return Step(f"{reason} No zone has capacity, so the next pass asks again. {shortages}")
        if not purchase.zone:
            return Step(f"{reason} Making way for a new request.", is_urgent=True)
        # A refusal often comes a little after the call, and then the next zone is asked at once.
        may_be_refused = purchase.ticket is not None and now - purchase.since < self._timing.keeper_pass
        return Step(f"{reason} Waiting for a slice in {purchase.zone}.", is_urgent=status.lost or may_be_refused)

    def _release(self, desired: Desired, status: SliceStatus, reason: str) -> Step:
        try:
            digest = desired.job.digest if desired.job else desired.declared
            self._records.retrying_for(10).save_release(Release(reason, digest, desired.declared))
        except ApiError as error:  # the bill stops all the same
            self._progress.warn(f"The release could not be recorded: {error}")
        return self._delete(status, reason)

    def _delete(self, status: SliceStatus, reason: str) -> Step:
        self._recovery.delete()
        if status.nodes:
            self._journal.say([events.released(status.node_ids, reason)])
        return Step(f"Deleting the slice: {reason}.", is_urgent=True)
