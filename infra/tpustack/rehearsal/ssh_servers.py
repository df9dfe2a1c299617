"""Serves one accepted connection as a worker: with asyncssh, which needs no system package, or with OpenSSH."""

import asyncio
import fcntl
import os
import shutil
import socket
import struct
import subprocess
import termios
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import asyncssh

from tpustack.core.files import write_private

if TYPE_CHECKING:
    from tpustack.rehearsal.machine import Machine

_SFTP_SERVERS = ("/usr/lib/openssh/sftp-server", "/usr/libexec/openssh/sftp-server", "/usr/lib/ssh/sftp-server")
_SFTP = next(filter(os.path.exists, _SFTP_SERVERS), "false")
# A login inherits no variables, and SetEnv moves neither the working folder nor SFTP's.
_SSHD_CONFIG = """HostKey "{key}"
AuthorizedKeysFile "{system}/authorized_keys"
UsePAM no
StrictModes no
PidFile none
PasswordAuthentication no
KbdInteractiveAuthentication no
PrintMotd no
Subsystem sftp {sftp}
SetEnv {variables}
ForceCommand cd && eval "${{SSH_ORIGINAL_COMMAND:-exec bash}}"
"""


async def serve_openssh(machine: "Machine", connection: socket.socket) -> None:
    system = machine.home / "system"
    write_private(system / "authorized_keys", "".join(f"{key}\n" for key in machine.authorized_keys()))
    if not (system / "sshd_config").exists():
        variables = " ".join(f'"{name}={value}"' for name, value in machine.variables.items())
        write_private(
            system / "sshd_config",
            _SSHD_CONFIG.format(key=machine.key_file, system=system, sftp=_SFTP, variables=variables),
        )
        with suppress(OSError):
            Path("/run/sshd").mkdir(exist_ok=True)  # sshd needs it only as root
    with connection:
        connection.setblocking(True)
        command = [shutil.which("sshd") or "/usr/sbin/sshd", "-i", "-e", "-f", str(system / "sshd_config")]
        link = connection.fileno()
        process = subprocess.Popen(command, stdin=link, stdout=link, stderr=subprocess.DEVNULL, env=machine.variables)
    await _ended(process)


async def _ended(process: "subprocess.Popen[bytes]") -> int:
    """Not asyncio's subprocesses, which keep a thread each and also wait for the pipes to close."""
    loop, descriptor = asyncio.get_running_loop(), os.pidfd_open(process.pid)
    done = asyncio.Event()

    def reap() -> None:
        loop.remove_reader(descriptor)
        os.close(descriptor)
        process.wait()
        done.set()

    loop.add_reader(descriptor, reap)
    await done.wait()
    return process.returncode


class _Server(asyncssh.SSHServer):
    def __init__(self, machine: "Machine") -> None:
        self._machine = machine

    def public_key_auth_supported(self) -> bool:
        return True

    def validate_public_key(self, username: str, key: asyncssh.SSHKey) -> bool:
        blob = key.export_public_key().split()[1].decode()
        return any(blob in line.split() for line in self._machine.authorized_keys())

    def connection_requested(self, dest_host: str, dest_port: int, orig_host: str, orig_port: int) -> bool:
        return dest_host == "localhost" or dest_host.startswith("127.")


async def serve_asyncssh(machine: "Machine", connection: socket.socket) -> None:
    server = await asyncssh.run_server(
        connection,
        server_factory=lambda: _Server(machine),
        server_host_keys=[machine.host_key],
        process_factory=lambda session: _run(machine, session),
        encoding=None,
        line_editor=False,
        gss_host=None,
        config=None,
    )
    await server.wait_closed()


async def _run(machine: "Machine", session: Any) -> None:
    line = _SFTP if session.subsystem == "sftp" else session.command or "exec bash"
    options: dict[str, Any] = {"cwd": machine.home, "env": machine.variables, "start_new_session": True, "bufsize": 0}
    if session.term_type:
        master, terminal = os.openpty()
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", *session.term_size[1::-1], 0, 0))
        options |= {"env": machine.variables | {"TERM": session.term_type}, "start_new_session": False}
        process = subprocess.Popen(
            ["setsid", "-cw", "bash", "-c", line], stdin=terminal, stdout=terminal, stderr=terminal, **options
        )
        os.close(terminal)
        streams: list[Any] = [open(os.dup(master), "wb", 0), open(master, "rb", 0)]  # noqa: SIM115
    else:
        pipe = subprocess.PIPE
        process = subprocess.Popen(["bash", "-c", line], stdin=pipe, stdout=pipe, stderr=pipe, **options)
        streams = [process.stdin, process.stdout, process.stderr]
    ended = asyncio.ensure_future(_ended(process))
    feeding = asyncio.create_task(_feed(session.stdin, streams[0]))
    await asyncio.gather(*map(_drain, streams[1:], (session.stdout, session.stderr)))
    code = await ended
    feeding.cancel()
    session.exit(code if code >= 0 else 128 - code)


async def _feed(source: Any, pipe: Any) -> None:
    loop = asyncio.get_running_loop()
    transport, protocol = await loop.connect_write_pipe(
        lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader()), pipe
    )
    writer = asyncio.StreamWriter(transport, protocol, None, loop)
    try:
        with suppress(OSError, asyncssh.Error):
            while not source.at_eof():
                with suppress(asyncssh.TerminalSizeChanged, asyncssh.SignalReceived, asyncssh.BreakReceived):
                    writer.write(await source.read(1 << 16))
                    await writer.drain()
    finally:
        transport.close()


async def _drain(pipe: Any, sink: Any) -> None:
    reader = asyncio.StreamReader()
    transport, _ = await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), pipe
    )
    try:
        with suppress(OSError, asyncssh.Error):
            while data := await reader.read(1 << 16):
                sink.write(data)
                await sink.drain()
    finally:
        transport.close()
