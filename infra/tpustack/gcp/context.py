"""Everything that differs between Google Cloud and the rehearsal, as values."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Callable, Mapping, Optional, Protocol, Sequence

from tpustack.core.apis import TPU
from tpustack.core.data import Dataset, Gcsfuse
from tpustack.core.durations import Timing
from tpustack.core.protocol import CloudAccess, KeeperAccess

_SERVICES = (
    "tpu storage compute oslogin oauth2 serviceusage cloudresourcemanager cloudbilling iam artifactregistry "
    "run cloudscheduler secretmanager"
)
GOOGLE_ENDPOINTS = {service: f"https://{service}.googleapis.com" for service in _SERVICES.split()}
IAP_TUNNEL = "gcloud compute start-iap-tunnel {vm} 22 --listen-on-stdin --project={project} --zone={zone}"


class Tokens(Protocol):
    def headers(self, renew: bool = False) -> dict[str, str]:
        """Return the headers that authenticate a call, `authorization` among them."""


@dataclass(frozen=True)
class WorkerTraits:
    has_chips: bool = True
    may_change_system: bool = True
    spare_bytes: int = 1 << 30  # nothing new is started on a disk with less free
    site_hook: str = ""  # Python that runs at the start of every interpreter in the job's environment
    gs_variables: Mapping[str, str] = field(default_factory=dict)  # what a job needs to reach gs:// URLs
    hidden_lines: str = ""  # a pattern for lines of a job's log that a TPU would not print, and that are not shown
    gcsfuse: Gcsfuse | None = field(default_factory=Gcsfuse)  # None if they have no FUSE


@dataclass(frozen=True)
class Route:
    """How SSH reaches a worker."""

    port: int = 22
    tunnel: Sequence[str] = tuple(IAP_TUNNEL.split())
    tokens: Tokens | None = None  # whose identity the tunnel has


@dataclass(frozen=True)
class Cloud:
    project: str
    tokens: Tokens
    endpoints: Mapping[str, str] = field(default_factory=GOOGLE_ENDPOINTS.copy)
    use_proxy: bool = True
    route: Route = Route()
    ssh_user: str = "tpustack"
    timing: Timing = field(default_factory=Timing)
    workers: WorkerTraits = WorkerTraits()
    storage_root: str = "gs://"
    registry_host: str = "{region}-docker.pkg.dev"
    container_engines: Sequence[str] = ("docker", "podman")
    gcp_plugin_version: str | None = None
    ca_file: str | None = None  # the system's certificates by default
    put_stand_in: Callable[[Dataset, str], None] | None = None  # makes a dataset's source a copy of a local folder
    has_ended: Callable[[], bool] | None = None  # only a rehearsal's cloud can

    def retrying_for(self, seconds: float) -> Cloud:
        """Return the same cloud, on which a call that keeps failing gives up after at most this long."""
        return replace(self, timing=replace(self.timing, api_retry=min(seconds, self.timing.api_retry)))

    def bucket_url(self, bucket: str) -> str:
        return self.storage_root + bucket

    def worker_access(
        self,
        bucket: str,
        stack: str,
        owner: str,
        zone: str,
        request: str | None,
        node: str,
        keeper: KeeperAccess | None = None,
        api: str = TPU,
    ) -> CloudAccess:
        """Return what a worker needs to reach the bucket, its own slice and its keeper by itself."""
        services = ["storage", api, *(["run", "secretmanager"] if keeper else [])]
        endpoints = {name: self.endpoints[name] for name in services}
        place = (bucket, self.bucket_url(bucket), stack, owner, zone, request, node)
        return CloudAccess(endpoints, self.use_proxy, self.project, *place, keeper, api)

    def repository_url(self, region: str, repository: str) -> str:
        # A domain-scoped project, example.com:name, is two folders in an image's path.
        return f"{self.registry_host.format(region=region)}/{self.project.replace(':', '/')}/{repository}"


# (target, project, impersonated account) -> Cloud. The entry points supply it.
Connect = Callable[[str, str, Optional[str]], Cloud]
