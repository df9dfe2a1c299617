"""The resident process: it puts the agent's parts together, and holds the table of operations."""

from __future__ import annotations

import gc
import logging
import os
import queue
import signal
import threading
import time
from dataclasses import replace
from typing import NoReturn

from tpustack.agent import chips, commands, home, listeners
from tpustack.agent.activity import Activity
from tpustack.agent.agent_log import AgentLog
from tpustack.agent.backstop import stand_in_for_worker_0
from tpustack.agent.cloud import open_records
from tpustack.agent.code import CodeFolder
from tpustack.agent.code_store import CodeStore
from tpustack.agent.coordinator import Coordinator
from tpustack.agent.data_folders import DATA_STATE
from tpustack.agent.files import Files
from tpustack.agent.peers import Peers
from tpustack.agent.release import SelfRelease, check_access
from tpustack.agent.run_reports import RunReports
from tpustack.agent.runs import Runs
from tpustack.agent.self_staging import SelfStaging
from tpustack.agent.server import Call, Server
from tpustack.agent.steps import Steps, setup_record
from tpustack.core import protocol
from tpustack.core.errors import TpustackError
from tpustack.core.protocol import CodeName, Empty, Greeting, SetupState, Text, WorkerConfig
from tpustack.core.rlimits import allow_open_files
from tpustack.core.threads import spawn

CONFIG = home.path("agent.json")
RELAY_KEY = home.path("relay.pem")
PID_LOCK = home.path("agent.lock")

log = logging.getLogger(__name__)


class Agent:
    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self._config_digest = config.slice.digest
        self._log = AgentLog(config)
        self._peers = Peers(config, RELAY_KEY)
        self._server = Server(config.index, self._peers)
        self._runs = Runs(config)
        records = open_records(config.slice)
        store = CodeStore(config.slice, records) if config.index == 0 else None
        self._code = CodeFolder(config, self._peers, records, store)
        self._coordinator = None
        self._release: SelfRelease | None = None
        self._activity = Activity()
        self._steps = Steps(config, self._code)
        self._add_worker_operations(self._steps, Files(self._runs, records))
        if store:
            installed = os.path.getmtime(CONFIG)
            self._coordinator = Coordinator(config.slice, self._peers, store, self._runs.old_attempt(), installed)
            self._release = SelfRelease(config.slice, self._coordinator, self._peers, self._steps.is_busy)
            self._add_coordinator_operations(self._coordinator, store)
        self._self_staging = None
        if self._coordinator and records:
            self._self_staging = SelfStaging(config.slice, self._coordinator, self._peers)
            self._server.add(protocol.TAKE_UP_QUEUE, self._self_staging.take_up_queue)

    def _add_worker_operations(self, steps: Steps, files: Files) -> None:
        add, runs, as_use = self._server.add, self._runs, self._activity.counting
        reports = RunReports(self._config, runs)
        add(protocol.HELLO, self._hello)
        add(protocol.STATUS, reports.status)
        add(protocol.FOLLOW_LOG, reports.follow_log)
        add(protocol.FIND_TAIL, reports.find_tail)
        add(protocol.READ_AGENT_LOG, lambda request, call: Text(self._log.text()))
        add(protocol.READ_TPU_LOG, reports.read_tpu_log)
        add(protocol.EXECUTE, as_use(commands.execute))
        add(protocol.RECEIVE_FILES, as_use(files.receive))
        add(protocol.SEND_FILES, as_use(files.send))
        add(protocol.STOP_HERE, runs.stop)
        add(protocol.INSPECT, self._inspect)
        add(protocol.CHECK_LAUNCH, self._check_launch)
        add(protocol.SYNC_CODE, self._code.sync)
        add(protocol.FREE_CHIPS, self._free_chips)
        add(protocol.RUN_STEP, steps.run)
        add(protocol.PREPARE_RUN, runs.prepare)
        add(protocol.START_RUN, runs.start)
        add(protocol.POLL_RUN, runs.poll)
        add(protocol.HALT_RUN, runs.halt)
        add(protocol.FINISH_RUN, runs.finish)
        add(protocol.AWAIT_UPLOADS, runs.await_uploads)
        add(protocol.SHIP_AGENT_LOG, self._log.ship_now)
        add(protocol.LAST_USE, self._activity.last_use)

    def _add_coordinator_operations(self, coordinator: Coordinator, store: CodeStore) -> None:
        add = self._server.add
        add(protocol.CODE_CHANGES, store.changes)
        add(protocol.READ_PACK, store.read_pack)
        add(protocol.HELD_CODE, store.held)
        add(protocol.STORE_CODE, store.put)
        add(protocol.STAGE, coordinator.stage)
        add(protocol.DISCARD, coordinator.discard)
        add(protocol.SET_DESIRED, coordinator.set_desired)
        add(protocol.AWAIT_JOB, coordinator.await_job)
        add(protocol.READ_HISTORY, coordinator.history)
        add(protocol.STOP_JOB, coordinator.stop_job)
        add(protocol.SET_WEBHOOK, coordinator.announcer.set_webhook)
        add(protocol.CHECK_ACCESS, lambda request, call: check_access(self._config.slice, request, call))

    def _hello(self, request: Empty, call: Call) -> Greeting:
        config = self._config.slice
        overview = self._coordinator.overview() if self._coordinator else None
        if overview and self._release:
            overview = replace(overview, idle_seconds_left=self._release.idle_seconds_left())
        build = os.path.basename(home.CODE_FOLDER)
        return Greeting(build, self._config_digest, config.revision, config.node_ids, overview)

    def _inspect(self, request: Empty, call: Call) -> SetupState:
        has_data = os.path.exists(home.path(DATA_STATE))
        return SetupState(setup_record().done, self._runs.last_numbers(), self._runs.has_leftovers(), has_data)

    def _check_launch(self, request: CodeName, call: Call) -> Empty:
        self._code.check(request.digest)
        if (
            not self._steps.is_busy()
        ):  # our own device check may hold the chips. They are looked at again before a start
            chips.refuse_strangers(self._config.slice.may_change_system, self._runs.our_processes)
        return Empty()

    def _free_chips(self, request: Empty, call: Call) -> Empty:
        chips.free(self._config.slice.may_change_system)
        return Empty()

    def start(self) -> None:
        config = self._config
        log.info("agent %s started as worker %d", os.path.basename(home.CODE_FOLDER), config.index)
        listeners.listen_for_peers(config.slice.addresses[config.index], RELAY_KEY, self._server.serve)
        listeners.listen_locally(self._server.serve)
        if self._coordinator and self._release:
            self._coordinator.start()
            self._release.start()
        if self._self_staging:
            self._self_staging.start()
        if config.index == 1 and config.slice.cloud:
            spawn(lambda: stand_in_for_worker_0(config.slice, self._peers, self._runs))

    def stop(self, shutting_down: bool) -> None:
        """Before a shutdown the job is ended in order. Otherwise it runs on, and the next agent finds it."""
        log.info("the worker is shutting down" if shutting_down else "making way for another agent")
        if self._coordinator:
            self._coordinator.freeze()
        if shutting_down:
            self._runs.shut_down()
        self._server.close()


def serve() -> NoReturn:
    os.chdir(home.HOME)
    signals: queue.SimpleQueue[int] = queue.SimpleQueue()
    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, lambda received, _: signals.put(received))
    lock = _become_the_agent()
    os.pwrite(lock, f"{os.getpid():<12}".encode(), 0)
    config = home.read_record(CONFIG, WorkerConfig)
    if not config:
        home.remove(home.path("agent/current"))  # so that the next command installs it again
        raise TpustackError(f"{CONFIG} is missing or damaged.")
    allow_open_files(8 * len(config.slice.addresses) + 1024)
    threading.excepthook = lambda failure: log.error("a thread failed", exc_info=failure.exc_value)
    gc.set_threshold(20_000)  # the default walks a large manifest again and again while it is read
    agent = Agent(config)
    agent.start()
    agent.stop(shutting_down=signals.get() == signal.SIGTERM)
    os._exit(0)


def _become_the_agent() -> int:
    """Take the lock, or exit if another agent has it. A look at the lock holds it for an instant, so try again."""
    for _ in range(5):
        lock = home.lock_file(PID_LOCK, wait=False)
        if lock is not None:
            return lock
        time.sleep(0.02)
    os._exit(0)
