"""Makes the chips ready for a job, and reads their load."""

from __future__ import annotations

import json
import os
import subprocess
from contextlib import suppress

from . import home, processes
from .wire import Json, RefusedError

_HUGE_PAGES = "/sys/kernel/mm/transparent_hugepage/enabled"
_USAGE = """
import json
from tpu_info import device, metrics
print(json.dumps([usage._asdict() for usage in metrics.get_chip_usage(device.get_local_chips()[0])]))
"""


def _devices() -> list[str]:
    found = []
    for folder, stem in (("/dev", "accel"), ("/dev/vfio", "")):
        with suppress(FileNotFoundError):
            names = os.listdir(home.system_path(folder))
            numbered = [name for name in names if name.startswith(stem) and name[len(stem) :].isdigit()]
            found += [home.system_path(f"{folder}/{name}") for name in numbered]
    return found


def _as_root(*command: str, text: bytes = b"") -> bytes | None:
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(["sudo", "-n", *command], input=text, capture_output=True, check=True, timeout=30).stdout
    return None


def free(may_change_system: bool) -> None:
    """Call when no job of ours is running. Whoever still holds a chip is a stranger, and is left alive."""
    devices = _devices()
    if devices:
        seen_by_root = _as_root(*home.AGENT, "holders", *devices) if may_change_system else None
        strangers = json.loads(seen_by_root) if seen_by_root else processes.holders(devices)
        if strangers:
            names = ", ".join(f"{name} (pid {pid})" for pid, name in strangers)
            raise RefusedError(f"the chips are held by {names}, which tpustack did not start. End it and try again.")
    stale_lock = home.system_path("/tmp/libtpu_lockfile")
    try:
        home.remove(stale_lock)
    except PermissionError:
        _as_root("rm", "-f", stale_lock)
    if may_change_system and not os.path.exists(home.system_path(f"/var/lib/systemd/linger/{os.environ.get('USER')}")):
        # Or systemd may empty /dev/shm, under the job's data loaders, when the last SSH session ends.
        _as_root("loginctl", "enable-linger", str(os.getuid()))
    if may_change_system and any("/vfio/" in device for device in devices):
        # From v5e on, JAX starts and exits slowly without this. A reboot resets it.
        _as_root("tee", _HUGE_PAGES, text=b"always")


def usage() -> list[Json]:
    """Empty unless tpu-info is in the job's environment and answers."""
    import glob

    if glob.glob(home.path("venv/lib/*/site-packages/tpu_info")):
        with suppress(OSError, ValueError, subprocess.SubprocessError):
            command = [home.path("venv/bin/python"), "-c", _USAGE]
            return list(json.loads(subprocess.run(command, capture_output=True, check=True, timeout=10).stdout))
    return []
