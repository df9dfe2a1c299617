"""The agent is installed once, comes back by itself, and is reached by every login. A job notices none of it."""

import fcntl
import getpass
import os
import signal
from concurrent import futures
from dataclasses import replace

import pytest

from support.agents import HOLD, agent_log, agent_pid, bring_up, kill_agent, trainers, verdict, wait_for
from support.driver import Transcript
from support.waiting import is_alive, until
from tpustack.control import agents
from tpustack.core.errors import CancelledError, TpustackError
from tpustack.core.protocol import UNIT_FILE
from tpustack.core.records import Status
from tpustack.hooks.install import install_agents, uninstall_agents

# The stand-ins keep to the worker's own folder, and refuse what they do not model.
SUDO = """#!/bin/bash
echo "${*:1:5}" >>"$TPUSTACK_SYSTEM_ROOT/sudo.calls"
case "$*" in
"-n install -m 644 /dev/stdin /etc/"*) cat >"$TPUSTACK_SYSTEM_ROOT$6" ;;
"-n rm -f /etc/"*) rm -f "$TPUSTACK_SYSTEM_ROOT$4" ;;
"-n systemctl "*) exec "$(dirname "$0")/systemctl" "${@:3}" ;;
"-n -H -u alice bash -c "*) HOME=$HOME/alice exec "${@:5}" ;;
*) echo "sudo: a password is required" >&2; exit 1 ;;
esac
"""
SYSTEMCTL = """#!/bin/bash
case "$*" in
"is-active --quiet "*.timer) exec test -e "$TPUSTACK_SYSTEM_ROOT/timer.on" ;;
"stop "*.timer) exec rm "$TPUSTACK_SYSTEM_ROOT/timer.on" ;;
"start --no-block "*.timer) exec touch "$TPUSTACK_SYSTEM_ROOT/timer.on" ;;
esac
[ "$1 $2" = "enable --now" ] || [ "$1 $2" = "start --no-block" ] || exit 0
unit=$TPUSTACK_SYSTEM_ROOT/etc/systemd/system/$3
start=$(sed -n 's/^ExecStart=//p' "$unit")
grep -qx Restart=on-failure "$unit" && start="until $start; do sleep 0.1; done"
setsid -f bash -c "$start" </dev/null >/dev/null 2>&1
"""


@pytest.fixture
def stand_ins(cloud):
    """Puts a `sudo` and a `systemctl` first on the workers' PATH."""
    sudo, systemctl = cloud.folder / "bin/sudo", cloud.folder / "bin/systemctl"
    refusing = sudo.read_text()
    sudo.write_text(SUDO)
    systemctl.write_text(SYSTEMCTL)
    systemctl.chmod(0o755)
    yield
    sudo.write_text(refusing)
    systemctl.unlink()


def unit_of(home):
    return home / f"system{UNIT_FILE}"


def install(driver, **changes):
    """Install as `up` does, with settings that a rehearsal does not have by itself."""
    handle = driver.handle()
    with driver.pod() as pod:
        config = replace(agents.slice_config(handle, pod.info), **changes)
        install_agents(pod, pod.everyone, config, handle.private_key)
        assert [hello.config for hello in agents.greet(pod).require("connecting").values()] == [config.digest] * 2


def starts(home):
    return agent_log(home).count("started as worker")


@pytest.mark.parametrize("killed", [[0], [1]])
def test_the_next_command_restarts_a_killed_agent_and_the_job_loses_nothing(driver, project, cloud, tmp_path, killed):
    project.workload(run=f"echo before; echo $$ >~/pid; {wait_for(tmp_path / 'go')}; echo after; exit 4")
    bring_up(driver)
    pids = trainers(cloud)
    for worker in killed:
        kill_agent(driver.homes()[worker])
    project.tpustack("exec", "--", "true")
    assert all(map(is_alive, pids))
    (tmp_path / "go").touch()
    assert (verdict(driver).number, verdict(driver).exit_code) == (1, 4)
    assert driver.log(verdict(driver).ending.worker) == "before\nafter\n"


def test_an_attached_run_outlasts_the_death_of_both_agents(driver, project, cloud, tmp_path):
    bring_up(driver)
    script = f"echo before $TPUSTACK_WORKER; {wait_for(tmp_path / 'go')}; echo after $TPUSTACK_WORKER"
    run = project.start("tpustack", "run", "--", script)
    until(lambda: run.output.count("before") == 2)
    for home in driver.homes():
        kill_agent(home)
    (tmp_path / "go").touch()
    lines = [line for line in run.finish().splitlines() if line.startswith("[")]
    assert sorted(lines) == ["[0] after 0", "[0] before 0", "[1] after 1", "[1] before 1"]


def test_a_job_that_ends_while_no_agent_runs_keeps_its_verdict(driver, project, cloud, tmp_path):
    project.workload(run=f"echo $$ >~/pid; {wait_for(tmp_path / 'go')}; echo unseen")
    bring_up(driver)
    pids = trainers(cloud)
    for home in driver.homes():
        kill_agent(home)
    (tmp_path / "go").touch()
    until(lambda: not any(map(is_alive, pids)))
    said = project.tpustack("logs")
    assert "unseen" in said and "Job job (attempt 1) succeeded." in said


@pytest.mark.parametrize("bucket", [{}, None], ids=["bucket", "no bucket"])
def test_after_a_reboot_the_agents_come_back_with_no_client_and_run_the_job_again(driver, project, cloud, bucket):
    project.configure(bucket=bucket)
    project.workload(run=f"echo attempt $TPUSTACK_ATTEMPT; {HOLD}")
    bring_up(driver)
    pids = trainers(cloud)
    cloud.control("reboot")
    until(lambda: set(trainers(cloud)).isdisjoint(pids), "the job to start again")
    assert "attempt 2" in project.tpustack("logs", "--no-follow")


def test_a_reboot_after_the_job_succeeded_does_not_run_it_again(driver, project, cloud):
    project.configure(job={"wait": True})
    bring_up(driver)
    cloud.control("reboot")
    until(lambda: [starts(home) for home in driver.homes()] == [2, 2])
    assert "Job job (attempt 1) succeeded." in project.tpustack("logs")
    assert driver.up() == {}


def test_commands_that_race_to_start_the_agent_leave_one(driver, project):
    bring_up(driver)
    kill_agent(driver.homes()[0])
    for command in [project.start("tpustack", "exec", "--", "true") for _ in range(3)]:
        command.finish()
    assert starts(driver.homes()[0]) == 2


def test_systemd_takes_the_agent_over_and_restarts_it_under_a_running_job(driver, project, cloud, stand_ins, tmp_path):
    project.workload(run=f"echo $$ >~/pid; {wait_for(tmp_path / 'go')}")
    driver.up()
    pids = trainers(cloud)
    for home in driver.homes():
        unit_of(home).unlink()
    install(driver, may_change_system=True)
    assert "could not be registered" not in driver.said
    for home in driver.homes():
        assert (home / "system/sudo.calls").read_text().splitlines()[1:] == [
            "-n systemctl daemon-reload",
            "-n systemctl enable --now tpustack-agent.service",
        ]
        assert {f"User={getpass.getuser()}", "KillMode=process"} <= set(unit_of(home).read_text().splitlines())
        kill_agent(home)
    until(lambda: [starts(home) for home in driver.homes()] == [3, 3], "systemd to restart the agents")
    assert all(map(is_alive, pids))
    (tmp_path / "go").touch()
    assert (verdict(driver).number, verdict(driver).status) == (1, Status.SUCCEEDED)
    running = [agent_pid(home) for home in driver.homes()]
    with driver.pod() as pod:
        uninstall_agents(pod)
    until(lambda: not any(map(is_alive, running)))
    for home in driver.homes():
        assert not unit_of(home).exists() and not (home / ".tpustack/relay.pem").exists()
        assert "-n systemctl disable tpustack-agent.service" in (home / "system/sudo.calls").read_text()


def test_unattended_upgrades_are_held_for_as_long_as_the_job_runs(driver, project, cloud, stand_ins, tmp_path):
    project.workload(run=f"echo $$ >~/pid; {wait_for(tmp_path / 'go')}")
    driver.up()
    trainers(cloud)
    timers = [home / "system/timer.on" for home in driver.homes()]
    for timer in timers:
        timer.touch()
    install(driver, may_change_system=True)
    until(lambda: not any(timer.exists() for timer in timers), "upgrades to be held")
    (tmp_path / "go").touch()
    until(lambda: all(timer.exists() for timer in timers), "upgrades to go on")


def test_a_command_has_systemd_start_an_agent_that_is_down(driver, project, stand_ins):
    bring_up(driver)
    home = driver.homes()[0]
    kill_agent(home)
    project.tpustack("exec", "--", "true")
    kill_agent(home)
    until(lambda: starts(home) == 3, "systemd to restart the agent")


def test_a_restart_of_the_unit_is_not_taken_for_a_shutdown(driver, project, cloud):
    """A package upgrade may restart every service that uses the system's Python."""
    project.workload(run=HOLD)
    bring_up(driver)
    pids, home = trainers(cloud), driver.homes()[1]
    settings = dict(line.split("=", 1) for line in unit_of(home).read_text().splitlines() if "=" in line)
    agent = agent_pid(home)
    os.kill(agent, signal.Signals[settings.get("RestartKillSignal", "SIGTERM")])
    until(lambda: not is_alive(agent))
    project.tpustack("exec", "--", "true")
    assert all(map(is_alive, pids))
    assert driver.attempt().describe() == "Job job (attempt 1) is running."


def test_without_sudo_the_agent_runs_all_the_same_with_a_warning(driver, project):
    bring_up(driver)
    install(driver, may_change_system=True)  # a rehearsal's own sudo refuses everything
    assert "On workers 0-1, its agent could not be registered with systemd" in driver.said
    project.tpustack("exec", "--host", "--", "true")


def test_an_install_that_was_cut_short_is_finished_by_the_next(driver, project):
    bring_up(driver)
    unit = unit_of(driver.homes()[1])
    unit.unlink()
    unit.mkdir()
    with pytest.raises(TpustackError, match="Installing the agent failed on worker 1"):
        install(driver, spare_bytes=1)
    unit.rmdir()
    install(driver, spare_bytes=1)
    assert unit.is_file()


@pytest.mark.parametrize("is_stuck", [False, True])
def test_an_interrupted_install_is_given_a_few_seconds_so_that_it_does_not_land_under_the_next_command(
    driver, is_stuck
):
    bring_up(driver)
    progress, home = Transcript(), driver.homes()[1] / ".tpustack"
    handle = replace(driver.handle(), progress=progress)
    with driver.pod() as known, handle.open_pod(known.info) as pod, (home / "install.lock").open("a") as lock:
        config = replace(agents.slice_config(handle, pod.info), spare_bytes=1)
        fcntl.flock(lock, fcntl.LOCK_EX)
        installing = driver.in_background(lambda: install_agents(pod, [1], config, handle.private_key))
        until(lambda: list(home.glob("agent/new.*")), "the install to begin")
        progress.cancelled.set()
        assert not futures.wait([installing], timeout=0.5).done
        if not is_stuck:
            fcntl.flock(lock, fcntl.LOCK_UN)
        with pytest.raises(CancelledError):
            installing.result(timeout=20)
        assert (agents.greet(known, [1]).results[1].config == config.digest) != is_stuck


def test_another_login_reaches_the_agent_of_the_user_who_owns_it(driver, project, cloud, stand_ins):
    project.configure(job={"wait": True})
    bring_up(driver)
    cloud.control("reboot", stay_down=True)
    for home in driver.homes():
        (home / "alice").mkdir()
        (home / ".tpustack").rename(home / "alice/.tpustack")
        unit_of(home).write_text("[Service]\nUser=alice\n")
    said = project.tpustack("exec", "--host", "--", 'echo "in $PWD"')
    assert all(f"in {home}/alice\n" in said for home in driver.homes())
    assert "succeeded" in project.tpustack("logs")
    assert not any((home / ".tpustack").exists() for home in driver.homes())
