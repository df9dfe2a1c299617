"""`pulumi` interrupted or killed, then the documented recovery."""

import os
import random
import signal
import time

import pytest

from support.waiting import processes_under, until

SIGNALS = {
    "one SIGINT": [signal.SIGINT],
    "two SIGINTs": [signal.SIGINT] * 2,
    "SIGHUP": [signal.SIGHUP],
    "SIGKILL": [signal.SIGKILL],
}


@pytest.fixture(autouse=True)
def one_worker(project):
    project.configure(tpu={"accelerator": "v4-8"})
    project.workload(run="exec sleep 600")


def end(stack, command, signals):
    for number in signals:
        if command.poll() is None:
            os.killpg(command.pid, number)  # as a terminal does
        if len(signals) > 1:
            until(lambda: "cancel" in command.output or command.poll() is not None)
    command.wait(60)
    until(lambda: not processes_under(stack.root), "the plugins to exit")
    if signal.SIGINT not in signals or len(signals) > 1:
        stack.pulumi("cancel", "--yes")


def counts(cloud):
    state = cloud.control("state")
    trainers = [
        process for process in processes_under(cloud.folder / "workers") if process.cmdline() == ["sleep", "600"]
    ]
    assert set(state["most_slices"].values()) <= {1}
    return len(state["requests"]), len(state["nodes"]), len(trainers)


@pytest.mark.parametrize(
    ("how", "moment"),
    [
        ("one SIGINT", "queue"),
        ("SIGKILL", "queue"),
        ("two SIGINTs", "set-up"),
        ("SIGHUP", "launch"),
        ("SIGKILL", "create"),
    ],
)
def test_up_finishes_what_an_ended_up_began(stack, cloud, tmp_path, how, moment):
    stack.configure(job={"wait": moment == "launch"})
    stack.workload(
        setup=f"echo building; until [ -e {tmp_path}/go ]; do sleep 0.1; done" if moment == "set-up" else None
    )
    cloud.control("faults", hold={"queue": ["WAITING_FOR_RESOURCES"], "create": ["CREATING"]}.get(moment, []))
    up = stack.start("pulumi", "up", "--yes", "--skip-preview")
    words = {"queue": "is WAITING_FOR", "create": "requesting", "set-up": "building", "launch": "started on worker"}
    until(lambda: words[moment] in up.output)
    end(stack, up, SIGNALS[how])
    assert "Traceback" not in up.output
    if how == "one SIGINT":
        assert "`pulumi destroy` cancels it" in up.output
    (tmp_path / "go").touch()
    cloud.control("faults", hold=[])
    stack.configure(job={"wait": False})
    stack.pulumi("up")
    until(lambda: counts(cloud) == (1, 1, 1))


def test_destroy_after_a_kill_in_the_queue_removes_the_request_though_an_iam_delete_fails(stack, cloud):
    failing = {"call": "DELETE .*IAMMember", "code": 7, "message": "no setIamPolicy"}
    cloud.control("faults", hold=["WAITING_FOR_RESOURCES"], errors=[failing])
    up = stack.start("pulumi", "up", "--yes", "--skip-preview")
    until(lambda: "is WAITING_FOR" in up.output)
    end(stack, up, SIGNALS["SIGKILL"])
    assert "no setIamPolicy" in stack.pulumi("destroy", code=True)
    assert counts(cloud) == (0, 0, 0)


def test_a_kill_cannot_spoil_our_backend_and_a_plain_one_is_mended_as_told(stack, monkeypatch):
    assert not list(stack.backend.rglob("*.attrs"))
    monkeypatch.setenv("PULUMI_BACKEND_URL", stack.backend.as_uri())
    (stack.backend / ".pulumi/stacks/tpustack/dev.json.attrs").touch()  # as a kill between truncating and writing
    advice = stack.tpustack("status", "-s", "dev", code=1).rpartition("Run: ")[2]
    stack.start("sh", "-c", advice).finish()
    stack.pulumi("destroy", "-s", "dev")


@pytest.mark.chaos
@pytest.mark.parametrize("seed", range(10))
def test_five_kills_at_random_moments_leak_nothing(stack, cloud, seed):
    chance = random.Random(seed)
    for _ in range(5):
        landed = False
        while not landed:  # a command that ended by itself first is no kill
            verb = chance.choice(["up", "up", "up", "destroy"])
            command = stack.start("pulumi", verb, "--yes", "--skip-preview")
            # By lines printed, not seconds, so that the moments cover every step on any machine.
            lines = chance.randrange(2, 90)
            until(
                lambda command=command, lines=lines: command.output.count("\n") >= lines or command.poll() is not None
            )
            time.sleep(chance.random() / 10)
            landed = command.poll() is None
        end(stack, command, SIGNALS[chance.choice(["SIGKILL", "SIGKILL", "SIGHUP", "two SIGINTs"])])
        assert max(counts(cloud)) <= 1
    stack.pulumi("destroy")
    until(lambda: counts(cloud) == (0, 0, 0))
