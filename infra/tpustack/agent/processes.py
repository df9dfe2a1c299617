"""Finds and ends processes by descent, never by name."""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress
from typing import Callable, Iterator

_SET_PARENT_DEATH_SIGNAL = 1
_SET_CHILD_SUBREAPER = 36


def _prctl(option: int, value: int) -> None:
    import ctypes

    ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def adopt_orphans() -> None:
    """Double forks and new sessions then stay among our descendants."""
    _prctl(_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def _each_process(name: str) -> Iterator[tuple[int, bytes]]:
    for entry in os.listdir("/proc"):
        if entry.isdigit():
            try:
                with open(f"/proc/{entry}/{name}", "rb", buffering=0) as file:
                    yield int(entry), file.read()
            except OSError:
                continue


def descendants(*roots: int) -> list[int]:
    children: dict[int, list[int]] = {}
    dead = set()
    for pid, stat in _each_process("stat"):
        fields = stat.rpartition(b")")[2].split()
        if len(fields) > 17:
            children.setdefault(int(fields[1]), []).append(pid)
            if fields[0] == b"Z" and fields[17] == b"1":  # a zombie with other threads is still alive
                dead.add(pid)
    found = [child for root in roots for child in children.get(root, [])]
    for pid in found:
        found.extend(children.get(pid, []))
    return [pid for pid in found if pid not in dead]


def marked(variable: str, *values: str) -> list[int]:
    """Processes that inherited a mark of ours: descendants whose parent is gone."""
    marks = {os.fsencode(f"{variable}={value}") for value in values}
    return [pid for pid, environment in _each_process("environ") if marks.intersection(environment.split(b"\0"))]


def send(pids: list[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def end_all(find: Callable[[], list[int]], grace: float) -> None:
    """TERM, then KILL for whatever is left after `grace` seconds."""
    pids = find()
    send(pids, signal.SIGTERM)
    start, pause = time.monotonic(), 0.005
    while pids and time.monotonic() - start < grace + 30:
        time.sleep(pause)
        pause = min(pause * 2, 0.1)
        pids = find()
        if time.monotonic() - start >= grace:
            send(pids, signal.SIGKILL)


def dump_stacks(pids: list[int]) -> None:
    """Python's fault handler prints every thread's stack on SIGABRT, and the process then ends."""
    import resource

    for pid in pids:
        with suppress(OSError), open(f"/proc/{pid}/status") as file:
            caught = next(int(line.split()[1], 16) for line in file if line.startswith("SigCgt"))
            if caught >> (signal.SIGABRT - 1) & 1:
                with suppress(OSError, ValueError):
                    resource.prlimit(pid, resource.RLIMIT_CORE, (1, 1))  # 1 also stops a piped core dump
                os.kill(pid, signal.SIGABRT)


def holders(devices: list[str]) -> list[tuple[int, str]]:
    """The id and name of each process that has one of the devices open."""
    found = []
    for pid, name in _each_process("comm"):
        with suppress(OSError):
            for descriptor in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    if os.readlink(f"/proc/{pid}/fd/{descriptor}") in devices:
                        found.append((pid, name.decode(errors="replace").strip()))
                        break
    return found
