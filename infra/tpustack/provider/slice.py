"""Slice: the hardware. It is replaced only for a hardware key, or because it is dead."""

from contextlib import suppress
from typing import Literal

from tpustack.capacity import access
from tpustack.capacity.acquire import Acquisition, lost_node_error
from tpustack.capacity.health import Health, examine, examine_pod
from tpustack.capacity.spec import SliceSpec
from tpustack.capacity.sweep import sweep
from tpustack.config.fields import format_duration
from tpustack.core.errors import CancelledError, TpustackError
from tpustack.core.files import digest_of
from tpustack.core.pod import PodInfo
from tpustack.gcp.tpu import TpuApi
from tpustack.provider.lifecycle import Change, Lifecycle, Place, Properties, UnfinishedError, has_unknowns
from tpustack.store.records import Release


class SliceInputs(Place, SliceSpec):
    known_zones: list[str]
    private_key: str


class SliceState(Place):
    status: Literal["unfinished", "ready", "lost", "released"] = "unfinished"
    name: str
    queued: bool
    zones: list[str]  # where a request of this owner may be
    zone: str | None = None
    hardware: dict[str, str]
    runtime: str
    marks: access.Marks = access.Marks()
    settings: str = ""
    startup_script: str | None = None  # a digest
    pod: Properties = {}
    release: Release | None = None


def _settings(new: SliceInputs) -> str:
    """What can change on a live slice."""
    return digest_of(
        new.tpu.labels, new.tpu.tags, new.network.access, new.network.os_login, new.impersonate, new.bucket
    )


def _script_digest(new: SliceInputs) -> str | None:
    return new.tpu.startup_script and digest_of(new.tpu.startup_script)


class Slice(Lifecycle):
    def identify(self, state: Properties) -> str:
        return str(state["name"])

    def diff(self, state: Properties, inputs: Properties) -> Change:
        old = SliceState.load(state, "Slice's state")
        if inputs["owner"] != old.owner:
            return Change(["owner"], replace=True)
        if has_unknowns(inputs):
            return Change([key for key, value in inputs.items() if has_unknowns(value)])
        new = SliceInputs.load(inputs, "Slice's inputs")
        health = self._examine(old)
        # After the look at the slice: it writes this record before it deletes itself.
        if release := self._release(old):
            return self._diff_released(old, new, release)
        if changed := self._changed_hardware(old, new):
            self.progress.warn(f"The TPU is replaced, because these changed: {', '.join(changed)}.")
            return Change(["tpu"], replace=True)
        if health and health.lost and old.queued and old.status != "unfinished":
            self.progress.warn(f"The TPU was lost: {health.detail}. A new one takes its place.")
            return Change(["status"], replace=True)
        if old.startup_script != _script_digest(new):
            self.progress.warn("tpu.startup_script runs only at boot, so the edit applies to the next slice.")
        if not self._is_current(old, health):
            return Change(["status"])
        return Change(["tpu", "network"] if old.settings != _settings(new) else [])

    def _examine(self, old: SliceState) -> Health | None:
        api = TpuApi(self.cloud(old), self.progress)
        return examine(api, old.zone, old.name, old.queued) if old.zone else None

    def _release(self, old: SliceState) -> Release | None:
        records = self.records(old) if old.queued else None
        return old.release or (records.release() if records else None)

    def _diff_released(self, old: SliceState, new: SliceInputs, release: Release) -> Change:
        if not release.covers(new.policy.digest):
            return Change(["policy"], replace=True)
        self.progress.note(release.describe())
        return Change([] if old.status == "released" else ["status"])

    def _changed_hardware(self, old: SliceState, new: SliceInputs) -> list[str]:
        wanted = new.hardware()
        changed = [
            key for key in sorted(wanted.keys() | old.hardware.keys()) if wanted.get(key) != old.hardware.get(key)
        ]
        changed += ["runtime"] * (new.tpu.runtime not in (None, old.runtime))
        return changed + ["zone"] * (old.zone is not None and old.zone not in new.tpu.zone)

    def _is_current(self, old: SliceState, health: Health | None) -> bool:
        if old.status != "ready" or not health or health.phase != "ready":
            return False
        pod = PodInfo.load(old.pod)
        addresses = [access.addresses(endpoint) for node in health.nodes for endpoint in node.endpoints]
        return (pod.node_ids, [(worker.internal, worker.external) for worker in pod.workers]) == (
            health.node_ids,
            addresses,
        )

    def preview(self, state: Properties | None, inputs: Properties) -> Properties:
        if not state or has_unknowns(inputs):
            return {}
        old = SliceState.load(state, "Slice's state")
        health = self._examine(old)
        if self._release(old):
            return state | {"status": "released", "pod": {}}
        if health and health.lost and not old.queued:
            raise lost_node_error(SliceInputs.load(inputs, "Slice's inputs"), health.detail)
        return state if self._is_current(old, health) else {}

    def apply(self, state: Properties | None, inputs: Properties) -> Properties:
        new = SliceInputs.load(inputs, "Slice's inputs")
        old = SliceState.load(state, "Slice's state") if state else None
        current = SliceState(
            **new.place(),
            name=new.name,
            queued=new.tpu.create == "queued",
            zones=new.known_zones,
            hardware=new.hardware(),
            runtime=old.runtime if old else new.tpu.runtime_version,
            **(old.model_dump(include={"zone", "marks", "pod", "release"}) if old else {}),
        )
        current.startup_script = old.startup_script if old else _script_digest(new)
        api = TpuApi(self.cloud(new), self.progress)
        acquisition = Acquisition(api, new)
        try:
            if not self._stays_released(api, new, current):
                self._bring_up(api, acquisition, new, current)
            elif current.release and not old:  # otherwise the diff has said it
                self.progress.note(current.release.describe())
        except TpustackError as error:
            current.zone = acquisition.zone
            raise UnfinishedError(self._last_words(error, new, current), current) from None
        return current.model_dump()

    def _stays_released(self, api: TpuApi, new: SliceInputs, current: SliceState) -> bool:
        release, records = self._release(current), self.records(new)
        if release:
            sweep(api, new.owner, new.known_zones)  # in case its own deletion did not go through
        if release and release.covers(new.policy.digest):
            current.status, current.pod, current.release = "released", {}, release
            return True
        current.release = None
        if records and release:
            records.forget_release()
        return False

    def _bring_up(self, api: TpuApi, acquisition: Acquisition, new: SliceInputs, current: SliceState) -> None:
        from tpustack.provider.pods import wait_for_ssh

        self.progress.sleep(0)  # a failed image build has called the update off
        if new.tpu.create != "existing" and not current.pod:
            access.check_way_in(api, new)
        if records := self.records(new):
            records.set_policy(new.policy)
        health = acquisition.queue(new.known_zones) if current.queued else acquisition.find()
        current.zone, current.runtime = acquisition.zone, health.nodes[0].body.get("runtimeVersion", current.runtime)
        for node in health.nodes:
            access.bring_up_to_date(api, new, node, current.marks)
        current.marks = access.Marks(labels=list(new.tpu.labels), tags=new.tpu.tags)
        user = access.login_user(api, new, health.nodes[0])
        pod = access.describe_pod(api, health, new.network.access, user, new.tpu.accelerator)
        current.pod = pod.dump()
        wait_for_ssh(api.cloud, pod, new.private_key, self.progress)
        self.progress.status(f"{len(pod.workers)} workers ready in {pod.zone}")
        current.status, current.settings = "ready", _settings(new)

    def _last_words(self, error: TpustackError, new: SliceInputs, current: SliceState) -> str:
        if not (isinstance(error, CancelledError) and current.zone and current.queued):
            return str(error)
        return (
            f"Stopped waiting. {new.name} is still queued, or already granted, in {current.zone}, and bills once "
            "granted. `pulumi up` goes on with it and `pulumi destroy` cancels it. Ungranted, it expires within "
            f"{format_duration(new.tpu.queue_limit)}."
        )

    def read(self, identity: str, state: Properties) -> Properties | None:
        """Never forgets the slice: a dead request holds quota, and a released one must not be bought again."""
        old = SliceState.load(state, "Slice's state")
        lost = old.status == "ready" and examine_pod(TpuApi(self.cloud(old), self.progress), PodInfo.load(old.pod)).lost
        if release := self._release(old):
            old.status, old.pod, old.release = "released", {}, release
        elif lost:
            old.status = "lost"
        return old.model_dump()

    def delete(self, state: Properties, inputs: Properties) -> None:
        old = SliceState.load(state, "Slice's state")
        if old.queued:
            if old.pod:
                self._examine(old)  # fails if the zone was closed to us, which a sweep would take for empty
            sweep(TpuApi(self.cloud(old), self.progress), old.owner, old.zones)
            with suppress(TpustackError):  # a record that stays can only prevent a purchase
                if records := self.records(old):
                    records.forget_release()
