"""What should run and what has run, as it is stored in the bucket and on workers."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import Dict, List, Optional

from tpustack.core.codec import FORMAT


class Intent(Enum):
    RUN = "run"
    HOLD = "hold"  # nothing starts, and nothing is bought, until a person launches or resumes
    GO = "go"  # the stack is being destroyed


class Status(Enum):
    """The states of an attempt. docs/architecture.md has the diagram."""

    STARTING = "starting"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    STOPPED = "stopped"
    REPLACED = "replaced"
    PREEMPTED = "preempted"
    INTERRUPTED = "interrupted"
    CANCELLED = "cancelled"
    SKIPPED = "skipped"  # only of a job, which never started because the one that it follows did not succeed


class Teardown(Enum):
    NEVER = "never"
    ON_SUCCESS = "on-success"
    ALWAYS = "always"


@dataclass(frozen=True)
class Limits:
    """How often a job is tried again, and when the slice deletes itself."""

    ttl: Optional[float] = None
    teardown: Teardown = Teardown.NEVER
    retries: int = 0
    preemption_retries: int = 100
    idle: Optional[float] = None

    @property
    def releases_slice(self) -> bool:
        return self.ttl is not None or self.idle is not None or self.teardown is not Teardown.NEVER


@dataclass(frozen=True)
class Job:
    """One job. Its spec never changes, and the jobs of a sweep share one."""

    id: str  # the spec's id, and in a sweep a dot and a number
    name: str
    digest: str
    launcher: str  # up, run or submit
    submitter: str = ""  # user@host; empty for a job of format 1
    image: Optional[str] = None  # by digest, if it was built for this job
    stall_limit: Optional[float] = None
    commit: str = ""  # of its source if it has one, and else of its code, which may end in -dirty
    queued: bool = False  # it takes its turn, and goes on after a job that interrupts it
    after: Optional[str] = None  # the id of a job that must succeed first
    each: Dict[str, str] = field(default_factory=dict)  # its variables of the sweep, which override the spec's
    env: Dict[str, str] = field(default_factory=dict)  # those of --env, shortened. They are only shown
    submitted: float = 0

    @property
    def spec_id(self) -> str:
        return spec_id_of(self.id)


def spec_id_of(job_id: str) -> str:
    return job_id.partition(".")[0]


@dataclass(frozen=True)
class Desired:
    """What one owner's slice should do. Every change raises `generation`."""

    generation: int = 0
    intent: Intent = Intent.RUN
    jobs: List[Job] = field(default_factory=list)  # in order. Those that have ended go with a later change
    limits: Limits = Limits()
    buying_suspended: bool = False
    hardware: str = ""  # the digest of the slice that `pulumi up` last declared
    declared: Optional[str] = None  # the digest of the job that it last declared
    keeper: str = ""  # the digest of the keeper's definition that goes with that slice
    adopted: List[str] = field(default_factory=list)  # the ids of the nodes that a person's command last worked on
    prices: Dict[str, float] = field(default_factory=dict)  # dollars an hour for that slice; see `price_in`
    launch: str = ""  # changes when a person launches or resumes, which lifts a stop that only the workers heard
    cancelled: List[str] = field(
        default_factory=list
    )  # the ids of the last few jobs that were cancelled since the last launch
    format: int = FORMAT

    @property
    def job(self) -> Job | None:
        """The first job. With a queue, `core.queue.find_turn` says whose turn it is."""
        return self.jobs[0] if self.jobs else None

    @property
    def is_between_jobs(self) -> bool:
        """Whether it has no job, and not because a person called the last one off."""
        return self.intent is Intent.RUN and not self.jobs and not self.cancelled

    @property
    def has_queue(self) -> bool:
        return any(job.queued for job in self.jobs)

    def price_in(self, zone: str, hardware: str | None) -> float | None:
        """Return the hourly price of a slice that was ordered with that digest."""
        return self.prices.get(fallback_price_key(zone, hardware or ""), self.prices.get(zone))


def fallback_price_key(zone: str, hardware: str) -> str:
    """Return the key in `Desired.prices` of an entry of tpu.fallback. The first choice goes by its zone alone."""
    return f"{zone}/{hardware}"


@dataclass(frozen=True)
class Ending:
    status: Status
    reason: str = ""
    worker: Optional[int] = None  # the one to blame
    code: Optional[int] = None
    time: float = 0
    unsaved: str = ""  # a sentence that names what had not reached the bucket


@dataclass(frozen=True)
class Counts:
    """What a job had used of its retries when an attempt began."""

    failures: int = 0
    preemptions: int = 0
    failed_starts: int = 0  # in a row
    recent_failures: List[float] = field(default_factory=list)  # when those on the present slice happened
    excused: bool = False  # whether an ordinary failure has been taken for a preemption


@dataclass(frozen=True)
class Attempt:
    """One try at a job: its set-up, and then its run on all workers."""

    job: Job
    sequence: int  # counts the job's tries
    number: int  # counts the runs under the job's name. A try that never starts leaves its number to the next
    launcher: str  # up, run, submit, watch or keeper
    nodes: List[str]
    workers: int
    bucket: Optional[str]
    counts: Counts = Counts()
    created: float = 0
    started: Optional[float] = None
    updated: float = 0  # worker 0's last sign of life
    ending: Optional[Ending] = None
    metrics: Dict[str, float] = field(default_factory=dict)  # from the metrics.json among its artifacts
    accelerator: str = ""
    earlier_accelerator: str = ""  # that of the job's last attempt that started
    format: int = FORMAT

    @property
    def id(self) -> str:
        return f"{self.job.id}-{self.sequence}"

    @property
    def status(self) -> Status:
        if self.ending:
            return self.ending.status
        return Status.RUNNING if self.started else Status.STARTING

    @property
    def exit_code(self) -> int:
        """What a command that followed this attempt exits with."""
        if self.status is Status.SUCCEEDED:
            return 0
        return self.ending.code if self.ending and self.ending.code else 1

    def describe(self) -> str:
        subject = f"Job {self.job.name} (attempt {self.number})"
        if not self.ending:
            return f"{subject} is {self.status.value}."
        if self.status is Status.FAILED and not self.started:
            return f"Job {self.job.name} did not start. {self.ending.reason}"
        verb = self.status.value if self.status in (Status.SUCCEEDED, Status.FAILED) else f"was {self.status.value}"
        why = f": {self.ending.reason}" if self.ending.reason else ""
        return f"{subject} {verb}{why}. {self.ending.unsaved}".rstrip()

    def describe_new_hardware(self) -> str:
        """Return a sentence if the job last ran on another accelerator, and otherwise nothing."""
        if self.earlier_accelerator in ("", self.accelerator):
            return ""
        return (
            f"Job {self.job.name} now runs on {self.accelerator}. Its last attempt ran on {self.earlier_accelerator}."
        )

    def stop_warning(self) -> str:
        whose = f" It was launched by {self.job.submitter}." if self.job.submitter else ""
        if self.job.queued:
            whose += " It goes back to the front of the queue."
        if self.number == 0:
            return f"This stops job {self.job.name}, which has yet to start on this slice.{whose}"
        return f"This stops job {self.job.name} (attempt {self.number}, started by `{self.launcher}`).{whose}"


@dataclass(frozen=True)
class Dropped:
    """Why a job left the queue before it had run to an end."""

    job: Job
    status: Status
    reason: str
    time: float
    format: int = FORMAT


@dataclass(frozen=True)
class SliceUse:
    """How long worker 0 of one slice has been up, and at what price."""

    node_id: str  # of the first node
    owner: str
    zone: str
    usd_per_hour: Optional[float]
    began: float
    seen: float
    idle_since: Optional[float] = None  # None while a job runs
    format: int = FORMAT


@dataclass(frozen=True)
class History:
    attempts: List[Attempt] = field(default_factory=list)
    dropped: List[Dropped] = field(default_factory=list)


@dataclass(frozen=True)
class Release:
    """Written by a slice just before it deletes itself."""

    reason: str
    digest: Optional[str] = None  # of the job that last ran
    declared: Optional[str] = None  # of the job that `pulumi up` last declared, which `run` may have replaced
    format: int = FORMAT

    def covers(self, digest: str | None) -> bool:
        return digest in (self.digest, self.declared or self.digest)

    def describe(self) -> str:
        return (
            f"The slice released itself ({self.reason}) and is not bought again for the same job. "
            "To buy one, change the job and run `pulumi up`, or run `tpustack renew`. "
            "With a keeper, `tpustack submit` buys one too."
        )
