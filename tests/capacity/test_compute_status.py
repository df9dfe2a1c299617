"""How each state of a group and its VMs is judged."""

import pytest

from tpustack.capacity.backend import Phase
from tpustack.capacity.compute_mark import Mark, mark_of
from tpustack.capacity.compute_status import judge_group, judge_lone_vm
from tpustack.core.durations import Timing
from tpustack.gcp.compute import Resource, Vm, parse_time
from tpustack.gcp.errors import Kind

MADE, STOPPED = "2026-10-01T00:00:00.000-07:00", "2026-10-01T01:00:00.000-07:00"
SOON, LATE = parse_time(STOPPED) + 60, parse_time(STOPPED) + 4 * 3600
LINK = "https://www.googleapis.com/compute/v1/projects/p/zones/us-central1-c"
NO_STOCK = {"code": "ZONE_RESOURCE_POOL_EXHAUSTED", "message": "No stock."}
NO_QUOTA = {"code": "QUOTA_EXCEEDED", "message": "No quota."}


def mark(capacity="on-demand", hosts=2):
    return Mark("n", "us-central1-c", {}, "tpu7x-16", capacity, hosts)


def vm(state, name="n"):
    times = {"lastStartTimestamp": MADE} if state not in ("PENDING", "STAGING") else {}
    times |= {"lastStopTimestamp": STOPPED} if state in ("REPAIRING", "TERMINATED") else {}
    body = {"name": name, "id": name, "status": state, "creationTimestamp": MADE, **times}
    return Vm(body | {"networkInterfaces": [{"networkIP": "10.0.0.2"}]})


def judge(state, vm_states, now=SOON, capacity="on-demand", size=2, check=None):
    status = {
        "appliedAcceleratorTopologies": [{"state": state}],
        "currentInstanceStatuses": {each.lower(): vm_states.count(each) for each in vm_states},
        "bulkInstanceOperation": {"lastProgressCheck": check or {}},
    }
    group = Resource({"name": "n", "creationTimestamp": MADE, "targetSize": size, "status": status})
    vms = [vm(each, f"n-000{number}") for number, each in enumerate(vm_states)]
    return judge_group(group, mark(capacity), vms, now, Timing())


@pytest.mark.parametrize(
    ("state", "vms", "more", "phase", "is_restart"),
    [
        ("ACTIVATING", [], {}, Phase.QUEUED, False),
        ("ACTIVATING", ["PENDING"] * 2, {}, Phase.QUEUED, False),
        ("ACTIVATING", ["STAGING", "RUNNING"], {}, Phase.STARTING, False),
        ("ACTIVATING", ["RUNNING"] * 2, {}, Phase.STARTING, False),
        ("ACTIVE", ["RUNNING"] * 2, {}, Phase.READY, False),
        ("ACTIVE_DEGRADED", ["RUNNING"] * 2, {}, Phase.READY, False),
        ("ACTIVE", ["RUNNING"], {}, Phase.DEAD, False),
        ("ACTIVE", ["RUNNING", "TERMINATED"], {}, Phase.STARTING, True),
        ("ACTIVE", ["RUNNING", "TERMINATED"], {"capacity": "spot"}, Phase.DEAD, False),
        ("REACTIVATING", ["REPAIRING"] * 2, {}, Phase.STARTING, True),
        ("REACTIVATING", ["RUNNING"] * 2, {}, Phase.STARTING, True),
        ("REACTIVATING", ["REPAIRING"] * 2, {"now": LATE}, Phase.DEAD, False),
        ("FAILED", ["RUNNING"] * 2, {}, Phase.DEAD, False),
        ("DEACTIVATING", ["STOPPING"] * 2, {}, Phase.DEAD, False),
        ("INCOMPLETE", [], {"size": 0}, Phase.DEAD, False),
    ],
)
def test_a_group(state, vms, more, phase, is_restart):
    status = judge(state, vms, **more)
    assert (status.phase, status.in_maintenance) == (phase, is_restart)
    if is_restart or phase is Phase.READY:
        assert status.node_ids == ["n-0000"]


@pytest.mark.parametrize("level", [lambda errors: {"error": {"errors": errors}}, lambda errors: {"errors": errors}])
def test_a_waiting_group_fails_for_quota_and_not_for_stock(level):
    waiting = judge("ACTIVATING", [], check=level([NO_STOCK]))
    assert (waiting.phase, waiting.failure, "No stock." in waiting.detail) == (Phase.QUEUED, None, True)
    refused = judge("ACTIVATING", [], check=level([NO_STOCK, NO_QUOTA]))
    assert (refused.phase, refused.failure.kind) == (Phase.DEAD, Kind.QUOTA)


@pytest.mark.parametrize(
    ("state", "capacity", "now", "phase"),
    [
        ("PENDING", "flex-start", SOON, Phase.QUEUED),
        ("STAGING", "on-demand", SOON, Phase.STARTING),
        ("RUNNING", "on-demand", SOON, Phase.READY),
        ("REPAIRING", "on-demand", SOON + 3600, Phase.STARTING),
        ("TERMINATED", "on-demand", SOON, Phase.STARTING),
        ("TERMINATED", "on-demand", SOON + 3600, Phase.DEAD),
        ("TERMINATED", "spot", SOON, Phase.DEAD),
        ("STOPPING", "on-demand", LATE, Phase.STARTING),
        ("STOPPING", "spot", SOON, Phase.DEAD),
    ],
)
def test_a_lone_vm(state, capacity, now, phase):
    assert judge_lone_vm(vm(state), mark(capacity, hosts=1), now, Timing()).phase is phase


def test_a_lone_vm_that_boots_after_a_long_repair_is_waited_for_and_one_that_never_ran_is_not():
    booting = Vm(vm("REPAIRING").body | {"status": "STAGING"})
    assert judge_lone_vm(booting, mark(hosts=1), SOON + 3600, Timing()).phase is Phase.STARTING
    failed = Vm(vm("STAGING").body | {"status": "STOPPING"})
    assert judge_lone_vm(failed, mark(hosts=1), SOON, Timing()).is_dying
    stopped = Vm(vm("STAGING").body | {"status": "TERMINATED"})
    assert judge_lone_vm(stopped, mark(hosts=1), SOON, Timing()).phase is Phase.DEAD


@pytest.mark.parametrize(
    ("path", "description", "is_ours"),
    [
        (f"{LINK}/instances/n-a1b2", mark().text(), True),
        (f"{LINK}/instances/my-copy", mark().text(), False),
        (f"{LINK[:-1]}a/instances/n", mark().text(), False),
        (f"{LINK}/instances/n", "tpustack: [", False),
        (f"{LINK}/instances/n", "", False),
    ],
)
def test_a_copy_of_one_of_our_objects_is_not_ours(path, description, is_ours):
    resource = Resource({"selfLink": path, "name": path.rpartition("/")[2], "description": description})
    assert (mark_of(resource) is not None) == is_ours
