"""A stack that release 8791cf6 brought up goes on working after tpustack is upgraded in place."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import yaml

from support.project import BIN, REPOSITORY, Command
from support.waiting import is_alive, processes_under, until

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]

RELEASE = "8791cf6"
TRAINER = """
echo $$ >~/trainer
echo "attempt $TPUSTACK_ATTEMPT"
echo "plot $TPUSTACK_ATTEMPT" >"$TPUSTACK_ARTIFACTS/plot"
until [ -e {gate} ]; do sleep 0.2; done
"""
# Either release can run this, and the old one must: the new one would replace the rehearsal's daemon.
CONTROL = """
import json, sys
from tpustack.rehearsal.client import Rehearsal
print(json.dumps(Rehearsal.join().control(sys.argv[1], **json.loads(sys.argv[2]))))
"""


@pytest.fixture(scope="module")
def released_source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=REPOSITORY)
    subprocess.run(["tar", "-xf", "-", "-C", folder], input=archive, check=True)
    return folder


class Installation:
    """The old release in an environment of its own, and a project that its `init` wrote."""

    def __init__(self, folder, source, engine):
        self.folder, self.source = folder, source
        self.environment, self.root, self.gate = folder / "environment", folder / "work", folder / "gate"
        others = [entry for entry in os.get_exec_path() if entry != str(BIN)]
        self.variables = {
            "PATH": os.pathsep.join([str(self.environment / "bin"), str(engine.parent), *others]),
            "PULUMI_BACKEND_URL": f"{folder.as_uri()}?metadata=skip",
            "TPUSTACK_REHEARSAL_DIR": str(folder / "cloud"),
        }
        self.root.mkdir()
        self.run(BIN / "uv", "venv", "--python", sys.executable, self.environment)
        self._install("--constraint", source / "requirements.lock", source)
        self.run("tpustack", "init")

    def _install(self, *arguments):
        self.run(BIN / "uv", "pip", "install", "--python", self.environment, *arguments)

    def upgrade(self):
        self._install("--reinstall-package", "tpustack", REPOSITORY)

    def configure(self, **config):
        path = self.root / "stacks/Pulumi.dev.yaml"
        content = yaml.safe_load(path.read_text())
        content["config"] |= {f"tpustack:{key}": value for key, value in config.items()}
        path.write_text(yaml.safe_dump(content))

    def declare(self, **config):
        folder = self.root / "workloads/job"
        folder.mkdir()
        run = TRAINER.format(gate=self.gate)
        workload = {"framework": "none", "python": "{}.{}".format(*sys.version_info), "run": run}
        (folder / "workload.yaml").write_text(yaml.safe_dump(workload | {"setup": "echo ran >>~/set-ups"}))
        self.configure(target="local", tpu={"accelerator": "v4-16", "zone": "us-central2-b"}, workload="job", **config)

    def start(self, *command, **variables):
        return Command(command, self.root, self.variables | variables)

    def run(self, *command, code=0, **variables):
        return self.start(*command, **variables).finish(code)

    def run_old(self, *command, code=0):
        """As a teammate who has not upgraded."""
        return self.run(*command, code=code, PYTHONPATH=str(self.source / "infra"))

    def pulumi(self, verb, *flags):
        return self.run("pulumi", verb, "--yes", "--skip-preview", *flags)

    def control(self, action, **arguments):
        return json.loads(self.run("python", "-c", CONTROL, action, json.dumps(arguments)))

    def node_ids(self):
        return [node["id"] for node in self.control("state")["nodes"]]

    def homes(self):
        return sorted(path.parent for path in self.folder.glob("**/cloud/workers/*/*/system"))

    def trainers(self):
        def pids():
            found = [(home / "trainer").read_text() for home in self.homes() if (home / "trainer").exists()]
            return len(found) == 2 and all(found) and all(map(is_alive, found)) and found

        return until(pids, "two trainers")

    def job(self, *flags):
        return json.loads(self.run("tpustack", "status", "--json", *flags).splitlines()[-1])["job"]


@pytest.fixture
def installed(tmp_path, released_source, engine):
    made = Installation(tmp_path, released_source, engine)
    # Keeps the rehearsal, and the faults that a test sets, from going away between two commands.
    holder = made.start(
        "python", "-c", "import signal, tpustack.rehearsal.client as c; c.Rehearsal.join(); signal.pause()"
    )
    yield made
    holder.kill()
    holder.wait()
    for cloud in tmp_path.glob("**/cloud/endpoint.json"):
        shutil.rmtree(cloud.parent, ignore_errors=True)  # its daemon then ends the workers, and exits
    until(lambda: not processes_under(tmp_path), "the rehearsal to exit")


def test_a_running_job_lives_through_the_upgrade_and_every_command_works_on_it(installed):
    installed.declare(job={"teardown": "always", "ttl": "1h"})
    installed.pulumi("up")
    nodes, trainers = installed.node_ids(), installed.trainers()

    installed.upgrade()
    assert "replace" not in installed.run("pulumi", "preview")
    assert "replace" not in installed.pulumi("up")
    assert (installed.node_ids(), installed.trainers()) == (nodes, trainers)
    installed.pulumi("up", "--expect-no-changes")

    assert installed.job().items() >= {"name": "job", "attempt": 1, "status": "running", "launcher": "up"}.items()
    assert "[0-1] attempt 1" in installed.run("tpustack", "logs", "--no-follow")
    assert "[0-1] 1" in installed.run("tpustack", "exec", "--", "printenv", "TPUSTACK_ATTEMPT")
    assert "in 1" in installed.run("sh", "-c", "echo 'echo in $TPUSTACK_WORKER' | tpustack ssh -w 1")
    installed.run("tpustack", "push", "Pulumi.yaml", "~")
    assert all((home / "Pulumi.yaml").exists() for home in installed.homes())
    installed.run("tpustack", "fetch")
    assert (installed.root / "fetched/worker-1/plot").read_text() == "plot 1\n"
    assert "is running" in installed.run("tpustack", "watch", "--once")
    assert "No orphans" in installed.run("tpustack", "orphans")
    assert installed.trainers() == trainers

    for command in (["run"], ["stop"], ["watch", "--once"]):
        assert "written by a newer tpustack. Upgrade tpustack." in installed.run_old("tpustack", *command, code=1)
    assert "written by a newer tpustack" in installed.run_old("pulumi", "up", "--yes", "--skip-preview", code=True)
    assert (installed.node_ids(), installed.trainers()) == (nodes, trainers)

    watch = installed.start("tpustack", "watch")
    until(lambda: "is running" in watch.output)
    installed.control("preempt")
    until(lambda: (installed.job() or {}).items() >= {"attempt": 2, "status": "running"}.items(), limit=200)
    assert installed.node_ids() not in ([], nodes)
    assert "[0-1] attempt 1" in installed.run("tpustack", "logs", "--attempt", "1")
    installed.gate.touch()
    assert "(attempt 2) succeeded" in watch.finish()
    until(lambda: not installed.node_ids(), "job.teardown to free the slice")

    installed.pulumi("destroy")
    state = installed.control("state")
    assert (state["requests"], state["nodes"]) == ([], [])
    assert [resource["type"] for resource in state["resources"]] == ["gcp:storage/bucket:Bucket"]


def test_commands_work_before_the_first_up_and_the_old_timer_leaves_the_slice_alone(installed):
    idle_limit, pass_seconds = 20, 1.5
    installed.declare(job={"teardown": "always", "ttl": "1h"})
    installed.control("faults", timing={"idle_limit": idle_limit})
    installed.pulumi("up")
    nodes, trainers = installed.node_ids(), installed.trainers()

    installed.upgrade()
    assert installed.job()["status"] == "running"
    assert installed.trainers() == trainers
    assert "Job job (attempt 2) started" in installed.run("tpustack", "run", "--detach")
    assert not any(map(is_alive, trainers))
    assert [(home / "set-ups").read_text() for home in installed.homes()] == ["ran\n"] * 2

    # Each of the old timers reads the policy once a pass.
    timers = [p for p in processes_under(installed.folder) if (p.info["cmdline"] or [])[-1:] == ["timer"]]
    assert timers
    installed.control("journal", clear=True)

    def passes():
        return sum(call["call"].endswith("/policy.json") for call in installed.control("journal")) / len(timers)

    until(lambda: installed.node_ids() != nodes or passes() > 1.5 * idle_limit / pass_seconds, limit=200)
    assert (installed.node_ids(), installed.job()["status"]) == (nodes, "running")
    assert "was stopped" in installed.run("tpustack", "stop")


def test_logs_and_artifacts_of_a_destroyed_stack_open(installed):
    installed.declare(job={"wait": True})
    installed.gate.touch()
    installed.pulumi("up")
    installed.pulumi("destroy")

    installed.upgrade()
    assert "[0-1] attempt 1" in installed.run("tpustack", "logs")
    installed.run("tpustack", "fetch")
    assert (installed.root / "fetched/worker-0/plot").read_text() == "plot 1\n"
    installed.pulumi("up")
    assert "[0-1] attempt 2" in installed.run("tpustack", "logs")


def test_a_kept_rehearsal_with_no_bucket_still_opens(installed):
    installed.declare(bucket=False)
    rehearse = installed.start("tpustack", "rehearse", "--keep")
    until(lambda: "attempt 1" in rehearse.output.partition("Duration:")[2], limit=300)
    rehearse.terminate()
    assert "Kept" in rehearse.finish(130)
    trainers, twin = installed.trainers(), ("-s", "dev-rehearsal")

    installed.upgrade()
    assert installed.job(*twin)["status"] == "running"
    assert installed.trainers() == trainers
    installed.gate.touch()
    assert "(attempt 1) succeeded" in installed.run("tpustack", "logs", *twin)
    assert "[0-1] attempt 2" in installed.run("tpustack", "run", *twin)
    installed.run("tpustack", "rehearse", "--destroy")
    until(lambda: not processes_under(installed.root / ".tpustack"), "everything to exit")
