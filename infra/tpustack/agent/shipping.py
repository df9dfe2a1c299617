"""Copies a running job's log, status and artifacts to the bucket as they appear."""

from __future__ import annotations

import json
import os
import stat
import threading
import time
from contextlib import suppress
from typing import Callable

from .google import Google
from .logs import Log
from .wire import Json

_INTERVAL = 2
# An object is rewritten until it has this much, so that a slow log is few objects and a rewrite is cheap.
_SEALED_BYTES = 64 << 10
_LARGEST_BYTES = 4 << 20
_LAST_PATIENCE = 300
# A file that never stops changing is copied this often, and a large one less often.
_BUSY_INTERVAL = 10
_BUSY_BYTES_PER_SECOND = 1 << 20


class Shipper:
    def __init__(self, site: Json, prefix: str, log: Log, artifacts: str) -> None:
        self._google = Google(site, patience=10)
        self._prefix = prefix
        self._log = log
        self._artifacts = artifacts
        self._start = self._shipped = 0
        self._copied: dict[str, tuple[int, int]] = {}
        self._waiting_since: dict[str, float] = {}
        self._final: Json = {}
        self._due = (log.rotated, threading.Event())
        # Apart, so that a large artifact does not hold back the log.
        self._threads = [
            threading.Thread(target=self._repeat, args=pair, daemon=True)
            for pair in zip((self._ship_log, self._ship_artifacts), self._due)
        ]
        for thread in self._threads:
            thread.start()

    def finish(self, status: Json, patience: float) -> None:
        self._google = Google(self._google.site, min(patience, _LAST_PATIENCE))  # there is no later pass
        self._final = status
        for due in self._due:
            due.set()
        deadline = time.monotonic() + patience
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _repeat(self, ship: Callable[[bool], None], due: threading.Event) -> None:
        """`due` cuts the pause short: a flood of output would otherwise rotate away before it is shipped."""
        last = False
        while not last:
            due.wait(_INTERVAL)
            due.clear()
            last = bool(self._final)
            with suppress(OSError):
                ship(last)

    def _ship_log(self, last: bool) -> None:
        size = self._log.size()  # once: what is printed during an upload waits for the next pass
        while self._shipped < size:
            start, data = self._log.read(self._start, _LARGEST_BYTES)
            self._google.upload(f"{self._prefix}/log.{start:015}", data)
            self._shipped = start + len(data)
            sealed = len(data) >= _SEALED_BYTES or self._shipped < size  # or a segment has ended
            self._start = self._shipped if sealed else start
        if last:
            self._google.upload(f"{self._prefix}/status.json", json.dumps(self._final).encode())

    def _ship_artifacts(self, last: bool) -> None:
        for folder, _, names in os.walk(self._artifacts):
            for path in (os.path.join(folder, name) for name in names):
                with suppress(FileNotFoundError, PermissionError):
                    facts = os.stat(path)
                    stamp = (facts.st_size, facts.st_mtime_ns)
                    if not stat.S_ISREG(facts.st_mode) or self._copied.get(path) == stamp:
                        continue
                    waited = time.time() - self._waiting_since.setdefault(path, time.time())
                    overdue = waited > _BUSY_INTERVAL + facts.st_size / _BUSY_BYTES_PER_SECOND
                    if last or overdue or time.time() - facts.st_mtime > _INTERVAL:
                        with open(path, "rb") as file:
                            self._google.upload(f"{self._prefix}/artifacts{path[len(self._artifacts) :]}", file)
                        self._copied[path] = stamp
                        del self._waiting_since[path]
