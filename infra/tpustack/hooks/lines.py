"""Turns many workers' output into one stream, in which a line that several printed appears once."""

import re
import threading
import time
from collections import Counter, deque
from collections.abc import Callable

from tpustack.core.terminal_text import only_colour
from tpustack.hooks.line_splitter import LineSplitter

_MOST_HELD_BYTES = 1 << 20
# The time, and the thread, that loggers put first: absl's and glog's, or a date perhaps after a level.
_STAMP = re.compile(
    rb"(?P<level>[IWEF]|(?:\[?[A-Z]{4,8}\]?[: ]+)?\[?)"
    rb"(?:\d{4} \d\d:\d\d:[\d.]+ +\d+ |(?:\d{4}[-/]\d\d[-/]\d\d[T ])?\d\d:\d\d:\d\d(?:[.,]\d+)?)"
)
# The folder above a worker's code and packages, which a traceback names and which may differ between workers.
_HOME = re.compile(rb"/[^\s\"']{0,500}/\.tpustack/(?=code/|source/|venv/)")
_COLOUR = re.compile(rb"\x1b\[[0-9;:]*m")

Sink = Callable[[list[int], list[bytes]], None]  # workers, and lines that each of them printed


def _likeness(line: bytes) -> bytes:
    """Return what two workers' lines must share to be shown as one."""
    if b"/.tpustack/" in line:
        line = _HOME.sub(b"\0", line)
    plain = _COLOUR.sub(b"", line) if b"\x1b" in line else line
    stamp = _STAMP.match(plain)
    return stamp["level"] + b"\0" + plain[stamp.end() :] if stamp else line


class LineMerger:
    """Holds a line for up to `window` seconds in case the others print it too. Each worker's order is kept."""

    def __init__(self, workers: list[int], sink: Sink, window: float = 0.5, redraw_interval: float = 5) -> None:
        self._sink = sink
        self._window = window
        # Each line's likeness, its time of arrival, and the line itself.
        self._queues: dict[int, deque[tuple[bytes, float, bytes]]] = {worker: deque() for worker in workers}
        self._splitters = {worker: LineSplitter(redraw_interval) for worker in workers}
        self._offsets = dict.fromkeys(workers, 0)
        self._open = set(workers)
        self._held: Counter[bytes] = Counter()
        self._held_bytes = 0
        self._lock = threading.Lock()

    def offset(self, worker: int) -> int:
        """Return where the worker's next bytes start."""
        return self._offsets[worker]

    def begin_at(self, worker: int, offset: int) -> None:
        """Leave out, with no mark, what the worker printed before that offset."""
        self._offsets[worker] = offset

    def feed(self, worker: int, data: bytes, offset: int | None = None) -> None:
        with self._lock:
            if offset is not None:
                data = self._aligned(worker, data, offset)
            self._hold(worker, self._splitters[worker].feed(data, time.monotonic()))
            if self._held_bytes > _MOST_HELD_BYTES:
                self._release(float("inf"))

    def _aligned(self, worker: int, data: bytes, offset: int) -> bytes:
        expected = self._offsets[worker]
        self._offsets[worker] = max(expected, offset + len(data))
        if offset > expected:
            mark = b"(%d bytes of output are left out)\n" % (offset - expected)
            return b"\n" + mark + data if self._splitters[worker].unfinished else mark + data
        return data[expected - offset :]

    def _hold(self, worker: int, lines: list[bytes]) -> None:
        lines = [line.rstrip(b"\r").rpartition(b"\r")[2] if b"\r" in line else line for line in lines]
        lines = only_colour(b"\n".join(lines)).split(b"\n") if lines else []
        if len(self._queues) == 1:
            self._sink([worker], lines)
            return
        now = time.monotonic()
        likenesses = list(map(_likeness, lines))
        self._queues[worker].extend((likeness, now, line) for likeness, line in zip(likenesses, lines, strict=True))
        self._held.update(likenesses)
        self._held_bytes += sum(map(len, likenesses)) + 100 * len(lines)

    def end(self, worker: int) -> None:
        with self._lock:
            self._hold(worker, self._splitters[worker].end())
            self._open.discard(worker)

    def tick(self) -> None:
        with self._lock:
            now = time.monotonic()
            for worker, splitter in self._splitters.items():
                if state := splitter.due(now):
                    self._hold(worker, state)
            self._release(time.monotonic() - self._window)

    def close(self) -> None:
        for worker in list(self._open):
            self.end(worker)
        self.tick()

    def _release(self, before: float) -> None:
        """Emit lines that no worker can still join: all have spoken or ended, or they arrived `before`."""
        batch: list[bytes] = []
        speakers: list[int] = []
        while True:
            heads: dict[bytes, list[int]] = {}
            for worker, queue in self._queues.items():
                if queue:
                    heads.setdefault(queue[0][0], []).append(worker)
            if not heads:
                break
            oldest = min(self._queues[workers[0]][0][1] for workers in heads.values())
            # A line that also waits deeper in some queue is kept back, so that the two can meet.
            line = min(
                heads, key=lambda line: (self._held[line] > len(heads[line]), self._queues[heads[line][0]][0][1])
            )
            if oldest > before and not self._open <= set(heads[line]):
                break
            if heads[line] != speakers and batch:
                self._sink(speakers, batch)
                batch = []
            speakers = heads[line]
            batch.append(self._queues[speakers[0]][0][2])
            self._drop(line, speakers)
        if batch:
            self._sink(speakers, batch)

    def _drop(self, line: bytes, workers: list[int]) -> None:
        for worker in workers:
            self._queues[worker].popleft()
        self._held_bytes -= (len(line) + 100) * len(workers)
        self._held[line] -= len(workers)
        if not self._held[line]:
            del self._held[line]
