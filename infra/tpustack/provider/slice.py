"""Slice: the hardware. It is replaced only for a hardware key. A dead one is an update, which buys the next."""

import time
from contextlib import suppress
from dataclasses import replace

from tpustack.capacity import access
from tpustack.capacity.backend import Phase, Settings, SliceStatus
from tpustack.capacity.locate import locate, observe_last_seen
from tpustack.capacity.order import order_of
from tpustack.capacity.purchase import Buyer, unusable
from tpustack.capacity.quota import check_addresses
from tpustack.capacity.spec import SliceSpec
from tpustack.capacity.sweep import sweep
from tpustack.control import slices
from tpustack.control.follow_keeper import prove_keeper
from tpustack.control.handle import StackHandle
from tpustack.control.queue import count_jobs, queue_in_bucket
from tpustack.control.recovery import nodes_of
from tpustack.core.apis import TPU
from tpustack.core.codec import FORMAT
from tpustack.core.durations import format_duration
from tpustack.core.errors import CancelledError, SliceLostError, TpustackError
from tpustack.core.pod import PodInfo
from tpustack.core.records import Intent, Limits, Release, Teardown
from tpustack.core.workers import WorkersError
from tpustack.gcp.os_login import remove_login_key
from tpustack.provider.lifecycle import (
    Change,
    Lifecycle,
    Properties,
    UnfinishedError,
    has_unknowns,
    unknown_keys,
)
from tpustack.provider.slice_changes import changed_hardware, script_digest, settings_digest
from tpustack.provider.slice_shutdown import end_jobs, learn_workers
from tpustack.provider.slice_state import Marks, SliceInputs, SliceState
from tpustack.store.desired import change_desired
from tpustack.store.format1 import disarm_old_timers

_BRIEFLY = 10


class Slice(Lifecycle):
    def identify(self, state: Properties) -> str:
        return str(state["name"])

    def _handle(self, old: SliceState) -> StackHandle:
        return self.handle(old, "queued" if old.queued else "direct")

    def _locate(self, old: SliceState, new: SliceInputs | None = None) -> SliceStatus:
        handle = self._handle(old)
        if not new:
            return old.locate(handle.backend)
        return old.locate(replace(handle, apis=[*dict.fromkeys(old.apis + new.apis)]).backend, new.known_zones)

    def _describes(self, old: SliceState, status: SliceStatus) -> bool:
        """Whether the state is a finished record of that ready slice."""
        return old.status == "ready" and old.has_workers_of(self._handle(old).backend, status)

    def _release(self, state: SliceState) -> Release | None:
        if state.release and not self._is_reopened(state):
            return Release(state.release.reason, state.release.digest, state.release.declared)
        records = self.records(state) if state.queued else None
        return records.release() if records else None

    def _is_reopened(self, state: SliceState) -> bool:
        """Whether `submit` or `resume` has asked for a slice since the release that the state has."""
        records = self.records(state)
        desired = records.read_desired().record if records else None
        if not (records and desired and desired.has_queue) or records.release():
            return False
        return slices.is_pursued(records, desired) or not self._locate(state).lost

    def _warn_of_the_queue(self, old: SliceState, status: SliceStatus, is_kept: bool) -> None:
        records = self.records(old)
        desired = records.read_desired().record if records else None
        if not (desired and desired.has_queue):
            return
        queue = queue_in_bucket(self._handle(old), nodes_of(status))
        jobs = [job for job in queue.unfinished if job.launcher == "submit"]
        if jobs and is_kept:
            self.progress.warn(f"The queue has {count_jobs(len(jobs))}. One that runs starts again on the new TPU.")
        elif jobs:
            self.progress.warn(f"The bucket changes, so the queue, with {count_jobs(len(jobs))}, is lost.")

    def diff(self, state: Properties, inputs: Properties) -> Change:
        old = SliceState.load(state, "Slice's state")
        if inputs["owner"] != old.owner:
            return Change(["owner"], replace=True)
        if has_unknowns(inputs):
            return Change(unknown_keys(inputs))
        new = SliceInputs.load(inputs, "Slice's inputs")
        status = self._locate(old, new)
        # After the look at the slice: it writes this record before it deletes itself.
        if release := self._release(old):
            return self._diff_released(old, new, release)
        if changed := changed_hardware(old, new, status):
            self.progress.warn(f"The TPU is replaced, because these changed: {', '.join(changed)}.")
            self._warn_of_the_queue(old, status, is_kept=old.bucket == new.bucket)
            return Change(["tpu"], replace=True)
        if old.bucket != new.bucket:
            self._warn_of_the_queue(old, status, is_kept=False)
        if status.lost and old.queued and old.status not in ("unfinished", "requested", "released"):
            self.progress.warn(f"The TPU was lost: {status.detail}. A new one takes its place.")
        if old.keeper and not new.keeper and status.restores_itself and not status.lost:
            self.progress.warn(
                "This slice was requested with a keeper. With none, maintenance would leave nothing on it that applies "
                "job.ttl, job.idle or job.teardown. `pulumi up --replace '**:Slice::*'` gets one that has a timer."
            )
        if old.startup_script != script_digest(new):
            self.progress.warn("tpu.startup_script runs only at boot, so the edit applies to the next slice.")
        if not (self._describes(old, status) or self._is_awaited(old, status)) or self._is_suspended(old):
            return Change(["status"])
        if (old.keeper, old.definition) != (new.keeper, new.definition) or self._is_keeper_paused(old):
            return Change(["keeper"])
        if old.format != FORMAT:
            return Change(["format"])
        is_same = (old.settings, old.apis, old.hardware) == (settings_digest(new), new.apis, new.hardware())
        return Change([] if is_same else ["tpu", "network"])

    @staticmethod
    def _is_awaited(old: SliceState, status: SliceStatus) -> bool:
        """Whether the state is a finished record of a request that the keeper is still waiting for."""
        return old.status == "requested" and status.phase in (Phase.QUEUED, Phase.STARTING)

    def _is_keeper_paused(self, old: SliceState) -> bool:
        keeper = self._handle(old).keeper_api
        return keeper is not None and keeper.schedule_state() == "PAUSED"

    def _is_suspended(self, old: SliceState) -> bool:
        """Whether a destroy began and did not finish."""
        records = self.records(old)
        desired = records.read_desired().record if records else None
        return bool(desired and (desired.buying_suspended or desired.intent is Intent.GO))

    def _diff_released(self, old: SliceState, new: SliceInputs, release: Release) -> Change:
        if not release.covers(new.policy.digest):
            return Change(["policy"])
        self.progress.note(release.describe())
        if old.keeper != new.keeper:
            return Change(["keeper"])
        return Change([] if old.status == "released" else ["status"])

    def preview(self, state: Properties | None, inputs: Properties) -> Properties:
        if not state or has_unknowns(inputs):
            return {}
        old, new = SliceState.load(state, "Slice's state"), SliceInputs.load(inputs, "Slice's inputs")
        status = self._locate(old, new)
        if release := self._release(old):
            return state | {"status": "released", "pod": {}} if release.covers(new.policy.digest) else {}
        if status.lost and not old.queued:
            raise unusable(self.handle(new, new.tpu.create).backend, status)
        return state if self._describes(old, status) else {}

    def apply(self, state: Properties | None, inputs: Properties) -> Properties:
        new = SliceInputs.load(inputs, "Slice's inputs")
        old = SliceState.load(state, "Slice's state") if state else None
        new.apis = list(dict.fromkeys([*(old.apis if old else []), *new.apis]))
        current = SliceState(
            **new.location(),
            name=new.name,
            queued=new.tpu.create == "queued",
            zones=new.known_zones,
            hardware=new.hardware(),
            runtime=old.runtime if old else new.tpu.runtime_version,
            **(old.model_dump(include={"zone", "marks", "pod", "release", "os_login"}) if old else {}),
        )
        current.startup_script = old.startup_script if old else script_digest(new)
        handle = self.handle(new, new.tpu.create, new.private_key)
        # A failure in either leaves the state as it was, so the next `up` tries again.
        if new.keeper:
            prove_keeper(handle, new.definition)
        if old:
            slices.move_desired(self._handle(old), handle)
        buyer = slices.new_buyer(handle, order_of(new, handle.cloud, new.known_zones))
        try:
            if old and old.pod and old.bucket != new.bucket:
                self._lift_limits(old)
            is_done = self._release_if_all_is_done(handle, new, current)
            if not self._stays_released(handle, new, current):
                self._bring_up(handle, buyer, new, current, upgrading=old is not None and old.format != FORMAT)
            elif (is_done or not old) and (release := self._release(current)):  # otherwise the diff has said it
                self.progress.note(release.describe())
        except TpustackError as error:
            current.zone = buyer.purchase.zone or current.zone
            raise UnfinishedError(self._last_words(error, handle, buyer), current) from None
        return current.model_dump()

    def _lift_limits(self, old: SliceState) -> None:
        """Take the limits out of the bucket that the stack leaves. The timer that started at boot still reads it."""
        records = self.records(old)
        if not records:
            return
        try:
            if records.read_desired().record:
                change_desired(records, lambda desired: replace(desired, limits=Limits()))
            disarm_old_timers(records)
        except CancelledError:
            raise
        except TpustackError as error:
            self.progress.warn(f"The earlier job.ttl may still apply to this slice. {error}")

    def _release_if_all_is_done(self, handle: StackHandle, new: SliceInputs, current: SliceState) -> bool:
        """Record a release rather than buy a slice that job.teardown would have no job to free it after."""
        if not (new.members and handle.records) or new.policy.limits.teardown is Teardown.NEVER:
            return False
        if not (locate(handle.backend, new.name, new.known_zones).lost and slices.is_all_done(handle, new.members)):
            return False
        digest, current.release = new.policy.digest, None
        handle.records.save_release(Release("every member of job.each has succeeded", digest, digest))
        return True

    def _stays_released(self, handle: StackHandle, new: SliceInputs, current: SliceState) -> bool:
        release = self._release(current)
        if not release:
            current.release = None
            return False
        sweep(handle.backend, new.known_zones)  # in case its own deletion did not go through
        if release.covers(new.policy.digest):
            current.show_release(release)
            return True
        if handle.records:
            slices.forget_release(handle)
        current.release, current.pod = None, {}
        return False

    def _bring_up(
        self, handle: StackHandle, buyer: Buyer, new: SliceInputs, current: SliceState, upgrading: bool
    ) -> None:
        self.progress.sleep(0)  # a failed image build has called the update off
        backend, known = handle.backend, PodInfo.load(current.pod) if current.pod else None
        is_new = not known or backend.observe(known.zone, new.name).node_ids != known.node_ids
        if is_new:
            current.pod, current.startup_script, known = {}, script_digest(new), None
            if new.tpu.create != "existing":
                access.check_network(backend, new)
            if backend.buys and locate(backend, new.name, new.known_zones).lost:
                check_addresses(backend, new)
        found = locate(backend, new.name, new.known_zones)
        if new.keeper and found.phase is not Phase.READY:
            slices.drop_job_unless_declared(handle, new.policy.digest)
        nodes = known.node_ids if known else None
        slices.declare_slice(
            handle, buyer.order, new.policy.limits, new.policy.digest, nodes, new.definition, found, new.prices
        )
        handle.resume_keeper()
        current.definition = new.definition
        while True:
            # Bare hardware has no `Job` to wait in its place.
            leaves_the_wait = new.keeper and new.policy.digest
            status = slices.file_request(handle, buyer) if leaves_the_wait else slices.buy(handle, buyer)
            if not known or not status:
                handle.resume_keeper()  # it may have found nothing to do, and paused
            if not status:
                self._leave_to_keeper(handle, new, current, buyer.purchase.zone)
                return
            try:
                self._get_in(handle, status, new, current, known, upgrading)
                return
            except SliceLostError as error:
                one_round = new.tpu.queue_limit * len(buyer.order.choices)
                if not backend.buys or time.time() - buyer.purchase.started > one_round:
                    raise
                handle.refuse_if_released()
                self.progress.status(f"asking again: {error}")
                self.progress.sleep(handle.cloud.timing.poll)

    def _leave_to_keeper(self, handle: StackHandle, new: SliceInputs, current: SliceState, zone: str | None) -> None:
        status = SliceStatus(Phase.QUEUED, "")
        current.os_login = current.os_login or access.uses_os_login(handle.backend, new, status)
        current.status, current.zone, current.pod, current.settings = "requested", zone, {}, settings_digest(new)
        self.progress.status(f"{new.name} is requested in {zone}")

    def _get_in(
        self,
        handle: StackHandle,
        status: SliceStatus,
        new: SliceInputs,
        current: SliceState,
        known: PodInfo | None,
        upgrading: bool,
    ) -> None:
        """Give the ready slice our key and settings, and learn its workers."""
        from tpustack.control.roll_call import meet_workers

        backend, marks = handle.backend, current.marks
        current.zone, current.runtime = status.zone, status.runtime or current.runtime
        first = new.options[0]
        option = new.option_of(status) or first
        labels = option.labels()
        backend.apply_settings(
            status, Settings(new.key_line(handle.cloud.ssh_user), labels, new.tags(), marks.labels, marks.tags)
        )
        current.marks = Marks(labels=list(new.tpu.labels), tags=new.tpu.tags)
        os_login = access.uses_os_login(backend, new, status)
        current.os_login = current.os_login or os_login
        user = access.login_user(backend, new, os_login)
        if upgrading and known and known.node_ids == status.node_ids:
            user = known.user  # the job runs in that user's home, whoever is upgrading
        info = meet_workers(handle, lambda: access.describe_pod(backend, new, status, user), known)
        current.pod = info.dump()
        if status.waits_for_ever and handle.records:  # or it would free itself while an image is built for it
            handle.records.save_reached_nodes(info.node_ids)
        if option != first and not known:
            terms = "" if option.tpu.capacity == new.tpu.capacity else f" It is {option.tpu.capacity}."
            self.progress.note(f"The slice is a {info.accelerator} in {info.zone}, from tpu.fallback.{terms}")
        workers = "1 worker" if len(info.workers) == 1 else f"{len(info.workers)} workers"
        self.progress.status(f"{workers} ready in {info.zone}")
        current.status, current.settings = "ready", settings_digest(new)

    def _last_words(self, error: TpustackError, handle: StackHandle, buyer: Buyer) -> str:
        """Cancel a request that would wait for ever with nobody to see it granted, and say what is left."""
        order, zone = buyer.order, buyer.purchase.zone
        has_asked = zone is not None or buyer.purchase.filed or buyer.purchase.abandoned is not None
        is_withdrawn = has_asked and slices.withdraw_request(handle, order)
        if not (isinstance(error, CancelledError) and (zone or is_withdrawn)):
            return str(error)
        if is_withdrawn:
            return f"Stopped waiting. {order.name} would never expire, so it is cancelled. `pulumi up` asks again."
        text = (
            f"Stopped waiting. {order.name} is still queued, or already granted, in {zone}, and bills "
            "once granted. `pulumi up` goes on with it and `pulumi destroy` cancels it."
        )
        if slices.may_wait_for_ever(handle):
            return text
        return f"{text} Ungranted, it expires within {format_duration(order.queue_limit)}."

    def read(self, identity: str, state: Properties, inputs: Properties) -> Properties | None:
        """Adopt the slice as it is now. It is never forgotten: a dead request holds quota."""
        old = SliceState.load(state, "Slice's state")
        status = self._locate(old) if old.status in ("requested", "ready", "lost") else None
        if release := self._release(old):
            old.show_release(release)
        elif status and status.phase is Phase.READY and not self._describes(old, status):
            self._adopt(old, SliceInputs.load(inputs, "Slice's inputs"), status)
        elif status and old.pod and status.node_ids != old.pod.get("node_ids"):
            old.status = "lost"
        return old.model_dump()

    def _adopt(self, old: SliceState, spec: SliceInputs, status: SliceStatus) -> None:
        try:
            info = learn_workers(self.handle(old, spec.tpu.create, spec.private_key), old, spec, status)
        except WorkersError as error:
            self.progress.warn(f"The slice's workers cannot be reached yet, so `pulumi up` adopts it. {error}")
            old.status = "lost"
            return
        old.pod, old.status, old.zone = info.dump(), "ready", status.zone

    def delete(self, state: Properties, inputs: Properties) -> None:
        """This cannot tell a destroy from a hardware edit, so the jobs are kept."""
        old = SliceState.load(state, "Slice's state")
        handle = replace(self._handle(old), apis=[*dict.fromkeys([*old.apis, *inputs.get("apis", [])])])
        desired = slices.suspend_buying(handle)
        if desired:
            end_jobs(handle, old, inputs, desired)
        if old.queued:
            self._give_back(handle, old, inputs.get("known_zones", []))
        try:
            self._withdraw_key(handle, old, SliceSpec.load(inputs, "Slice's inputs"))
        except CancelledError:
            raise
        except TpustackError as error:
            self.progress.warn(f"The stack's SSH key could not be withdrawn. {error}")

    def _withdraw_key(self, handle: StackHandle, old: SliceState, spec: SliceSpec) -> None:
        """Take the key from the places that outlive the stack: somebody's TPU, and the OS Login profile."""
        cloud = handle.cloud.retrying_for(_BRIEFLY)
        logs_in_as_another = old.pod.get("user", cloud.ssh_user) != cloud.ssh_user
        if old.os_login or logs_in_as_another or spec.network.os_login:  # format 1 does not store the first
            remove_login_key(cloud, spec.public_key, self.progress)
        if spec.tpu.create == "existing" and old.zone:
            handle.backend.remove_key(handle.backend.observe(old.zone, old.name), spec.key_line(cloud.ssh_user))

    def _give_back(self, handle: StackHandle, old: SliceState, more_zones: list[str]) -> None:
        if old.pod and old.zone:
            # This fails if the zone was closed, which a sweep takes for empty.
            observe_last_seen(handle.backend, old.zone, old.name, old.pod.get("api", TPU))
        sweep(handle.backend, list(dict.fromkeys([*old.zones, *more_zones])))
        with suppress(TpustackError):  # a record that stays can only prevent a purchase
            if handle.records:
                handle.records.retrying_for(10).forget_release()
