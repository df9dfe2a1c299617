"""Calls to one worker's agent. They survive a cut link, since every operation is safe to repeat."""

import io
import json
import random
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import paramiko

from tpustack.agent import bundle
from tpustack.agent.wire import Json, encode
from tpustack.core.errors import CancelledError, TpustackError
from tpustack.core.pod import WorkerInfo
from tpustack.hooks.connection import BROKEN, Link, LinkError, TunnelError

Listener = Callable[[Json, bytes], None]
_NO_AGENT = 99
_TUNNEL_TRIES = 4
_SERVE = "[ -d {folder} ] || exit 99; exec python3 -IS {folder} serve"
_INSTALL = (
    "mkdir -p -m 700 .tpustack && mkdir -p {folder}.$$ && tar -xzmf - -C {folder}.$$ && "
    "{{ mv -T {folder}.$$ {folder} || [ -d {folder} ]; }}"
)


class ChannelReader(io.RawIOBase):
    def __init__(self, channel: paramiko.Channel) -> None:
        self._channel = channel

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._channel.recv(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class Handshakes:
    """Limits how many connections open at once, and takes turns for tunnels that have failed in a crowd."""

    def __init__(self) -> None:
        self.crowd = threading.Semaphore(32)
        self.few = threading.Semaphore(2)


class Worker:
    def __init__(self, info: WorkerInfo, link: Link, handshakes: Handshakes) -> None:
        self.info = info
        self.index = info.index
        self.link = link
        self.activity = ""
        self.sent = 0  # bytes of the latest payload
        self.patience = 0.0  # how long to keep trying to connect
        self.abandoned = threading.Event()
        self._handshakes = handshakes
        self._session: tuple[paramiko.Channel, io.BufferedReader] | None = None

    def connect(self) -> None:
        began, failures = time.monotonic(), 0
        while not self.link.is_open:
            self._session = None
            try:
                with self._handshakes.few if failures and self.link.tunnelled else self._handshakes.crowd:
                    self._check_wanted()
                    self.link.open()
            except LinkError as error:
                failures += 1
                self.activity = str(error)
                if time.monotonic() >= began + self.patience and not (
                    isinstance(error, TunnelError) and failures < _TUNNEL_TRIES
                ):
                    raise
                self.abandoned.wait(self.link.timing.poll * random.uniform(0.1, 0.2) * min(failures, 4))
        self._check_wanted()

    def _check_wanted(self) -> None:
        if self.abandoned.is_set():
            self.link.close()
            raise CancelledError("abandoned")

    def abandon(self) -> None:
        self.abandoned.set()
        self.link.close()

    def call(
        self, op: str, args: Json | Callable[[], Json], payload: Path | None = None, listener: Listener | None = None
    ) -> Any:
        """`args` may be a function, to say where to resume after a reconnection."""
        deadline = time.monotonic() + self.patience
        while True:
            self.connect()
            started = time.monotonic()
            try:
                return self._exchange({"op": op, "args": args() if callable(args) else args}, payload, listener)
            except _ListenerError as wrapped:
                raise wrapped.error from None
            except BROKEN as error:
                self.link.close()
                self.activity = "reconnecting"
                if time.monotonic() - started > 2 * self.link.timing.silence:  # it had been working
                    deadline = time.monotonic() + self.patience
                if time.monotonic() >= deadline:
                    raise LinkError(f"the connection was lost: {str(error) or 'no answer'}") from None

    def _exchange(self, request: Json, payload: Path | None, listener: Listener | None) -> Any:
        if not self._session:
            channel = self.link.run(_SERVE.format(folder=_agent_folder()))
            self._session = channel, io.BufferedReader(ChannelReader(channel), 1 << 16)
        channel, replies = self._session
        try:
            self._send(channel, request, payload)
        except OSError:
            if not channel.exit_status_ready():
                raise
        for line in replies:
            if not (line.startswith(b"{") and line.endswith(b"}\n")):
                continue  # a shell's start-up file may print
            message = json.loads(line)
            if "error" in message:
                raise TpustackError(message["error"])
            if "result" in message:
                return message["result"]
            content = replies.read(message.get("bytes", 0))
            self.activity = message.get("line", self.activity)
            if listener and message:
                _ListenerError.guard(listener, message, content)
        self._session = None
        if _exit_status(channel) != _NO_AGENT:
            raise TpustackError(f"the agent did not start (it needs python3): {_errors(channel)}")
        self._install_agent()
        return self._exchange(request, payload, listener)

    def _send(self, channel: paramiko.Channel, request: Json, payload: Path | None) -> None:
        channel.sendall(encode(request, payload.stat().st_size if payload else 0))
        if payload:
            with payload.open("rb") as file:
                for chunk in iter(lambda: file.read(1 << 15), b""):
                    channel.sendall(chunk)
                    self.sent = file.tell()

    def _install_agent(self) -> None:
        channel = self.link.run(_INSTALL.format(folder=_agent_folder()))
        channel.sendall(bundle.archive())
        channel.shutdown_write()
        if _exit_status(channel):
            raise TpustackError(f"the agent could not be installed: {_errors(channel)}")


class _ListenerError(Exception):
    """Carries an error such as a closed pipe past the code that takes every OSError for a cut link."""

    def __init__(self, error: OSError) -> None:
        self.error = error

    @classmethod
    def guard(cls, listener: Listener, message: Json, content: bytes) -> None:
        try:
            listener(message, content)
        except OSError as error:
            raise cls(error) from None


def _agent_folder() -> str:
    return f".tpustack/agent/{bundle.version()}"


def _exit_status(channel: paramiko.Channel) -> int:
    channel.status_event.wait(channel.gettimeout())
    if channel.exit_status == -1:  # a signal, or a lost connection
        raise EOFError
    return channel.exit_status


def _errors(channel: paramiko.Channel) -> str:
    return channel.recv_stderr(4000).decode(errors="replace").strip()
