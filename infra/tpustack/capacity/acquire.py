"""Gets the one slice that a spec asks for: adopts it, or queues for it zone by zone."""

import re
import time
from contextlib import suppress

from tpustack.capacity import sweep
from tpustack.capacity.health import QUEUED, Health, examine
from tpustack.capacity.spec import TIMER_MARK, SliceSpec, request_body
from tpustack.config.fields import format_duration
from tpustack.config.names import HARDWARE_LABEL, OWNER_LABEL
from tpustack.core.errors import SliceLostError, TpustackError
from tpustack.gcp.errors import ApiError, Kind
from tpustack.gcp.http import Json
from tpustack.gcp.tpu import Request, Resource, TpuApi

_JUST_MADE = re.compile(r"service ?account|actAs|got permissions denied|firewall|\bnat\b|not ready", re.IGNORECASE)
_EXHAUSTED, _INTERNAL = 8, 13


class Acquisition:
    def __init__(self, api: TpuApi, spec: SliceSpec) -> None:
        self._api = api
        self._spec = spec
        self._progress = api.progress
        self._timing = api.cloud.timing
        self.zone: str | None = None  # where a request may exist right now

    def find(self) -> Health:
        """Wait for a direct or existing node, which is not ours to request."""
        self.zone = self._spec.tpu.zone[0]
        return self._wait(self.zone, None)

    def queue(self, known_zones: list[str]) -> Health:
        zones = self._spec.tpu.zone
        adopted = self._adopt(known_zones)
        deadline = time.monotonic() + self._spec.tpu.queue_limit
        turn = zones[zones.index(adopted) :] if adopted else zones
        shortages: dict[str, str] = {}
        while True:
            for zone in turn:
                try:
                    return self._obtain(zone, zone == adopted)
                except ApiError as error:
                    if error.kind is not Kind.CAPACITY:
                        raise
                    shortages[zone] = error.words
                    self._progress.status(f"no capacity in {zone}: {error.words}")
                adopted = None
            if time.monotonic() >= deadline:
                raise ApiError(Kind.CAPACITY, "; ".join(f"{zone}: {words}" for zone, words in shortages.items()))
            self._progress.sleep(self._timing.poll * 3)
            turn = zones

    def _adopt(self, zones: list[str]) -> str | None:
        """Keep the owner's request if it is alive and right, and delete all else of the owner's."""
        found = sweep.owned(self._api, self._spec.owner, zones)
        keep = next((request for request in found if isinstance(request, Request) and self._fits(request)), None)
        for resource in found:
            if not (keep and resource.zone == keep.zone and resource.name in (keep.name, *keep.node_names)):
                sweep.remove(self._api, resource)
        self.zone = keep.zone if keep else None
        return self.zone

    def _fits(self, request: Request) -> bool:
        spec = self._spec
        health = examine(self._api, request.zone, request.name, queued=True)
        if health.lost:
            self._progress.note(f"The earlier {health.detail}. Deleting it, since it holds quota, and asking again.")
            return False
        has_timer = TIMER_MARK in request.node_body.get("metadata", {}).get("startup-script", "")
        return (
            request.zone in spec.tpu.zone
            and request.labels.get(HARDWARE_LABEL) == spec.labels()[HARDWARE_LABEL]
            and spec.tpu.runtime in (None, request.node_body.get("runtimeVersion"))
            # A request cannot be edited, and one without a timer would never release itself if the client left.
            and (has_timer or not spec.policy.releases or request.state not in QUEUED)
        )

    def _obtain(self, zone: str, adopted: bool) -> Health:
        while True:
            self.zone = zone
            try:
                return self._wait(zone, None if adopted else self._request(zone))
            except ApiError as error:
                if error.kind in (Kind.PASSING, Kind.UNAUTHENTICATED) or not self._clear_away(zone, error):
                    raise
                if not self._is_settling(error):
                    raise self._with_blockers(zone, error) from None
                self._progress.status(f"waiting for what was just made to take effect: {error.words}")
                self._progress.sleep(self._timing.poll)
                adopted = False

    def _clear_away(self, zone: str, error: ApiError) -> bool:
        """After a refusal, delete what is left of the request. False if it lives on: only a look at it failed."""
        try:
            if error.kind is not Kind.CAPACITY and not examine(self._api, zone, self._spec.name, queued=True).lost:
                return error.kind is Kind.CONFLICT
            sweep.sweep(self._api, self._spec.owner, [zone])
        except ApiError as second:
            if second.kind is not error.kind:
                raise
            if error.kind is not Kind.ZONE_CLOSED:
                return True
        self.zone = None
        return True

    def _is_settling(self, error: ApiError) -> bool:
        recent = time.time() - self._spec.foundation_changed < self._timing.settle
        about_ours = error.kind is not Kind.CAPACITY and _JUST_MADE.search(error.words)
        return recent and bool(error.kind is Kind.API_DISABLED or about_ours)

    def _with_blockers(self, zone: str, error: ApiError) -> ApiError:
        if error.kind is Kind.QUOTA:
            with suppress(ApiError):
                if dead := [r.name for r in self._api.requests(zone) if r.state in ("SUSPENDED", "FAILED")]:
                    error.args = (f"{error} Dead requests of others still hold quota in {zone}: {', '.join(dead)}.",)
        return error

    def _request(self, zone: str) -> Json | None:
        spec = self._spec
        self._progress.status(f"requesting {spec.tpu.accelerator} in {zone}")
        try:
            return self._api.create_request(zone, spec.name, request_body(spec, self._api.cloud, zone))
        except ApiError as error:
            # A repeat of a call that was accepted, though its answer was lost.
            if error.kind is Kind.CONFLICT and self._is_ours(self._api.request(zone, spec.name)):
                return None
            raise _unmask(error, (_INTERNAL,)) from None  # it has been retried for minutes

    def _is_ours(self, resource: Resource | None) -> bool:
        return resource is not None and resource.labels.get(OWNER_LABEL) == self._spec.owner

    def _wait(self, zone: str, operation: Json | None) -> Health:
        spec, timing = self._spec, self._timing
        for elapsed in self._progress.polls(timing.poll, spec.tpu.queue_limit + timing.provisioning):
            # The resource decides: an operation can stay open for ever on a node that is READY.
            pending = operation is not None and not self._operation_ended(operation)
            health = examine(self._api, zone, spec.name, spec.tpu.create == "queued")
            if health.phase == "ready":
                return health
            if health.request and health.request.state == "FAILED":
                raise self._failure(health.request)
            if health.lost and spec.tpu.create != "queued":
                raise lost_node_error(spec, health.detail)
            # A stockout can pass through SUSPENDING on its way to FAILED, which alone has the reason.
            undecided = health.request.state == "SUSPENDING" if health.request else pending
            if health.lost and not undecided:
                raise SliceLostError(f"The TPU was lost before it was ready: {health.detail}. Run `pulumi up` again.")
            if health.phase in ("queued", "absent") and elapsed > spec.tpu.queue_limit + timing.poll:
                raise self._expired()
            self._progress.status(
                f"{zone}: {health.detail}" + f" ({format_duration(elapsed // 60 * 60)})" * (elapsed >= 60)
            )
        raise TpustackError(f"{health.detail}, long past its time, and may bill. Run `pulumi up` or `pulumi destroy`.")

    def _operation_ended(self, operation: Json) -> bool:
        try:
            return self._api.finished(operation)
        except ApiError as error:
            raise (_unmask(error) if "error" in operation else error) from None

    def _failure(self, request: Request) -> ApiError:
        failure = request.failure
        if failure and failure.kind in (Kind.CAPACITY, Kind.QUOTA, Kind.PERMISSION, Kind.ZONE_CLOSED):
            return failure
        waited = float(request.body.get("queueingPolicy", {}).get("validUntilDuration", "0s")[:-1])
        if not failure or time.time() - request.created >= (waited or self._spec.tpu.queue_limit):
            return self._expired()
        return _unmask(failure)

    def _expired(self) -> ApiError:
        return ApiError(
            Kind.CAPACITY, f"nothing was granted within {format_duration(self._spec.tpu.queue_limit)} (tpu.queue_limit)"
        )


def _unmask(error: ApiError, codes: tuple[int, ...] = (_EXHAUSTED, _INTERNAL)) -> ApiError:
    """A create that ends with such a code, and words that say nothing else, is how Google often reports a stockout."""
    return ApiError(Kind.CAPACITY, error.words) if error.kind is Kind.PASSING and error.code in codes else error


def lost_node_error(spec: SliceSpec, detail: str) -> SliceLostError:
    if spec.tpu.create == "existing":
        fix = "Start or recreate it yourself, or check tpu.name and tpu.zone"
    else:
        fix = "Run `pulumi destroy` and `pulumi up`, or use `create: queued`, which recovers by itself"
    return SliceLostError(f"The TPU cannot be used: {detail}. {fix}.")
