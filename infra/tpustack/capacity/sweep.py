"""Finds what an owner has by its labels, and deletes it from any state."""

from collections.abc import Iterable, Sequence

from tpustack.config.fields import format_duration
from tpustack.config.names import OWNER_LABEL
from tpustack.core.errors import TpustackError
from tpustack.gcp.errors import ApiError, Kind
from tpustack.gcp.http import Json
from tpustack.gcp.tpu import Resource, TpuApi

_CANNOT_DELETE_YET = ("CREATING", "PROVISIONING", "SUSPENDING", "DELETING")


def everything_in(api: TpuApi, zone: str) -> list[Resource]:
    """Requests before nodes, since deleting a request takes its nodes along."""
    return [*api.requests(zone), *api.nodes(zone)]


def owned(api: TpuApi, owner: str, zones: Iterable[str]) -> list[Resource]:
    return [found for zone in zones for found in everything_in(api, zone) if found.labels.get(OWNER_LABEL) == owner]


def sweep(api: TpuApi, owner: str, zones: Sequence[str]) -> None:
    # Look again afterwards: a request can be granted, or a failed one leave nodes, while it is being deleted.
    removed: set[str] = set()
    while found := owned(api, owner, zones):
        if removed.issuperset(resource.path for resource in found) and not any(map(api.reread, found)):
            return  # the list lags behind the 404s
        for resource in found:
            remove(api, resource)
            removed.add(resource.path)


def remove(api: TpuApi, resource: Resource) -> None:
    """Returns only when the API says 404."""
    timing = api.cloud.timing
    operation: Json | None = None
    for elapsed in api.progress.polls(timing.poll, timing.provisioning):
        current = api.reread(resource)
        if not current:
            return
        try:
            if operation is not None and api.finished(operation):
                operation = None
            elif operation is None and current.state != "DELETING":
                operation = api.delete(current)
        except ApiError as error:
            operation = None
            if (
                error.kind not in (Kind.NOT_NOW, Kind.CONFLICT, Kind.NOT_FOUND)
                and current.state not in _CANNOT_DELETE_YET
            ):
                raise
            if error.kind in (Kind.PERMISSION, Kind.UNAUTHENTICATED, Kind.API_DISABLED):
                raise
            waited = format_duration(elapsed)
            api.progress.status(f"{current.name} cannot be deleted while {current.state}; waiting ({waited})")
        else:
            api.progress.status(f"deleting {current.name} in {current.zone}")
    limit = format_duration(timing.provisioning)
    raise TpustackError(f"{resource.name} in {resource.zone} still exists after {limit} and may bill. Delete it again.")
