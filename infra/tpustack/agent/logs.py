"""Output on disk: segments named by their first offset, of which only the newest are kept."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import Iterator

from tpustack.core.log_tail import start_of_last_lines

SEGMENT_BYTES = 16 << 20
SEGMENTS_KEPT = 8
ROOM_FOR_A_MARK = 32 << 10
# os.makedirs and open() take gs://bucket for a relative path, with no error.
_STRAY_OUTPUT = (
    b"tpustack: the working folder has a folder named `gs:`, so something took a gs:// URL for a path. Those files are "
    b"NOT in the bucket, and go with the slice. Fetch and delete them, and write with Orbax, etils.epath or gcsfs. "
    b"Give those the URL as it is: os.path.abspath and pathlib spoil it.\n"
)


class Masker:
    """Hides secrets in a stream, even one that is cut in the middle of a secret."""

    def __init__(self, secrets: list[str]) -> None:
        # A secret of several lines is often printed with each line indented or prefixed.
        parts = {part for secret in secrets for part in [secret, *(s for s in secret.splitlines() if len(s) >= 8)]}
        parts |= {part.replace("'", "'\\''") for part in parts}  # as `set -x` prints it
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


def masked_tail(path: str, size: int, secrets: list[str]) -> str:
    """Return about the last `size` bytes of a file."""
    margin = max((len(secret.encode(errors="replace")) for secret in secrets), default=0)  # the cut may fall inside one
    with open(path, "rb") as file:
        start = max(0, file.seek(0, os.SEEK_END) - size - margin)
        file.seek(start)
        return (
            Masker(secrets)
            .feed(file.read(size + margin), final=True)[margin if start else 0 :]
            .decode(errors="replace")
        )


class Log:
    """Reads a log, which another process may be writing."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def segments(self) -> list[int]:
        with suppress(FileNotFoundError):
            return sorted(int(name[4:]) for name in os.listdir(self._folder) if name.startswith("log."))
        return []

    def size(self) -> int:
        with suppress(IndexError, FileNotFoundError):
            start = self.segments()[-1]
            return start + os.path.getsize(f"{self._folder}/log.{start}")
        return 0

    def last_written(self) -> float | None:
        with suppress(IndexError, FileNotFoundError):
            return os.path.getmtime(f"{self._folder}/log.{self.segments()[-1]}")
        return None

    def read(self, offset: int, limit: int) -> tuple[int, bytes]:
        """Return bytes from `offset`, or from the oldest that are kept, and where they start."""
        while True:
            segments = self.segments()
            if not segments:
                return offset, b""
            offset = max(offset, segments[0])
            start = max(start for start in segments if start <= offset)
            with suppress(FileNotFoundError), open(f"{self._folder}/log.{start}", "rb") as file:
                file.seek(offset - start)
                return offset, file.read(limit)

    def start_of_last_lines(self, lines: int) -> int:
        return start_of_last_lines(self._chunks_from_the_end(), lines)

    def _chunks_from_the_end(self) -> Iterator[tuple[int, bytes]]:
        end = self.size()
        for segment in reversed(self.segments()):
            while end > segment:
                start = max(segment, end - (1 << 20))
                yield self.read(start, end - start)
                end = start

    def tail(self, limit: int, hidden_lines: str = "") -> str:
        """Return the text of the last `limit` bytes, without the lines that match the pattern, if one is given."""
        end, parts = self.size(), []
        offset = max(0, end - limit)
        while offset < end:  # a read stops at the end of a segment
            start, data = self.read(offset, end - offset)
            if not data:
                break
            parts.append(data)
            offset = start + len(data)
        lines = b"".join(parts).decode(errors="replace").splitlines(keepends=True)
        return "".join(line for line in lines if not (hidden_lines and re.search(hidden_lines, line)))


class LogWriter:
    """Appends to a log. A full disk loses output rather than block the writer, and a line then marks the gap."""

    def __init__(self, folder: str, segment_bytes: int = SEGMENT_BYTES, segments_kept: int = SEGMENTS_KEPT) -> None:
        self._folder = folder
        self._segment_bytes = segment_bytes
        self._segments_kept = segments_kept
        self._written = Log(folder).size()
        self._file: int | None = None
        self._room = 0
        self._lost = 0
        self._ends_line = True

    def append(self, data: bytes) -> None:
        if self._lost and not self._mark_gap():
            self._lost += len(data)
            self._touch()
        else:
            self._lost = len(data) - self._write(data)

    def append_line(self, line: bytes) -> None:
        """Append a line of ours, after ending the one that is unfinished."""
        self.append(line if self._ends_line else b"\n" + line)

    def _touch(self) -> None:
        """The log's time tells a stall, and a job whose output is lost has not stalled."""
        if self._file is not None:
            os.utime(self._file)

    def _mark_gap(self) -> bool:
        start = b"" if self._ends_line else b"\n"
        mark = start + b"(%d bytes of output were lost: the disk was full)\n" % self._lost
        # With less room the mark would fit, and then a little output, over and over.
        return _has_room(self._folder) and self._write(mark) == len(mark)

    def _write(self, data: bytes) -> int:
        """Return how many bytes reached the disk."""
        done = 0
        with suppress(OSError):  # the caller counts what is lost
            while done < len(data):
                if self._file is None or self._room <= 0:
                    self._file = self._rotate()
                count = os.write(self._file, data[done:])
                done += count
                self._written += count
                self._room -= count
                self._ends_line = data[done - 1 : done] == b"\n"
        return done

    def _rotate(self) -> int:
        os.makedirs(self._folder, exist_ok=True)
        segments = Log(self._folder).segments()
        start = self._written
        if self._file is None and segments and self._written - segments[-1] < self._segment_bytes:
            start = segments[-1]  # go on where an earlier process stopped
        else:
            for old in segments[: 1 - self._segments_kept]:
                os.unlink(f"{self._folder}/log.{old}")
        file = os.open(f"{self._folder}/log.{start}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        if self._file is not None:
            os.close(self._file)
        self._room = self._segment_bytes - (self._written - start)
        return file


def _has_room(folder: str) -> bool:
    try:
        disk = os.statvfs(folder)
    except FileNotFoundError:  # there was no room to make it
        return True
    free = disk.f_bfree if os.geteuid() == 0 else disk.f_bavail
    return free * disk.f_frsize >= ROOM_FOR_A_MARK


def keep_output(descriptor: int, log: LogWriter, secrets: list[str], workdir: str) -> None:
    """Copy a job's output to its log until it ends. A warning of ours goes between two of its lines."""
    masker, last, warned, ended = Masker(secrets), b"\n", False, False
    while not ended:
        chunk = os.read(descriptor, 1 << 20)
        ended = not chunk
        data = masker.feed(chunk, final=ended)
        log.append(data)
        last = data[-1:] or last
        if not warned and (ended or last == b"\n") and os.path.isdir(f"{workdir}/gs:"):
            log.append_line(_STRAY_OUTPUT)
            warned = True
