"""What `pulumi up` made, read from exported state and cached for commands that start no engine."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tpustack.core.files import digest_of, user_cache, write_private
from tpustack.project.workspace import Workspace, backend_url


@dataclass(frozen=True)
class Deployment:
    target: str
    project: str
    impersonate: str | None
    stack: str
    owner: str
    private_key: str = field(repr=False)
    bucket: str | None
    name: str | None  # of the slice's request, or of its one node
    queued: bool
    zones: list[str]
    pod: dict[str, Any]


def outputs_of(resources: list[dict[str, Any]], kind: str) -> dict[str, Any]:
    ours = (resource for resource in resources if resource["type"] == f"tpustack:index:{kind}")
    return next((dict(resource.get("outputs", {})) for resource in ours if not resource.get("delete")), {})


def export_deployment(workspace: Workspace) -> Deployment | None:
    """Never from the stack's outputs, which a failed update leaves missing or stale."""
    deployment = deployment_of(workspace.resources())
    if not deployment:
        _cache_file(workspace).unlink(missing_ok=True)
    return deployment


def deployment_of(resources: list[dict[str, Any]]) -> Deployment | None:
    claim, sweep, slice_ = (outputs_of(resources, kind) for kind in ("Claim", "Sweep", "Slice"))
    if not claim:
        return None
    key = claim["private_key"]
    return Deployment(
        target=claim["target"],
        project=claim["project"],
        impersonate=claim.get("impersonate"),
        stack=claim["stack"],
        owner=claim["owner"],
        private_key=json.loads(key["plaintext"]) if isinstance(key, dict) else key,
        bucket=(slice_ or sweep).get("bucket"),
        name=slice_.get("name"),
        queued=claim["create"] == "queued",
        zones=sweep.get("zones", []),
        pod=slice_.get("pod", {}),
    )


def _cache_file(workspace: Workspace) -> Path:
    return user_cache() / "stacks" / f"{digest_of(backend_url(), str(workspace.root), workspace.name)}.json"


def cached_deployment(workspace: Workspace) -> Deployment | None:
    with suppress(OSError, ValueError, TypeError):
        return Deployment(**json.loads(_cache_file(workspace).read_bytes()))
    return None


def cache_deployment(workspace: Workspace, deployment: Deployment) -> None:
    write_private(_cache_file(workspace), json.dumps(asdict(deployment)))
