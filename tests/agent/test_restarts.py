"""What the slice must remember, or wait for, when it starts a job again by itself."""

import shutil
import time

import pytest

from support.agents import HOLD, trainers, wait_for
from support.waiting import is_alive, until
from tpustack.control import agents
from tpustack.core.protocol import STAGE, Stage
from tpustack.core.records import Limits, Status


@pytest.fixture(autouse=True)
def one_worker(project):
    project.configure(tpu={"accelerator": "v4-8"})


def test_after_a_reboot_the_job_waits_for_the_startup_script(driver, project, tmp_path):
    gate, disk = tmp_path / "gate", tmp_path / "disk"
    project.configure(tpu={"startup_script": f"#!/bin/sh\n{wait_for(gate)}\necho mounted >{disk}\n"})
    project.workload(run=f"cat {disk} && exec sleep 600")
    gate.touch()
    driver.up()
    until(lambda: driver.log(0))
    waiting = driver.homes()[0] / ".tpustack/steps/startup/log"
    for path in (gate, disk, waiting):
        path.unlink()
    driver.cloud.control("reboot")
    until(waiting.exists, "the agent to wait for the script")
    gate.touch()
    until(lambda: driver.attempt().number == 2 and driver.attempt().started and driver.log(0))
    assert driver.log(0) == "mounted\n"


def test_a_worker_0_whose_disk_was_wiped_starts_the_job_that_it_is_handed(driver, project):
    project.workload(run=HOLD)
    driver.up()
    job, home = driver.attempt().job, driver.homes()[0]
    driver.cloud.control("reboot", stay_down=True)
    shutil.rmtree(home / ".tpustack")
    with driver.pod() as pod:
        agents.ensure_agents(driver.handle(), pod)
        pod.ask(STAGE, Stage(job, None, {}))
    until(lambda: driver.attempt().sequence == 2 and driver.attempt().started)
    assert (driver.ended(1).status, driver.attempt().counts.preemptions) == (Status.INTERRUPTED, 1)


def test_a_worker_that_is_away_for_long_is_waited_for(driver, project):
    project.configure(tpu={"accelerator": "v4-16"})
    project.workload(run=HOLD)
    driver.faults(timing={"silence": 3, "provisional": 1, "ssh": 10})
    driver.up()
    driver.cloud.control("reboot", workers=[1], stay_down=True)
    ended = driver.ended(1).ending.time
    until(lambda: time.time() > ended + 12, "the wait for SSH to run out")
    driver.cloud.control("reboot", workers=[1])
    until(lambda: driver.attempt().number == 2 and driver.attempt().started)
    assert (driver.attempt().sequence, driver.attempt().counts.failed_starts) == (2, 0)


def test_a_desired_record_that_is_deleted_comes_back_with_its_limits(driver, project):
    project.configure(job={"ttl": "5h"})
    project.workload(run=HOLD)
    driver.up()
    records, pids = driver.records(), trainers(driver.cloud)
    before = records.read_desired().record
    records.bucket.delete(records.layout.of_owner("desired.json"))
    assert until(lambda: records.read_desired().record) == before
    assert all(map(is_alive, pids))


def test_a_bucket_that_the_stack_has_left_sets_no_limit(driver, project):
    project.configure(workload=None, job={"ttl": "5h"})
    driver.up()
    left = driver.records()
    project.configure(bucket={"name": "second-bucket"}, job={"ttl": "9h"})
    driver.up()
    assert left.read_desired().record.limits == Limits()
    assert driver.records().read_desired().record.limits.ttl == 9 * 3600


def test_the_longest_startup_script_fits_beside_the_timer(driver, project):
    project.configure(workload=None, job={"ttl": "5h"}, tpu={"startup_script": "#!/bin/sh\n#".ljust(100_000, "x")})
    driver.up()
    (node,) = driver.cloud.control("state")["nodes"]
    assert len(node["metadata"]["startup-script"]) <= 256 << 10  # Compute Engine's limit on one value
