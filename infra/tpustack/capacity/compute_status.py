"""Judges a Compute Engine slice by what the API says of its group and its VMs. It makes no call and reads no clock."""

from dataclasses import replace

from tpustack.capacity.backend import NodeStatus, Phase, SliceStatus
from tpustack.capacity.compute_mark import Mark
from tpustack.core.apis import COMPUTE
from tpustack.core.durations import Timing, format_duration
from tpustack.core.labels import HARDWARE_LABEL
from tpustack.gcp.compute import Resource, Vm, error_of, granted_time, parse_time, slice_id
from tpustack.gcp.errors import ApiError, Kind
from tpustack.gcp.http import Json

_WORKING = ("ACTIVE", "ACTIVE_DEGRADED")
_BOOTING = ("PENDING", "PROVISIONING", "STAGING")
GOING_DOWN = ("PENDING_STOP", "STOPPING", "DEPROVISIONING")
_NO_WAIT_MENDS = (Kind.QUOTA, Kind.ZONE_CLOSED)


def _topology(group: Resource) -> Json:
    return dict(next(iter(group.body.get("status", {}).get("appliedAcceleratorTopologies", [])), {}))


def started_vms(group: Resource) -> int:
    counts = group.body.get("status", {}).get("currentInstanceStatuses", {})
    return sum(count for state, count in counts.items() if state not in ("pending", "nonExistent"))


def group_state(group: Resource) -> str:
    """Return the state of the group's slice. A group has none of its own, not even while it is deleted."""
    if group.body.get("currentActions", {}).get("deleting"):
        return "DEACTIVATING"
    return str(_topology(group).get("state") or ("ACTIVE" if group.body["status"].get("isStable") else "ACTIVATING"))


def is_waiting(group: Resource) -> bool:
    return group_state(group) in ("ACTIVATING", "INCOMPLETE") and not started_vms(group)


def _group_error(group: Resource) -> ApiError | None:
    check = group.body["status"].get("bulkInstanceOperation", {}).get("lastProgressCheck", {})
    # One of Google's samples leaves the `error` level out.
    errors = check.get("error", check).get("errors", [])
    return error_of([*_topology(group).get("stateDetails", {}).get("error", {}).get("errors", []), *errors])


def judge_group(group: Resource, mark: Mark, vms: list[Vm], now: float, timing: Timing) -> SliceStatus:
    state, error = group_state(group), _group_error(group)
    detail = f"group {group.name} is {state}"
    dead = replace(_status(group, mark, detail), request_state=state, waits_for_ever=True)
    explained = replace(dead, detail=f'{detail} ("{error.words}")') if error else dead
    if state in ("FAILED", "DEACTIVATING"):
        return explained
    if group.body.get("targetSize", 0) < mark.hosts:
        return replace(dead, detail=f"group {group.name} has lost its VMs, as at the end of tpu.run_limit")
    if is_waiting(group):
        if error and error.kind in _NO_WAIT_MENDS:  # Google would let it wait all the same
            return replace(explained, failure=error)
        return replace(explained, phase=Phase.QUEUED)
    if state in _WORKING and len(vms) < mark.hosts:
        return replace(dead, detail=f"group {group.name} has only {len(vms)} of its {mark.hosts} VMs")
    status = _judge_vms(dead, mark, vms, now, timing.provisioning, _topology(group).get("stateDetails", {}))
    if state in _WORKING or status.lost:
        return status
    is_restart = state == "REACTIVATING" or status.in_maintenance
    detail = f"{detail}: Google is restarting it" if is_restart else detail
    nodes = _nodes(mark, vms, state) if is_restart else status.nodes
    return replace(status, phase=Phase.STARTING, detail=detail, in_maintenance=is_restart, nodes=nodes, addresses=[])


def judge_lone_vm(vm: Vm, mark: Mark, now: float, timing: Timing) -> SliceStatus:
    dead = _status(vm, mark, f"VM {vm.name} is {vm.state}")
    if vm.state == "PENDING":
        return replace(dead, phase=Phase.QUEUED)
    may_restart = mark.capacity != "spot" and vm.time_of("lastStartTimestamp")
    if vm.state in GOING_DOWN and not may_restart:  # it was preempted, or its creation has failed
        return replace(dead, is_dying=True)
    if vm.state == "TERMINATED" and not vm.time_of("lastStartTimestamp"):
        return replace(dead, detail=f"{dead.detail}, and never ran")
    # Nothing says that a stopped VM will come back, so it gets less time than one that is repaired or boots.
    is_coming_back = vm.state in ("REPAIRING", *_BOOTING)
    status = _judge_vms(dead, mark, [vm], now, timing.provisioning if is_coming_back else timing.settle, {})
    if vm.state in GOING_DOWN and not status.lost:
        return replace(
            status, detail=f"{dead.detail}: it is being deleted, or Google is restarting it", is_stopping=True
        )
    return status


def _judge_vms(dead: SliceStatus, mark: Mark, vms: list[Vm], now: float, limit: float, details: Json) -> SliceStatus:
    """`limit` is how long a slice that is down is waited for."""
    odd = next((vm for vm in vms if vm.state != "RUNNING"), None)
    if not odd and len(vms) == mark.hosts:
        up = replace(dead, nodes=_nodes(mark, vms, "RUNNING"), os_login=vms[0].os_login, disks=vms[0].disks)
        if bare := next((vm for vm in vms if not vm.is_addressed), None):
            return replace(up, phase=Phase.STARTING, detail=f"VM {bare.name} is waiting for its addresses")
        return replace(up, phase=Phase.READY, addresses=[(vm.address or "", vm.public_address) for vm in vms])
    stops = [time for vm in vms if (time := vm.time_of("lastStopTimestamp"))]
    down = next((vm for vm in vms if vm.state not in ("RUNNING", *_BOOTING)), None)
    detail = f"VM {blamed.name} is {blamed.state}" if (blamed := down or odd) else dead.detail
    if not (down or stops):
        return replace(dead, phase=Phase.STARTING, detail=detail)
    if down and down.state != "REPAIRING" and mark.capacity == "spot":
        return replace(dead, detail=f"{detail} (Google took it back)")
    # A stop from before the last start belongs to an earlier restart.
    times = [parse_time(details["timestamp"])] if details.get("timestamp") else []
    since = max([*times, *stops], default=now)
    if since >= min((vm.time_of("lastStartTimestamp") or 0 for vm in vms), default=0) and now - since > limit:
        return replace(dead, detail=f"{detail}, and has not come back in {format_duration(limit)}")
    nodes = _nodes(mark, vms, blamed.state if blamed else "")
    detail = f"{detail}: Google may be restarting it"
    return replace(dead, phase=Phase.STARTING, detail=detail, in_maintenance=True, nodes=nodes)


def _nodes(mark: Mark, vms: list[Vm], state: str) -> list[NodeStatus]:
    """Return the whole slice as one node, once it has all its VMs."""
    return [NodeStatus(slice_id(vms), mark.name, state, granted_time(vms))] if len(vms) == mark.hosts else []


def _status(resource: Resource, mark: Mark, detail: str) -> SliceStatus:
    return SliceStatus(
        Phase.DEAD,
        detail,
        mark.zone,
        mark.name,
        created=resource.created,
        shape=mark.shape,
        hardware=mark.labels.get(HARDWARE_LABEL),
        has_timer=mark.has_timer,
        has_startup_script=mark.has_startup_script,
        restores_itself=mark.restores_itself,
        api=COMPUTE,
        bills_when_dead=True,
    )
