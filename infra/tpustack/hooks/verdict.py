"""Learns how a job stands or ended, from whichever workers answer, or from the bucket."""

import time
from collections.abc import Iterable
from contextlib import suppress

from tpustack.agent.wire import Json
from tpustack.core.errors import SliceLostError
from tpustack.hooks.pod import Pod, WorkersError
from tpustack.store import archive
from tpustack.store.records import JobRecord, Records

LIVE = ("starting", "running")
_TAIL_BYTES = 4000
_TAIL_LINES = 20


def consensus(states: Iterable[Json]) -> JobRecord | None:
    """The leader's verdict if any worker has heard it; else a live state; else what a dead supervisor left."""
    known = [state for state in states if state]
    if not known:
        return None
    best = min(known, key=lambda state: (not state.get("ended"), state["status"] not in LIVE, state["worker_index"]))
    return JobRecord.load(best, "The job's record on the workers")


def stop(pod: Pod, grace: float, retire: bool = False) -> JobRecord | None:
    args = {"status": "stopped", "reason": "", "grace": grace, "retire": retire}
    outcomes = pod.attempt("stopping", lambda worker: worker.call("jobs.stop", args))
    if not outcomes.results:  # one worker is enough: it tells the leader, who tells the rest
        raise WorkersError("stopping", outcomes.errors)
    return consensus(outcomes.results.values())


def mend_record(records: Records | None, ended: JobRecord) -> None:
    """After a reboot of every worker, nobody was left to tell the bucket."""
    stored = records and ended.status not in LIVE and records.job()
    if records and stored and stored.launch == ended.launch and stored.status != ended.status:
        records.write(f"{records.prefix}/job.json", ended)


def wait(pod: Pod, records: Records | None, job: JobRecord) -> tuple[JobRecord, str]:
    """Returns the job's last record, and the end of the log that best explains it."""
    try:
        ended, tails = _poll(pod, job)
    except SliceLostError:
        stored = records and records.job()
        if not (
            records and stored and stored.launch == job.launch and stored.status in ("succeeded", "failed", "stopped")
        ):
            raise
        ended = stored  # it ended, and the slice then released itself
        tails = {index: archive.tail(records, ended, index, _TAIL_BYTES) for index in [ended.worker or 0]}
    mend_record(records, ended)
    index = ended.worker if ended.worker is not None else max(sorted(tails), key=lambda index: len(tails[index]))
    lines = tails.get(index, "").strip().splitlines()[-_TAIL_LINES:]
    return ended, "\n".join([f"The end of worker {index}'s log:", *lines]) if lines else ""


def _poll(pod: Pod, job: JobRecord) -> tuple[JobRecord, dict[int, str]]:
    pod.be_patient(0)  # a worker that is down must not hide a verdict that the others have
    tails: dict[int, str] = {}
    heard = time.monotonic()
    while True:
        outcomes = pod.attempt("", lambda worker: worker.call("jobs.status", {"tail": _TAIL_BYTES}))
        ours = {i: r for i, r in sorted(outcomes.results.items()) if r["job"].get("launch") == job.launch}
        fresh = [(index, reply["tail"]) for index, reply in ours.items() if reply["tail"] != tails.get(index, "")]
        tails.update(fresh)
        now = consensus(reply["job"] for reply in ours.values())
        if outcomes.results and not now and not outcomes.errors:
            relaunched = any(reply["job"] for reply in outcomes.results.values())
            now = job.model_copy(update={"status": "replaced" if relaunched else "interrupted"})
        if now and now.status not in LIVE:
            if now.status != "succeeded":
                _expect_loss(pod, now)
            return now, tails or {0: ""}
        heard = time.monotonic() if now else heard
        pod.check_alive(now=not now)
        if time.monotonic() - heard > pod.timing.ssh:
            raise WorkersError("following the job, which may still be running,", outcomes.errors)
        for index, tail in fresh[:1]:
            with suppress(IndexError):
                pod.progress.status(f"[{index}] {tail.strip().splitlines()[-1][:200]}")
        pod.progress.sleep(max(0.25, pod.timing.poll / 5))


def _expect_loss(pod: Pod, ended: JobRecord) -> None:
    """The workers know of a preemption a little before the API does."""
    for _ in pod.progress.polls(pod.timing.poll, 6 * pod.timing.poll if ended.status == "preempted" else 0):
        pod.check_alive(now=True)
