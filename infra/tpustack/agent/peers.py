"""Calls the slice's agents, this one among them, over kept connections."""

from __future__ import annotations

import queue
import socket
import threading
import time
from contextlib import suppress
from functools import partial
from typing import IO, Generator, Iterable, TypeVar

from tpustack.agent import tls
from tpustack.agent.bridge import SOCKET
from tpustack.core.channel import Channel, ConnectionLostError, Listener, UnreachableError
from tpustack.core.errors import CancelledError, TpustackError
from tpustack.core.progress import Progress
from tpustack.core.protocol import RELAY_PORT, Event, Operation, WorkerConfig
from tpustack.core.threads import spawn
from tpustack.core.workers import Outcomes, Tally
from tpustack.gcp.connections import is_readable

Q = TypeVar("Q")
R = TypeVar("R")

_IDLE_PER_PEER = 2


class _Stream:
    """A socket that remembers when the peer last spoke."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.heard = 0.0
        self.channel = Channel(self)

    def sendall(self, data: bytes, /) -> None:
        self.socket.sendall(data)

    def recv(self, size: int, /) -> bytes:
        data = self.socket.recv(size)
        if data:
            self.heard = time.monotonic()
        return data

    def hang_up(self) -> None:
        """Wake whoever is blocked on this stream. It is safe from any thread, since it goes beneath TLS."""
        with suppress(OSError):  # it has been closed already
            socket.socket.shutdown(self.socket, socket.SHUT_RDWR)


class _Calls:
    """The calls of one fan-out, which can be abandoned together."""

    def __init__(self) -> None:
        self.abandoned = threading.Event()
        self.streams: set[_Stream] = set()
        self.lock = threading.Lock()

    def abandon(self) -> None:
        with self.lock:
            self.abandoned.set()
            for stream in self.streams:
                stream.hang_up()


class Peers:
    def __init__(self, config: WorkerConfig, key_file: str) -> None:
        self.everyone = list(range(len(config.slice.addresses)))
        self._config = config
        self._timing = config.slice.timing
        self._context = tls.context(key_file, server=False)
        self._idle: dict[int, list[_Stream]] = {}
        self._lock = threading.Lock()

    def call(self, worker: int, operation: Operation[Q, R], request: Q, listener: Listener | None = None) -> R:
        return self._call(worker, operation, request, listener, None, _Calls())

    def each(
        self,
        activity: str,
        operation: Operation[Q, R],
        request: Q,
        progress: Progress | None = None,
        workers: Iterable[int] | None = None,
        together: bool = False,
    ) -> Outcomes[R]:
        """Call workers at once, all by default. If they work `together`, the first failure ends the rest."""
        chosen, progress = self.everyone if workers is None else list(workers), progress or Progress()
        tally = Tally(activity, chosen, progress)
        outcomes: Outcomes[R] = Outcomes()

        def hear(worker: int, event: Event, data: bytes) -> None:
            tally.hear(worker, event.status)

        replies = self.stream(operation, request, chosen, progress.cancelled, hear)
        for worker, outcome in replies:
            outcomes.add(worker, outcome)
            tally.finish(worker)
            if together and outcomes.errors:
                replies.close()
        return outcomes

    def stream(
        self,
        operation: Operation[Q, R],
        request: Q,
        workers: list[int],
        cancelled: threading.Event,
        listener: Listener | None = None,
        payload: IO[bytes] | None = None,
    ) -> Generator[tuple[int, R | TpustackError], None, None]:
        """Yield each worker's reply or error as it arrives."""
        calls = _Calls()
        finished: queue.SimpleQueue[tuple[int, R | TpustackError]] = queue.SimpleQueue()

        def call(worker: int) -> None:
            try:
                finished.put((worker, self._call(worker, operation, request, listener, payload, calls)))
            except Exception as error:
                finished.put((worker, error if isinstance(error, TpustackError) else TpustackError(repr(error))))

        try:
            # One thread each, with no pool: workers in a collective wait for one another.
            for worker in workers:
                spawn(partial(call, worker))
            waiting = len(workers)
            while waiting:
                if cancelled.is_set():
                    raise CancelledError("Interrupted.")
                try:
                    outcome = finished.get(timeout=0.1)
                except queue.Empty:
                    continue
                waiting -= 1
                yield outcome
        finally:
            calls.abandon()

    def _call(
        self,
        worker: int,
        operation: Operation[Q, R],
        request: Q,
        listener: Listener | None,
        payload: IO[bytes] | None,
        calls: _Calls,
    ) -> R:
        """Make one call. If its connection is lost, as when an agent is upgraded, repeat it where that is safe."""
        heard, lost = time.monotonic(), None
        while True:
            try:
                stream = self._take(worker) or self._dial(worker)
            except UnreachableError:
                if not lost:
                    raise
            else:
                try:
                    outcome = self._exchange(worker, stream, operation, request, listener, payload, calls)
                except ConnectionLostError as error:
                    heard, lost = max(heard, stream.heard), error
                else:
                    if isinstance(outcome, TpustackError):
                        raise outcome
                    return outcome
            if (
                not operation.repeatable
                or time.monotonic() - heard >= self._timing.silence
                or calls.abandoned.wait(0.1)
            ):
                raise lost

    def _exchange(
        self,
        worker: int,
        stream: _Stream,
        operation: Operation[Q, R],
        request: Q,
        listener: Listener | None,
        payload: IO[bytes] | None,
        calls: _Calls,
    ) -> R | TpustackError:
        reusable = False
        try:
            with calls.lock:
                if calls.abandoned.is_set():
                    raise CancelledError("Interrupted.")
                calls.streams.add(stream)
            ((_, outcome),) = stream.channel.request(operation, request, None, payload, listener)
            reusable = True
            return outcome
        finally:
            with calls.lock:
                calls.streams.discard(stream)
                reusable = reusable and not calls.abandoned.is_set()
            self._give_back(worker, stream, reusable)

    def _take(self, worker: int) -> _Stream | None:
        with self._lock:
            idle = self._idle.get(worker, [])
            while idle:
                stream = idle.pop()
                if not is_readable(stream.socket.fileno()):
                    return stream
                stream.socket.close()
        return None

    def _give_back(self, worker: int, stream: _Stream, reusable: bool) -> None:
        with self._lock:
            idle = self._idle.setdefault(worker, [])
            if reusable and len(idle) < _IDLE_PER_PEER:
                idle.append(stream)
                return
        stream.socket.close()

    def _dial(self, worker: int) -> _Stream:
        if worker not in self.everyone:
            raise TpustackError("there is no such worker")
        local = worker == self._config.index
        connection = socket.socket(socket.AF_UNIX if local else socket.AF_INET)
        try:
            connection.settimeout(min(self._timing.connect, self._timing.silence))
            if local:
                connection.connect(SOCKET)
            else:
                connection.connect((self._config.slice.addresses[worker], RELAY_PORT))
                tls.tune(connection)
                connection = self._context.wrap_socket(connection)
        except OSError as error:
            connection.close()
            raise UnreachableError(
                f"worker {self._config.index} cannot reach its agent on port {RELAY_PORT} ({error.strerror or error}). "
                "Check the firewall between workers."
            ) from None
        connection.settimeout(self._timing.silence)
        return _Stream(connection)
