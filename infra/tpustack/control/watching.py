"""What `watch` does next, decided from what it sees. No calls are made here."""

from dataclasses import dataclass
from typing import Literal

from tpustack.config.stack import JobConfig
from tpustack.store.records import JobRecord, Release

_ENDED_BY_SIGTERM = 143


@dataclass(frozen=True)
class Sighting:
    digest: str  # of the last snapshot's job
    config: JobConfig
    record: JobRecord | None
    release: Release | None
    nodes: list[str] | None  # the ids of the slice's nodes; None unless it is ready
    since_record: float  # seconds since the record was written
    notice_patience: float  # from a preemption notice until the slice is gone
    setup_patience: float  # for a relaunch that has stopped the old job to start the new one


@dataclass(frozen=True)
class Decision:
    action: Literal["wait", "recover", "succeed", "give up"]
    why: str


def decide(seen: Sighting) -> Decision:
    record = seen.record if seen.record and seen.record.digest == seen.digest else None
    if record and record.status == "succeeded":
        return Decision("succeed", record.describe())
    if seen.release:
        return Decision("give up", f"The slice released itself ({seen.release.reason}) and is not bought again.")
    if not record:
        # A launch stores its snapshot just before it starts; one that never starts is finished by us.
        return Decision("recover", "The last launch did not start.")
    if record.status == "stopped":
        return Decision("succeed", f"{record.describe()} A stopped job is left alone.")
    # The shutdown of a preempted worker can end the trainer before the agent has heard the notice.
    recent = seen.since_record < seen.notice_patience
    perhaps_preempted = recent and (seen.nodes != record.nodes or record.code == _ENDED_BY_SIGTERM)
    if record.status == "failed" and not perhaps_preempted:
        if record.failures >= seen.config.retries:
            return Decision("give up", f"{record.describe()} No retry is left (job.retries: {seen.config.retries}).")
        return Decision("recover", f"{record.describe()} Retry {record.failures + 1} of {seen.config.retries}.")
    if seen.nodes == record.nodes:
        if record.status == "running" or (record.status == "replaced" and seen.since_record < seen.setup_patience):
            return Decision("wait", record.describe())
        if record.status in ("preempted", "failed") and recent:
            return Decision("wait", f"{record.describe()} Waiting for the slice to go.")
    budget = seen.config.preemption_retries
    what = record.describe() if seen.nodes == record.nodes else "The slice was lost."
    if record.preemptions >= budget:
        return Decision("give up", f"{what} No retry is left (job.preemption_retries: {budget}).")
    return Decision("recover", f"{what} Recovery {record.preemptions + 1} of at most {budget}.")
