"""`tpustack watch` and `tpustack orphans`."""

import json
import os
import shutil
import signal

import pytest

from support.project import Project
from support.waiting import processes_under, until
from tpustack.config.stack import JobConfig
from tpustack.control.watching import Sighting, decide
from tpustack.store.records import JobRecord, Release


def record_in(cloud):
    (path,) = cloud.folder.glob("buckets/*/.tpustack/dev/owners/*/job.json")
    return json.loads(path.read_text())


def test_watch_recovers_the_snapshot_from_a_second_checkout_past_its_own_death(stack, cloud, tmp_path):
    stack.configure(tpu={"accelerator": "v4-8"})
    stack.write("note", "as launched")
    stack.workload(run=f"cat note >> {tmp_path}/seen; [ $TPUSTACK_ATTEMPT = 2 ] || sleep 600")
    stack.pulumi("up")
    second = Project(tmp_path / "second")
    shutil.copy(stack.root / "stacks/Pulumi.dev.yaml", second.root / "stacks")
    second.write("workload.yaml", "half: [edited")
    second.configure(tpu={"accelerator": "v4-32"})
    try:
        assert "is running" in second.tpustack("watch", "--once", "-s", "dev")
        cloud.control("faults", hold=["WAITING_FOR_RESOURCES"])
        cloud.control("preempt")
        watch = second.start("tpustack", "watch", "-s", "dev")
        until(lambda: "is WAITING_FOR" in watch.output)
        os.killpg(watch.pid, signal.SIGKILL)
        until(lambda: not processes_under(second.root))
        cloud.control("faults", hold=[])
        output = second.tpustack("watch", "-s", "dev")
    finally:
        second.end_processes()
    assert "Removing the lock of a Pulumi process that is dead" in output
    assert "Job job (attempt 2) succeeded" in output
    assert (tmp_path / "seen").read_text() == "as launched" * 2
    assert [node["acceleratorType"] for node in cloud.control("state")["nodes"]] == ["v4-8"]
    stack.pulumi("preview", "--expect-no-changes")


def test_watch_spends_the_jobs_own_retries_then_gives_up(stack, cloud):
    stack.configure(tpu={"accelerator": "v4-8"}, job={"retries": 1})
    stack.workload(run="false")
    stack.pulumi("up")
    assert "No retry is left (job.retries: 1)" in stack.tpustack("watch", code=1)
    assert {key: record_in(cloud)[key] for key in ("attempt", "failures", "preemptions")} == {
        "attempt": 2,
        "failures": 1,
        "preemptions": 0,
    }


@pytest.mark.parametrize(
    ("record", "nodes", "released", "action"),
    [
        ({"status": "running"}, ["1"], False, "wait"),
        ({"status": "replaced"}, ["1"], False, "wait"),
        ({"status": "preempted"}, ["1"], False, "wait"),
        ({"status": "running"}, None, False, "recover"),
        ({"status": "running"}, ["2"], False, "recover"),
        ({"status": "interrupted"}, ["1"], False, "recover"),
        ({"status": "running", "failures": 9}, None, False, "recover"),
        ({"status": "failed", "preemptions": 9}, ["1"], False, "recover"),
        ({"status": "succeeded", "digest": "older"}, ["1"], False, "recover"),
        ({"status": "running", "preemptions": 2}, None, False, "give up"),
        ({"status": "failed", "failures": 1}, ["1"], False, "give up"),
        ({"status": "failed", "failures": 1, "age": 99}, None, False, "give up"),
        ({"status": "failed", "failures": 1}, None, False, "recover"),
        ({"status": "failed", "failures": 1, "code": 143}, ["1"], False, "wait"),
        ({"status": "replaced", "age": 999}, ["1"], False, "recover"),
        ({"status": "replaced", "digest": "older"}, None, True, "give up"),
        ({"status": "running"}, None, True, "give up"),
        ({"status": "stopped"}, None, False, "succeed"),
        ({"status": "succeeded"}, None, True, "succeed"),
    ],
)
def test_decisions(record, nodes, released, action):
    known = {"name": "job", "digest": "d", "attempt": 1, "launch": "l", "launcher": "up", "nodes": ["1"], "workers": 1}
    release = Release(digest=record.get("digest", "d"), reason="job.ttl ran out") if released else None
    config = JobConfig(retries=1, preemption_retries=2)
    assert (
        decide(Sighting("d", config, JobRecord(**known | record), release, nodes, record.get("age", 1), 60, 600)).action
        == action
    )


def test_orphans_lists_and_deletes_only_what_no_stack_tracks(stack, driver):
    stack.configure(workload=None, bucket=None, tpu={"accelerator": "v4-8", "zone": "us-east5-a", "capacity": "spot"})
    driver.up()  # its state is in no backend
    stack.configure(tpu={"zone": "us-central2-b"})
    stack.pulumi("up")
    (orphan,) = json.loads(stack.tpustack("orphans", "--json"))
    assert (orphan["name"], orphan["zone"], orphan["usd_per_hour"]) == (
        driver.outputs("Slice")["name"],
        "us-east5-a",
        3.68,
    )
    assert orphan["creator"] == driver.outputs("Claim")["creator"]
    tracked = json.loads(stack.pulumi("stack", "output", "--json"))["tpu"]["name"]
    assert "not an orphan" in stack.tpustack("orphans", "--delete", tracked, code=1)
    assert "No orphans" in stack.tpustack("orphans", "--delete", orphan["name"])
    assert driver.held() == (["ACTIVE"], ["READY"])
