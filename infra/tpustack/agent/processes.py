"""Finds and ends processes by descent, never by name."""

from __future__ import annotations

import ctypes
import os
import resource
import signal
import time
from contextlib import suppress
from typing import Callable, Iterator

_SET_PARENT_DEATH_SIGNAL = 1
_SET_CHILD_SUBREAPER = 36
_LIBC = ctypes.CDLL(None)  # loaded now, since that is not safe after a fork


def _prctl(option: int, value: int) -> None:
    _LIBC.prctl(option, value, 0, 0, 0)


def adopt_orphans() -> None:
    """Become the parent of orphans, so that double forks and new sessions stay among our descendants."""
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


def family(root: int) -> list[int]:
    """Return one process's descendants. Where the kernel lists children, this is far cheaper than `descendants`."""
    if not os.path.exists(f"/proc/self/task/{os.getpid()}/children"):
        return descendants(root)
    found = [root]
    for pid in found:
        with suppress(OSError):  # it has just ended
            for thread in os.listdir(f"/proc/{pid}/task"):
                with suppress(OSError), open(f"/proc/{pid}/task/{thread}/children", "rb", buffering=0) as file:
                    found.extend(map(int, file.read().split()))
    return found[1:]


def marked(variable: str, *values: str) -> list[int]:
    """Return the processes that inherited a mark of ours, which finds descendants whose parent is gone."""
    marks = {os.fsencode(f"{variable}={value}") for value in values}
    return [pid for pid, environment in _each_process("environ") if marks.intersection(environment.split(b"\0"))]


def send(pids: list[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def end_all(find: Callable[[], list[int]], grace: float) -> None:
    """Send TERM, then KILL to whatever is left after `grace` seconds."""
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
    """Make Python processes print their stacks: the fault handler prints them on SIGABRT, and the process ends."""
    for pid in pids:
        with suppress(OSError), open(f"/proc/{pid}/status") as file:
            caught = next(int(line.split()[1], 16) for line in file if line.startswith("SigCgt"))
            if caught >> (signal.SIGABRT - 1) & 1:
                with suppress(OSError, ValueError):
                    resource.prlimit(pid, resource.RLIMIT_CORE, (1, 1))  # 1 also stops a piped core dump
                os.kill(pid, signal.SIGABRT)


def holders(devices: list[str]) -> list[tuple[int, str]]:
    """Return the id and name of each process that has one of the devices open."""
    found = []
    for pid, name in _each_process("comm"):
        with suppress(OSError):
            for descriptor in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    if os.readlink(f"/proc/{pid}/fd/{descriptor}") in devices:
                        found.append((pid, name.decode(errors="replace").strip()))
                        break
    return found
