"""Runs on worker 0: starts the job when all workers have joined, ends it when one fails, and gives the verdict.

Every worker's supervisor, worker 0's too, holds one connection here and speaks lines of JSON.
"""

from __future__ import annotations

import hmac
import json
import queue
import socket
import threading
import time
from contextlib import suppress

from . import home
from .wire import Json, encode

PORT = 18470
JOIN_PATIENCE = 60
FAILURE_GRACE = 3  # between TERM and KILL; JAX catches TERM and carries on
PREEMPTION_GRACE = 25
_RECORD_INTERVAL = 20


def ending(status: str, reason: str = "", worker: int | None = None, code: int | None = None) -> Json:
    return {"status": status, "reason": reason, "worker": worker, "code": code}


def _describe_exit(code: int) -> str:
    return f"was killed by signal {code - 128}" if 128 < code < 160 else f"exited with {code}"


class Leader(threading.Thread):
    def __init__(self, launch: Json) -> None:
        super().__init__(daemon=True)
        self._launch = launch
        self._record = {**launch["record"], "started": time.time()}
        self._everyone = set(range(self._record["workers"]))
        self._listener = socket.create_server((launch["leader"], PORT), backlog=1024)
        self._events: queue.Queue[tuple[int, Json]] = queue.Queue()
        self._members: dict[int, socket.socket] = {}
        self._finished: set[int] = set()
        self._printed: dict[int, int] = {}
        self._last_output = time.monotonic()
        self._outcome: Json | None = None
        self._concluded = threading.Event()
        self._publishing = threading.Lock()

    def run(self) -> None:
        threading.Thread(target=self._accept, daemon=True).start()
        threading.Thread(target=self._beat, daemon=True).start()
        if self._gather():
            self._oversee()
        self._conclude()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._listen, args=(self._listener.accept()[0],), daemon=True).start()

    def _listen(self, connection: socket.socket) -> None:
        connection.settimeout(self._launch["silence"])
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        worker = None
        with suppress(OSError, ValueError, KeyError, TypeError), connection, connection.makefile("rb") as lines:
            hello = json.loads(lines.readline(1024))
            if hmac.compare_digest(hello["token"], self._launch["token"]):
                worker = hello["worker"]
                self._members[worker] = connection
                self._events.put((worker, {}))
                for line in lines:
                    self._events.put((worker, json.loads(line)))
        if worker is not None:
            self._events.put((worker, {"lost": True}))

    def _broadcast(self, message: Json) -> None:
        for connection in list(self._members.values()):
            with suppress(OSError):
                connection.sendall(encode(message))

    def _beat(self) -> None:
        while not self._concluded.wait(1):
            self._broadcast({})

    def _gather(self) -> bool:
        deadline = time.monotonic() + JOIN_PATIENCE
        while not self._outcome and set(self._members) != self._everyone:
            self._take_event()
            absent = sorted(self._everyone - set(self._members))
            if absent and time.monotonic() > deadline:
                reason = f"workers {absent} did not reach worker 0 on port {PORT}. Check the firewall between workers"
                self._outcome = ending("failed", reason, absent[0])
        if not self._outcome:
            try:
                self._publish()
            except OSError as error:
                self._outcome = ending("failed", f"worker 0 cannot write the job's record to the bucket ({error})", 0)
        return not self._outcome

    def _oversee(self) -> None:
        self._broadcast({"go": True})
        threading.Thread(target=self._keep_record_fresh, daemon=True).start()
        self._last_output = checked = time.monotonic()
        while self._finished != self._everyone:
            self._take_event()
            if time.monotonic() - checked >= 0.5:
                checked = time.monotonic()
                limit = home.read_record(home.path("limits.json")).get("stall")
                if limit and checked - self._last_output > limit:
                    reason = f"no worker printed anything for {limit:g} s (job.stall_limit)"
                    self._halt(ending("failed", reason), FAILURE_GRACE, stacks=True)

    def _take_event(self) -> None:
        try:
            worker, message = self._events.get(timeout=0.5)
        except queue.Empty:
            return
        printed = message.get("printed")
        if (printed is not None and printed != self._printed.get(worker, 0)) or message.get("uploading"):
            self._printed[worker], self._last_output = printed or 0, time.monotonic()
        if message.get("exit"):
            code = message["exit"]
            self._halt(ending("failed", f"worker {worker} {_describe_exit(code)}", worker, code), FAILURE_GRACE)
        if "stop" in message:
            self._halt(message["stop"], message["grace"])
        if message.get("lost") and worker not in self._finished:
            lost = ending("interrupted", f"worker {worker} went away", worker)
            self._halt(lost, FAILURE_GRACE)
            if self._outcome and self._outcome["status"] == "failed":
                self._outcome = lost  # its peers only noticed first
        if message.get("lost") or message.get("done"):
            self._finished.add(worker)

    def _halt(self, outcome: Json, grace: float, stacks: bool = False) -> None:
        if not self._outcome:
            self._outcome = outcome
            self._broadcast({"halt": outcome, "grace": grace, "stacks": stacks})

    def _keep_record_fresh(self) -> None:
        while not self._concluded.wait(_RECORD_INTERVAL):
            with suppress(OSError):
                self._publish()

    def _publish(self) -> None:
        if self._launch["site"]:
            from .google import Google

            with self._publishing:
                Google(self._launch["site"]).write("job", {**self._record, "updated": time.time()})

    def _conclude(self) -> None:
        verdict = self._outcome or ending("succeeded", code=0)
        self._record.update(verdict)
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        with suppress(OSError):
            self._publish()
        self._concluded.set()
        self._broadcast({"verdict": verdict})
        if self._launch["site"] and verdict["status"] in ("succeeded", "failed", "interrupted"):
            from .release import detach

            detach("teardown", {**self._launch["site"], "record": self._record})
