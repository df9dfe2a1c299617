"""Writes the coordinator's records to the bucket in the background, and keeps trying. No job waits for Storage."""

from __future__ import annotations

import logging
import threading
import time
from typing import Callable

from tpustack.core.errors import TpustackError
from tpustack.core.threads import spawn

log = logging.getLogger(__name__)


class Publisher:
    def __init__(self, retry_pause: float) -> None:
        self._retry_pause = retry_pause
        self._changed = threading.Condition()
        self._waiting: dict[str, Callable[[], object]] = {}
        self._unwritten: set[str] = set()

    def publish(self, record: str, write: Callable[[], object]) -> None:
        """Have a record written. A later call for the same record takes the place of one that is still waiting."""
        with self._changed:
            self._waiting[record] = write
            if record not in self._unwritten:
                self._unwritten.add(record)
                spawn(lambda: self._keep_writing(record))

    def _keep_writing(self, record: str) -> None:
        complained = False
        while True:
            with self._changed:
                write = self._waiting.pop(record, None)
                if not write:
                    self._unwritten.discard(record)
                    self._changed.notify_all()
                    return
            try:
                write()
            except TpustackError as error:
                if not complained:
                    log.warning("%s could not be stored, and will be tried again: %s", record, error)
                complained = True
                with self._changed:
                    self._waiting.setdefault(record, write)
                time.sleep(self._retry_pause)

    def flush(self, timeout: float, prefix: str = "") -> bool:
        """Wait for the records whose names start with `prefix`. Returns whether all are stored."""
        with self._changed:
            return self._changed.wait_for(lambda: not any(name.startswith(prefix) for name in self._unwritten), timeout)
