"""The agent's folder on a worker, and safe ways to write in it."""

from __future__ import annotations

import fcntl
import json
import os
import sys
import time
from contextlib import suppress
from typing import IO

from .wire import Json, RefusedError

FORMAT = 1
HOME = os.path.expanduser("~/.tpustack")
AGENT = [sys.executable, "-IS", os.path.dirname(os.path.dirname(os.path.abspath(__file__)))]


def path(*parts: str) -> str:
    return os.path.join(HOME, *parts)


def system_path(name: str) -> str:
    """A path such as /dev/accel0, under another root if the worker shares its machine."""
    return os.environ.get("TPUSTACK_SYSTEM_ROOT", "") + name


def write_file(name: str, text: str) -> None:
    """In one step and owner-only, so that a failed write leaves the old content."""
    os.makedirs(os.path.dirname(name), exist_ok=True)
    draft = f"{name}.{os.getpid()}.draft"
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(text.encode("utf-8", "surrogateescape"))
    os.replace(draft, name)


def write_record(name: str, record: Json) -> None:
    write_file(name, json.dumps({**record, "format": FORMAT}))


def read_record(name: str) -> Json:
    try:
        with open(name) as file:
            record: Json = json.load(file)
    except (FileNotFoundError, ValueError):
        return {}
    if record.get("format", FORMAT) > FORMAT:
        raise RefusedError(f"{name} was written by a newer tpustack. Upgrade tpustack.")
    return record


def remove(name: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(name)


def spool() -> IO[bytes]:
    """A nameless scratch file. tempfile would do, but is slow to import."""
    name = path(f"spool.{os.getpid()}")
    file = open(name, "w+b")  # noqa: SIM115
    os.unlink(name)
    return file


def take_lock(name: str, patience: float = 0, mode: int = fcntl.LOCK_EX) -> int | None:
    """A descriptor that holds the lock until it is closed, or its process dies."""
    os.makedirs(HOME, mode=0o700, exist_ok=True)
    descriptor = os.open(path(f"{name}.lock"), os.O_RDWR | os.O_CREAT, 0o600)
    deadline = time.monotonic() + patience
    while True:
        try:
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
            return descriptor
        except BlockingIOError:
            if time.monotonic() >= deadline:
                os.close(descriptor)
                return None
            time.sleep(0.01)


def is_locked(name: str, patience: float = 0) -> bool:
    descriptor = take_lock(name, patience, fcntl.LOCK_SH)
    if descriptor is not None:
        os.close(descriptor)
    return descriptor is None


def free_bytes() -> int:
    disk = os.statvfs(HOME)
    return disk.f_bavail * disk.f_frsize


def require_space(needed: int) -> None:
    if free_bytes() < needed:
        raise RefusedError(
            f"the disk is nearly full: {free_bytes() >> 20} MiB are free and {needed >> 20} MiB are needed. "
            "Delete files with `tpustack exec`, or set tpu.boot_disk.size_gb."
        )
