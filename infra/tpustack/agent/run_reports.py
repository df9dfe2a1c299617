"""Shows this worker's attempts to clients: their state and their logs."""

from __future__ import annotations

from contextlib import suppress

from tpustack.agent import chip_metrics, home, tpu_logs
from tpustack.agent.runs import Runs
from tpustack.agent.server import Call
from tpustack.core.protocol import (
    AskStatus,
    Empty,
    FindTail,
    FollowLog,
    Offset,
    RunReport,
    Text,
    WorkerConfig,
    WorkerStatus,
)


class RunReports:
    def __init__(self, config: WorkerConfig, runs: Runs) -> None:
        self._config = config
        self._runs = runs

    def status(self, request: AskStatus, call: Call) -> WorkerStatus:
        run = self._runs.current
        tail = run.log.tail(request.tail_bytes, self._config.slice.hidden_lines) if run else ""
        has_usage = request.with_usage and run and not run.over.is_set()
        usage = chip_metrics.usage(self._config.slice.accelerator) if has_usage else []
        return WorkerStatus(run.state() if run else None, self._runs.last_numbers(), tail, home.free_bytes(), usage)

    def read_tpu_log(self, request: Empty, call: Call) -> Text:
        """Return the end of what libtpu has logged in the current attempt, unless its secrets are no longer known."""
        run = self._runs.current
        if not run:
            return Text("")
        with suppress(FileNotFoundError), open(f"{run.folder}/{tpu_logs.EXCERPT_FILE}", errors="replace") as stored:
            return Text(stored.read())
        return Text("" if run.secrets is None else tpu_logs.excerpt(run.folder, run.secrets))

    def find_tail(self, request: FindTail, call: Call) -> Offset:
        run = self._runs.by_number(request.name, request.number)
        return Offset(run.log.start_of_last_lines(request.lines) if run else 0)

    def follow_log(self, request: FollowLog, call: Call) -> RunReport:
        """Send the log from this worker's offset. With `wait`, go on until the attempt has a verdict."""
        run = self._runs.by_number(request.name, request.number)
        if not run:
            return RunReport(None)
        offset, pause = request.offsets.get(str(self._config.index), 0), 0.02
        while True:
            superseded = run is not self._runs.current
            state, end = run.state(), run.log.size()
            while offset < end:
                offset, data = run.log.read(offset, 1 << 17)
                call.output(offset, data)
                offset += len(data)
                pause = 0.02
            if not request.wait or (state.over and state.attempt.ending) or superseded:
                return RunReport(state)
            call.sleep(0)
            run.await_change(state.version, pause)
            pause = min(pause * 1.5, 0.25)
