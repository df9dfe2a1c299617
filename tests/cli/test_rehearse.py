"""`tpustack rehearse`, and the README's commands."""

import re
import shutil
import signal
import subprocess
import sys

import pytest
import yaml

from support.project import REPOSITORY, Command, Project
from support.waiting import processes_under, until
from tpustack.config.stack_file import read_stack
from tpustack.control.plan import make_plan
from tpustack.project.workspace import twin_folder
from tpustack.rehearsal.client import Rehearsal

README = (REPOSITORY / "README.md").read_text()


@pytest.mark.parametrize("moment", [("--preempt", "3s"), ("--preempt-at", "has saved")])
def test_preempt_takes_the_slice_once_and_the_exit_code_is_the_jobs(project, engine, moment):
    project.configure(target=None, tpu={"accelerator": "v4-8"})
    checkpoint = '"$TPUSTACK_OUTPUT/checkpoint"'
    resume = f"if [ -e {checkpoint} ]; then echo resumed; echo it has saved; exit 5; fi"
    project.workload(run=f"{resume}; install -D /dev/null {checkpoint}; echo it has saved; sleep 600")
    before = (project.root / "stacks/Pulumi.dev.yaml").read_text()
    output = project.tpustack("rehearse", *moment, code=5)
    assert "[0] resumed" in output
    assert "saved nothing" not in output
    assert "A rehearsal cannot show" in output
    ours = [line for line in output.splitlines() if not line.startswith("[0] ")]
    assert (len(ours) <= 30, "slice   1 worker ready in us-central2-b" in ours, "pulumi:" in output) == (
        True,
        True,
        False,
    )
    assert (project.root / "stacks/Pulumi.dev.yaml").read_text() == before
    until(lambda: not processes_under(project.root), "everything to exit", limit=5)


def test_faults_happen_on_demand_to_a_kept_rehearsal_and_never_to_a_real_stack(project, engine):
    project.configure(target=None, tpu={"accelerator": "v4-8"})
    project.workload(run='echo "attempt $TPUSTACK_ATTEMPT"; [ $TPUSTACK_ATTEMPT = 3 ] || sleep 600')
    assert "dev is a real stack" in project.tpustack("rehearse", "--fault", "preempt", code=1)
    assert "no other flag" in project.tpustack("rehearse", "--fault", "reboot", "--keep", code=1)
    rehearse = project.start("tpustack", "rehearse", "--keep")
    try:
        until(lambda: "[0] attempt 1" in rehearse.output, limit=300)
        for flags in ([], ["--destroy"]):
            assert "Another `tpustack rehearse` of dev is running" in project.tpustack("rehearse", *flags, code=1)
        rehearse.terminate()
        assert "The rehearsal was interrupted.\nKept" in rehearse.finish(130)
        assert "Stack dev is valid" in project.tpustack("check", "-s", "dev-rehearsal")
        assert "For its kept rehearsal, add -s dev-rehearsal." in project.tpustack(
            "jobs", env={"PULUMI_STACK": "dev"}, code=1
        )
        project.tpustack("rehearse", "-s", "dev-rehearsal", "--fault", "reboot")
        until(lambda: "[0] attempt 2" in project.tpustack("logs", "-s", "dev-rehearsal", "--no-follow", code=None))
        assert "`tpustack watch -s dev-rehearsal`" in project.tpustack("rehearse", "--fault", "preempt")
        assert "no local slice that is ready" in project.tpustack("rehearse", "--fault", "preempt", code=1)
        assert "(attempt 3) succeeded" in project.tpustack("watch", "-s", "dev-rehearsal")
        locks = twin_folder(project.root, "dev") / "backend/.pulumi/locks/organization/tpustack/dev-rehearsal"
        locks.mkdir(parents=True, exist_ok=True)
        (locks / "of-a-killed-pulumi.json").write_text('{"pid": 1}')
    finally:
        project.end_processes()
        said = project.tpustack("rehearse", "--destroy")
    assert said.endswith("The rehearsal of dev is destroyed.\n")
    assert "host key" not in said
    assert "locked" not in said
    until(lambda: not processes_under(project.root), "everything to exit", limit=5)


@pytest.mark.parametrize("is_begun_again", [False, True])
def test_a_watch_that_is_buying_a_slice_ends_with_its_rehearsal(project, engine, is_begun_again):
    project.configure(target=None, tpu={"accelerator": "v4-8"})
    project.workload(run="echo training; sleep 600")
    rehearse = project.start("tpustack", "rehearse", "--keep")
    try:
        until(lambda: "[0] training" in rehearse.output, limit=300)
        rehearse.terminate()
        rehearse.finish(130)
        cloud = Rehearsal(twin_folder(project.root, "dev") / "cloud")
        cloud.control("faults", busy=["v4-8"])
        cloud.control("preempt")
        watch = project.start("tpustack", "watch", "-s", "dev-rehearsal")
        until(lambda: "WAITING_FOR_RESOURCES" in watch.output)
        watch.send_signal(signal.SIGSTOP)  # so that it sees nothing of the destroy until the cloud has gone
        project.tpustack("rehearse", "--destroy")
        if is_begun_again:
            project.workload(run="true")
            project.tpustack("rehearse", "--keep")
        watch.send_signal(signal.SIGCONT)
        until(lambda: watch.poll() is not None, "`watch` to end", limit=60)
        assert watch.finish(0).endswith("The stack was destroyed.\n")
    finally:
        project.end_processes()
        project.tpustack("rehearse", "--destroy", code=None)


def test_a_fault_reaches_a_local_stack(stack, cloud):
    stack.configure(workload=None, tpu={"accelerator": "v4-8"})
    stack.pulumi("up")
    stack.tpustack("rehearse", "--fault", "preempt")
    until(lambda: not cloud.control("state")["nodes"], "the slice to go")


def test_a_job_that_saves_nothing_is_told_so_in_a_folder_with_spaces(tmp_path, engine):
    project = Project(tmp_path / "my project é")
    project.configure(target=None, tpu={"accelerator": "v4-8"})
    project.workload(setup="pip install --no-index pip", run="[ $TPUSTACK_ATTEMPT = 2 ] || sleep 600")
    assert "saved nothing in $TPUSTACK_OUTPUT" in project.tpustack("rehearse", "--preempt", "1s")
    assert "Run `tpustack rehearse -s dev-rehearsal --keep`" in project.tpustack("stop", "-s", "dev-rehearsal", code=1)


def test_a_failure_in_pulumi_is_shown_once_without_its_display(project, engine):
    project.configure(target=None)
    project.workload(setup="echo no such tool in $HOME; exit 3")
    output = project.tpustack("rehearse", code=True)
    assert "error: Job job did not start. Set-up step setup failed on workers 0-1" in output
    assert (output.count("error:"), output.count("exited with 3:\nno such tool"), "pulumi:" in output) == (1, 1, False)


def test_with_no_engine_the_job_still_runs_through_the_hooks(project):
    project.workload(run='echo "$TPUSTACK_WORKERS workers"')
    too_old = "from tpustack import cli; from tpustack.project import binary; binary.OLDEST = (99, 0, 0); cli.main()"
    output = project.start(sys.executable, "-c", too_old, "rehearse").finish()
    assert "No Pulumi CLI 99.0.0 or later was found" in output
    assert "2 workers" in output
    assert "$ pulumi" not in output
    until(lambda: not processes_under(project.root), "everything to exit", limit=5)


def test_the_readmes_yaml_loads(project):
    blocks = re.findall(r"```yaml\n# ([^\s:]+)[^\n]*\n(.*?)```", README, re.DOTALL)
    for name, text in blocks:
        (project.root / name).parent.mkdir(exist_ok=True)
        (project.root / name).write_text(text)
        assert yaml.safe_load(text) == yaml.safe_load((REPOSITORY / name).read_text())
    plan = make_plan(project.root, read_stack(project.root, "dev-v5e-16"))
    assert (len(blocks), plan.job.name, plan.stack.config.tpu.capacity) == (2, "jax-digits", "spot")


def test_the_readmes_steps_to_a_tpu_work_on_a_local_stack(tmp_path, cloud, engine):
    """All but installing, which test_install.py covers, and logging in to Google."""
    steps = re.search(r"## To a real TPU.*?```sh\n(.*?)```", README, re.DOTALL)[1]
    lines = re.findall(r"^tpustack init .*", README, re.MULTILINE)
    lines += [line for line in steps.splitlines() if line.startswith(("tpustack", "pulumi", "cd "))]
    assert len(lines) >= 7
    # The stack is made a small local one, and Pulumi is told not to ask.
    local = "pulumi config set tpustack:target local; pulumi config set --path tpustack:tpu.accelerator v5e-1"
    script = "\n".join(f"{local}\n{line}" if "gcp:project" in line else line for line in lines)
    variables = {"PULUMI_HOME": str(tmp_path / "home"), "HOME": str(tmp_path), "PULUMI_SKIP_CONFIRMATIONS": "true"}
    (tmp_path / "work/model").mkdir(parents=True)
    (tmp_path / "work/model/train.py").write_text("print('trained')")
    output = Command(["bash", "-ec", script], tmp_path / "work", variables).finish()
    assert "[0] trained" in output
    assert cloud.control("state")["requests"] == []


@pytest.mark.heavy
def test_the_demo_trains_and_leaves_nothing(engine):
    def status():
        return subprocess.run(["git", "status", "--porcelain"], cwd=REPOSITORY, capture_output=True, check=True).stdout

    assert "\nmake demo " in README
    before = status()
    output = Command([shutil.which("make"), "demo"], REPOSITORY).finish()
    assert "4 workers form one cluster of 16 devices" in output
    assert len([line for line in output.splitlines() if not line.startswith("[")]) <= 30
    assert re.search("resumed from step 1[05]0", output)
    (checkpoints,) = REPOSITORY.glob(".tpustack/rehearsals/local/cloud/buckets/*/local-rehearsal/jax-digits")
    assert {path.parent.name for path in checkpoints.glob("*/commit_success.txt")} == {"150", "200"}
    assert float(re.search(r"test accuracy ([\d.]+)%", output)[1]) >= 95
    assert status() == before
    until(lambda: not processes_under(REPOSITORY / ".tpustack"), "everything to exit", limit=5)


def test_renew_buys_a_released_slice_again_and_never_replaces_a_live_one(stack, cloud):
    stack.configure(tpu={"accelerator": "v4-8"}, job={"teardown": "on-success"})
    stack.workload(run="[ $TPUSTACK_ATTEMPT = 1 ] || sleep 600")
    stack.pulumi("up")
    until(lambda: not cloud.control("state")["requests"], "the release")
    assert "`tpustack renew" in stack.tpustack("run", code=1)
    assert "(attempt 2) started" in stack.tpustack("renew", "--yes")
    assert "has a slice already" in stack.tpustack("renew", "--yes", code=1)
    cloud.control("preempt")
    assert "lost, and not released" in stack.tpustack("renew", "--yes", code=1)
