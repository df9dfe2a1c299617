"""Accepts the agent's callers: logins on a socket in its own folder, and other agents over mutual TLS."""

from __future__ import annotations

import logging
import os
import selectors
import socket
import ssl
import time
from functools import partial
from typing import Callable

from tpustack.agent import home, tls
from tpustack.agent.bridge import SOCKET
from tpustack.core.protocol import RELAY_PORT
from tpustack.core.threads import spawn

Serve = Callable[[socket.socket], None]

_HANDSHAKE_TIMEOUT = 10
_MOST_HANDSHAKES = 512
_COMPLAINT_INTERVAL = 60

log = logging.getLogger(__name__)


def listen_locally(serve: Serve) -> None:
    """Only the agent's user can open this socket."""
    listener = socket.socket(socket.AF_UNIX)
    home.remove(SOCKET)
    listener.bind(SOCKET)
    os.chmod(SOCKET, 0o600)
    listener.listen(128)

    def accept() -> None:
        while True:
            try:
                spawn(partial(serve, listener.accept()[0]))
            except OSError as error:
                log.warning("a login could not be accepted: %s", error)
                time.sleep(1)

    spawn(accept)


def listen_for_peers(address: str, key_file: str, serve: Serve) -> None:
    """Listen on the internal address alone. While the port is taken, logins still work, and we try again."""

    context = tls.context(key_file, server=True)

    def listen() -> bool:
        try:
            listener = socket.create_server((address, RELAY_PORT), backlog=1024)
        except OSError:
            return False
        spawn(_Doorkeeper(listener, context, serve).run)
        return True

    def keep_trying() -> None:
        while not listen():
            time.sleep(1)

    if not listen():
        log.error("cannot listen on %s port %d yet: the port is taken, or the address is not up", address, RELAY_PORT)
        spawn(keep_trying)


class _Doorkeeper:
    """Runs every handshake on one thread, without blocking. A caller gets a thread only once it has shown the key."""

    def __init__(self, listener: socket.socket, context: ssl.SSLContext, serve: Serve) -> None:
        self._listener = listener
        self._context = context
        self._serve = serve
        self._selector = selectors.DefaultSelector()
        self._deadlines: dict[ssl.SSLSocket, float] = {}  # oldest first
        self._complained = -float(_COMPLAINT_INTERVAL)

    def run(self) -> None:
        self._listener.setblocking(False)
        self._selector.register(self._listener, selectors.EVENT_READ)
        while True:
            for key, _ in self._selector.select(1 if self._deadlines else None):
                if not isinstance(key.fileobj, ssl.SSLSocket):
                    self._accept()
                elif key.fileobj in self._deadlines:
                    self._advance(key.fileobj)
            for connection, deadline in list(self._deadlines.items()):
                if time.monotonic() > deadline or len(self._deadlines) > _MOST_HANDSHAKES:
                    self._refuse(connection, "it did not finish the handshake")

    def _accept(self) -> None:
        try:
            plain = self._listener.accept()[0]
            plain.setblocking(False)
            tls.tune(plain)
            connection = self._context.wrap_socket(plain, server_side=True, do_handshake_on_connect=False)
        except OSError as error:
            self._complain(str(error))
            time.sleep(0.01)  # we may be out of descriptors
            return
        self._deadlines[connection] = time.monotonic() + _HANDSHAKE_TIMEOUT
        self._selector.register(connection, selectors.EVENT_READ)

    def _advance(self, connection: ssl.SSLSocket) -> None:
        try:
            connection.do_handshake()
        except ssl.SSLWantReadError:
            self._selector.modify(connection, selectors.EVENT_READ)
        except ssl.SSLWantWriteError:
            self._selector.modify(connection, selectors.EVENT_WRITE)
        except OSError as error:
            self._refuse(connection, str(error))
        else:
            self._forget(connection)
            connection.setblocking(True)
            spawn(partial(self._serve, connection))

    def _forget(self, connection: ssl.SSLSocket) -> None:
        self._selector.unregister(connection)
        del self._deadlines[connection]

    def _refuse(self, connection: ssl.SSLSocket, reason: str) -> None:
        self._forget(connection)
        connection.close()
        self._complain(reason)

    def _complain(self, reason: str) -> None:
        """Log at most one refusal a minute, so that a stranger cannot flush the log."""
        if time.monotonic() - self._complained > _COMPLAINT_INTERVAL:
            self._complained = time.monotonic()
            log.warning("refused a connection to the relay: %s", reason)
