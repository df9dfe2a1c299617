"""Enforces the limits when worker 0's agent does not: before any client has installed it, and after it has died.

Both timers need the bucket to call a slice idle, and take any doubt for work in progress. Neither needs it for job.ttl.
"""

from __future__ import annotations

import logging
import re
import sys
import time
from dataclasses import replace
from typing import Callable, NoReturn

from tpustack.agent import home
from tpustack.agent.coordinator import STOP_GRACE
from tpustack.agent.peers import Peers
from tpustack.agent.release import TTL_REASON, OwnSlice, ask_for_uploads, count_unsaved, save_what_is_left
from tpustack.agent.runs import Runs
from tpustack.core.codec import load_record
from tpustack.core.errors import TpustackError
from tpustack.core.policy import Action, teardown_reason
from tpustack.core.protocol import HALT_RUN, HELLO, UNIT_FILE, Empty, HaltRun, SliceConfig, TimerConfig, WorkerConfig
from tpustack.core.records import Attempt, Desired, Ending, Release, Status
from tpustack.gcp.metadata import read_metadata

_TIMERS_PER_NODE = 2  # one would do, unless its worker is the one that died

log = logging.getLogger(__name__)


def _read_desired(own: OwnSlice) -> Desired | None:
    try:
        return own.records.read_desired().record
    except TpustackError as error:
        log.warning("the desired record could not be read: %s", error)
        return None


def _release(own: OwnSlice, desired: Desired, reason: str, wind_down: Callable[[], object]) -> NoReturn:
    own.release(Release(reason, desired.job.digest if desired.job else desired.declared, desired.declared), wind_down)


def run_boot_timer() -> None:
    """Run from the startup script, as root, on a slice that may have been granted after its user left."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    with open(f"{home.CODE_FOLDER}/config.json", "rb") as file:
        config = load_record(TimerConfig, file.read(), "The timer's config")
    try:
        if int(read_metadata("instance/attributes/agent-worker-number")) >= _TIMERS_PER_NODE:
            sys.exit(0)
    except OSError as error:
        log.warning("this worker's number is unknown: %s", error)
    own, timing = OwnSlice(config.cloud, config.timing), config.timing
    desired, idle_since, has_agents = Desired(limits=config.limits, declared=config.declared), time.time(), False
    while True:
        agents = _installed_config()
        if agents and agents.bucket != own.records.bucket.name:
            # The stack has changed its bucket since the slice was requested, and the old one's limits are stale.
            desired, has_agents = Desired(), True
            if not agents.bucket:
                time.sleep(timing.heartbeat)
                continue
            own = OwnSlice(replace(config.cloud, bucket=agents.bucket), timing)
        desired = _read_desired(own) or desired
        desired = replace(desired, declared=desired.declared or config.declared)
        found = has_agents or _find_agents(own) if desired.limits.releases_slice else None
        has_agents = bool(found)
        if found is not False:
            idle_since = time.time()
        # Agents end the job gently, so they go first.
        left = _time_left(own, desired, 0 if found is False else timing.backstop)
        if left <= 0:
            _release(own, desired, TTL_REASON, lambda: None)
        if reason := teardown_reason(desired, None, Action.WAIT, time.time() - idle_since > timing.idle_limit):
            _release(own, desired, reason, lambda: None)
        time.sleep(min(left, timing.heartbeat))


def _installed_config() -> SliceConfig | None:
    """Return what this worker's agent was last told, if it has one. Its unit says whose home it is in."""
    try:
        with open(home.system_path(UNIT_FILE)) as file:
            found = re.search(r'"([^"]+)/agent/current"', file.read())
        config = home.read_record(f"{found[1]}/agent.json", WorkerConfig) if found else None
    except FileNotFoundError:
        return None
    except (OSError, TpustackError) as error:
        log.warning("the agent's config could not be read: %s", error)
        return None
    return config.slice if config else None


def _find_agents(own: OwnSlice) -> bool | None:
    """Whether agents have taken charge of this slice. None if that cannot be told."""
    try:
        if not own.node_id:
            own.read_node()
        record = own.records.slice_record()
    except TpustackError as error:
        log.warning("whether the slice has agents cannot be told: %s", error)
        return None
    return record is not None and own.node_id in record.node_ids


def _time_left(own: OwnSlice, desired: Desired, margin: float) -> float:
    return float("inf") if desired.limits.ttl is None else desired.limits.ttl + margin - own.age()


def stand_in_for_worker_0(config: SliceConfig, peers: Peers, runs: Runs) -> None:
    """Run on worker 1: free the slice if worker 0 should have, and has gone silent."""
    if not (config.cloud and config.cloud.request):
        return
    own, timing = OwnSlice(config.cloud, config.timing), config.timing
    desired, silent_since = Desired(), time.time()

    def stop_the_job() -> None:
        ending = Ending(Status.STOPPED, TTL_REASON, time=time.time())
        peers.each("", HALT_RUN, HaltRun(None, ending, STOP_GRACE))
        save_what_is_left(peers, timing)
        attempt = _own_attempt(desired, runs)
        if attempt and not attempt.ending:
            own.records.save_ending(replace(attempt, ending=ending, updated=ending.time))

    while True:
        time.sleep(timing.heartbeat)
        told = _ask_worker_0(peers)
        current = told or _read_desired(own)
        desired, run = current or desired, runs.current
        if told or not current or (run and not run.over.is_set()):
            silent_since = time.time()
        if _time_left(own, desired, timing.backstop if told else 0) <= 0:
            _release(own, desired, TTL_REASON, stop_the_job)
        silence = time.time() - silent_since
        reason = teardown_reason(desired, _own_attempt(desired, runs), Action.WAIT, idle_too_long=True)
        if not reason or silence <= timing.retry_grace:
            continue
        if silence > timing.upload_hold or not count_unsaved(ask_for_uploads(peers, wait=0)):
            _release(own, desired, reason, lambda: save_what_is_left(peers, timing))


def _ask_worker_0(peers: Peers) -> Desired | None:
    try:
        overview = peers.call(0, HELLO, Empty()).overview
    except TpustackError as error:
        log.warning("worker 0 does not answer: %s", error)
        return None
    return overview.desired if overview else None


def _own_attempt(desired: Desired, runs: Runs) -> Attempt | None:
    attempt = runs.current.record.attempt if runs.current else None
    return attempt if attempt and desired.job and attempt.job.id == desired.job.id else None
