"""A worker's open connections, which can be cut, and if relayed also delayed, metered and silenced."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress


class Links:
    def __init__(self) -> None:
        self.accepted = 0
        self.received = 0  # bytes from clients, on relayed links
        self._open: set[socket.socket] = set()
        self._silent: set[socket.socket] = set()

    def cut(self) -> None:
        for connection in self._open:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def silence(self) -> None:
        """The open links stay open and carry nothing. New ones work."""
        self._silent |= self._open

    @asynccontextmanager
    async def carry(self, connection: socket.socket, delay: float | None) -> AsyncIterator[socket.socket]:
        """Yields the socket for the SSH server to own."""
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.accepted += 1
        self._open.add(connection)
        try:
            if delay is None:
                yield connection.dup()
                return
            near, far = socket.socketpair()
            near.setblocking(False)
            with near:
                async with asyncio.TaskGroup() as pumps:
                    inward = pumps.create_task(self._pump(connection, near, connection, delay / 2))
                    pumps.create_task(self._pump(near, connection, connection, delay / 2)).add_done_callback(
                        lambda _: inward.cancel()
                    )
                    with suppress(Exception):
                        yield far
        finally:
            self._open.discard(connection)
            connection.close()

    async def _pump(self, source: socket.socket, sink: socket.socket, link: socket.socket, delay: float) -> None:
        loop = asyncio.get_running_loop()
        flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(256)

        async def read() -> None:
            data = b"?"
            while data:
                try:
                    data = await loop.sock_recv(source, 1 << 16)
                except OSError:
                    data = b""
                self.received += len(data) if source is link else 0
                await flight.put((time.monotonic() + delay, data))

        reader = asyncio.create_task(read())
        with suppress(OSError):
            try:
                while (chunk := await flight.get())[1]:
                    await asyncio.sleep(chunk[0] - time.monotonic())
                    if link not in self._silent:
                        await loop.sock_sendall(sink, chunk[1])
            finally:
                reader.cancel()
                sink.shutdown(socket.SHUT_RDWR)
