"""The records that release 8791cf6 kept in the bucket and on workers, and their form today."""

from __future__ import annotations

from dataclasses import dataclass
from typing import List, Optional

from tpustack.core.records import Attempt, Counts, Ending, Job, Status, Teardown
from tpustack.store.records import Records

_LIVE = (Status.STARTING, Status.RUNNING)


@dataclass(frozen=True)
class OldJobRecord:
    """The bucket's `job.json`. A worker's `state.json` has the same keys, and those after `reason`."""

    name: str
    digest: str
    attempt: int
    launch: str
    launcher: str
    nodes: List[str]
    workers: int
    status: Status = Status.RUNNING
    failures: int = 0
    preemptions: int = 0
    started: float = 0
    updated: float = 0
    worker: Optional[int] = None
    code: Optional[int] = None
    reason: str = ""
    pid: Optional[int] = None
    mark: str = ""
    container: Optional[str] = None
    workdir: str = ""
    exit: Optional[int] = None
    ended: float = 0
    retired: bool = False  # its `Job` resource was deleted

    @property
    def is_live(self) -> bool:
        return self.status in _LIVE

    def as_attempt(self, bucket: str | None) -> Attempt:
        """The launch's id becomes the job's, so that the client and the agent arrive at the same one."""
        updated = self.ended or self.updated or self.started
        status = Status.REPLACED if self.retired else self.status
        return Attempt(
            Job(self.launch, self.name, self.digest, "run" if self.launcher == "run" else "up"),
            sequence=1,
            number=self.attempt,
            launcher=self.launcher,
            nodes=self.nodes,
            workers=self.workers,
            bucket=bucket,
            counts=Counts(self.failures, self.preemptions),
            created=self.started,
            started=self.started or None,
            updated=updated,
            ending=None if self.is_live else Ending(status, self.reason, self.worker, self.code, updated),
        )


@dataclass(frozen=True)
class OldPolicy:
    """`policy.json`, which the timers of format 1 read on every pass."""

    ttl: Optional[float] = None
    teardown: Teardown = Teardown.NEVER
    retries: int = 0
    digest: Optional[str] = None
    format: int = 1


def disarm_old_timers(records: Records) -> None:
    """Take the limits out of the old policy. Deleting it would leave each timer with its last copy."""
    name = records.layout.of_owner("policy.json")
    policy = records.read(name, OldPolicy)
    if policy and (policy.ttl is not None or policy.teardown is not Teardown.NEVER):
        records.write(name, OldPolicy(retries=policy.retries, digest=policy.digest))
