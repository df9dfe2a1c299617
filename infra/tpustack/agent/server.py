"""Answers calls on a connection: by the table of operations, or by relaying them to other workers."""

from __future__ import annotations

import logging
import socket
import threading
import time
from typing import IO, Callable, Generic, Protocol, TypeVar

from tpustack.agent import home
from tpustack.agent.peers import Peers
from tpustack.core.channel import Channel, ConnectionLostError, Kind, ReplyFrame, RequestFrame, outcome_frame
from tpustack.core.codec import DecodeError, decode
from tpustack.core.errors import CancelledError, TpustackError
from tpustack.core.progress import Progress
from tpustack.core.protocol import OPERATIONS, VERSION, Event, Operation
from tpustack.core.threads import spawn

Q = TypeVar("Q")
R = TypeVar("R")

log = logging.getLogger(__name__)


class Call(Progress):
    """One request in progress. It is cancelled when its caller has gone."""

    def __init__(self, connection: _Connection, worker: int, payload: IO[bytes] | None) -> None:
        super().__init__(connection.gone)
        self.payload = payload
        self._connection = connection
        self._worker = worker

    def status(self, text: str) -> None:
        self._connection.send(ReplyFrame(Kind.EVENT, self._worker, Event(status=text)))

    def output(self, offset: int, data: bytes) -> None:
        self._connection.send(ReplyFrame(Kind.EVENT, self._worker, Event(offset=offset), len(data)), data)
        if self.cancelled.is_set():
            raise CancelledError("the caller has gone")


class _Connection:
    """Sends the replies on one connection, and heartbeats while a call is in progress."""

    def __init__(self, channel: Channel) -> None:
        self.gone = threading.Event()
        self._channel = channel
        self._changed = threading.Condition()
        self._busy = False
        spawn(self._beat)

    def send(self, frame: ReplyFrame, data: bytes = b"") -> None:
        with self._changed:
            # TLS allows no write while the next request is being read, so what comes late is dropped.
            if self._busy and not self.gone.is_set():
                try:
                    self._channel.send(frame, data)
                except ConnectionLostError:
                    self.gone.set()

    @property
    def busy(self) -> bool:
        return self._busy

    def set_busy(self, busy: bool) -> None:
        with self._changed:
            self._busy = busy
            self._changed.notify()

    def _beat(self) -> None:
        while not self.gone.wait(1):
            self.send(ReplyFrame(Kind.HEARTBEAT))
            with self._changed:
                self._changed.wait_for(lambda: self._busy or self.gone.is_set())


class _Handler(Protocol):
    def answer(self, body: object, call: Call) -> object: ...


class _TypedHandler(Generic[Q, R]):
    def __init__(self, operation: Operation[Q, R], function: Callable[[Q, Call], R]) -> None:
        self._operation = operation
        self._function = function

    def answer(self, body: object, call: Call) -> object:
        return self._function(decode(self._operation.request, body), call)


class Server:
    def __init__(self, index: int, peers: Peers) -> None:
        self._index = index
        self._peers = peers
        self._handlers: dict[str, _Handler] = {}
        self._connections: set[_Connection] = set()
        self._closed = False

    def add(self, operation: Operation[Q, R], function: Callable[[Q, Call], R]) -> None:
        self._handlers[operation.name] = _TypedHandler(operation, function)

    def serve(self, stream: socket.socket) -> None:
        """Answer one caller, who has proved who they are, until they hang up."""
        channel = Channel(stream)
        connection = _Connection(channel)
        self._connections.add(connection)
        try:
            while not (connection.gone.is_set() or self._closed):
                self._answer(channel, connection, channel.read_frame(RequestFrame))
        except ConnectionLostError as error:
            if "dropped" in str(error):  # hanging up is how every caller ends
                log.warning("%s", error)
        finally:
            self._connections.discard(connection)
            connection.gone.set()
            connection.set_busy(False)
            stream.close()

    def close(self) -> None:
        """Cancel the calls in progress, and give them a moment to end what they started. No caller hears of it."""
        self._closed = True
        for connection in list(self._connections):
            connection.gone.set()
        deadline = time.monotonic() + 5
        while any(connection.busy for connection in list(self._connections)) and time.monotonic() < deadline:
            time.sleep(0.02)

    def _answer(self, channel: Channel, connection: _Connection, frame: RequestFrame) -> None:
        if connection.gone.is_set():
            return
        payload, refusal = _receive_payload(channel, frame.size)
        workers = [self._index] if frame.workers is None else frame.workers
        connection.set_busy(True)
        try:
            if frame.version != VERSION:
                for worker in workers:
                    connection.send(ReplyFrame(Kind.VERSION, worker, VERSION))
            elif refusal or frame.operation not in OPERATIONS:
                for worker in workers:
                    connection.send(ReplyFrame(Kind.ERROR, worker, refusal or f"no operation {frame.operation}"))
            elif workers == [self._index]:
                outcome = self._perform(frame, Call(connection, self._index, payload))
                connection.send(outcome_frame(self._index, outcome))
            else:
                self._relay(frame, workers, payload, connection)
        finally:
            connection.set_busy(False)
            if payload:
                payload.close()

    def _perform(self, frame: RequestFrame, call: Call) -> object:
        handler = self._handlers.get(frame.operation)
        if not handler:
            return TpustackError(f"only worker 0 answers {frame.operation}")
        try:
            return handler.answer(frame.body, call)
        except CancelledError as error:
            return error
        except (TpustackError, DecodeError, OSError) as error:
            log.warning("%s failed: %s", frame.operation, error)
            return TpustackError(str(error))
        except Exception as error:
            log.exception("%s failed", frame.operation)
            return TpustackError(f"the agent failed ({error!r}). See `tpustack logs --agent`.")

    def _relay(self, frame: RequestFrame, workers: list[int], payload: IO[bytes] | None, caller: _Connection) -> None:
        """Pass a request on, and each worker's events and reply back. Only those at the ends decode them."""
        operation = Operation(frame.operation, object, object, OPERATIONS[frame.operation].repeatable)

        def pass_back(worker: int, event: Event, data: bytes) -> None:
            caller.send(ReplyFrame(Kind.EVENT, worker, event, len(data)), data)

        try:
            for worker, outcome in self._peers.stream(operation, frame.body, workers, caller.gone, pass_back, payload):
                caller.send(outcome_frame(worker, outcome))
        except CancelledError:
            log.info("the caller of %s left before its end", frame.operation)


def _receive_payload(channel: Channel, size: int) -> tuple[IO[bytes] | None, str]:
    """Return the payload in a file, or why it could not be kept. It is read to its end either way."""
    if size <= 0:
        return None, ""
    chunks = channel.read_bytes(size)
    try:
        home.require_space(size)
        file = home.scratch_file()
        file.writelines(chunks)
        file.flush()
    except ConnectionLostError:
        raise
    except (TpustackError, OSError) as error:
        for _ in chunks:
            pass
        return None, str(error)
    return file, ""
