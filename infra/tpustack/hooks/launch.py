"""Starts a job on all workers or none, or attaches to the one that is already there."""

import secrets
import uuid
from dataclasses import dataclass
from typing import Any

from tpustack.agent.wire import Json
from tpustack.config.names import OWNER_LABEL
from tpustack.core.errors import TpustackError
from tpustack.core.files import digest_of
from tpustack.core.pod import name_workers
from tpustack.gcp.tpu import TpuApi
from tpustack.hooks import sync
from tpustack.hooks.context import JobContext
from tpustack.hooks.setup import Setup
from tpustack.hooks.snapshots import Snapshot, at_once
from tpustack.hooks.worker import Worker
from tpustack.store.records import JobRecord, OutputClaim, Records


@dataclass(frozen=True)
class LaunchOptions:
    launcher: str  # up, run or watch
    stall_limit: float | None
    stack: dict[str, Any]  # for the snapshot


@dataclass(frozen=True)
class _Stored:
    claim: OutputClaim | None = None
    has_output: bool = False
    last: Snapshot | None = None


def attach(context: JobContext, options: LaunchOptions) -> JobRecord | None:
    """The job's record, if this very job is running on these workers or has succeeded on them."""
    states = [seen["job"] for seen in context.seen.values()]
    settled = ("running", "succeeded", "stopped") if options.launcher == "watch" else ("running", "succeeded")
    wanted = (context.job.digest, context.pod.info.node_ids, states[0].get("launch"))
    for state in states:
        if state.get("status") not in settled or state.get("retired"):
            return None
        if (state["digest"], state["nodes"], state["launch"]) != wanted:
            return None
    context.pod.each(
        "attaching", lambda w: w.call("jobs.set_limits", {"stall": options.stall_limit}), context.pod.workers[:1]
    )
    if context.snapshots and options.launcher == "up":
        context.snapshots.store_code(context.tree)
        lock = context.seen[0]["setup"].get("lock", "")
        context.snapshots.save(Snapshot(job=context.job, lock=lock, stack=options.stack))
    return JobRecord.load(context.seen[0]["job"], "The job's record on worker 0")


def launch(context: JobContext, options: LaunchOptions) -> JobRecord:
    """Call `context.inspect()` first. Returns once the command runs everywhere."""
    pod, job, records = context.pod, context.job, context.records
    stored = _look_up(context, records, options.launcher) if records else _Stored()
    claim = stored.claim
    previous = records.job() if records and options.launcher == "watch" else None
    lock = Setup(context).ensure()
    attempt = 1 + max(
        claim.attempt if claim else 0, *(seen["attempts"].get(job.name, 0) for seen in context.seen.values())
    )
    record = _record(context, options, attempt, previous)
    variables = {"TPUSTACK_JOB": job.name, "TPUSTACK_ATTEMPT": str(attempt)}
    if records:
        # `run` applies no stack file, so an edit that `pulumi up` has not seen must not reach `watch`.
        stack = stored.last.stack if stored.last else options.stack
        variables |= _use_bucket(context, records, stored, Snapshot(job=job, lock=lock, stack=stack), attempt)
    elif "TPUSTACK_OUTPUT" not in job.variables:
        pod.progress.warn("With no bucket, $TPUSTACK_OUTPUT is a folder on each worker and is lost with the slice.")
    with sync.transfers(context) as planned:
        pod.each("making way for the job", lambda worker: _make_way(context, worker, planned))
    common = {
        "record": record.model_dump(),
        "run": job.run,
        "token": secrets.token_hex(16),
        "leader": pod.info.workers[0].internal,
        "silence": pod.timing.silence,
        "stall": options.stall_limit,
        "site": context.site(),
        "archive": records and records.attempt_prefix(job.name, attempt),
    }

    def start(worker: Worker) -> Json:
        environment = context.environment(worker, variables, lock if job.container else None) | {"workdir": job.workdir}
        return dict(
            worker.call("jobs.start", {"launch": common | {"environment": environment}, "worker": worker.index})
        )

    states = pod.each("starting", start)
    if unstarted := [state for state in states.values() if not state.get("started")]:
        raise TpustackError(f"The job did not start: {unstarted[0].get('reason') or unstarted[0]['status']}.")
    pod.progress.note(f"Job {job.name} (attempt {attempt}) started on {name_workers(list(states))}.")
    return record


def _make_way(context: JobContext, worker: Worker, planned: sync.Transfers) -> None:
    update, payload = planned.get(worker.index, (None, None))
    worker.call("jobs.make_way", context.way_arguments(update), payload)


def _record(context: JobContext, options: LaunchOptions, attempt: int, previous: JobRecord | None) -> JobRecord:
    info, job = context.pod.info, context.job
    record = JobRecord(
        name=job.name,
        digest=job.digest,
        attempt=attempt,
        launch=uuid.uuid4().hex[:12],
        launcher=options.launcher,
        nodes=info.node_ids,
        workers=len(info.workers),
    )
    # Only `watch` counts: a launch by a person starts both budgets afresh.
    if previous and previous.digest == job.digest:
        own_fault = previous.status == "failed" and previous.nodes == record.nodes
        record.failures = previous.failures + own_fault
        record.preemptions = previous.preemptions + (not own_fault)
    return record


def _look_up(context: JobContext, records: Records, launcher: str) -> _Stored:
    return _Stored(
        *at_once(
            lambda: _claim_of(context, records),
            lambda: records.has_output(context.job.name),
            lambda: context.snapshots.last() if context.snapshots and launcher != "up" else None,
        )
    )


def _claim_of(context: JobContext, records: Records) -> OutputClaim | None:
    claim = records.read(records.claim_name(context.job.name), OutputClaim)
    if claim and claim.owner != records.owner:
        nodes = TpuApi(context.cloud, context.pod.progress).nodes(claim.zone)
        if theirs := [node.name for node in nodes if node.labels.get(OWNER_LABEL) == claim.owner]:
            raise TpustackError(
                f"{_output_url(context, records)} is in use by another stack, whose TPU {theirs[0]} still exists. "
                "Set job.name to use another folder."
            )
    return claim


def _output_url(context: JobContext, records: Records) -> str:
    return f"{context.cloud.bucket_url(records.bucket.name)}/{records.stack}/{context.job.name}"


def _use_bucket(
    context: JobContext, records: Records, stored: _Stored, snapshot: Snapshot, attempt: int
) -> dict[str, str]:
    snapshots, claim, resumed = context.snapshots, stored.claim, stored.has_output
    assert snapshots
    job, progress, output = context.job, context.pod.progress, _output_url(context, records)
    settings = digest_of(job.run, job.variables, job.unset)
    progress.note(f"Output ({'resumed' if resumed else 'fresh'}): {output}")
    if resumed and claim and claim.settings != settings:
        progress.warn(
            "That output was written under another command or other variables. Another job name starts afresh."
        )
    ours = OutputClaim(owner=records.owner, zone=context.pod.info.zone, attempt=attempt, settings=settings)
    progress.status("storing the code in the bucket")
    snapshots.store_code(context.tree, context.seen[0]["code"]["digest"])
    at_once(lambda: records.write(records.claim_name(job.name), ours), lambda: snapshots.save(snapshot, attempt))
    return {"TPUSTACK_BUCKET": context.cloud.bucket_url(records.bucket.name), "TPUSTACK_OUTPUT": output}
