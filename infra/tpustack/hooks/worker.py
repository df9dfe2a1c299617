"""One worker as the client reaches it: an SSH connection, and through that its agent."""

import random
import shlex
import threading
import time
from collections.abc import Callable, Iterator
from typing import IO, TypeVar

import paramiko

from tpustack.agent.bridge import READY
from tpustack.core.channel import Channel, ConnectionLostError, Listener, UnreachableError
from tpustack.core.errors import CancelledError, TpustackError
from tpustack.core.protocol import UNIT_FILE, Operation
from tpustack.hooks.connection import BROKEN, ConnectError, Connection, TunnelError

Q = TypeVar("Q")
R = TypeVar("R")

_NO_AGENT = 99
_TUNNEL_TRIES = 4
_BRIDGE_SCRIPT = ".tpustack/agent/current/tpustack/agent/bridge.py"
_BRIDGE = f"[ -f {_BRIDGE_SCRIPT} ] || exit {_NO_AGENT}; exec python3 -IS {_BRIDGE_SCRIPT}"


class NoAgentError(UnreachableError):
    """The worker lets us in, and has no agent."""


def as_agents_user(line: str) -> str:
    """Wrap a shell line so that it runs in the home of the user who owns the agent, whoever has logged in."""
    return (
        f"""owner=$(sed -n 's/^User=//p' "${{TPUSTACK_SYSTEM_ROOT:-}}{UNIT_FILE}" 2>/dev/null); """
        f'[ "${{owner:-$USER}}" = "$USER" ] || [ "$owner" = "$(id -un)" ] || '
        f'exec sudo -n -H -u "$owner" bash -c {shlex.quote(f"cd || exit; {line}")}; {line}'
    )


class Handshakes:
    """Limits how many connections open at once, and takes turns for tunnels that have failed in a crowd."""

    def __init__(self) -> None:
        self.crowd = threading.Semaphore(32)
        self.few = threading.Semaphore(2)


class _Session:
    """An SSH channel to the agent, which remembers whether the agent has spoken on it."""

    def __init__(self, ssh: paramiko.Channel) -> None:
        self.ssh = ssh
        self.heard = 0.0
        self.channel = Channel(self)

    def sendall(self, data: bytes, /) -> None:
        self.ssh.sendall(data)

    def recv(self, size: int, /) -> bytes:
        data = self.ssh.recv(size)
        if data:
            self.heard = time.monotonic()
        return data


class Worker:
    def __init__(self, index: int, connection: Connection, handshakes: Handshakes, closed: threading.Event) -> None:
        self.index = index
        self.connection = connection
        self.heard = 0.0  # when its agent last spoke in a call
        self._handshakes = handshakes
        self._closed = closed
        self._connecting = threading.Lock()
        self._failure: tuple[ConnectError, float] | None = None
        self._idle: list[_Session] = []

    def connect(self, timeout: float = 0, report: Callable[[str], None] | None = None) -> None:
        """Open the SSH connection, trying for `timeout` seconds. With none, a recent failure is not tried again."""
        with self._connecting:
            began, failures = time.monotonic(), 0
            if self._failure and not timeout and began - self._failure[1] < self.connection.timing.silence:
                raise self._failure[0]
            while not self.connection.is_open:
                try:
                    self._open(taking_turns=failures > 0 and self.connection.tunnelled)
                except ConnectError as error:
                    failures += 1
                    self._failure = (error, time.monotonic())
                    if report:
                        report(str(error))
                    may_be_crowded = isinstance(error, TunnelError) and failures < _TUNNEL_TRIES
                    if time.monotonic() >= began + timeout and not may_be_crowded:
                        raise
                    self._closed.wait(self.connection.timing.poll * random.uniform(0.1, 0.2) * min(failures, 4))
            self._failure = None
            self._refuse_if_closed()

    def forget_failure(self) -> None:
        self._failure = None

    def _open(self, taking_turns: bool) -> None:
        self._idle = []
        with self._handshakes.few if taking_turns else self._handshakes.crowd:
            self._refuse_if_closed()
            self.connection.open()

    def _refuse_if_closed(self) -> None:
        if self._closed.is_set():
            self.connection.close()
            raise CancelledError("Interrupted.")

    def run(self, line: str, data: bytes) -> str:
        """Run a fixed shell line as the agent's user, with `data` as its input. Returns its output."""
        self.connect()
        try:
            ssh = self.connection.run(as_agents_user(line))
            ssh.settimeout(self.connection.timing.ssh)
            ssh.sendall(data)
            ssh.shutdown_write()
            output = b"".join(iter(lambda: ssh.recv(1 << 16), b""))
            code = _exit_status(ssh)
        except BROKEN as error:
            self.connection.close()
            raise ConnectionLostError(f"the connection was lost: {str(error) or 'no answer'}") from None
        if code:
            raise TpustackError(_errors(ssh) or f"exit code {code}")
        return output.decode(errors="replace")

    def request(
        self,
        operation: Operation[Q, R],
        request: Q,
        workers: list[int],
        payload: IO[bytes] | None = None,
        listener: Listener | None = None,
        on_sent: Callable[[int], None] | None = None,
    ) -> Iterator[tuple[int, R | TpustackError]]:
        """Have this worker's agent carry out a request, or relay it, and yield each outcome."""
        self.connect()
        session = self._take_session() or self._start_session()
        try:
            yield from session.channel.request(operation, request, workers, payload, listener, on_sent)
        except ConnectionLostError:
            if not _has_ended(session.ssh):  # otherwise only the agent has gone, as when it is upgraded
                self.connection.close()
            raise
        finally:
            self.heard = session.heard
        self._idle.append(session)

    def _take_session(self) -> _Session | None:
        while self._idle:
            session = self._idle.pop()
            if not _has_ended(session.ssh):
                return session
        return None

    def _start_session(self) -> _Session:
        try:
            session = _Session(self.connection.run(as_agents_user(_BRIDGE)))
            try:
                while session.channel.read_line() != READY:
                    pass
            except ConnectionLostError:
                raise self._why_no_agent(session.ssh) from None
        except BROKEN as error:
            self.connection.close()
            raise UnreachableError(f"the connection was lost: {str(error) or 'no answer'}") from None
        return session

    def _why_no_agent(self, ssh: paramiko.Channel) -> UnreachableError:
        if not _has_ended(ssh):
            raise EOFError
        if _exit_status(ssh) == _NO_AGENT:
            return NoAgentError("it has no agent yet. `pulumi up` installs one.")
        return NoAgentError(f"its agent did not start: {_errors(ssh)}")


def _has_ended(ssh: paramiko.Channel) -> bool:
    """A server may close a channel without sending end of file first."""
    return bool(ssh.eof_received or ssh.closed)


def _exit_status(ssh: paramiko.Channel) -> int:
    ssh.status_event.wait(ssh.gettimeout())
    if ssh.exit_status == -1:  # a signal, or a lost connection
        raise EOFError
    return ssh.exit_status


def _errors(ssh: paramiko.Channel) -> str:
    return ssh.recv_stderr(4000).decode(errors="replace").strip()
