"""The agent's own log: bounded on disk, and copied to the bucket when it has changed."""

from __future__ import annotations

import logging
import threading
import time

from tpustack.agent import home
from tpustack.agent.cloud import open_records
from tpustack.agent.logs import Log, LogWriter
from tpustack.agent.server import Call
from tpustack.core.errors import TpustackError
from tpustack.core.protocol import Empty, WorkerConfig
from tpustack.core.threads import spawn

_SEGMENT_BYTES = 128 << 10
_SEGMENTS_KEPT = 3
_SHIPPING_DELAY = 3

log = logging.getLogger(__name__)


class AgentLog(logging.Handler):
    def __init__(self, config: WorkerConfig) -> None:
        super().__init__()
        self._config = config
        self._folder = home.path("agent-log")
        self._writer = LogWriter(self._folder, _SEGMENT_BYTES, _SEGMENTS_KEPT)
        self._records = open_records(config.slice)
        self._changed = threading.Event()
        self._shipping = threading.Lock()  # or an older copy could arrive after a newer one
        self._last_error = ""
        formatter = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%SZ")
        formatter.converter = time.gmtime
        self.setFormatter(formatter)
        logging.basicConfig(level=logging.INFO, handlers=[self], force=True)
        if self._records:
            spawn(self._keep_shipping)

    def emit(self, record: logging.LogRecord) -> None:
        self._writer.append(f"{self.format(record)}\n".encode(errors="replace"))
        self._changed.set()

    def text(self) -> str:
        return Log(self._folder).tail(_SEGMENT_BYTES * (_SEGMENTS_KEPT + 1))

    def _keep_shipping(self) -> None:
        while self._changed.wait():
            time.sleep(_SHIPPING_DELAY)
            if not self._ship():
                time.sleep(self._config.slice.timing.heartbeat)

    def ship_now(self, request: Empty, call: Call) -> Empty:
        self._ship()
        return Empty()

    def _ship(self) -> bool:
        """Copy the log if it has changed. Returns whether the bucket now has it."""
        with self._shipping:
            return self._copy() if self._changed.is_set() else True

    def _copy(self) -> bool:
        if not self._records:
            return True
        self._changed.clear()
        folder = self._records.layout.agent_logs(self._config.slice.node_ids[0])
        try:
            self._records.bucket.write(f"{folder}worker-{self._config.index}.log", self.text().encode())
        except TpustackError as error:
            if str(error) != self._last_error:  # or the log would fill with its own failures
                log.warning("this log could not be copied to the bucket: %s", error)
            self._last_error = str(error)
            self._changed.set()
            return False
        self._last_error = ""
        return True
