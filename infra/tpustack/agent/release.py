"""Lets a slice delete itself, at its time limit or when its job ends, with no client attached."""

from __future__ import annotations

import calendar
import subprocess
import time
from contextlib import suppress
from typing import Callable, NoReturn
from urllib.error import HTTPError

from . import home, jobs
from .google import Google, metadata
from .server import Call
from .wire import Json, RefusedError, encode

_TIMERS_PER_NODE = 2  # one would do, unless its worker is the one that died
_UPLOAD_PATIENCE = 120


def detach(command: str, site: Json) -> None:
    quiet = subprocess.DEVNULL
    process = subprocess.Popen(
        [*home.AGENT, command], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    )
    assert process.stdin
    with process.stdin:
        process.stdin.write(encode(site))


def start_timer(call: Call, site: Json) -> None:
    """The timer from the startup script runs as root and cannot stop our job gently. This one can."""
    if not home.is_locked("timer"):
        detach("timer", site)


def check_access(call: Call, site: Json, releases: bool, patience: float) -> None:
    """Prove, as the workers' account, what the job will rely on when nobody is watching."""
    google = Google(site)
    checks: dict[str, Callable[[], object]] = {
        f"write to gs://{site['bucket']}. Grant it roles/storage.objectAdmin there": lambda: google.write("probe", {})
    }
    if releases:
        need = "delete the slice, which job.teardown and job.ttl need. Grant it tpu.nodes.delete and tpu.nodes.get"
        checks[need] = lambda: _probe_deletion(google)
    deadline = time.monotonic() + patience
    for what, check in checks.items():
        while True:
            try:
                check()
                break
            except OSError as error:
                if time.monotonic() > deadline or call.client_gone.is_set():
                    raise RefusedError(f"the workers' service account cannot {what} ({error}).") from None
                call.emit({"line": "waiting for the new grants to spread"})
                time.sleep(site["poll"])


def _probe_deletion(google: Google) -> None:
    google.tpu("GET", google.site["node"])
    try:
        google.tpu("DELETE", google.site["request"] + "-probe")  # no such request: 404 if we may delete, 403 if not
    except HTTPError as error:
        if error.code != 404:
            raise


def run_timer(site: Json) -> None:
    """Enforces job.ttl, and job.teardown when no supervisor is left to: after a reboot, or a set-up that failed."""
    granted = idle_since = time.time()
    if home.take_lock("timer", patience=1) is None:
        return
    with suppress(OSError):
        if int(metadata("instance/attributes/agent-worker-number")) >= _TIMERS_PER_NODE:
            return
    google = Google(site)
    policy = {"ttl": site.get("ttl"), "digest": site.get("digest")}
    node: Json = {}
    last_seen = None
    while True:
        seen = None
        with suppress(OSError, ValueError):
            policy = google.read("policy") or policy
        with suppress(OSError, ValueError):
            if policy["ttl"] or policy.get("teardown", "never") != "never":
                node = node or google.tpu("GET", site["node"])
                # A reboot, or a limit that was added later, must not restart the clock.
                granted = calendar.timegm(time.strptime(node["createTime"][:19], "%Y-%m-%dT%H:%M:%S"))
                seen = _idle_state(google.read("job"), node["id"], policy.get("teardown"))
        if seen is None or seen != last_seen:
            idle_since, last_seen = time.time(), seen
        left = granted + policy["ttl"] - time.time() if policy["ttl"] else float("inf")
        if left <= 0:
            _release(site, "job.ttl ran out", policy.get("digest"))
        if time.time() - idle_since > site["idle_limit"]:
            _release(site, "job.teardown, after a long time with no job running", policy.get("digest"))
        time.sleep(min(left, site["poll"] * 6))


def _idle_state(record: Json, node_id: str, teardown: str | None) -> str | None:
    """None if the slice is to be kept. Otherwise a value that keeps changing for as long as a job is alive."""
    ours = record if node_id in record.get("nodes", []) else {}
    return str(ours.get("updated")) if _tears_down(teardown, ours.get("status")) else None


def _tears_down(teardown: str | None, status: str | None) -> bool:
    return status == "succeeded" if teardown == "on-success" else teardown == "always" and status != "stopped"


def run_teardown(site: Json) -> None:
    ended, record, google = time.time(), site["record"], Google(site, patience=3600)
    policy = google.read("policy")
    if not _tears_down(policy.get("teardown"), record["status"]):
        return
    retry_left = record["status"] != "failed" or record["failures"] < policy["retries"]
    # The short pause lets an attached client read the verdict first.
    time.sleep(site["retry_grace"] if retry_left and record["status"] != "succeeded" else site["poll"] * 2)
    policy = google.read("policy")
    wanted_again = jobs.last_called_for() > ended or jobs.current().get("launch") != record["launch"]
    if _tears_down(policy.get("teardown"), record["status"]) and not wanted_again:
        _release(site, f"job.teardown, after the job ended as {record['status']}", policy["digest"])


def _release(site: Json, reason: str, declared: str | None) -> NoReturn:
    """Each step is tried whatever became of the one before: the bill must stop even if the bucket is out of reach."""
    google = Google(site, patience=_UPLOAD_PATIENCE)
    job: Json = {}
    with suppress(OSError, ValueError):
        record = google.read("job")
        job = record if google.tpu("GET", site["node"])["id"] in record.get("nodes", []) else {}
    with suppress(OSError):
        digests = {"digest": job.get("digest", declared), "declared": declared}
        google.write("release", {"format": home.FORMAT, "reason": reason, **digests})
    with suppress(OSError, RefusedError):
        jobs.halt("stopped", reason, grace=10)
    with suppress(OSError, ValueError):
        deadline = time.monotonic() + _UPLOAD_PATIENCE
        while job.get("status") == "running" and time.time() - job["updated"] < 60 and time.monotonic() < deadline:
            time.sleep(1)
            job = google.read("job")
    while True:  # until the machine goes away under us
        with suppress(OSError):
            google.tpu("DELETE", site["request"] + "?force=true")
        time.sleep(site["poll"] * 6)
