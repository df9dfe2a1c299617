"""Runs a user's command on workers, once."""

from tpustack.core.channel import ConnectionLostError
from tpustack.core.protocol import EXECUTE, Event, Execute, Exited
from tpustack.core.workers import Outcomes, group_by_text, name_workers
from tpustack.hooks.lines import LineMerger, Sink
from tpustack.hooks.pod import Pod

_MERGE_WINDOW = 2


def execute(pod: Pod, workers: list[int], request: Execute, sink: Sink) -> Outcomes[Exited]:
    """A lost connection is an error, never a reason to run the command again."""
    merger = LineMerger(workers, sink, _MERGE_WINDOW)

    def hear(worker: int, event: Event, data: bytes) -> None:
        merger.feed(worker, data)

    try:
        outcomes = pod.each("running", EXECUTE, lambda: request, workers, listener=hear, tick=merger.tick)
    finally:
        merger.close()
    for worker, error in outcomes.errors.items():
        if isinstance(error, ConnectionLostError):
            outcomes.errors[worker] = ConnectionLostError("the connection was lost; the command was not run again")
    return outcomes


def summary(outcomes: Outcomes[Exited]) -> str:
    """Return one line for each different outcome."""
    texts = {i: f"exited with {reply.code}" if reply.code else "succeeded" for i, reply in outcomes.results.items()}
    groups = group_by_text({**texts, **outcomes.errors})
    return "\n".join(f"{name_workers(indexes)}: {text}" for text, indexes in groups.items())
