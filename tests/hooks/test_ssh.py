"""Getting in, and staying in: late keys, OS Login, host keys, cut links, tunnels and firewalls."""

import sys
from dataclasses import replace

import pytest

from support.waiting import need, processes_under, until
from tpustack.core.errors import TpustackError
from tpustack.hooks import logs
from tpustack.hooks.pod import Pod
from tpustack.hooks.worker import Worker

# Lets three handshakes through at a time, each holding its place for a moment.
CROWDED_TUNNEL = """
import fcntl, os, runpy, sys, threading
for slot in range(3):
    place = open(f"slot{slot}", "w")
    try:
        fcntl.flock(place, fcntl.LOCK_EX | fcntl.LOCK_NB)
        break
    except OSError:
        pass
else:
    sys.exit("too many tunnels")
threading.Timer(0.1, place.close).start()
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(autouse=True)
def bare_hardware(project):
    project.configure(workload=None, bucket=None)


@pytest.fixture(params=["asyncssh", "openssh"])
def each_server(request, driver):
    if request.param == "openssh":
        need("sshd")
    driver.faults(ssh_server=request.param)


def through(driver, tunnel):
    pod, cloud = driver.pod(), driver.connection
    return Pod(
        pod.info, driver.outputs("Claim")["private_key"], replace(cloud.route, tunnel=tunnel), cloud.timing, driver.said
    )


def test_a_late_key_is_waited_for(driver, each_server):
    driver.faults(key_delay={1: 3})
    driver.up()
    assert "worker 1: it refuses the stack's SSH key" in driver.said
    assert driver.outputs("Slice")["status"] == "ready"


def test_a_key_that_is_never_taken_names_os_login_and_the_bill(driver, project):
    driver.faults(os_login="policy", timing={"ssh": 1})
    with pytest.raises(TpustackError, match=r"(?s)workers 0-1: it refuses.*OS Login.*exists and bills"):
        driver.up()
    driver.faults(timing={})
    project.configure(network={"os_login": True})
    assert driver.up()["Slice"] == "update"


def test_os_login_follows_the_project(driver):
    driver.faults(os_login="project")
    driver.up()
    assert any(call["call"].endswith("user@example.com:importSshPublicKey") for call in driver.cloud.control("journal"))


def test_a_changed_host_key_is_refused_before_anything_is_sent(driver, project, each_server):
    driver.up()
    driver.cloud.control("change_host_key", workers=[1])
    project.configure(workload="job")
    with pytest.raises(TpustackError, match="worker 1: its host key is not the one that Google reported"):
        driver.up()
    assert not any((home / ".tpustack" / "code").exists() for home in driver.homes())


@pytest.mark.parametrize("fault", ["cut", "silence"])
def test_a_broken_link_loses_no_line_and_no_exit_code(driver, project, each_server, tmp_path, fault):
    driver.faults(link_delay=0)
    project.configure(workload="job")
    project.workload(
        run=f"for n in 1 2 3; do until [ -e {tmp_path}/$n ]; do sleep 0.05; done; seq ${{n}}00 ${{n}}99; done\n"
        f"until [ -e {tmp_path}/end ]; do sleep 0.05; done; exit $((TPUSTACK_WORKER * 7))"
    )
    driver.up()
    driver.faults(timing={"silence": 3})
    seen = {0: [], 1: []}

    def follow():
        with driver.pod() as pod:
            pod.connect()
            return logs.follow(
                pod, pod.workers, "job", 1, lambda workers, lines: [seen[w].extend(lines) for w in workers]
            )

    following = driver.in_background(follow)
    for part in (1, 2, 3):
        (tmp_path / str(part)).touch()
        until(lambda count=100 * part: min(map(len, seen.values())) >= count)
        if part < 3:
            driver.cloud.control(fault)
    (tmp_path / "end").touch()
    record = following.result()
    assert (record.status, record.worker, record.code) == ("failed", 1, 7)
    assert seen[0] == seen[1] == [b"%d" % number for number in range(100, 400)]


def test_a_link_cut_just_after_launch_leaves_one_trainer(driver, project, monkeypatch):
    exchange, cut = Worker._exchange, set()

    def lose_the_first_answer(worker, request, *rest):
        answer = exchange(worker, request, *rest)
        if request["op"] == "jobs.start" and worker.index not in cut:
            cut.add(worker.index)
            raise EOFError
        return answer

    monkeypatch.setattr(Worker, "_exchange", lose_the_first_answer)
    project.configure(workload="job", job={"wait": True})
    project.workload(run="echo started >> ~/starts")
    driver.up()
    assert (cut, [(home / "starts").read_text() for home in driver.homes()]) == ({0, 1}, ["started\n"] * 2)


def test_a_locked_down_project_trains_through_a_tunnel_with_no_public_address(driver, project):
    driver.faults(ssh_sources=[])
    project.configure(workload="job", job={"wait": True}, network={"access": "iap", "nat": True})
    driver.up()
    assert [worker.get("external") for worker in driver.outputs("Slice")["pod"]["workers"]] == [None, None]
    assert driver.log(1) == "hello\n"
    driver.open_to_commands()
    assert "ProxyCommand" in project.tpustack("ssh", "-s", "dev", "--config")
    shell = project.start("sh", "-c", "echo 'echo in $TPUSTACK_WORKER' | tpustack ssh -s dev -w 1")
    assert shell.finish() == "in 1\n"


def test_a_tunnel_that_exits_shows_its_own_error_and_a_crowded_one_takes_turns(driver, project):
    project.configure(tpu={"accelerator": "v4-64"}, network={"access": "iap"})
    driver.up()
    refusal = pytest.raises(TpustackError, match=r"workers 0-7: the tunnel \(`sh`\) failed: 4033: not authorized")
    with through(driver, ["sh", "-c", "echo 4033: not authorized >&2"]) as pod, refusal:
        pod.each("connecting", Worker.connect)
    program = CROWDED_TUNNEL.replace("{", "{{").replace("}", "}}")
    with through(driver, [sys.executable, "-ISc", program, *driver.connection.route.tunnel[2:]]) as pod:
        pod.connect()
        step = {"name": "count", "script": "echo ran >> ~/runs", "arguments": [], "files": {}, "interruptible": True}
        empty = {"variables": {}, "unset": [], "secrets": {}}
        pod.call(
            "counting", "steps.run", {"step": step, "environment": empty, "position": None, "limit": 60, "spare": 0}
        )
    assert [(home / "runs").read_text() for home in driver.homes()] == ["ran\n"] * 8
    assert not processes_under(project.root)


@pytest.mark.parametrize(
    ("faults", "network", "words"),
    [
        ({"ssh_sources": []}, {}, "No firewall rule lets SSH into network default"),
        ({"ssh_sources": []}, {"access": "internal"}, "No firewall rule"),  # the workers' own rule does not count
        ({"ssh_sources": [], "ssh_source_tags": ["bastion"]}, {}, "No firewall rule"),
        ({"ssh_sources": ["10.128.0.0/9", "35.235.240.0/20"]}, {}, "No firewall rule"),
        ({"private_google_access": False}, {"access": "internal"}, "--enable-private-ip-google-access"),
    ],
)
def test_a_network_that_cannot_work_is_refused_before_queueing(driver, project, faults, network, words):
    driver.faults(**faults)
    project.configure(network=network)
    with pytest.raises(TpustackError, match=words):
        driver.up()
    assert driver.held() == ([], [])


@pytest.mark.parametrize(
    "faults",
    [
        {"regional_firewall_policy": True},
        {"errors": [{"call": "GET .*/firewallPolicies/", "code": 7}]},
        {"ssh_source_tags": ["bastion"]},
    ],
)
def test_a_way_in_that_cannot_be_ruled_out_only_warns(driver, project, faults):
    driver.faults(ssh_sources=[], **faults)
    project.configure(network={"access": "internal"})
    driver.up()
    assert "No firewall rule lets SSH" in driver.said


def test_ssh_open_to_the_world_draws_a_warning(driver):
    driver.faults(ssh_sources=["0.0.0.0/0"])
    driver.up()
    assert "opens SSH to the whole internet" in driver.said
