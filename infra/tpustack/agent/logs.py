"""A job's output on disk: segments named by their first offset, of which only the newest are kept."""

from __future__ import annotations

import os
import threading
from contextlib import suppress

SEGMENT_BYTES = 16 << 20
SEGMENTS_KEPT = 8
# os.makedirs and open() take gs://bucket for a relative path, with no error.
_STRAY_OUTPUT = (
    b"tpustack: the working folder has a folder named `gs:`, so something took a gs:// URL for a path. Those files are "
    b"NOT in the bucket, and go with the slice. Fetch and delete them, and write with Orbax, etils.epath or gcsfs.\n"
)


class Masker:
    """Hides secrets in a stream, even one that is cut in the middle of a secret."""

    def __init__(self, secrets: list[str]) -> None:
        # A secret of several lines is often printed with each line indented or prefixed.
        parts = {part for secret in secrets for part in [secret, *(s for s in secret.splitlines() if len(s) >= 8)]}
        self._secrets = sorted((part.encode("utf-8", "surrogateescape") for part in parts if part), key=len)[::-1]
        self._held = b""

    def feed(self, chunk: bytes, final: bool = False) -> bytes:
        data = self._held + chunk
        for secret in self._secrets:
            data = data.replace(secret, b"[secret]")
        begun = (size for s in self._secrets for size in range(1, len(s)) if data.endswith(s[:size]))
        cut = len(data) - (0 if final else max(begun, default=0))
        self._held = data[cut:]
        return data[:cut]


class Log:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._file: int | None = None
        self._room = 0
        self.written = 0
        self.rotated = threading.Event()

    def _segments(self) -> list[int]:
        with suppress(FileNotFoundError):
            return sorted(int(name[4:]) for name in os.listdir(self._folder) if name.startswith("log."))
        return []

    def append(self, data: bytes) -> None:
        with suppress(OSError):  # a full disk loses output; it must not block the job
            while data:
                if self._file is None or self._room <= 0:
                    self._rotate()
                assert self._file is not None
                count = os.write(self._file, data)
                self.written += count
                self._room -= count
                data = data[count:]

    def _rotate(self) -> None:
        for start in self._segments()[: 1 - SEGMENTS_KEPT]:
            os.unlink(f"{self._folder}/log.{start}")
        file = os.open(f"{self._folder}/log.{self.written}", os.O_WRONLY | os.O_CREAT, 0o600)
        if self._file is not None:
            os.close(self._file)
            self.rotated.set()
        self._file, self._room = file, SEGMENT_BYTES

    def size(self) -> int:
        with suppress(IndexError, FileNotFoundError):
            start = self._segments()[-1]
            return start + os.path.getsize(f"{self._folder}/log.{start}")
        return 0

    def read(self, offset: int, limit: int) -> tuple[int, bytes]:
        """Bytes from `offset`, or from the oldest that are kept, and where they start."""
        while True:
            segments = self._segments()
            if not segments:
                return offset, b""
            offset = max(offset, segments[0])
            start = max(start for start in segments if start <= offset)
            with suppress(FileNotFoundError), open(f"{self._folder}/log.{start}", "rb") as file:
                file.seek(offset - start)
                return offset, file.read(limit)

    def tail(self, limit: int) -> str:
        offset, data = self.read(max(0, self.size() - limit), limit)
        data += self.read(offset + len(data), limit - len(data))[1]
        return data.decode(errors="replace")


def keep_output(descriptor: int, log: Log, secrets: list[str], workdir: str) -> None:
    """Copy a job's output to its log until it ends. A warning of ours goes between two of its lines."""
    masker, last, warned, ended = Masker(secrets), b"\n", False, False
    while not ended:
        chunk = os.read(descriptor, 1 << 20)
        ended = not chunk
        data = masker.feed(chunk, final=ended)
        log.append(data)
        last = data[-1:] or last
        if not warned and (ended or last == b"\n") and os.path.isdir(f"{workdir}/gs:"):
            log.append(b"\n" * (last != b"\n") + _STRAY_OUTPUT)
            warned = True
