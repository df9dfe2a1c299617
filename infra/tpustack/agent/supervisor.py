"""One per worker and attempt: runs the command detached, keeps its output, and obeys the leader."""

from __future__ import annotations

import json
import os
import queue
import signal
import socket
import subprocess
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Callable

from . import environment, home, processes
from .leader import FAILURE_GRACE, JOIN_PATIENCE, PORT, PREEMPTION_GRACE, Leader, ending
from .logs import Log, keep_output
from .wire import Json, encode

if TYPE_CHECKING:
    from .shipping import Shipper

MARK = "TPUSTACK_LAUNCH"
_UPLOAD_PATIENCE = {"replaced": 20, "preempted": 20, "stopped": 60}


class Supervisor:
    def __init__(self, launch: Json, state: Json, folder: str, command: list[str]) -> None:
        self._launch = launch
        self._state = state
        self._folder = folder
        self._command = command
        self._log = Log(folder)
        self._events: queue.SimpleQueue[Json] = queue.SimpleQueue()  # safe to use in a signal handler
        self._link: socket.socket | None = None
        self._code: int | None = None
        self._exited = threading.Event()
        self._childless = threading.Event()
        self._uploading = False
        self._shipper: Shipper | None = None

    def run(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: self._events.put({"stop": True}))
        self._save(pid=os.getpid())
        leader = None
        try:
            if self._state["worker_index"] == 0:
                leader = Leader(self._launch)
                leader.start()
            verdict = self._join() or self._run_job()
        except Exception as error:
            verdict = ending("failed", f"the agent of worker {self._state['worker_index']} failed: {error}")
            processes.end_all(self._family, 0)
        self._save(**verdict, exit=self._code, ended=time.time())
        if leader:
            leader.join(10)

    def _save(self, **changes: object) -> None:
        self._state.update(changes)
        with suppress(OSError):
            home.write_record(f"{self._folder}/state.json", self._state)

    def _tell(self, **message: object) -> None:
        with suppress(OSError):
            if self._link:
                self._link.sendall(encode(message))

    def _join(self) -> Json | None:
        """Wait for the word to go. Returns a verdict if the job is not to start."""
        deadline, pause = time.monotonic() + JOIN_PATIENCE, 0.005
        while not self._link:
            with suppress(OSError):
                self._link = socket.create_connection((self._launch["leader"], PORT), timeout=3)
                break
            if time.monotonic() > deadline:
                return ending(
                    "failed", f"worker 0 cannot be reached on port {PORT}. Check the firewall between workers"
                )
            with suppress(queue.Empty):
                self._events.get(timeout=pause)
                return self._stop_request()[0]
            pause = min(pause * 1.5, 0.5)
        self._link.settimeout(self._launch["silence"])
        self._link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._tell(token=self._launch["token"], worker=self._state["worker_index"])
        _spawn(self._hear)
        _spawn(self._beat)
        return self._await("go").get("verdict")

    def _await(self, key: str) -> Json:
        while True:
            event = self._events.get()
            if key in event or "verdict" in event:
                return event
            if "stop" in event:
                request, grace = self._stop_request()
                self._tell(stop=request, grace=grace)

    def _stop_request(self) -> tuple[Json, float]:
        # With no request on disk, the TERM came from the system: the worker is shutting down.
        request = home.read_record(f"{self._folder}/stop.json")
        status = request.get("status", "interrupted")
        reason = request.get("reason", f"worker {self._state['worker_index']} was shut down")
        return ending(status, reason), request.get("grace", FAILURE_GRACE)

    def _hear(self) -> None:
        assert self._link
        with suppress(OSError, ValueError):
            for line in self._link.makefile("rb"):
                self._events.put(json.loads(line))
        self._events.put({"verdict": ending("interrupted", "worker 0 went away", 0), "leaderless": True})

    def _beat(self) -> None:
        while True:
            time.sleep(1)
            self._tell(printed=self._log.written, uploading=self._uploading)

    def _run_job(self) -> Json:
        processes.adopt_orphans()
        process = subprocess.Popen(
            self._command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, MARK: self._state["mark"]},
            start_new_session=True,
            preexec_fn=processes.die_with_parent,
        )
        self._save(status="running", started=time.time())
        assert process.stdout
        output, secrets = process.stdout, list(self._launch["environment"]["secrets"].values())
        pump = _spawn(lambda: keep_output(output.fileno(), self._log, secrets, self._state["workdir"]))
        _spawn(lambda: self._reap(process.pid))
        event, outcome = self._watch_job()
        pump.join(5)
        self._upload(outcome)
        self._tell(done=True)
        if "verdict" not in event:
            event = self._await("verdict")
        if event.get("leaderless"):
            self._record_for_leader(event["verdict"])
        return dict(event["verdict"])

    def _watch_job(self) -> tuple[Json, Json]:
        """Wait for a reason to end, end every process, and return the last event with the outcome so far."""
        later = threading.Timer(1, self._start_watchers)  # off the path of a launch: they import urllib
        later.daemon = True
        later.start()
        event: Json = {}
        while not event.keys() & {"exit", "stop", "preempted", "halt", "verdict"}:
            event = self._events.get()
        later.cancel()
        outcome, grace = event.get("halt") or event.get("verdict") or {}, event.get("grace", FAILURE_GRACE)
        if "exit" in event:
            self._tell(exit=event["exit"])
        elif "stop" in event or "preempted" in event:
            notice = ending("preempted", "Google is taking the slice back"), PREEMPTION_GRACE
            outcome, grace = self._stop_request() if "stop" in event else notice
            self._tell(stop=outcome, grace=grace)
        self._end_processes(grace, event.get("stacks", False))
        later.join()
        return event, outcome

    def _family(self) -> list[int]:
        # Every descendant has an ancestor that is our child, so with no child there is no need to look.
        return [] if self._childless.is_set() else processes.descendants(os.getpid())

    def _end_processes(self, grace: float, stacks: bool) -> None:
        container = self._state["container"]
        if container and not self._exited.is_set():
            environment.docker("kill", "--signal", "USR1" if stacks else "TERM", container)
            if not self._exited.wait(grace):
                environment.remove_container(container)
                self._exited.wait(5)
        elif stacks:
            processes.dump_stacks(self._family())
            self._exited.wait(1)
        if container:
            self._childless.wait(5)  # a daemonless engine cleans up in processes that we have adopted
        processes.end_all(self._family, grace)
        if container:
            environment.remove_container(container)
        self._exited.wait(5)

    def _reap(self, main: int) -> None:
        with suppress(ChildProcessError):
            while True:
                pid, status = os.wait()
                if pid == main:
                    self._code = 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
                    self._exited.set()
                    self._events.put({"exit": self._code})
        self._childless.set()

    def _start_watchers(self) -> None:
        self._start_shipper()
        _spawn(self._watch_for_preemption)

    def _start_shipper(self) -> None:
        if self._launch["site"] and not self._shipper:
            from .shipping import Shipper

            prefix = f"{self._launch['archive']}/worker-{self._state['worker_index']}"
            self._shipper = Shipper(self._launch["site"], prefix, self._log, f"{self._folder}/artifacts")

    def _watch_for_preemption(self) -> None:
        from http.client import HTTPException

        from .google import metadata

        while True:
            with suppress(OSError, HTTPException):
                if metadata("instance/preempted").strip() == "TRUE":
                    self._events.put({"preempted": True})
                    return
            time.sleep(1)

    def _upload(self, outcome: Json) -> None:
        self._start_shipper()
        if self._shipper:
            self._uploading = True
            status = {"format": home.FORMAT, "exit": self._code, "ended": time.time(), "halted_by": outcome or None}
            self._shipper.finish(status, _UPLOAD_PATIENCE.get(outcome.get("status", ""), 3600))
            self._uploading = False

    def _record_for_leader(self, verdict: Json) -> None:
        if self._launch["site"] and self._state["worker_index"] == 1:
            from .google import Google
            from .release import detach

            with suppress(OSError, ValueError):
                google = Google(self._launch["site"])
                record = google.read("job")
                if (record.get("launch"), record.get("status")) == (self._state["launch"], "running"):
                    google.write("job", {**record, **verdict})
                    detach("teardown", {**self._launch["site"], "record": {**record, **verdict}})


def _spawn(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, daemon=True)
    thread.start()
    return thread
