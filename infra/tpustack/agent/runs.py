"""The attempts on this worker: starts and ends them for the coordinator, and keeps their folders."""

from __future__ import annotations

import logging
import os
import threading
import time
from dataclasses import dataclass, field, replace
from typing import Dict, Optional

from tpustack.agent import chip_metrics, chips, environment, home, mounts, processes, supervisor, tpu_logs
from tpustack.agent.cloud import attempt_records
from tpustack.agent.compile_cache import CompileCache
from tpustack.agent.metrics import read_metrics
from tpustack.agent.run import OldRun, Run, RunRecord
from tpustack.agent.server import Call
from tpustack.agent.shipping import Shipper, describe_uploads
from tpustack.agent.upgrades import Upgrades
from tpustack.agent.uv_guard import write_guard
from tpustack.core.codec import FORMAT
from tpustack.core.data import CachePlan
from tpustack.core.errors import TpustackError
from tpustack.core.protocol import (
    AskUploads,
    Empty,
    Environment,
    HaltRun,
    PollRun,
    PrepareRun,
    RunReport,
    Stop,
    Stopped,
    Uploads,
    WorkerConfig,
)
from tpustack.core.records import Attempt, Ending, Status
from tpustack.core.threads import spawn
from tpustack.gcp.metadata import read_metadata
from tpustack.store.format1 import OldJobRecord

ATTEMPTS_KEPT = 5
FAILURE_GRACE = 3  # between TERM and KILL; JAX catches TERM and carries on
PREEMPTION_GRACE = 25
_PREEMPTED = Ending(Status.PREEMPTED, "Google is taking the slice back")
_POINTER = home.path("job.json")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Pointer:
    """Names the current attempt, and the last number under each name."""

    name: Optional[str] = None
    attempt: int = 0
    attempts: Dict[str, int] = field(default_factory=dict)
    format: int = FORMAT


@dataclass(frozen=True)
class _Format:
    format: int = 1


def stamp_format() -> None:
    """Mark the worker as format 2, which makes a client of format 1 refuse it."""
    home.write_record(_POINTER, replace(_read_pointer(), format=FORMAT))


def _read_pointer() -> _Pointer:
    """If it is damaged, the folders tell the same. Otherwise a job that runs would be forgotten."""
    pointer = home.read_record(_POINTER, _Pointer) or _Pointer()
    if not pointer.name:
        for folder in _folders():
            name, _, number = os.path.basename(folder).rpartition(".")
            if number.isdecimal() and os.path.exists(f"{folder}/state.json"):
                pointer = _Pointer(name, int(number), {**pointer.attempts, name: int(number)})
    return pointer


def _folders() -> list[str]:
    """Return the attempts' folders, oldest first."""
    os.makedirs(home.path("runs"), exist_ok=True)
    folders = [entry.path for entry in os.scandir(home.path("runs")) if entry.is_dir()]
    scripts = {folder: f"{folder}/run.sh" for folder in folders}
    return sorted(folders, key=lambda f: os.stat(scripts[f]).st_mtime_ns if os.path.exists(scripts[f]) else 0)


def _folder(name: str, number: int) -> str:
    return home.path("runs", f"{name}.{number}")


def _with_folders(given: Environment, folder: str) -> Environment:
    """Make the folders that an attempt writes to, and name them in its environment."""
    for name in ("artifacts", tpu_logs.TPU_LOGS):
        os.makedirs(f"{folder}/{name}")
    output = environment.output_location(given)
    if output.startswith("/"):  # as under a gs:// prefix, a file can be written at once
        os.makedirs(output, exist_ok=True)
    # libtpu floods the log if its own folder, /tmp/tpu_logs, is another user's.
    defaults = {**given.defaults, "TPU_LOG_DIR": f"{folder}/{tpu_logs.TPU_LOGS}"}
    return replace(given, defaults=defaults, facts={**given.facts, "TPUSTACK_ARTIFACTS": f"{folder}/artifacts"})


def _mounted(request: PrepareRun) -> dict[str, str]:
    return {name: home.path(folder) for name, folder in request.mounted.items()}


class Runs:
    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self._pointer = _read_pointer()
        self._lock = threading.Lock()  # one attempt is prepared or started at a time
        self._prepared: tuple[PrepareRun, supervisor.Launch, CompileCache | None] | None = None
        self._shippers: dict[str, Shipper] = {}  # by folder
        self._heard_coordinator = time.monotonic()
        self._upgrades = Upgrades()
        self.current = self._load(_folder(self._pointer.name, self._pointer.attempt)) if self._pointer.name else None
        if self._pointer.name and not self.current:
            _end_unrecorded(_folder(self._pointer.name, self._pointer.attempt))
        self._resume()

    def _load(self, folder: str) -> Run | None:
        path = f"{folder}/state.json"
        run: Run | None = None
        if (home.read_record(path, _Format) or _Format()).format == FORMAT:
            record = home.read_record(path, RunRecord)
            run = Run(folder, record) if record else None
        elif old := home.read_record(path, OldJobRecord):
            with open(f"{folder}/env.sh", "rb") as script:
                had_bucket = b"\nexport TPUSTACK_BUCKET=" in script.read()
            run = OldRun(folder, old, self._config.slice.bucket if had_bucket else None)
        if run:
            run.watch()
        return run

    def _resume(self) -> None:
        """Take up what an earlier agent left: uploads, and an attempt that has no verdict yet."""
        current = self.current
        for folder in _folders():
            if not os.path.exists(f"{folder}/shipped"):
                run = current if current and current.folder == folder else self._load(folder)
                if run and not isinstance(run, OldRun):
                    self._ship(run)
        if current and not isinstance(current, OldRun) and not current.record.attempt.ending:
            spawn(lambda: self._guard(current))
        if current:
            self._hold_upgrades(current)
        if current and not current.over.is_set():
            current.keep_saving(self._open_cache(current.record.attempt, current.record.cache))

    def _open_cache(self, attempt: Attempt, plan: CachePlan | None) -> CompileCache | None:
        records = attempt_records(self._config.slice, attempt.bucket)
        return CompileCache(records, plan, self._config.index) if records and plan else None

    def old_attempt(self) -> Attempt | None:
        """Return the current attempt if release 8791cf6 launched it."""
        return self.current.record.attempt if isinstance(self.current, OldRun) else None

    def last_numbers(self) -> dict[str, int]:
        return self._pointer.attempts

    def has_leftovers(self) -> bool:
        return self.current is not None and not self.current.is_cleared

    def our_processes(self) -> list[int] | None:
        """Return the job's processes, or None when they cannot be told from a stranger's."""
        run = self.current
        if run and ((run.record.container and not run.over.is_set()) or run.state().lost):
            return None
        return run.processes() if run else []

    def prepare(self, request: PrepareRun, call: Call) -> Empty:
        """Do all that can fail, so that the start which follows happens on every worker."""
        attempt, config = request.attempt, self._config
        with self._lock:
            if self._find(attempt.id):
                return Empty()
            home.require_space(config.slice.spare_bytes)
            chips.free(config.slice.may_change_system)
            chip_metrics.provide()
            folder, mark = _folder(attempt.job.name, attempt.number), f"{attempt.id}-{config.index}"
            self._make_room(folder)
            mounted = _mounted(request)
            if dead := mounts.first_dead(mounted):
                raise TpustackError(f"the mount {dead} died during set-up.")
            whole = _with_folders(request.environment, folder)
            cache = self._open_cache(attempt, request.cache)
            if cache and request.cache:
                cache.load(call)
                whole = replace(whole, folders={**whole.folders, "TPUSTACK_COMPILE_CACHE": cache.folder})
                whole = replace(whole, unless_set=request.cache.variables)
            write_guard(whole)
            exit_pipe = f"{folder}/exit.pipe" if whole.image else None
            if exit_pipe:
                os.mkfifo(exit_pipe, 0o600)
            container, secrets = f"tpustack-{mark}", list(whole.secrets.values())
            command = environment.prepare(config, folder, whole, request.command, container, exit_pipe=exit_pipe)
            launch = supervisor.Launch(
                folder, command, environment.workdir(whole), mark, secrets, exit_pipe, list(mounted.values())
            )
            self._prepared = (request, replace(launch, first_line=attempt.describe_new_hardware()), cache)
        return Empty()

    def _make_room(self, replacing: str) -> None:
        """Delete the oldest attempts, but none that still has files to upload."""
        home.remove_tree(replacing)
        self._shippers = {
            folder: each for folder, each in self._shippers.items() if not each.done.is_set() or each.unsaved()
        }
        for folder in _folders()[: 1 - ATTEMPTS_KEPT]:
            if folder not in self._shippers and not self._is_only_copy(folder):
                home.remove_tree(folder)

    def _is_only_copy(self, folder: str) -> bool:
        """Whether this is the last attempt of a queued job with no bucket, whose results nobody has seen yet."""
        name, _, number = os.path.basename(folder).rpartition(".")
        if self._config.slice.bucket or str(self._pointer.attempts.get(name)) != number:
            return False
        record = home.read_record(f"{folder}/state.json", RunRecord)
        return record is not None and record.attempt.job.queued

    def start(self, attempt: Attempt, call: Call) -> Empty:
        with self._lock:
            if self._find(attempt.id):
                return Empty()
            if not self._prepared or self._prepared[0].attempt.id != attempt.id:
                raise TpustackError("its agent was restarted during the launch.")
            (request, launch, cache), self._prepared = self._prepared, None
            container, mounted = f"tpustack-{launch.mark}", _mounted(request)
            environment.write_entrance(launch.folder, request.environment, container, mounted)
            record = RunRecord(attempt, launch.workdir, launch.mark, container if request.environment.image else None)
            record = replace(record, mounted=mounted, cache=request.cache)
            name, number = attempt.job.name, attempt.number
            home.write_record(f"{launch.folder}/state.json", record)
            self._pointer = _Pointer(name, number, {**self._pointer.attempts, name: number})
            home.write_record(_POINTER, self._pointer)
            run, pid = Run(launch.folder, record), supervisor.start(launch)
            run.update(lambda started: replace(started, pid=pid))
            run.secrets = launch.secrets
            run.watch()
            self.current, self._heard_coordinator = run, time.monotonic()
            self._ship(run)
            run.keep_saving(cache)
        log.info("started job %s, attempt %d", name, number)
        spawn(lambda: self._guard(run))
        self._hold_upgrades(run)
        return Empty()

    def _hold_upgrades(self, run: Run) -> None:
        """Hold them until a while after the run's end: a timer that is overdue fires at once, under the next job."""

        def hold_then_resume() -> None:
            if not run.over.is_set():
                self._upgrades.hold()
            run.over.wait()
            time.sleep(self._config.slice.timing.retry_grace)
            self._upgrades.resume(is_idle=lambda: run is self.current)

        if self._config.slice.may_change_system:
            spawn(hold_then_resume)

    def _ship(self, run: Run) -> None:
        records = attempt_records(self._config.slice, run.record.attempt.bucket)
        if records:
            self._shippers[run.folder] = Shipper(records, run, self._config.index)

    def _find(self, attempt_id: str) -> Run | None:
        run = self.current
        return run if run and run.record.attempt.id == attempt_id else None

    def _guard(self, run: Run) -> None:
        """Until the attempt has a verdict, end it if Google gives notice or worker 0 falls silent."""
        complained = False
        while True:
            time.sleep(1)
            if run.record.attempt.ending or run is not self.current:
                return
            if self._config.index and time.monotonic() - self._heard_coordinator > self._config.slice.timing.silence:
                self._end_without_coordinator(run)
                return
            try:
                if not run.over.is_set() and not run.record.halted_by and _has_notice():
                    log.warning("Google has given notice of a preemption")
                    spawn(lambda: run.halt(_PREEMPTED, PREEMPTION_GRACE))
            except OSError as error:
                if not complained:
                    log.warning("a notice of preemption cannot be read: %s", error)
                complained = True

    def _end_without_coordinator(self, run: Run) -> None:
        log.warning("worker 0 has fallen silent, so the attempt is ended")
        run.halt(Ending(Status.INTERRUPTED, "worker 0 went away", 0), FAILURE_GRACE)
        asked = run.record.halted_by
        ending = asked if asked and asked.status in (Status.STOPPED, Status.PREEMPTED) else None
        ending = replace(ending or Ending(Status.INTERRUPTED, "worker 0 went away", 0), time=time.time())
        attempt = replace(run.record.attempt, ending=ending, updated=ending.time)
        records = attempt_records(self._config.slice, attempt.bucket)
        if records and self._config.index == 1:
            try:
                attempt = records.save_ending(attempt)
            except TpustackError as error:
                log.warning("the attempt's ending could not be stored: %s", error)
        run.finish(attempt)

    def shut_down(self) -> None:
        """End the job and upload what it left, since the machine is going down."""
        run = self.current
        if not run or run.record.attempt.ending:
            return
        ending = Ending(Status.INTERRUPTED, f"worker {self._config.index} was shut down", self._config.index)
        try:
            ending = _PREEMPTED if _has_notice() else ending
        except OSError as error:
            log.warning("a notice of preemption cannot be read: %s", error)
        run.halt(ending, PREEMPTION_GRACE)
        deadline = time.monotonic() + PREEMPTION_GRACE
        while not run.record.attempt.ending and time.monotonic() < deadline:  # the verdict follows the uploads
            time.sleep(0.1)

    def poll(self, request: PollRun, call: Call) -> RunReport:
        self._heard_coordinator = time.monotonic()
        run = self._find(request.attempt_id)
        if run:
            run.await_change(request.known_version, timeout=1)
        return RunReport(run.state() if run else None)

    def halt(self, request: HaltRun, call: Call) -> RunReport:
        with self._lock:  # waits for a start that is under way
            run = self.current
        if not run or request.attempt_id not in (None, run.record.attempt.id):
            return RunReport(None)
        run.halt(request.ending, request.grace, request.dump_stacks)
        if not run.over.is_set():
            raise TpustackError("the old job cannot be killed. Reboot the worker, or replace the slice.")
        if run.cache and request.ending.status is not Status.PREEMPTED:  # those last seconds are for the log
            run.cache.await_saved()
        return RunReport(replace(run.state(), metrics=read_metrics(run.folder)))

    def finish(self, attempt: Attempt, call: Call) -> Empty:
        if run := self._find(attempt.id):
            run.finish(attempt)
        return Empty()

    def stop(self, request: Stop, call: Call) -> Stopped:
        """Stop the job for a client that cannot reach the coordinator, which learns of it when it next polls."""
        run = self._find(request.attempt_id) if request.attempt_id else self.current
        if not run:
            return Stopped(None)
        run.update(lambda record: replace(record, stopped=True))
        ending = Ending(Status.STOPPED, time=time.time())
        run.grace.start(request.grace)  # it may be ending already
        run.halt(ending, request.grace)
        attempt = run.record.attempt
        return Stopped(attempt if attempt.ending else replace(attempt, ending=ending))

    def await_uploads(self, request: AskUploads, call: Call) -> Uploads:
        shippers = [each for each in list(self._shippers.values()) if request.attempt_id in (None, each.attempt_id)]
        deadline = time.monotonic() + request.wait
        for shipper in shippers:
            shipper.done.wait(max(0, deadline - time.monotonic()))
        return describe_uploads(shippers)

    def by_number(self, name: str | None, number: int | None) -> Run | None:
        """Return an attempt that this worker still holds: by default of the current job, and that name's last."""
        current, name = self.current, name or self._pointer.name or ""
        folder = _folder(os.path.basename(name), number or self._pointer.attempts.get(name, 0))
        return current if current and current.folder == folder else self._load(folder)


def _end_unrecorded(folder: str) -> None:
    """End an attempt whose record is damaged. Nothing could stop it later, and it would run beside the next."""
    lock = f"{folder}/{supervisor.FAMILY_LOCK}"
    if not home.is_unlocked(lock):
        log.warning("%s has no record that can be read, so its processes are ended", folder)
        # The lock's holder is the supervisor.
        holders = [pid for pid, _ in processes.holders([os.path.realpath(lock)]) if pid != os.getpid()]
        processes.end_all(lambda: processes.descendants(*holders), FAILURE_GRACE)


def _has_notice() -> bool:
    return read_metadata("instance/preempted").strip() == "TRUE"
