"""Does one thing on every worker at once, and tells the outcomes in one message."""

import io
import queue
import resource
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Generic, Self, TypeVar

import fabric
import paramiko

from tpustack.agent.wire import Json
from tpustack.core.errors import CancelledError, SliceLostError, TpustackError
from tpustack.core.pod import PodInfo, name_workers
from tpustack.core.progress import Progress
from tpustack.gcp.context import Route, Timing
from tpustack.hooks.connection import Link, LinkError
from tpustack.hooks.worker import Handshakes, Worker

T = TypeVar("T")
_GROUPS_SHOWN = 4


class WorkersError(TpustackError):
    """Holds each failed worker's error. Identical ones are shown once."""

    def __init__(self, activity: str, errors: dict[int, TpustackError]) -> None:
        self.errors = errors
        groups: dict[str, list[int]] = {}
        for index, error in sorted(errors.items()):
            groups.setdefault(str(error), []).append(index)
        lines = [f"{name_workers(indexes)}: {text}" for text, indexes in groups.items()][:_GROUPS_SHOWN]
        if others := [index for indexes in list(groups.values())[_GROUPS_SHOWN:] for index in indexes]:
            lines.append(f"and {name_workers(others)}")
        super().__init__(f"{activity[:1].upper()}{activity[1:]} failed on " + "\n".join(lines))


class Outcomes(Generic[T]):
    def __init__(self) -> None:
        self.results: dict[int, T] = {}
        self.errors: dict[int, TpustackError] = {}


class Pod:
    def __init__(self, info: PodInfo, private_key: str, route: Route, timing: Timing, progress: Progress) -> None:
        self.info = info
        self.timing = timing
        self.progress = progress
        # Raises SliceLostError if the API says that the slice is gone, so that a loss is not told as an SSH error.
        self.require_alive: Callable[[], None] = lambda: None
        _allow_open_files(4 * len(info.workers) + 256)
        key = paramiko.Ed25519Key.from_private_key(io.StringIO(private_key))
        config = fabric.Config(lazy=True, ssh_config=paramiko.SSHConfig())  # the user's own SSH settings do not apply
        handshakes = Handshakes()
        self.workers = [Worker(w, Link(info, w, key, route, timing, config), handshakes) for w in info.workers]
        self._looked = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for worker in self.workers:
            worker.abandon()

    def be_patient(self, seconds: float) -> None:
        for worker in self.workers:
            worker.patience = seconds

    def connect(self) -> None:
        """Wait until every worker lets us in. Nothing is sent to any before all host keys have been checked."""
        self.be_patient(self.timing.ssh)
        self.each("connecting", Worker.connect)

    def call(self, activity: str, op: str, args: Json) -> dict[int, Any]:
        return self.each(activity, lambda worker: worker.call(op, args))

    def inspect(self) -> dict[int, Any]:
        """What each worker holds. Only worker 0 sends its lock, which is long."""
        return self.each("looking", lambda worker: worker.call("jobs.inspect", {"with_memo": worker.index == 0}))

    def each(
        self,
        activity: str,
        task: Callable[[Worker], T],
        workers: Sequence[Worker] | None = None,
        together: bool = False,
    ) -> dict[int, T]:
        """The result of every worker, or one error. If they work `together`, the first failure ends all."""
        outcomes = self.attempt(activity, task, workers, together)
        if outcomes.errors:
            self.check_alive(now=True)
            raise WorkersError(activity, outcomes.errors)
        return outcomes.results

    def attempt(
        self,
        activity: str,
        task: Callable[[Worker], T],
        workers: Sequence[Worker] | None = None,
        together: bool = False,
        tick: Callable[[], None] = lambda: None,
    ) -> Outcomes[T]:
        chosen = self.workers if workers is None else workers
        finished: queue.SimpleQueue[tuple[int, Any, Exception | None]] = queue.SimpleQueue()
        for worker in chosen:
            worker.activity = ""
            # One thread each, with no pool: workers in a collective wait for one another.
            threading.Thread(target=_perform, args=(task, worker, finished), daemon=True).start()
        outcomes: Outcomes[T] = Outcomes()
        waiting = {worker.index: worker for worker in chosen}
        reported = time.monotonic()
        try:
            while waiting and not (together and any(not isinstance(e, LinkError) for e in outcomes.errors.values())):
                with suppress(queue.Empty):
                    index, result, error = finished.get(timeout=0.1)
                    del waiting[index]
                    if error is None:
                        outcomes.results[index] = result
                    elif isinstance(error, TpustackError):
                        outcomes.errors[index] = error
                    else:
                        raise error
                tick()
                if self.progress.cancelled.is_set():
                    raise CancelledError("Interrupted.")
                if waiting and time.monotonic() - reported > 0.5:
                    reported = time.monotonic()
                    self._report(activity, len(chosen), waiting)
                    self.check_alive()
        finally:
            for worker in waiting.values():
                worker.abandon()
        return outcomes

    def _report(self, activity: str, total: int, waiting: dict[int, Worker]) -> None:
        slowest = next(iter(waiting.values()))
        detail = f"; worker {slowest.index}: {slowest.activity}" if slowest.activity else ""
        if activity:
            self.progress.status(f"{activity}: {total - len(waiting)} of {total} workers done{detail}")

    def check_alive(self, now: bool = False) -> None:
        if now or time.monotonic() - self._looked >= self.timing.poll:
            try:
                self.require_alive()
            except (SliceLostError, CancelledError):
                raise
            except TpustackError:
                pass  # the API being down is no reason to drop work on workers that answer
            self._looked = time.monotonic()


def _perform(task: Callable[[Worker], Any], worker: Worker, finished: "queue.SimpleQueue[Any]") -> None:
    try:
        finished.put((worker.index, task(worker), None))
    except Exception as error:
        finished.put((worker.index, None, error))


def _allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
