"""Carries the protocol over a stream: SSH to the first agent, TLS between agents.

A frame is one line of JSON, then as many raw bytes as its `size` says. A channel carries one call at a time. While the
agent works on it, it sends a heartbeat every second.
"""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from enum import Enum
from typing import IO, Callable, Iterator, List, Optional, Protocol, TypeVar

from tpustack.core.codec import decode, dumps
from tpustack.core.errors import TpustackError
from tpustack.core.protocol import VERSION, Event, Operation

Q = TypeVar("Q")
R = TypeVar("R")
F = TypeVar("F")

MAX_LINE_BYTES = 64 << 20  # a manifest of 100,000 files is about 20 MB
MAX_EVENT_BYTES = 1 << 20
_CHUNK_BYTES = 1 << 16

Listener = Callable[[int, Event, bytes], None]  # a worker, what it reports, and the bytes that go with it


class ConnectionLostError(TpustackError):
    """The request may or may not have been carried out."""


class UnreachableError(TpustackError):
    """The request was not delivered."""


class VersionError(TpustackError):
    """The agent speaks another version of the protocol."""

    def __init__(self, version: int) -> None:
        self.is_newer = version > VERSION
        if self.is_newer:
            super().__init__("its agent was installed by a newer tpustack. Upgrade tpustack.")
        else:
            super().__init__("its agent is from an older tpustack. Run `pulumi up`.")


class Stream(Protocol):
    """A socket, or an SSH channel."""

    def sendall(self, data: bytes, /) -> None: ...

    def recv(self, size: int, /) -> bytes: ...


class Kind(Enum):
    HEARTBEAT = "heartbeat"
    EVENT = "event"
    RESULT = "result"
    ERROR = "error"
    UNREACHABLE = "unreachable"
    LOST = "lost"
    VERSION = "version"


@dataclass(frozen=True)
class RequestFrame:
    version: int
    operation: str
    body: object
    workers: Optional[List[int]] = None  # to relay it to; otherwise it is for the agent that reads it
    size: int = 0


@dataclass(frozen=True)
class ReplyFrame:
    kind: Kind
    worker: int = 0
    body: object = None
    size: int = 0


class Channel:
    """Frames on a stream. Every fault of the stream is a `ConnectionLostError`."""

    def __init__(self, stream: Stream, received: bytes = b"") -> None:
        self._stream = stream
        self._buffer = bytearray(received)

    def send(self, frame: RequestFrame | ReplyFrame, data: bytes = b"") -> None:
        self._send(dumps(frame) + b"\n" + data)

    def _send(self, data: bytes) -> None:
        try:
            self._stream.sendall(data)
        except (OSError, EOFError) as error:
            raise _lost(error) from None

    def _receive(self) -> None:
        try:
            data = self._stream.recv(_CHUNK_BYTES)
        except (OSError, EOFError) as error:
            raise _lost(error) from None
        if not data:
            raise ConnectionLostError("the connection was lost")
        self._buffer += data

    def read_line(self) -> bytes:
        searched = 0
        while (end := self._buffer.find(b"\n", searched)) < 0:
            searched = len(self._buffer)
            if searched > MAX_LINE_BYTES:
                raise ConnectionLostError("the connection was dropped: a frame is too large")
            self._receive()
        return self._take(end + 1)

    def read_frame(self, kind: type[F]) -> F:
        line = self.read_line()
        try:
            return decode(kind, json.loads(line))
        except (ValueError, RecursionError) as error:
            raise ConnectionLostError(f"the connection was dropped: a frame is malformed ({error})") from None

    def read_bytes(self, size: int) -> Iterator[bytes]:
        while size > 0:
            if not self._buffer:
                self._receive()
            chunk = self._take(size)
            size -= len(chunk)
            yield chunk

    def _take(self, size: int) -> bytes:
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        return data

    def request(
        self,
        operation: Operation[Q, R],
        request: Q,
        workers: list[int] | None = None,
        payload: IO[bytes] | None = None,
        listener: Listener | None = None,
        on_sent: Callable[[int], None] | None = None,
    ) -> Iterator[tuple[int, R | TpustackError]]:
        """Make one call, and yield each worker's reply or error as it arrives. This is the protocol's only caller."""
        size = os.fstat(payload.fileno()).st_size if payload else 0
        self.send(RequestFrame(VERSION, operation.name, request, workers, size))
        sent = 0
        while payload and sent < size:
            chunk = os.pread(payload.fileno(), _CHUNK_BYTES, sent)  # several threads may send one file
            self._send(chunk)
            sent += len(chunk)
            if on_sent:
                on_sent(sent)
        waiting = 1 if workers is None else len(workers)
        while waiting:
            frame = self.read_frame(ReplyFrame)
            if frame.size > MAX_EVENT_BYTES:
                raise ConnectionLostError("the connection was dropped: a frame is too large")
            data = b"".join(self.read_bytes(frame.size))
            if frame.kind is Kind.EVENT and listener:
                listener(frame.worker, decode(Event, frame.body), data)
            elif frame.kind not in (Kind.EVENT, Kind.HEARTBEAT):
                waiting -= 1
                yield frame.worker, _outcome(operation.reply, frame)


def _lost(error: Exception) -> ConnectionLostError:
    return ConnectionLostError(f"the connection was lost: {getattr(error, 'strerror', None) or 'no answer'}")


def _outcome(reply: type[R], frame: ReplyFrame) -> R | TpustackError:
    if frame.kind is Kind.RESULT:
        return decode(reply, frame.body)
    if frame.kind is Kind.VERSION:
        return VersionError(decode(int, frame.body))
    if frame.kind is Kind.UNREACHABLE:
        return UnreachableError(frame.body)
    if frame.kind is Kind.LOST:
        return ConnectionLostError(frame.body)
    return TpustackError(frame.body)


def outcome_frame(worker: int, outcome: object) -> ReplyFrame:
    """Return the frame that carries a reply, or an error."""
    if isinstance(outcome, (UnreachableError, VersionError)):
        return ReplyFrame(Kind.UNREACHABLE, worker, str(outcome))
    if isinstance(outcome, ConnectionLostError):
        return ReplyFrame(Kind.LOST, worker, str(outcome))
    if isinstance(outcome, TpustackError):
        return ReplyFrame(Kind.ERROR, worker, str(outcome))
    return ReplyFrame(Kind.RESULT, worker, outcome)
