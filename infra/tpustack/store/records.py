"""What tpustack keeps in the bucket. docs/architecture.md lists the objects and their format."""

import json
import time
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from tpustack.core.errors import TpustackError
from tpustack.core.progress import Progress
from tpustack.gcp.context import Cloud
from tpustack.gcp.storage import Bucket

FORMAT = 1


class Stored(BaseModel):
    """Data that outlives this version. Unknown keys are tolerated; a newer format is not."""

    model_config = ConfigDict(defer_build=True)
    format: int = FORMAT

    @classmethod
    def load(cls, data: Any, where: str) -> Self:
        if isinstance(data, dict) and data.get("format", FORMAT) > FORMAT:
            raise TpustackError(f"{where} was written by a newer tpustack. Upgrade tpustack.")
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            keys = ", ".join(".".join(map(str, detail["loc"])) for detail in error.errors())
            raise TpustackError(f"{where} is damaged ({keys or 'not a JSON object'}). Restore or delete it.") from None


class JobRecord(Stored):
    """The current job. Worker 0 writes it, and keeps `updated` fresh while the job runs."""

    name: str
    digest: str
    attempt: int
    launch: str
    launcher: str
    nodes: list[str]
    workers: int
    # running, succeeded, failed, stopped, replaced (by a new launch), preempted or interrupted
    status: str = "running"
    failures: int = 0
    preemptions: int = 0
    started: float = 0
    updated: float = 0
    worker: int | None = None
    code: int | None = None
    reason: str = ""

    def seems_alive(self, patience: float) -> bool:
        return self.status == "running" and time.time() - self.updated < patience

    def describe(self) -> str:
        verb = {"running": "is running", "succeeded": "succeeded", "failed": "failed"}.get(self.status)
        why = f": {self.reason}" if self.reason else ""
        return f"Job {self.name} (attempt {self.attempt}) {verb or f'was {self.status}'}{why}."


class Release(Stored):
    """Written by a slice just before it deletes itself."""

    digest: str | None = None  # of the job that last ran
    declared: str | None = None  # of the job that `pulumi up` last declared, which `run` may have replaced
    reason: str

    def covers(self, digest: str | None) -> bool:
        return digest in (self.digest, self.declared or self.digest)

    def describe(self) -> str:
        return (
            f"The slice released itself ({self.reason}) and is not bought again for the same job. "
            "To buy one, change the job and run `pulumi up`, or run `pulumi up --replace '**:Slice::*'`."
        )


class Policy(Stored):
    """When the slice deletes itself. Workers read it afresh, so an edit reaches a running slice."""

    ttl: float | None = None
    teardown: str = "never"
    retries: int = 0
    digest: str | None = None

    @property
    def releases(self) -> bool:
        return self.ttl is not None or self.teardown != "never"


class OutputClaim(Stored):
    """Who last launched into an output folder, and with what."""

    owner: str
    zone: str
    attempt: int
    settings: str


R = TypeVar("R", bound=Stored)


class Records:
    def __init__(self, cloud: Cloud, bucket: str, stack: str, owner: str, progress: Progress | None = None) -> None:
        self.bucket = Bucket(cloud, bucket, progress)
        self.cloud = cloud
        self.stack = stack
        self.owner = owner
        self._stack = f".tpustack/{stack}"
        self.code_prefix = f"{self._stack}/code"
        self.prefix = f"{self._stack}/owners/{owner}"

    def read(self, name: str, model: type[R]) -> R | None:
        content = self.bucket.read(name)
        if content is None:
            return None
        try:
            data = json.loads(content)
        except ValueError:
            data = None
        return model.load(data, f"gs://{self.bucket.name}/{name}")

    def write(self, name: str, record: Stored) -> None:
        self.bucket.write(name, record.model_dump_json().encode())

    def job(self) -> JobRecord | None:
        return self.read(f"{self.prefix}/job.json", JobRecord)

    def release(self) -> Release | None:
        return self.read(f"{self.prefix}/release.json", Release)

    def forget_release(self) -> None:
        self.bucket.delete(f"{self.prefix}/release.json")

    def set_policy(self, policy: Policy) -> None:
        self.write(f"{self.prefix}/policy.json", policy)

    def declare_job(self, digest: str) -> None:
        policy = self.read(f"{self.prefix}/policy.json", Policy)
        if policy and policy.digest != digest:
            self.set_policy(policy.model_copy(update={"digest": digest}))

    def site(self, zone: str, request: str | None, node: str) -> dict[str, Any]:
        """What a worker needs to reach these records, and its own slice, by itself."""
        parent = f"projects/{self.cloud.project}/locations/{zone}"
        return {
            "storage": self.cloud.endpoints["storage"],
            "tpu": self.cloud.endpoints["tpu"],
            "bucket": self.bucket.name,
            "prefix": self.prefix,
            "request": f"{parent}/queuedResources/{request}",
            "node": f"{parent}/nodes/{node}",
            "poll": self.cloud.timing.poll,
            "retry_grace": self.cloud.timing.retry_grace,
            "idle_limit": self.cloud.timing.idle_limit,
        }

    def has_output(self, job: str) -> bool:
        return any(self.bucket.names(f"{self.stack}/{job}/"))

    def claim_name(self, job: str) -> str:
        return f"{self._stack}/jobs/{job}/claim.json"

    def attempt_prefix(self, job: str, attempt: int) -> str:
        return f"{self._stack}/jobs/{job}/attempts/{attempt}"
