"""One attempt on this worker: how it stands, and how it is ended."""

from __future__ import annotations

import logging
import os
import signal
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Callable, Dict, List, Optional

from tpustack.agent import environment, home, mounts, processes, supervisor
from tpustack.agent.compile_cache import CompileCache
from tpustack.agent.halting import Grace, Halt
from tpustack.agent.logs import Log
from tpustack.agent.process_table import ContainerTable, HostTable, ProcessTable, SignalsOnce
from tpustack.core.codec import FORMAT
from tpustack.core.data import CachePlan
from tpustack.core.protocol import RunState
from tpustack.core.records import Attempt, Ending
from tpustack.core.threads import Task, spawn
from tpustack.store.format1 import OldJobRecord

_KILL_TIMEOUT = 30
_MOUNT_TIMEOUT = 5

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunRecord:
    """`runs/JOB.N/state.json`."""

    attempt: Attempt
    workdir: str
    mark: str  # in the environment of each of its processes
    container: Optional[str]
    pid: Optional[int] = None  # the supervisor's
    halted_by: Optional[Ending] = None
    stopped: bool = False
    told: List[int] = field(default_factory=list)  # the processes that have had SIGTERM
    mounted: Dict[str, str] = field(default_factory=dict)  # the job's name for each mount, and its folder
    dead_mount: Optional[str] = None
    cache: Optional[CachePlan] = None
    format: int = FORMAT


class Run:
    def __init__(self, folder: str, record: RunRecord) -> None:
        self.folder = folder
        self.record = record
        self.log = Log(folder)
        self.secrets: list[str] | None = None  # known to the agent that started it
        self.cache: CompileCache | None = None
        self.over = threading.Event()
        self._exited = threading.Event()
        self._exit: int | None = None
        self._is_live = False  # this agent has seen it running, so the machine's mounts are the ones that it had
        self._version = 0
        self._changed = threading.Condition()
        self._halting = threading.Lock()
        self.grace = Grace()
        self.is_cleared = False  # nothing of it is left, not even what escaped its supervisor

    def watch(self) -> None:
        """Follow the supervisor, whether this agent started it or an earlier one did."""
        if home.is_unlocked(self._family_lock):
            self._follow()
        else:
            self._is_live = True
            spawn(self._follow)
            if self.record.mounted:
                spawn(self._watch_mounts)

    def keep_saving(self, cache: CompileCache | None) -> None:
        """Save what the attempt compiles, for as long as it runs."""
        self.cache = cache
        if cache:
            cache.follow(self.over, lambda: self._exit)

    def _watch_mounts(self) -> None:
        while not self._exited.wait(1):
            self._check_mounts()

    def _check_mounts(self) -> None:
        if name := mounts.first_dead(self.record.mounted):
            self.update(lambda record: replace(record, dead_mount=record.dead_mount or name))

    @property
    def _family_lock(self) -> str:
        return f"{self.folder}/{supervisor.FAMILY_LOCK}"

    def _follow(self) -> None:
        home.is_unlocked(f"{self.folder}/{supervisor.COMMAND_LOCK}", wait=True)
        ended = home.read_record(f"{self.folder}/{supervisor.EXIT_FILE}", supervisor.Exit)
        if self._is_live and self.record.mounted:  # before the exit is known, so that a dead mount gets the blame
            Task(self._check_mounts).wait(_MOUNT_TIMEOUT)
        self._exit = ended.code if ended else None
        self._announce(self._exited)
        home.is_unlocked(self._family_lock, wait=True)
        self._announce(self.over)
        if self.record.pid:
            with suppress(ChildProcessError):  # an earlier agent was its parent
                os.waitid(os.P_PID, self.record.pid, os.WEXITED)

    def _announce(self, event: threading.Event | None = None) -> None:
        with self._changed:
            if event:
                event.set()
            self._version += 1
            self._changed.notify_all()

    def update(self, change: Callable[[RunRecord], RunRecord]) -> None:
        with self._changed:
            changed = change(self.record)
            if changed != self.record:
                self.record = changed
                self._save()
                self._announce()

    def _save(self) -> None:
        home.save_record(f"{self.folder}/state.json", self.record)

    def finish(self, attempt: Attempt) -> None:
        """Keep the verdict, so that this worker can tell it when worker 0 cannot."""
        self.update(lambda record: replace(record, attempt=attempt))

    def state(self) -> RunState:
        with self._changed:
            record, lost = self.record, self._exited.is_set() and self._exit is None
            over, version = self.over.is_set(), self._version
        state = RunState(
            record.attempt, self._exit, over, lost, record.halted_by, record.stopped, self._quiet_seconds(), version
        )
        return replace(state, dead_mount=record.dead_mount)

    def _quiet_seconds(self) -> float:
        return max(0.0, time.time() - (self.log.last_written() or os.path.getmtime(f"{self.folder}/run.sh")))

    def await_change(self, known_version: int, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._version != known_version, timeout)

    def processes(self) -> list[int]:
        return processes.family(self.record.pid) if self.record.pid and not self.over.is_set() else []

    def halt(self, ending: Ending, grace: float, dump_stacks: bool = False) -> None:
        """End every process of the attempt. Returns when they are gone."""
        if not self.over.is_set():
            self.update(lambda record: replace(record, halted_by=record.halted_by or ending))
        with self._halting:
            if not self.over.is_set():
                self._end_processes(grace, dump_stacks)
            self._clear_leftovers(grace)

    def _end_processes(self, grace: float, dump_stacks: bool) -> None:
        container = self.record.container
        self.grace.start(grace)
        if container:
            self._end_container(container, dump_stacks)
        elif dump_stacks:
            processes.dump_stacks(self.processes())
            self._exited.wait(1)
        if self.record.pid and not self.over.is_set():
            self._end_in_order(HostTable(self.record.pid), self._exited.is_set() and not dump_stacks)
        deadline = time.monotonic() + _KILL_TIMEOUT
        while time.monotonic() < deadline:
            processes.send(self.processes(), signal.SIGKILL)
            if self.over.wait(0.1):
                return
        log.error("processes %s outlive SIGKILL", self.processes())

    def _end_container(self, container: str, dump_stacks: bool) -> None:
        if dump_stacks:
            environment.docker("kill", "--signal", "USR1", container)
        else:
            self._end_in_order(ContainerTable(container), self._exited.is_set())
        if not self.over.wait(0.5):  # it was still starting, or holds a command of `exec`
            environment.docker("kill", "--signal", "TERM", container)
        if not self.over.wait(max(1.0, self.grace.left())):
            environment.remove_container(container)
            self.over.wait(5)  # a daemonless engine cleans up in processes that the supervisor has adopted

    def _end_in_order(self, table: ProcessTable, has_exited: bool) -> None:
        if self.record.container and isinstance(table, HostTable):  # these are the engine's own
            Halt(table, self.grace, has_exited, self.over.wait, self.log.size, log.info).run()
        else:
            once = SignalsOnce(table, self.record.told, self._remember_told)
            Halt(once, self.grace, has_exited, self.over.wait, self.log.size, self._add_farewell).run()

    def _remember_told(self, pids: list[int]) -> None:
        self.update(lambda record: replace(record, told=[*record.told, *pids]))

    def _add_farewell(self, text: str) -> None:
        """Leave a line that the supervisor puts at the end of the log."""
        try:
            with open(f"{self.folder}/{supervisor.FAREWELL_FILE}", "a", encoding="utf-8", errors="replace") as file:
                file.write(f"tpustack: {text}\n")
        except OSError as error:
            log.warning("%s (%s)", text, error)

    def _clear_leftovers(self, grace: float) -> None:
        if self.is_cleared:
            return
        if self.record.container:
            environment.remove_container(self.record.container)
        if self._exit is None:  # its supervisor died, and may have left processes behind
            processes.end_all(lambda: processes.marked(supervisor.MARK, self.record.mark), grace)
        self.is_cleared = self.over.is_set()


class OldRun(Run):
    """An attempt that a supervisor of format 1 runs, or ran. That one keeps its job, and we take its verdict."""

    def __init__(self, folder: str, old: OldJobRecord, bucket: str | None) -> None:
        super().__init__(folder, RunRecord(old.as_attempt(bucket), old.workdir, old.mark, old.container, old.pid))

    @property
    def _family_lock(self) -> str:
        return home.path("job.lock") if not self.record.attempt.ending else f"{self.folder}/none.lock"

    def _follow(self) -> None:
        home.is_unlocked(self._family_lock, wait=True)
        old = home.read_record(f"{self.folder}/state.json", OldJobRecord)
        if old and not old.is_live:
            attempt = old.as_attempt(self.record.attempt.bucket)
            self._exit = old.exit or 0
            self.record = replace(self.record, attempt=attempt, halted_by=attempt.ending)
        self._exited.set()
        self._announce(self.over)

    def _save(self) -> None:
        """Leave the file to the old supervisor while it lives."""
        if self.over.is_set():
            super()._save()
            home.save_record(f"{self.folder}/{supervisor.EXIT_FILE}", supervisor.Exit(self._exit))
            home.write_file(f"{self.folder}/shipped", "")

    def _quiet_seconds(self) -> float:
        return 0  # the old leader enforces the stall limit

    def _end_processes(self, grace: float, dump_stacks: bool) -> None:
        ending = self.record.halted_by
        assert ending
        request = {"status": ending.status.value, "reason": ending.reason, "grace": grace, "format": 1}
        home.save_record(f"{self.folder}/stop.json", request)
        if self.record.pid:
            processes.send([self.record.pid], signal.SIGTERM)
        if not self.over.wait(grace + 120):
            log.error("the supervisor of format 1 (pid %s) does not end", self.record.pid)
