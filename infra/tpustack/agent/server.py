"""Answers the client's requests on standard input and output, one at a time. Each is safe to repeat."""

from __future__ import annotations

import json
import os
import sys
import threading
import time
from importlib import import_module
from typing import Iterator

from .wire import Json, RefusedError, encode


class Call:
    """One request: its payload, and the way to say something before the result."""

    def __init__(self, server: Server, payload_size: int) -> None:
        self.emit = server.send
        self.client_gone = server.client_gone
        self.payload_size = self._unread = payload_size

    def payload(self) -> Iterator[bytes]:
        while self._unread:
            chunk = sys.stdin.buffer.read(min(self._unread, 1 << 20))
            if not chunk:
                sys.exit(1)
            self._unread -= len(chunk)
            yield chunk


class Server:
    def __init__(self) -> None:
        self.client_gone = threading.Event()
        self._busy = False
        self._lock = threading.Lock()

    def send(self, message: Json, payload: bytes = b"") -> None:
        rest = memoryview(encode(message, len(payload)) + payload)
        try:
            with self._lock:
                while rest:
                    rest = rest[os.write(1, rest) :]
        except OSError:
            self.client_gone.set()

    def beat(self) -> None:
        while True:
            time.sleep(1)
            if self._busy:
                self.send({})

    def answer(self, request: Json) -> None:
        self._busy = True
        call = Call(self, request.get("bytes", 0))
        module, _, function = request["op"].partition(".")
        try:
            operation = getattr(import_module(f".{module}", __package__), function)
            reply = {"result": operation(call, **request["args"])}
        except RefusedError as error:
            reply = {"error": str(error)}
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}"}
        for _ in call.payload():
            pass
        self._busy = False
        self.send(reply)


def serve() -> None:
    server = Server()
    threading.Thread(target=server.beat, daemon=True).start()
    for line in sys.stdin.buffer:
        server.answer(json.loads(line))
    os._exit(0)  # nothing is buffered, and an orderly exit is slow
