"""Lets a slice delete itself, at its time limit or when its job ends, with no client attached."""

from __future__ import annotations

import calendar
import subprocess
import time
from contextlib import suppress
from typing import Callable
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
    granted = time.time()
    if home.take_lock("timer", patience=1) is None:
        return
    with suppress(OSError):
        if int(metadata("instance/attributes/agent-worker-number")) >= _TIMERS_PER_NODE:
            return
    google = Google(site)
    policy = {"ttl": site.get("ttl"), "digest": site.get("digest")}
    dated = False
    while True:
        with suppress(OSError, ValueError):
            policy = google.read("policy") or policy
        if policy["ttl"] and not dated:
            with suppress(OSError):
                # A reboot, or a limit that was added later, must not restart the clock.
                created = google.tpu("GET", site["node"])["createTime"]
                granted, dated = calendar.timegm(time.strptime(created[:19], "%Y-%m-%dT%H:%M:%S")), True
        left = granted + policy["ttl"] - time.time() if policy["ttl"] else float("inf")
        if left <= 0:
            _release(site, "job.ttl ran out", policy.get("digest"))
            return
        time.sleep(min(left, site["poll"] * 6))


def run_teardown(site: Json) -> None:
    record = site["record"]
    policy = Google(site, patience=3600).read("policy")
    succeeded = record["status"] == "succeeded"
    if policy.get("teardown") != "always" and not (succeeded and policy.get("teardown") == "on-success"):
        return
    retry_left = record["status"] != "failed" or record["failures"] < policy["retries"]
    # The short pause lets an attached client read the verdict first.
    time.sleep(site["retry_grace"] if retry_left and not succeeded else site["poll"] * 2)
    if jobs.current().get("launch") == record["launch"]:
        _release(site, f"job.teardown, after the job ended as {record['status']}", record["digest"])


def _release(site: Json, reason: str, digest: str | None) -> None:
    google = Google(site, patience=_UPLOAD_PATIENCE)
    with suppress(OSError, ValueError, RefusedError):  # the bill must stop even if the bucket cannot be reached
        record = google.read("job")
        ours = record if google.tpu("GET", site["node"])["id"] in record.get("nodes", []) else {}
        google.write("release", {"format": home.FORMAT, "reason": reason, "digest": ours.get("digest", digest)})
        jobs.halt("stopped", reason, grace=10)
        deadline = time.monotonic() + _UPLOAD_PATIENCE
        while ours.get("status") == "running" and time.monotonic() < deadline:
            time.sleep(1)
            ours = google.read("job")
    while True:  # until the machine goes away under us
        with suppress(OSError):
            google.tpu("DELETE", site["request"] + "?force=true")
        time.sleep(site["poll"] * 6)
