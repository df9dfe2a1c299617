"""The bill stops with no client attached, and nothing buys the slice again for the same job."""

import pytest

from support.waiting import until
from tpustack import targets
from tpustack.core.errors import TpustackError
from tpustack.hooks import archive
from tpustack.provider.job import Job

NOTHING = ([], [])


def test_teardown_releases_the_slice_until_the_job_changes_or_it_is_replaced(driver, project):
    project.configure(job={"teardown": "on-success", "wait": True})
    driver.up()
    until(lambda: driver.held() == NOTHING)
    records = driver.records()
    assert archive.tail(records, records.job(), 1, 100) == "hello\n"
    assert driver.up() == {"Slice": "update"}
    driver.refresh()
    assert (driver.up(), driver.outputs("Slice")["status"], driver.held()) == ({}, "released", NOTHING)
    assert "released itself (job.teardown" in driver.said
    driver.up(replace=["Slice"])
    until(lambda: driver.held() == NOTHING)
    project.write("edit", "")
    assert driver.up()["Slice"] == "replace"
    assert records.job().attempt == 3
    driver.destroy()
    assert driver.held() == NOTHING


def test_run_warns_of_teardown_and_the_artifacts_then_come_from_the_bucket(stack, cloud):
    stack.configure(job={"teardown": "on-success"})
    stack.workload(run="sleep 600")
    stack.pulumi("up")
    save = 'mkdir "$TPUSTACK_ARTIFACTS/plots"; echo $TPUSTACK_WORKER > "$TPUSTACK_ARTIFACTS/plots/my loss"'
    assert "job.teardown (on-success) frees the slice" in stack.tpustack("run", "--detach", "--", save)
    until(lambda: not cloud.control("state")["requests"])
    assert "released itself (job.teardown" in stack.tpustack("fetch", "some-path", code=1)
    stack.tpustack("fetch", "-w", "1")
    fetched = stack.root / "fetched"
    assert {str(path.relative_to(fetched)): path.read_text() for path in fetched.glob("*/plots/*")} == {
        "worker-1/plots/my loss": "1\n"
    }
    assert stack.pulumi("up").partition("Diagnostics:")[2].count("released itself") == 1


def test_on_success_keeps_a_failed_job_and_always_does_not(driver, project):
    project.configure(job={"teardown": "on-success", "wait": True})
    project.workload(run="false")
    with pytest.raises(TpustackError, match="exited with 1"):
        driver.up()
    project.configure(job={"teardown": "always", "wait": False})
    assert "Slice" not in driver.up()
    until(lambda: driver.held() == NOTHING)
    assert driver.records().release().reason == "job.teardown, after the job ended as failed"


def test_ttl_holds_for_a_slice_granted_after_the_client_left(driver, project):
    project.configure(job={"ttl": "2s"})
    driver.faults(hold=["WAITING_FOR_RESOURCES"])
    up = driver.start()
    until(lambda: "WAITING_FOR_RESOURCES" in driver.said)
    driver.cancel()
    assert up.exception()
    driver.forget("Slice")
    driver.faults(hold=[])
    until(lambda: driver.held() == NOTHING)
    driver.up()
    assert (driver.outputs("Slice")["status"], driver.held()) == ("released", NOTHING)


def test_a_ttl_added_later_stops_the_job_gently_and_keeps_its_log(driver, project):
    project.workload(run="trap 'echo saved; exit' TERM; sleep 600 & wait")
    driver.up()
    project.configure(job={"ttl": "8s"})
    assert "Slice" not in driver.up()
    until(lambda: driver.held() == NOTHING)
    records = driver.records()
    assert records.job().describe() == "Job job (attempt 1) was stopped: job.ttl ran out."
    assert archive.tail(records, records.job(), 1, 100) == "saved\n"


def test_the_permission_to_delete_is_tested_from_a_worker_before_launch(driver, project):
    project.configure(job={"teardown": "always"})
    driver.faults(errors=[{"call": "DELETE .*queuedResources", "who": "worker", "code": 7}], timing={"settle": 1})
    with pytest.raises(TpustackError, match=r"cannot delete the slice.*tpu\.nodes\.delete"):
        driver.up()
    assert driver.records().job() is None


def test_teardown_frees_a_slice_whose_set_up_failed(driver, project):
    project.configure(job={"teardown": "always"})
    project.workload(setup="false")
    driver.faults(timing={"idle_limit": 15})
    with pytest.raises(TpustackError, match="the step `setup` exited"):
        driver.up()
    until(lambda: driver.held() == NOTHING)
    assert "no job running" in driver.records().release().reason


def test_a_release_after_another_run_also_covers_the_declared_job(driver, project):
    project.configure(job={"teardown": "on-success"})
    project.workload(run="sleep 600")
    driver.up()
    project.write("edit", "")
    driver.up()
    job = driver.state["tpustack:index:Job", "main"]
    other = job.inputs | {"job": job.inputs["job"] | {"run": "true"}, "launcher": "run"}
    Job(targets.connect, driver.said, project.root).apply(job.outputs, other)
    until(lambda: driver.held() == NOTHING)
    driver.up()
    assert (driver.outputs("Slice")["status"], driver.held()) == ("released", NOTHING)
