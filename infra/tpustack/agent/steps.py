"""Runs set-up steps in order, and records the digest of each one that succeeds."""

from __future__ import annotations

import os
import signal
import subprocess
import time
from contextlib import suppress

from . import environment as scripts
from . import home, processes
from .logs import Masker
from .server import Call
from .wire import Json, RefusedError

_TAIL_BYTES = 6000


def run(call: Call, step: Json, environment: Json, position: int | None, limit: float, spare: int) -> str:
    """Run a step unless it is done. With no `position` it is not recorded. Returns what it wrote to $RESULT."""
    lock = home.take_lock("setup", patience=limit)
    if lock is None:
        raise RefusedError("another set-up is still running. Try again when it has ended.")
    try:
        record_path = home.path("setup.json")
        record = {"done": [], **home.read_record(record_path)}
        if position is not None and record["done"][position : position + 1] == [step["digest"]]:
            return ""
        home.require_space(spare)
        if position is not None:
            record["done"] = record["done"][:position]  # later steps were built on the old result
            home.write_record(record_path, record)
        result = _execute(call, step, environment, limit)
        if position is not None:
            home.write_record(record_path, {**record, **step["memo"], "done": [*record["done"], step["digest"]]})
        return result
    finally:
        os.close(lock)


def _execute(call: Call, step: Json, environment: Json, limit: float) -> str:
    folder = home.path("steps", step["name"])
    for name, text in {**step["files"], "result": ""}.items():
        home.write_file(f"{folder}/{name}", text)
    places = {"STEP": folder, "RESULT": f"{folder}/result", "TPUSTACK_HOME": home.HOME}
    places.update(TPUSTACK_PYTHON=home.AGENT[0], TPUSTACK_AGENT=home.AGENT[2])
    environment = {**environment, "variables": {**environment["variables"], **places}}
    container = f"tpustack-step-{os.urandom(6).hex()}"
    command = scripts.prepare(folder, environment, step["script"], container) + step["arguments"]
    secrets = list(environment["secrets"].values())
    # A file, not a pipe: a daemon that the step leaves behind must not hold us up.
    home.remove(f"{folder}/log")
    with open(f"{folder}/log", "ab") as log:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
    try:
        code = _wait(call, process, f"{folder}/log", secrets, limit, step["interruptible"])
    finally:
        if process.poll() is None and step["interruptible"]:
            if environment.get("container"):
                scripts.remove_container(container)
            processes.send([*processes.descendants(process.pid), process.pid], signal.SIGKILL)
            process.wait()
        home.remove(f"{folder}/env.sh")
    if code != 0:
        how = f"did not end within {limit:.0f} s" if code is None else f"exited with {code}"
        raise RefusedError(f"the step `{step['name']}` {how}:\n{_tail(f'{folder}/log', secrets)}")
    with open(f"{folder}/result", encoding="utf-8") as file:
        result = file.read()
    for name, value in environment["secrets"].items():
        if value and "://" in result:  # a lock may have a secret expanded into a URL
            result = "\n".join(
                line.replace(value, f"${{{name}}}") if "://" in line else line for line in result.split("\n")
            )
    return result


def _wait(
    call: Call, process: subprocess.Popen[bytes], log: str, secrets: list[str], limit: float, interruptible: bool
) -> int | None:
    deadline, said = time.monotonic() + limit, ""
    while time.monotonic() < deadline and not (interruptible and call.client_gone.is_set()):
        with suppress(subprocess.TimeoutExpired):
            return process.wait(1)
        line = _tail(log, secrets).rpartition("\n")[2][:200]
        if line != said:
            call.emit({"line": line})
            said = line
    return None


def _tail(log: str, secrets: list[str]) -> str:
    margin = max((len(secret.encode()) for secret in secrets), default=0)  # the cut may fall inside a secret
    with open(log, "rb") as file:
        start = max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES - margin)
        file.seek(start)
        text = Masker(secrets).feed(file.read(), final=True)[margin if start else 0 :]
    return "\n".join(text.decode(errors="replace").strip().splitlines()[-25:])
