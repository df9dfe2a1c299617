"""Streams a job's output from the workers, or from the bucket, with no line lost or doubled."""

from itertools import zip_longest

from tpustack.agent.wire import Json
from tpustack.hooks.lines import LineMerger, Sink
from tpustack.hooks.pod import Pod, WorkersError
from tpustack.hooks.verdict import LIVE, consensus
from tpustack.hooks.worker import Worker
from tpustack.store import archive
from tpustack.store.records import JobRecord, Records


def follow(pod: Pod, workers: list[Worker], name: str, attempt: int, sink: Sink, wait: bool = True) -> JobRecord | None:
    """Returns the job's record, or None if the workers have no such attempt."""
    merger = LineMerger([worker.index for worker in workers], sink)

    def stream(worker: Worker) -> Json:
        state = worker.call(
            "jobs.follow",
            lambda: {"name": name, "attempt": attempt, "offset": merger.offset(worker.index), "wait": wait},
            listener=lambda message, data: merger.feed(worker.index, data, message["offset"]),
        )
        merger.end(worker.index)
        if state and state["status"] not in LIVE:
            pod.be_patient(0)  # with the verdict known, a worker that is down is not worth waiting for
        return dict(state)

    try:
        outcomes = pod.attempt("", stream, workers, tick=merger.tick)
    finally:
        merger.close()
    record = consensus(outcomes.results.values())
    if outcomes.errors:
        pod.check_alive(now=True)
        if not record:
            raise WorkersError("reading the log", outcomes.errors)
        pod.progress.warn(str(WorkersError("reading the log", outcomes.errors)))
    return record


def replay(records: Records, name: str, attempt: int, workers: list[int] | None, sink: Sink) -> bool:
    """False if the bucket has no log of that attempt."""
    objects = archive.log_objects(records, name, attempt)
    chosen = [worker for worker in objects if workers is None or worker in workers]
    merger = LineMerger(chosen, sink)
    for turn in zip_longest(*(archive.chunks(records, objects[worker]) for worker in chosen)):
        for worker, chunk in zip(chosen, turn, strict=True):
            if chunk:
                merger.feed(worker, chunk[1], chunk[0])
    merger.close()
    return bool(chosen)
