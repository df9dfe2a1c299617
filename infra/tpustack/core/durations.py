"""Lengths of time: how they are written, and the intervals and deadlines that tpustack keeps to."""

import re
from dataclasses import dataclass

STOP_GRACE = 10  # between SIGTERM and SIGKILL, for a job that is stopped
WITHDRAW_GRACE = 3  # the same, for a job that Pulumi deletes
_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def parse_duration(text: object) -> float:
    compact = re.sub(r"\s", "", str(text).lower())
    part = r"(\d+(?:\.\d+)?)([dhms])"
    seconds = sum(float(count) * _UNITS[unit] for count, unit in re.findall(part, compact))
    if not re.fullmatch(f"(?:{part})+", compact) or not 0 < seconds < 1e9:
        raise ValueError(f"{text!r} is not a duration. Write it with units, such as 45s, 90m, 1h30m or 2d")
    return seconds


def format_duration(seconds: float) -> str:
    """Print a duration in at most two units, such as 1h30m."""
    rest, parts = round(seconds), []
    for unit, size in _UNITS.items():
        count, rest = divmod(rest, size)
        if count:
            parts.append(f"{count}{unit}")
    return "".join(parts[:2]) or "0s"


@dataclass(frozen=True)
class Timing:
    """Intervals and deadlines, in seconds. The rehearsal has shorter ones."""

    poll: float = 10
    api_retry: float = 120
    settle: float = 420  # how long a new API, account or grant may take to work everywhere
    provisioning: float = 3 * 3600
    ssh: float = 300  # how long a worker may take to let us in, or to come back
    connect: float = 20
    silence: float = 30  # an agent speaks every second, so this long without a word is a dead connection
    step: float = 3600
    check: float = 600
    heartbeat: float = 20  # how often worker 0 refreshes the attempt's record and reads the desired one
    stale_record: float = 120
    provisional: float = 420  # a failure this shortly before the slice is lost counts as a preemption
    lease: float = 240
    upload: float = 120  # how long a verdict waits for uploads that make no progress
    upload_hold: float = 3600  # how long files that are not in the bucket hold up job.teardown
    backstop: float = 300  # how long after job.ttl the other timers step in for worker 0
    retry_grace: float = 900  # `teardown: always` waits this long for a silent worker 0
    keeper_pass: float = 150  # how long one pass of the keeper goes on taking steps
    unclaimed: float = 1200  # an instance group that no client has reached this long after its boot deletes its VMs
    idle_limit: float = 2 * 3600  # `teardown` frees an idle slice after this long, if no job ended in order
