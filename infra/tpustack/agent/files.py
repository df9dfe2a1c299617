"""The worker's half of `push` and `fetch`."""

from __future__ import annotations

import glob
import os
import subprocess
from typing import IO

from tpustack.agent import home
from tpustack.agent.runs import Runs
from tpustack.agent.server import Call
from tpustack.core.errors import TpustackError
from tpustack.core.protocol import Empty, Found, ReceiveFiles, SendFiles
from tpustack.store.records import Records


class Files:
    def __init__(self, runs: Runs, records: Records | None) -> None:
        self._runs = runs
        self._records = records

    def _absolute(self, path: str) -> str:
        """Resolve a path from where `exec` starts: the job's working folder, or else the home."""
        run = self._runs.current
        base = run.record.workdir if run else os.path.expanduser("~")
        return os.path.normpath(os.path.join(base, os.path.expanduser(path)))

    def receive(self, request: ReceiveFiles, call: Call) -> Empty:
        home.require_space(request.size if call.payload else 2 * request.size)
        folder = self._absolute(request.folder)
        os.makedirs(folder, exist_ok=True)
        if call.payload:
            _extract(call.payload, folder)
            return Empty()
        with home.scratch_file() as file:
            if not (self._records and request.stored and self._records.bucket.download(request.stored, file)):
                raise TpustackError("the files are not in the bucket. Push again.")
            _extract(file, folder)
        return Empty()

    def send(self, request: SendFiles, call: Call) -> Found:
        """Stream the matching files as one tar archive."""
        matches = self._matches(request.path)
        if not matches:
            return Found(False)
        members = [part for path in matches for part in ("-C", os.path.dirname(path), f"./{os.path.basename(path)}")]
        with home.scratch_file() as errors:
            with subprocess.Popen(["tar", "-chf", "-", *members], stdout=subprocess.PIPE, stderr=errors) as tar:
                assert tar.stdout
                offset = 0
                while chunk := tar.stdout.read(1 << 18):
                    call.output(offset, chunk)
                    offset += len(chunk)
            errors.seek(0)
            if tar.returncode > 1:  # 1 only says that a file changed while it was read
                raise TpustackError(errors.read()[-1000:].decode(errors="replace").strip())
        return Found(True)

    def _matches(self, pattern: str | None) -> list[str]:
        if pattern:
            path = self._absolute(pattern)
            return [path] if os.path.lexists(path) else glob.glob(path)
        run = self._runs.current
        return [entry.path for entry in os.scandir(f"{run.folder}/artifacts")] if run else []


def _extract(archive: IO[bytes], folder: str) -> None:
    archive.flush()
    os.lseek(archive.fileno(), 0, os.SEEK_SET)
    done = subprocess.run(["tar", "-xzf", "-", "--no-same-owner", "-C", folder], stdin=archive, capture_output=True)
    if done.returncode:
        raise TpustackError(done.stderr.decode(errors="replace").strip()[-1000:])
