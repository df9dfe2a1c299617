"""Joins an SSH session to the resident agent, which it starts if it is not running.

Every command runs this as a script, so it imports as little as it can.
"""

from __future__ import annotations

import _socket
import _thread
import os
import sys
import time

SOCKET = "agent.sock"  # relative to the agent's folder, since a socket's path must be short
READY = b"tpustack agent\n"  # what a shell's start-up file prints before this line is skipped
_START_TIMEOUT = 25


def _connect() -> _socket.socket:
    started: float | None = None
    while True:
        connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
        if connection.connect_ex(SOCKET) == 0:
            return connection
        connection.close()
        if started is None:
            started = time.monotonic()
            _start_agent()
        elif time.monotonic() - started > _START_TIMEOUT:
            sys.exit("see ~/.tpustack/agent.out and ~/.tpustack/agent-log")
        time.sleep(0.02)


def _start_agent() -> None:
    if os.fork() == 0:
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        output = os.open("agent.out", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.execv(sys.executable, [sys.executable, "-IS", os.path.realpath("agent/current"), "serve"])


def _copy(source: int, sink: int) -> None:
    try:
        while data := os.read(source, 1 << 16):
            while data:
                data = data[os.write(sink, data) :]
    finally:
        os._exit(0)  # when either end has gone, the other must notice


def main() -> None:
    os.chdir(".tpustack")
    connection = _connect()
    os.write(1, b"\n" + READY)
    _thread.start_new_thread(_copy, (0, connection.fileno()))
    _copy(connection.fileno(), 1)


if __name__ == "__main__":
    main()
