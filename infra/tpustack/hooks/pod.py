"""The client of a slice's agents. It opens one SSH connection, to worker 0, whose agent relays to the rest.

If worker 0 cannot be reached, worker 1 relays. A worker that no relay reaches gets a connection of its own.
"""

import io
import queue
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import IO, Generic, Self, TypeVar

import paramiko

from tpustack.core.channel import ConnectionLostError, Listener, UnreachableError
from tpustack.core.durations import Timing
from tpustack.core.errors import CancelledError, SliceLostError, TpustackError
from tpustack.core.pod import PodInfo
from tpustack.core.progress import Progress
from tpustack.core.protocol import Event, Operation
from tpustack.core.rlimits import allow_open_files
from tpustack.core.threads import spawn
from tpustack.core.workers import Outcomes, Tally, WorkersError
from tpustack.gcp.context import Route
from tpustack.hooks.connection import Connection
from tpustack.hooks.worker import Handshakes, NoAgentError, Worker

Q = TypeVar("Q")
R = TypeVar("R")

_RELAYS = 2
_Finished = queue.SimpleQueue[tuple[int, R | Exception]]


@dataclass(frozen=True)
class _Call(Generic[Q, R]):
    operation: Operation[Q, R]
    request: Callable[[], Q]  # asked again after a reconnection, so that it can say where to go on
    payload: IO[bytes] | None
    listener: Listener
    on_sent: Callable[[int], None] | None
    finished: "_Finished[R]"

    def may_repeat_after(self, outcome: object) -> bool:
        is_lost = isinstance(outcome, ConnectionLostError)
        return isinstance(outcome, UnreachableError) or (is_lost and self.operation.repeatable)


class Pod:
    def __init__(self, info: PodInfo, private_key: str, route: Route, timing: Timing, progress: Progress) -> None:
        self.info = info
        self.timing = timing
        self.progress = progress
        self.everyone = list(range(len(info.workers)))
        self.reconnect_timeout = 0.0  # how long to keep trying once a connection has been lost
        self.is_numbered = True  # whether each address is known to be that of the worker that it is listed for
        # Raises SliceLostError if the API says that the slice is gone, so that a loss is not told as an SSH error.
        self.require_alive: Callable[[], None] = lambda: None
        self.hidden_lines = ""  # as in `WorkerTraits`
        self._route = route
        self._key = paramiko.Ed25519Key.from_private_key(io.StringIO(private_key))
        self._handshakes = Handshakes()
        self._workers: dict[int, Worker] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._checked_alive = time.monotonic()
        allow_open_files(4 * len(info.workers) + 256)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed.set()
        for worker in list(self._workers.values()):
            worker.connection.close()

    def worker(self, index: int) -> Worker:
        with self._lock:
            if index not in self._workers:
                info = self.info.workers[index]
                connection = Connection(self.info, info, self._key, self._route, self.timing, self.is_numbered)
                self._workers[index] = Worker(index, connection, self._handshakes, self._closed)
            return self._workers[index]

    def connect(self, workers: Iterable[int], timeout: float = 0) -> None:
        """Open SSH connections, waiting up to `timeout` for each worker to let us in. Nothing is sent."""
        chosen = list(workers)
        tally = Tally("connecting", chosen, self.progress)
        outcomes = self.over_ssh(
            lambda worker: worker.connect(timeout, partial(tally.hear, worker.index)), chosen, tally
        )
        self.require("connecting", outcomes)

    def over_ssh(self, task: Callable[[Worker], R], workers: list[int], tally: Tally, grace: float = 0) -> Outcomes[R]:
        """Do something on each worker's own connection, all at once. An interruption gives it `grace` to finish."""
        finished: _Finished[R] = queue.SimpleQueue()

        def perform(index: int) -> None:
            try:
                finished.put((index, task(self.worker(index))))
            except Exception as error:
                finished.put((index, error))

        for index in workers:
            spawn(partial(perform, index))
        return self._collect(finished, len(workers), tally, None, grace)

    def ask(
        self,
        operation: Operation[Q, R],
        request: Q,
        payload: IO[bytes] | None = None,
        tick: Callable[[], None] | None = None,
    ) -> R:
        """Call the coordinator. Its progress is shown as our own, and its error is raised as it is."""

        def show(worker: int, event: Event, data: bytes) -> None:
            if event.status:
                self.progress.status(event.status)

        outcomes = self.each("", operation, lambda: request, [0], payload, show, tick)
        if error := outcomes.errors.get(0):
            self.check_alive(now=True)
            if isinstance(error, UnreachableError | ConnectionLostError):
                raise WorkersError("connecting", outcomes.errors)
            raise error
        return outcomes.results[0]

    def each(
        self,
        activity: str,
        operation: Operation[Q, R],
        request: Callable[[], Q],
        workers: list[int] | None = None,
        payload: IO[bytes] | None = None,
        listener: Listener | None = None,
        tick: Callable[[], None] | None = None,
        on_sent: Callable[[int], None] | None = None,
    ) -> Outcomes[R]:
        """Call workers at once, all by default, and return what became of each."""
        chosen = self.everyone if workers is None else workers
        tally = Tally(activity, chosen, self.progress)
        hear = listener or (lambda worker, event, data: tally.hear(worker, event.status))
        call: _Call[Q, R] = _Call(operation, request, payload, hear, on_sent, queue.SimpleQueue())
        if chosen:
            spawn(partial(self._deliver, call, list(chosen), self.everyone[:_RELAYS], self.reconnect_timeout))
        return self._collect(call.finished, len(chosen), tally, tick)

    def require(self, activity: str, outcomes: Outcomes[R]) -> dict[int, R]:
        """Return every worker's result, or raise one error: that the slice is lost, if it is."""
        if outcomes.errors:
            self.check_alive(now=True)
        return outcomes.require(activity)

    def _deliver(self, call: _Call[Q, R], waiting: list[int], entries: list[int], timeout: float) -> None:
        """Get an outcome for each waiting worker, through the first of `entries` that works."""
        try:
            errors = self._try_entries(call, waiting, entries, timeout)
        except Exception as error:
            errors = dict.fromkeys(waiting, error)
        for index in waiting:
            if index in errors:
                call.finished.put((index, errors[index]))
            else:
                spawn(partial(self._deliver, call, [index], [index], 0))

    def _try_entries(
        self, call: _Call[Q, R], waiting: list[int], entries: list[int], timeout: float
    ) -> dict[int, Exception]:
        """Return each entry's own error once none works. Workers that have their outcome leave `waiting`."""
        began = time.monotonic()
        while True:
            errors: dict[int, Exception] = {}
            for entry in sorted(map(self.worker, entries), key=lambda worker: not worker.connection.is_open):
                error = self._try_entry(call, waiting, entry)
                if not error:
                    return {}
                errors[entry.index] = error
            heard = max(began, *(self.worker(index).heard for index in entries))
            lacks_agent = any(isinstance(error, NoAgentError) for error in errors.values())
            if lacks_agent or time.monotonic() >= heard + timeout or self._closed.wait(self.timing.poll / 5):
                return errors
            for index in entries:
                self.worker(index).forget_failure()

    def _try_entry(self, call: _Call[Q, R], waiting: list[int], entry: Worker) -> TpustackError | None:
        """Make the call through one worker, and again whenever a connection that had been working is lost."""
        while waiting:
            began = time.monotonic()
            outcomes = entry.request(
                call.operation, call.request(), [*waiting], call.payload, call.listener, call.on_sent
            )
            try:
                for index, outcome in outcomes:
                    waiting.remove(index)
                    if index != entry.index and call.may_repeat_after(outcome):
                        spawn(partial(self._deliver, call, [index], [index], 0))
                    else:
                        call.finished.put((index, outcome))
            except (UnreachableError, ConnectionLostError) as error:
                if not call.may_repeat_after(error):
                    raise
                if entry.heard < began or self._closed.wait(0.05):
                    return error
        return None

    def _collect(
        self, finished: "_Finished[R]", count: int, tally: Tally, tick: Callable[[], None] | None, grace: float = 0
    ) -> Outcomes[R]:
        outcomes: Outcomes[R] = Outcomes()
        try:
            while len(outcomes.results) + len(outcomes.errors) < count:
                with suppress(queue.Empty):
                    index, outcome = finished.get(timeout=0.1)
                    if isinstance(outcome, Exception) and not isinstance(outcome, TpustackError):
                        raise outcome
                    outcomes.add(index, outcome)
                    tally.finish(index)
                if tick:
                    tick()
                self.progress.sleep(0)
                if finished.empty() and len(outcomes.results) + len(outcomes.errors) < count:
                    tally.show()
                    self.check_alive()
        except BaseException as error:
            try:
                if isinstance(error, CancelledError | KeyboardInterrupt):
                    _drain(finished, count - len(outcomes.results) - len(outcomes.errors), grace)
            finally:
                self.close()  # which is how the agents learn that nobody waits any more
            raise
        return outcomes

    def check_alive(self, now: bool = False) -> None:
        if now or time.monotonic() - self._checked_alive >= max(self.timing.poll, 1):
            try:
                self.require_alive()
            except (SliceLostError, CancelledError):
                raise
            except TpustackError:
                pass  # the API being down is no reason to drop work on workers that answer
            self._checked_alive = time.monotonic()


def _drain(finished: "_Finished[R]", count: int, timeout: float) -> None:
    """Wait for that many outcomes, and drop them."""
    deadline = time.monotonic() + timeout
    with suppress(queue.Empty):
        for _ in range(count):
            finished.get(timeout=max(0, deadline - time.monotonic()))
