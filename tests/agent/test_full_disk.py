"""A job that fills the disk: gaps in its log are marked, its verdict is true, and commands still work."""

import json
import re
import subprocess

import pytest

from support.agents import HOLD, NOTHING, bring_up, kill_agent, trainers, verdict, wait_for
from support.waiting import is_alive, until
from tpustack.core.records import Status

GAP = re.compile(r"\((\d+) bytes of output were lost: the disk was full\)")
LINES = "seq -f 'line %g of the log'"


class Disk:
    def __init__(self, folder):
        self._filler = folder / "filler"

    def fill(self):
        with self._filler.open("ab", buffering=0) as file, pytest.raises(OSError, match="No space"):
            while True:
                file.write(bytes(1 << 20))

    def free(self):
        self._filler.unlink()


@pytest.fixture
def disk(cloud):
    """Gives the workers one small disk between them, a little larger than what a launch wants free."""
    folder = cloud.folder / "workers"
    folder.mkdir(exist_ok=True)
    mount = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=220m", "tmpfs", folder], capture_output=True, text=True)
    if mount.returncode:
        pytest.skip(f"needs to mount a tmpfs: {mount.stderr}")
    yield Disk(folder)
    cloud.control("wipe")
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_gap_is_marked_with_its_size_and_no_two_lines_are_spliced(driver, project, cloud, disk, tmp_path):
    full, freed = wait_for(tmp_path / "full"), wait_for(tmp_path / "freed")
    printed = f"touch {tmp_path}/printed$TPUSTACK_WORKER"
    project.workload(run=f"echo $$ >~/pid; {LINES} 10; {full}; {LINES} 11 50000; {printed}; {freed}; echo the end")
    bring_up(driver)
    trainers(cloud)
    disk.fill()
    (tmp_path / "full").touch()
    until(lambda: len(list(tmp_path.glob("printed*"))) == 2)
    disk.free()
    (tmp_path / "freed").touch()
    assert verdict(driver).status is Status.SUCCEEDED
    whole = "".join(f"line {n} of the log\n" for n in range(1, 50001)) + "the end\n"
    before, lost, after = GAP.split(driver.log(1))
    assert whole.startswith(before[:-1]) and whole.endswith(after[1:]) and after.endswith("the end\n")
    assert len(before) + int(lost) + len(after) - len(whole) in (1, 2), "only the mark's own line ends are added"
    assert GAP.search(project.tpustack("logs"))


@pytest.mark.parametrize("code", [0, 3])
def test_a_job_that_ends_on_a_full_disk_gets_its_true_verdict(driver, project, cloud, disk, tmp_path, code):
    driver.faults(timing={"provisional": 1})
    project.workload(run=f"echo $$ >~/pid; {wait_for(tmp_path / 'full')}; {LINES} 5000; exit {code}")
    bring_up(driver)
    trainers(cloud)
    disk.fill()
    (tmp_path / "full").touch()
    assert verdict(driver).exit_code == code
    assert GAP.search(project.tpustack("logs"))
    for home in driver.homes():
        kill_agent(home)
    job = json.loads(project.tpustack("status", "--json"))["job"]
    assert (job["status"], job["code"], job["attempt"]) == ("failed" if code else "succeeded", code, 1)


def test_teardown_follows_a_job_that_ends_on_a_full_disk(driver, project, cloud, disk, tmp_path):
    project.configure(job={"teardown": "on-success"})
    project.workload(run=f"echo $$ >~/pid; {wait_for(tmp_path / 'full')}; {LINES} 5000")
    driver.up()
    trainers(cloud)
    disk.fill()
    (tmp_path / "full").touch()
    until(lambda: driver.held() == NOTHING)
    assert driver.attempt().status is Status.SUCCEEDED


@pytest.mark.parametrize("bucket", [{}, None], ids=["bucket", "no bucket"])
def test_commands_work_on_a_full_disk_and_run_says_how_to_make_room(driver, project, cloud, disk, bucket):
    project.configure(bucket=bucket)
    project.workload(run=HOLD)
    bring_up(driver)
    pids = trainers(cloud)
    disk.fill()
    assert json.loads(project.tpustack("status", "--json"))["workers"][1]["free_bytes"] == 0
    assert "the disk is nearly full" in project.tpustack("run", "--", "true", code=1)
    assert all(map(is_alive, pids))
    assert "was stopped" in project.tpustack("stop")
    assert not any(map(is_alive, pids))
    assert "started as worker 1" in project.tpustack("logs", "--agent")
    project.tpustack("exec", "-w", "1", "--", "rm ~/../../filler")
    assert "again" in project.tpustack("run", "--", "echo again")


def test_a_worker_that_reboots_with_a_full_disk_can_still_be_cleaned(driver, project, cloud, disk):
    project.workload(run=HOLD)
    bring_up(driver)
    trainers(cloud)
    project.tpustack("stop")
    disk.fill()
    cloud.control("reboot")
    project.tpustack("exec", "--", "rm -f ~/../../filler")
    assert "again" in project.tpustack("run", "--", "echo again")
