"""Everything that differs between Google Cloud and the rehearsal, as values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

GOOGLE_ENDPOINTS = {
    service: f"https://{service}.googleapis.com"
    for service in ("tpu", "storage", "compute", "oslogin", "oauth2", "serviceusage", "cloudresourcemanager")
}
IAP_TUNNEL = "gcloud compute start-iap-tunnel {vm} 22 --listen-on-stdin --project={project} --zone={zone}"


class Tokens(Protocol):
    def headers(self, renew: bool = False) -> dict[str, str]:
        """The headers that authenticate a call, `authorization` among them."""


@dataclass(frozen=True)
class Timing:
    """Intervals and deadlines, in seconds."""

    poll: float = 10
    api_retry: float = 120
    settle: float = 420  # how long a new API, account or grant may take to work everywhere
    provisioning: float = 3 * 3600
    ssh: float = 300
    connect: float = 20
    silence: float = 30  # an agent speaks every second, so this long without a word is a dead link
    step: float = 3600
    check: float = 600
    stale_record: float = 120
    retry_grace: float = 900  # `teardown: always` waits this long for `watch` to use a remaining retry
    idle_limit: float = 2 * 3600  # `teardown` frees an idle slice after this long, if no job ended in order


@dataclass(frozen=True)
class WorkerTraits:
    has_chips: bool = True
    may_change_system: bool = True
    spare_bytes: int = 1 << 30  # nothing new is started on a disk with less free
    site_hook: str = ""  # Python that runs at the start of every interpreter in the job's environment


@dataclass(frozen=True)
class Route:
    """How SSH reaches a worker."""

    port: int = 22
    tunnel: Sequence[str] = tuple(IAP_TUNNEL.split())


@dataclass(frozen=True)
class Cloud:
    project: str
    tokens: Tokens
    endpoints: Mapping[str, str] = field(default_factory=GOOGLE_ENDPOINTS.copy)
    use_proxy: bool = True
    route: Route = Route()
    ssh_user: str = "tpustack"
    timing: Timing = Timing()
    workers: WorkerTraits = WorkerTraits()
    storage_root: str = "gs://"
    registry_host: str = "{region}-docker.pkg.dev"
    container_engines: Sequence[str] = ("docker", "podman")
    gcp_plugin_version: str | None = None

    def bucket_url(self, bucket: str) -> str:
        return self.storage_root + bucket

    def repository_url(self, region: str, repository: str) -> str:
        # A domain-scoped project, example.com:name, is two folders in an image's path.
        return f"{self.registry_host.format(region=region)}/{self.project.replace(':', '/')}/{repository}"


# (target, project, impersonated account) -> Cloud. The entry points supply it.
Connect = Callable[[str, str, str | None], Cloud]
