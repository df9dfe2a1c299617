"""Slice's inputs, and what Pulumi stores of it."""

from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel

from tpustack.capacity.backend import Backend, SliceStatus
from tpustack.capacity.locate import is_current, locate
from tpustack.capacity.spec import SliceSpec
from tpustack.config.stored import Stored
from tpustack.core.apis import TPU
from tpustack.core.pod import PodInfo
from tpustack.core.records import Release
from tpustack.provider.lifecycle import (
    Location,
    Properties,
)


class SliceInputs(Location, SliceSpec):
    known_zones: list[str]
    private_key: str
    definition: str = ""  # the keeper's
    members: list[str] = []  # the digests of the jobs of job.each


class Marks(BaseModel):
    """The user's label keys and tags, so that one that they removed can be told from a stranger's."""

    labels: list[str] = []
    tags: list[str] = []


class StoredRelease(Stored):
    digest: str | None = None
    declared: str | None = None
    reason: str


class SliceState(Location):
    status: Literal["unfinished", "requested", "ready", "lost", "released"] = "unfinished"
    name: str
    queued: bool
    zones: list[str]  # where a request of this owner may be
    zone: str | None = None
    hardware: dict[str, str]
    runtime: str
    marks: Marks = Marks()
    settings: str = ""
    definition: str = ""
    startup_script: str | None = None  # a digest
    pod: Properties = {}
    os_login: bool = False  # whether the stack's key was put into an OS Login profile
    release: StoredRelease | None = None

    def locate(self, backend: Backend, more_zones: Sequence[str] = ()) -> SliceStatus:
        """Find the slice by its owner's mark: `watch` may have bought one in another zone, or another API."""
        last_zone = self.zone if self.pod else None
        return locate(backend, self.name, [*self.zones, *more_zones], last_zone, self.pod.get("api", TPU))

    def has_workers_of(self, backend: Backend, status: SliceStatus) -> bool:
        """Whether the stored workers are those of that ready slice."""
        return bool(self.pod) and is_current(backend, status, PodInfo.load(self.pod))

    def show_release(self, release: Release) -> None:
        self.status, self.pod = "released", {}
        self.release = StoredRelease(digest=release.digest, declared=release.declared, reason=release.reason)
