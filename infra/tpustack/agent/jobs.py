"""What a client can ask about the job on this worker: look, stop, start, follow."""

from __future__ import annotations

import os
import shutil
import signal
import time

from . import chips, code, environment, home, processes
from .leader import FAILURE_GRACE, JOIN_PATIENCE
from .logs import Log
from .server import Call
from .supervisor import MARK, Supervisor
from .wire import Json, RefusedError

ATTEMPTS_KEPT = 5
_LIVE = ("starting", "running")


def folder_of(name: str, attempt: int) -> str:
    return home.path("runs", f"{name}.{attempt}")


def _state(name: str, attempt: int) -> Json:
    path = f"{folder_of(name, attempt)}/state.json"
    state = home.read_record(path)
    if state.get("status") in _LIVE and not home.is_locked("job"):
        state = home.read_record(path)  # it may have ended in good order just now
        if state["status"] in _LIVE:
            index = state["worker_index"]
            state.update(status="interrupted", reason=f"worker {index} went away", worker=index, orphaned=True)
    return state


def current() -> Json:
    pointer = home.read_record(home.path("job.json"))
    return _state(pointer["name"], pointer["attempt"]) if pointer else {}


def inspect(call: Call, with_memo: bool) -> Json:
    """All that a launch needs to know, in one round trip."""
    setup = {"done": [], **home.read_record(home.path("setup.json"))}
    return {
        "code": code.summary(),
        "setup": setup if with_memo else {"done": setup["done"]},
        "job": current(),
        "attempts": home.read_record(home.path("job.json")).get("attempts", {}),
    }


def status(call: Call, tail: int, with_usage: bool = False) -> Json:
    job = current()
    output = Log(folder_of(job["name"], job["attempt"])).tail(tail) if job else ""
    usage = chips.usage() if with_usage and job.get("status") == "running" else []
    return {"job": job, "tail": output, "free_bytes": home.free_bytes(), "chips": usage}


def last_called_for() -> float:
    """When a client last began to set up or launch here."""
    return float(home.read_record(home.path("wanted.json")).get("at", 0))


def halt(status: str, reason: str, grace: float) -> Json:
    if status == "replaced":
        home.write_record(home.path("wanted.json"), {"at": time.time()})
    job = current()
    if job.get("status") in _LIVE:
        folder = folder_of(job["name"], job["attempt"])
        home.write_record(f"{folder}/stop.json", {"status": status, "reason": reason, "grace": grace})
        while job["status"] in _LIVE and not job.get("pid"):
            time.sleep(0.01)
            job = current()
        if job["status"] in _LIVE:
            processes.send([job["pid"]], signal.SIGTERM)
    if home.is_locked("job", patience=grace + 120):
        raise RefusedError("the job is still uploading, or cannot be killed. Try again shortly.")
    job = current()
    if job.pop("orphaned", False):  # its supervisor died, and may have left processes behind
        if job["container"]:
            environment.remove_container(job["container"])
        processes.end_all(lambda: processes.marked(MARK, job["mark"]), grace)
        home.write_record(f"{folder_of(job['name'], job['attempt'])}/state.json", job)
    return job


def stop(call: Call, status: str, reason: str, grace: float, retire: bool = False) -> Json:
    """With `retire`, a job that has succeeded no longer counts as done."""
    job = halt(status, reason, grace)
    if job and retire:
        home.write_record(f"{folder_of(job['name'], job['attempt'])}/state.json", {**job, "retired": True})
    return job


def make_way(call: Call, may_change_system: bool, spare: int, sync: Json | None) -> None:
    """Stop the old attempt, bring the code up to date and free the chips."""
    home.require_space(spare)
    halt("replaced", "", FAILURE_GRACE)
    if sync:
        code.update(call, **sync)
    chips.free(may_change_system)


def set_limits(call: Call, stall: float | None) -> None:
    home.write_record(home.path("limits.json"), {"stall": stall})


def start(call: Call, launch: Json, worker: int) -> Json:
    """Returns once the job runs on all workers, or on none."""
    record = launch["record"]
    if current().get("launch") != record["launch"]:
        lock = home.take_lock("job", patience=2)
        if lock is None:
            raise RefusedError("another launch got here first. See `tpustack status`.")
        try:
            set_limits(call, launch["stall"])
            _fork_supervisor(_prepare(launch, worker))
        finally:
            os.close(lock)
    deadline, pause = time.monotonic() + 2 * JOIN_PATIENCE, 0.005
    while True:
        job = _state(record["name"], record["attempt"])
        if job["status"] != "starting" or time.monotonic() > deadline:
            return job
        time.sleep(pause)
        pause = min(pause * 1.3, 0.05)


def _prepare(launch: Json, worker: int) -> Supervisor:
    record, job_environment = launch["record"], launch["environment"]
    folder = folder_of(record["name"], record["attempt"])
    _forget_old_attempts(folder)
    os.makedirs(f"{folder}/artifacts")
    job_environment["variables"]["TPUSTACK_ARTIFACTS"] = f"{folder}/artifacts"
    output = job_environment["variables"].setdefault("TPUSTACK_OUTPUT", home.path("output", record["name"]))
    if output.startswith("/"):  # as under a gs:// prefix, a file can be written at once
        os.makedirs(output, exist_ok=True)
    mark = f"{record['launch']}-{worker}"
    command = environment.prepare(folder, job_environment, launch["run"], f"tpustack-{mark}")
    environment.write_entrance(folder, job_environment, f"tpustack-{mark}")
    container = f"tpustack-{mark}" if job_environment.get("container") else None
    state = {**record, "status": "starting", "worker_index": worker, "mark": mark, "container": container}
    state["workdir"] = environment.workdir(job_environment)
    home.write_record(f"{folder}/state.json", state)
    attempts = {**home.read_record(home.path("job.json")).get("attempts", {}), record["name"]: record["attempt"]}
    home.write_record(
        home.path("job.json"), {"name": record["name"], "attempt": record["attempt"], "attempts": attempts}
    )
    return Supervisor(launch, state, folder, command)


def _forget_old_attempts(replacing: str) -> None:
    shutil.rmtree(replacing, ignore_errors=True)
    os.makedirs(home.path("runs"), exist_ok=True)
    folders = sorted(os.scandir(home.path("runs")), key=lambda entry: entry.stat().st_mtime_ns)
    for entry in folders[: 1 - ATTEMPTS_KEPT]:
        shutil.rmtree(entry.path, ignore_errors=True)


def _fork_supervisor(supervisor: Supervisor) -> None:
    """Twice, in a new session and off the SSH channel, so that the job outlives the client. It keeps the lock."""
    middle = os.fork()
    if middle:
        os.waitpid(middle, 0)
        return
    try:
        os.setsid()
        if not os.fork():
            nowhere = os.open(os.devnull, os.O_RDWR)
            for descriptor in (0, 1, 2):
                os.dup2(nowhere, descriptor)
            supervisor.run()
    finally:
        os._exit(0)


def follow(call: Call, name: str, attempt: int, offset: int, wait: bool) -> Json:
    """Send the log from `offset`, until the job ends if `wait`. Returns its state."""
    log = Log(folder_of(name, attempt))
    pause = 0.02
    while not call.client_gone.is_set():
        job, end = _state(name, attempt), log.size()
        while offset < end and not call.client_gone.is_set():
            offset, data = log.read(offset, 1 << 17)
            call.emit({"offset": offset}, data)
            offset += len(data)
            pause = 0.02
        if not wait or job.get("status") not in _LIVE:
            return job
        time.sleep(pause)
        pause = min(pause * 1.5, 0.25)
    return {}
