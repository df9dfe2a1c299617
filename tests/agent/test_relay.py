"""Worker 0 relays for those who hold the stack's key, over one connection, and commands get by without it."""

import json
import socket
import ssl
from contextlib import ExitStack, suppress

import psutil
import pytest

from support.agents import HOLD, agent_log, agent_pid, bring_up, trainers, verdict, wait_for, workers
from support.waiting import is_alive, until
from tpustack.core.channel import MAX_LINE_BYTES, RequestFrame
from tpustack.core.codec import dumps
from tpustack.core.protocol import EXECUTE, RELAY_PORT, VERSION, Execute
from tpustack.core.records import Status
from tpustack.hooks.relay_key import relay_key
from tpustack.provider.claim import new_identity

FOUR = {"accelerator": "v4-32"}


def connect(address, key_file=None, tls=False):
    """Connect to the relay of one of this test's workers, without checking who answers."""
    connection = socket.create_connection((address, RELAY_PORT), timeout=30)
    if not (tls or key_file):
        return connection
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if key_file:
        context.load_cert_chain(key_file)
    return context.wrap_socket(connection)


def answer(connection, data):
    """Send, and return the first that comes back; nothing if the relay hangs up."""
    with connection, suppress(ConnectionError, ssl.SSLError):
        connection.sendall(data)
        reply = connection.recv(1 << 16)
        return b"" if reply[:1] == b"\x15" and len(reply) == 7 else reply  # a TLS alert
    return b""


def write_key(path, ssh_key):
    path.write_text(relay_key(ssh_key))
    return path


def test_without_the_key_nothing_is_run_or_read_and_the_job_goes_on(driver, project, cloud, tmp_path):
    project.workload(run=wait_for(tmp_path / "go"))
    bring_up(driver)
    ours = write_key(tmp_path / "ours.pem", driver.outputs("Claim")["private_key"])
    theirs = write_key(tmp_path / "theirs.pem", new_identity()["private_key"])
    ran = tmp_path / "ran"
    request = dumps(RequestFrame(VERSION, EXECUTE.name, Execute(f"touch {ran}", False, None))) + b"\n"
    oversized = b"x" * (MAX_LINE_BYTES + (1 << 20))
    agents = [agent_pid(home) for home in driver.homes()]
    for address in (worker["address"] for worker in workers(cloud)):
        for data in (request, bytes(range(256)) * 16, b"\x16\x03\x01\xff\xff" + bytes(70_000), oversized):
            assert answer(connect(address), data) == b""
            assert answer(connect(address, tls=True), data) == b""
            assert answer(connect(address, theirs), data) == b""
        assert not ran.exists()
        for data in (b"\xff\xfe\n", b"[]\n", b"[" * 100_000 + b"\n", oversized):
            assert answer(connect(address, ours), data) == b""
        assert answer(connect(address, ours), request), "with the key, the same request is answered"
        until(ran.exists)
        ran.unlink()
    (tmp_path / "go").touch()
    assert verdict(driver).status is Status.SUCCEEDED
    assert all(map(is_alive, agents))
    for home in driver.homes():
        assert agent_log(home).count("refused a connection to the relay") == 1
        assert "Traceback" not in agent_log(home)


def test_idle_connections_hold_up_no_launch_and_are_dropped(driver, project, cloud):
    project.workload(run=HOLD)
    bring_up(driver)
    # The agents must meet afresh, among the idle ones.
    project.tpustack("stop")
    cloud.control("reboot")
    project.tpustack("exec", "--", "true")
    with ExitStack() as held:
        idle = [held.enter_context(connect(workers(cloud)[1]["address"])) for _ in range(600)]
        idle.append(held.enter_context(connect(workers(cloud)[0]["address"])))
        idle[-2].sendall(b"\x16\x03\x01")  # the start of a handshake
        assert "succeeded" in project.tpustack("run", "--", "true")
        for connection in idle:
            with suppress(ConnectionError):
                assert connection.recv(1) == b""


def test_the_relay_listens_on_the_internal_address_alone_and_its_key_stays_private(driver, cloud):
    driver.up()
    for worker, home in zip(workers(cloud), driver.homes(), strict=True):
        sockets = psutil.Process(agent_pid(home)).net_connections()
        assert [tuple(s.laddr) for s in sockets if s.status == "LISTEN"] == [(worker["address"], RELAY_PORT)]
        for name in ("", "relay.pem", "agent.json", "agent.sock"):
            assert (home / ".tpustack" / name).stat().st_mode & 0o077 == 0
    secret = relay_key(driver.outputs("Claim")["private_key"]).splitlines()[-2]
    assert secret not in json.dumps(cloud.control("state"))
    stored = [path for path in (cloud.folder / "buckets").rglob("*") if path.is_file()]
    assert stored and not any(secret.encode() in path.read_bytes() for path in stored)


@pytest.mark.parametrize("access", ["external", "iap"])
def test_each_command_opens_one_connection(driver, project, cloud, access):
    driver.faults(link_delay=0)
    project.configure(tpu=FOUR, network={"access": access})
    project.workload(run=HOLD)
    bring_up(driver)
    project.write("edit", "")
    commands = [
        ("run", "--", "echo worker $TPUSTACK_WORKER"),
        ("run", "--detach", "--", "echo worker $TPUSTACK_WORKER; exec sleep 600"),
        ("exec", "--", "echo worker $TPUSTACK_WORKER"),
        ("exec", "-w", "3", "--", "echo worker $TPUSTACK_WORKER"),
        ("logs", "--no-follow"),
        ("logs", "--agent"),
        ("status",),
        ("stop",),
    ]
    for command in commands:
        before = [worker["connections"] for worker in workers(cloud)]
        said = project.tpustack(*command)
        opened = [worker["connections"] - count for worker, count in zip(workers(cloud), before, strict=True)]
        assert opened == [1, 0, 0, 0], command
        assert "worker 3" in said or "--detach" in command or command == ("stop",), said


def test_with_worker_0_down_commands_reach_the_rest(stack, cloud):
    cloud.control("faults", timing={"silence": 120})  # or the others would end the job by themselves
    stack.configure(tpu=FOUR)
    stack.workload(run=f"echo worker $TPUSTACK_WORKER; {HOLD}")
    stack.pulumi("up")
    pids = trainers(cloud)
    until(lambda: len(list(cloud.folder.glob("buckets/*/.tpustack/dev/agents/*/worker-0.log"))) == 1)
    until(lambda: list(cloud.folder.glob("buckets/*/.tpustack/dev/**/worker-0/log.*")))
    cloud.control("faults", refusing=[0])
    cloud.control("reboot", workers=[0], stay_down=True)
    report = json.loads(stack.tpustack("status", "--json").splitlines()[-1])
    assert [worker["state"] for worker in report["workers"]] == ["unreachable", "running", "running", "running"]
    logs = stack.tpustack("logs", "--no-follow")
    assert all(f"[{n}] worker {n}" in logs for n in range(4)) and "failed on worker 0" in logs
    agents = stack.tpustack("logs", "--agent")
    assert all(f"started as worker {n}" in agents for n in range(4))
    ran = stack.tpustack("exec", "--", "echo here $TPUSTACK_WORKER", code=1)
    assert all(f"[{n}] here {n}" in ran for n in (1, 2, 3)) and "worker 0" in ran
    stack.tpustack("exec", "-w", "2-3", "--", "true")
    assert "was stopped" in stack.tpustack("stop")
    assert not any(map(is_alive, pids))
    cloud.control("faults", refusing=[])
    cloud.control("reboot", workers=[0])
    until(lambda: json.loads(stack.tpustack("status", "--json"))["job"]["status"] != "running")
    job = json.loads(stack.tpustack("status", "--json"))["job"]
    assert (job["status"], job["attempt"]) == ("stopped", 1)
