"""The worker's half of `push` and `fetch`."""

from __future__ import annotations

import glob
import os
import subprocess

from . import home, jobs
from .server import Call
from .wire import Json, RefusedError


def _absolute(path: str) -> str:
    """Relative to where `exec` starts: the job's working folder, or else the home."""
    base = jobs.current().get("workdir") or os.path.expanduser("~")
    return os.path.normpath(os.path.join(base, os.path.expanduser(path)))


def receive(call: Call, folder: str, size: int, site: Json | None = None, name: str = "") -> None:
    home.require_space(2 * size)
    folder = _absolute(folder)
    os.makedirs(folder, exist_ok=True)
    with home.spool() as file:
        if site:
            from .google import Google

            Google(site).download(name, file)
        file.writelines(call.payload())
        file.flush()
        os.lseek(file.fileno(), 0, os.SEEK_SET)
        done = subprocess.run(["tar", "-xzf", "-", "--no-same-owner", "-C", folder], stdin=file, capture_output=True)
    if done.returncode:
        raise RefusedError(done.stderr.decode(errors="replace").strip()[-1000:])


def send(call: Call, path: str | None) -> bool:
    job = jobs.current()
    if path:
        matches = [_absolute(path)] if os.path.lexists(_absolute(path)) else glob.glob(_absolute(path))
    else:
        folder = f"{jobs.folder_of(job['name'], job['attempt'])}/artifacts" if job else ""
        matches = [entry.path for entry in os.scandir(folder)] if folder else []
    if not matches:
        return False
    members = [part for match in matches for part in ("-C", os.path.dirname(match), f"./{os.path.basename(match)}")]
    with home.spool() as errors:
        with subprocess.Popen(["tar", "-chf", "-", *members], stdout=subprocess.PIPE, stderr=errors) as tar:
            assert tar.stdout
            while not call.client_gone.is_set() and (chunk := tar.stdout.read(1 << 18)):
                call.emit({}, chunk)
        errors.seek(0)
        if tar.returncode > 1:  # 1 only says that a file changed while it was read
            raise RefusedError(errors.read()[-1000:].decode(errors="replace").strip())
    return True
