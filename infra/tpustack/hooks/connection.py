"""One kept SSH connection to one worker, which trusts only the host key that the API reported."""

import base64
import logging
import socket
import subprocess
import tempfile
import threading
from contextlib import suppress

import fabric
import paramiko

from tpustack.core.channel import UnreachableError
from tpustack.core.durations import Timing
from tpustack.core.errors import TpustackError
from tpustack.core.pod import PodInfo, WorkerInfo
from tpustack.gcp.context import Route

logging.getLogger("paramiko").addHandler(logging.NullHandler())  # its failures reach us as exceptions
_KEY_TYPES = ("ssh-ed25519", "ecdsa-sha2-nistp256", "ssh-rsa")
BROKEN = (OSError, EOFError, paramiko.SSHException)


class ConnectError(UnreachableError):
    """No SSH connection could be made, perhaps only for now."""


class KeyRefusedError(ConnectError):
    pass


class TunnelError(ConnectError):
    pass


class HostKeyError(TpustackError):
    pass


def tunnel_command(route: Route, pod: PodInfo, worker: WorkerInfo) -> list[str]:
    return [
        word.format(vm=worker.vm, project=pod.project, zone=pod.zone, address=worker.internal) for word in route.tunnel
    ]


class Connection:
    def __init__(self, pod: PodInfo, worker: WorkerInfo, key: paramiko.PKey, route: Route, timing: Timing) -> None:
        self.timing = timing
        self._address = (pod.address(worker), route.port)
        self._tunnel_command = tunnel_command(route, pod, worker) if pod.access == "iap" else None
        self._tunnel: subprocess.Popen[bytes] | None = None
        self._socket: socket.socket | None = None
        self._fabric = fabric.Connection(
            self._address[0],
            user=pod.user,
            port=route.port,
            # The user's settings do not apply. Each connection has a config, since threads cannot share one.
            config=fabric.Config(lazy=True, ssh_config=paramiko.SSHConfig()),
            connect_timeout=timing.connect,
            connect_kwargs={"pkey": key, "allow_agent": False, "look_for_keys": False}
            | {"banner_timeout": timing.connect, "auth_timeout": timing.connect},
        )
        client = self._fabric.client
        client.set_missing_host_key_policy(paramiko.RejectPolicy())
        name = self._address[0] if route.port == 22 else "[{}]:{}".format(*self._address)
        for kind in [kind for kind in _KEY_TYPES if kind in worker.host_keys][:1]:
            host_key = paramiko.PKey.from_type_string(kind, base64.b64decode(worker.host_keys[kind]))
            client.get_host_keys().add(name, kind, host_key)

    @property
    def is_open(self) -> bool:
        return bool(self._socket and self._fabric.is_connected)

    @property
    def tunnelled(self) -> bool:
        return self._tunnel_command is not None

    def open(self) -> None:
        self.close()
        with tempfile.TemporaryFile() as tunnel_output:
            try:
                self._socket = self._start_tunnel(tunnel_output.fileno()) if self._tunnel_command else self._dial()
                self._fabric.connect_kwargs["sock"] = self._socket
                self._fabric.open()
            except paramiko.BadHostKeyException:
                self.close()
                raise HostKeyError("its host key is not the one that Google reported, so nothing was sent") from None
            except paramiko.AuthenticationException:
                self.close()
                raise KeyRefusedError("it refuses the stack's SSH key") from None
            except BROKEN as error:
                self.close()
                tunnel_output.seek(0)
                if self._tunnel_command:
                    words = tunnel_output.read()[-1000:].decode(errors="replace").strip()
                    raise TunnelError(f"the tunnel (`{self._tunnel_command[0]}`) failed: {words or error}") from None
                raise ConnectError(f"no SSH connection: {getattr(error, 'strerror', None) or error}") from None

    def _dial(self) -> socket.socket:
        connection = socket.create_connection(self._address, self.timing.connect)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection

    def _start_tunnel(self, errors: int) -> socket.socket:
        # Not paramiko's ProxyCommand, which never reports end of file and spins when its child has exited.
        assert self._tunnel_command
        ours, theirs = socket.socketpair()
        with theirs:
            self._socket = ours
            link = theirs.fileno()
            self._tunnel = subprocess.Popen(self._tunnel_command, stdin=link, stdout=link, stderr=errors)
        return ours

    def run(self, shell_line: str) -> paramiko.Channel:
        """Start a fixed shell line. Whatever a user wrote goes to its standard input instead."""
        transport = self._fabric.transport
        if not self.is_open:
            raise EOFError("the connection is closed")
        watchdog = threading.Timer(self.timing.silence, self.close)  # paramiko would wait for ever for the reply
        watchdog.daemon = True
        watchdog.start()
        try:
            channel: paramiko.Channel = transport.open_session(timeout=self.timing.silence)
            channel.exec_command(shell_line)
        finally:
            watchdog.cancel()
        transport.set_keepalive(int(self.timing.silence))
        channel.settimeout(self.timing.silence)
        return channel

    def close(self) -> None:
        """Close the connection, from any thread. Whoever is blocked on it wakes with an error."""
        connection, tunnel, self._socket, self._tunnel = self._socket, self._tunnel, None, None
        if connection:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            transport, self._fabric.transport = self._fabric.transport, None
            if transport:
                transport.join(1)
            connection.close()
        if tunnel:
            with suppress(subprocess.TimeoutExpired):
                tunnel.wait(0.5)
            tunnel.kill()
            tunnel.wait()
