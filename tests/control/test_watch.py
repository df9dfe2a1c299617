"""`tpustack watch` and `tpustack orphans`."""

import json
import os
import shutil
import signal

import pytest

from support.deployed import TIMING, await_output
from support.project import Project
from support.waiting import processes_under, until
from tpustack.core.records import Status
from tpustack.project.workspace import selected_stack

ZONES = ["us-east5-a", "us-east5-b"]


def test_watch_recovers_the_launched_job_from_a_second_checkout_past_its_own_death(stack, cloud, tmp_path):
    stack.configure(tpu={"accelerator": "v6e-1", "zone": ZONES})
    stack.write("note", "as launched")
    stack.workload(run=f"cat note >> {tmp_path}/seen; [ $TPUSTACK_ATTEMPT = 2 ] || sleep 600")
    stack.pulumi("up")
    second = Project(tmp_path / "second")
    shutil.copy(stack.root / "stacks/Pulumi.dev.yaml", second.root / "stacks")
    second.write("workload.yaml", "half: [edited")
    second.configure(tpu={"accelerator": "v4-32"})
    second.pulumi("stack", "init", "other")
    try:
        assert "is running" in second.tpustack("watch", "--once", "-s", "dev")
        cloud.control("faults", hold=["WAITING_FOR_RESOURCES"], stockout=ZONES[:1])
        cloud.control("preempt")
        watch = second.start("tpustack", "watch", "-s", "dev")
        await_output(watch, "is WAITING_FOR")
        os.killpg(watch.pid, signal.SIGKILL)
        until(lambda: not processes_under(second.root))
        cloud.control("faults", hold=[])
        output = second.tpustack("watch", "-s", "dev")
    finally:
        second.end_processes()
    assert "Job job (attempt 2) succeeded" in output
    assert (tmp_path / "seen").read_text() == "as launched" * 2
    assert [node["acceleratorType"] for node in cloud.control("state")["nodes"]] == ["v6e-1"]
    assert selected_stack(second.root).rpartition("/")[2] == "other"

    (node,) = cloud.control("state")["nodes"]
    assert ZONES[1] in node["name"]
    preview = stack.pulumi("preview")
    assert ("replace" in preview, "The TPU was lost" in preview) == (False, False)
    stack.pulumi("up")
    assert [each["id"] for each in cloud.control("state")["nodes"]] == [node["id"]]
    assert (tmp_path / "seen").read_text() == "as launched" * 2
    stack.pulumi("preview", "--expect-no-changes")


def test_the_slice_spends_the_jobs_own_retries_and_then_watch_gives_up(deployed, project):
    project.configure(job={"retries": 1})
    project.workload(run="false")
    deployed.up()
    assert "No retry is left (job.retries: 1)" in deployed.tpustack("watch", code=1)
    attempt = deployed.attempt()
    assert (attempt.number, attempt.counts.failures, attempt.counts.preemptions) == (2, 1, 0)


@pytest.mark.parametrize("seen_as", [None, "PREEMPTED"])
def test_preemptions_have_their_own_budget(deployed, project, cloud, seen_as):
    project.configure(job={"preemption_retries": 1})
    deployed.up()
    watch = deployed.watch()
    cloud.control("preempt", seen_as=seen_as)
    assert deployed.await_attempt(2).launcher == "watch"
    cloud.control("preempt", seen_as=seen_as)
    assert "No retry is left (job.preemption_retries: 1)" in watch.finish(1)
    assert len(deployed.purchases()) == 2


@pytest.mark.parametrize("agent_stays_down", [False, True])
def test_a_reboot_restarts_the_job_on_the_same_slice(deployed, cloud, agent_stays_down):
    deployed.faults(timing=TIMING | {"stale_record": 2})
    deployed.up()
    watch = deployed.watch()
    cloud.control("reboot", stay_down=agent_stays_down)
    deployed.await_attempt(2)
    deployed.finish_job()
    assert "(attempt 2) succeeded" in watch.finish()
    assert len(deployed.purchases()) == 1


def test_a_slice_that_released_itself_is_not_bought_again(deployed, project):
    project.configure(job={"ttl": "5s"})
    deployed.up()
    assert "released itself (job.ttl ran out)" in deployed.tpustack("watch", code=1)
    until(lambda: deployed.held() == ([], []))
    assert "released itself" in deployed.tpustack("watch", "--once", code=1)
    assert len(deployed.purchases()) == 1


def test_a_success_counts_after_teardown_has_freed_the_slice(deployed, project):
    project.configure(job={"teardown": "on-success"})
    deployed.up()
    deployed.finish_job()
    until(lambda: deployed.held() == ([], []))
    assert "(attempt 1) succeeded" in deployed.tpustack("watch")


def test_a_relaunch_is_followed_and_recovered(deployed, project, cloud, tmp_path):
    deployed.up()
    watch = deployed.watch()
    deployed.tpustack("run", "-d", "--", f"echo $TPUSTACK_ATTEMPT >>{tmp_path}/seen; {project.spec['run']}")
    until((tmp_path / "seen").exists)
    cloud.control("preempt")
    deployed.finish_job()
    assert "(attempt 3) succeeded" in watch.finish()
    assert (tmp_path / "seen").read_text() == "2\n3\n"


def test_two_watches_buy_one_slice_and_start_one_attempt(deployed, cloud):
    deployed.up()
    watches = [deployed.watch(), deployed.watch(checkout=deployed.second_checkout())]
    cloud.control("preempt")
    deployed.await_attempt(2)
    deployed.finish_job()
    for watch in watches:
        assert "(attempt 2) succeeded" in watch.finish()
    assert len(deployed.purchases()) == 2


@pytest.mark.parametrize("first", ["up", "refresh"])
def test_pulumi_adopts_a_slice_that_watch_bought_in_another_zone(deployed, project, cloud, first):
    project.configure(tpu={"accelerator": "v6e-1", "zone": ZONES})
    deployed.up()
    deployed.faults(stockout=ZONES[:1])
    cloud.control("preempt")
    deployed.tpustack("watch", "--once")
    running, bought = deployed.await_attempt(2), len(deployed.purchases())
    deployed.faults(stockout=[])
    assert json.loads(deployed.tpustack("status", "--json"))["slice"]["zone"] == ZONES[1]
    if first == "refresh":
        deployed.refresh()
        assert deployed.outputs("Slice")["pod"]["node_ids"] == running.nodes
    assert "replace" not in deployed.up().values()
    assert "The TPU was lost" not in deployed.said
    assert (deployed.outputs("Slice")["zone"], deployed.outputs("Job")["attempt"]) == (ZONES[1], 2)
    assert deployed.up() == {}
    assert len(deployed.purchases()) == bought
    deployed.finish_job()
    deployed.await_attempt(2, Status.SUCCEEDED)
    deployed.destroy()
    assert deployed.held() == ([], [])


def test_destroy_finds_a_slice_that_only_watch_knows_of(deployed, project, cloud):
    project.configure(tpu={"accelerator": "v6e-1", "zone": ZONES})
    deployed.up()
    deployed.faults(stockout=ZONES[:1])
    watch = deployed.watch()
    cloud.control("preempt")
    deployed.await_attempt(2)
    deployed.destroy()
    watch.finish()
    assert deployed.held() == ([], [])


def test_destroy_does_not_wait_for_the_host_keys_of_a_slice_that_watch_has_just_bought(deployed, cloud):
    deployed.up()
    deployed.faults(attribute_delay={"hostkeys": 600}, timing=TIMING | {"ssh": 600})
    watch = deployed.watch()
    cloud.control("preempt")
    until(lambda: len(deployed.purchases()) == 2 and deployed.held() == (["ACTIVE"], ["READY"]))
    destroy = deployed.start(deployed.destroy)
    until(destroy.done, "the destroy", limit=60)
    destroy.result()
    watch.finish(None)
    assert deployed.held() == ([], [])


@pytest.mark.parametrize("is_queued", [False, True])
def test_destroy_lets_the_job_save_on_a_slice_that_watch_bought(deployed, project, cloud, tmp_path, is_queued):
    save = "sleep 1; echo saved >$TPUSTACK_ARTIFACTS/last-words; exit"
    trainer = f"trap '{save}' TERM; touch {tmp_path}/ready.$TPUSTACK_ATTEMPT; sleep 600 & wait"
    project.workload(run="true" if is_queued else trainer)
    deployed.up()
    if is_queued:
        deployed.tpustack("submit", "--name", "queued", "--", trainer)
    until((tmp_path / "ready.1").exists)
    cloud.control("preempt")
    deployed.tpustack("watch", "--once")
    until((tmp_path / "ready.2").exists)
    deployed.destroy()
    assert "were not told" not in deployed.said
    deployed.tpustack("fetch", "--name", "queued" if is_queued else "job", "--attempt", "2")
    assert [path.read_text() for path in project.root.glob("fetched/*/worker-0/last-words")] == ["saved\n"]


@pytest.mark.parametrize(
    "edit",
    [
        {"tpu": {"accelerator": "v4-16"}},
        {"bucket": {"name": "another-bucket"}},
        {"job": {"env": {"RATE": "2"}}},
    ],
    ids=["hardware", "bucket", "job"],
)
def test_watch_lives_through_an_edit_and_recovers_what_it_declared(deployed, project, cloud, edit):
    deployed.faults(timing=TIMING | {"stale_record": 2})
    deployed.up()
    watch = deployed.watch()
    project.configure(**edit)
    deployed.up()
    running = until(lambda: (attempt := deployed.attempt()) and attempt.status is Status.RUNNING and attempt)
    cloud.control("preempt")
    recovered = deployed.await_attempt(running.number + 1)
    assert (recovered.job.id, recovered.workers, recovered.bucket) == (running.job.id, running.workers, running.bucket)
    deployed.finish_job()
    assert f"(attempt {recovered.number}) succeeded" in watch.finish()
    assert set(cloud.control("state")["most_slices"].values()) == {1}


def test_watch_says_when_it_has_nothing_to_recover_from(deployed, project):
    deployed.faults(timing=TIMING | {"stale_record": 2})
    project.configure(workload=None)
    deployed.up()
    assert "No job has been launched yet" in deployed.tpustack("watch", code=1)
    project.configure(workload="job")
    deployed.up()
    watch = deployed.watch()
    project.configure(bucket=None)
    deployed.up()
    assert "`watch` recovers from the bucket" in watch.finish(1)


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
