"""Reads a slice from the API and says whether it is coming, ready or dead."""

from dataclasses import dataclass, field
from typing import Literal

from tpustack.config.names import OWNER_LABEL
from tpustack.core.errors import SliceLostError
from tpustack.core.pod import PodInfo
from tpustack.gcp.tpu import Node, Request, TpuApi

QUEUED = ("CREATING", "ACCEPTED", "WAITING_FOR_RESOURCES")
# A node in one of these may yet be READY. Any other state, even one that we do not know, is a loss.
_MENDING = ("CREATING", "STARTING", "RESTARTING", "REPAIRING", "REIMAGING", "UNHIDING")


@dataclass(frozen=True)
class Health:
    phase: Literal["queued", "starting", "ready", "dead", "absent"]
    detail: str
    request: Request | None = None
    nodes: list[Node] = field(default_factory=list)

    @property
    def lost(self) -> bool:
        return self.phase in ("dead", "absent")

    @property
    def node_ids(self) -> list[str]:
        return [node.id for node in self.nodes]


def examine(api: TpuApi, zone: str, name: str, queued: bool) -> Health:
    request = api.request(zone, name) if queued else None
    if queued and not request:
        return Health("absent", f"request {name} no longer exists")
    if request and request.state != "ACTIVE":
        detail = f"request {name} is {request.state}"
        if request.state in QUEUED:
            return Health("queued", detail, request)
        if request.state == "PROVISIONING":
            return Health("starting", detail, request)
        if failure := request.failure:
            detail += f' ("{failure.words}")'
        elif request.body.get("state", {}).get("stateInitiator") == "SERVICE":
            detail += " (Google took it back)"
        return Health("dead", detail, request)
    nodes = []
    for node_name in request.node_names if request else [name]:
        node = api.node(zone, node_name)
        if not node:
            return Health("dead" if request else "absent", f"node {node_name} no longer exists", request)
        if node.state not in ("READY", *_MENDING):
            return Health("dead", f"node {node_name} is {node.state}", request)
        nodes.append(node)
    for node in nodes:
        if node.state != "READY":
            return Health("starting", f"node {node.name} is {node.state}", request, nodes)
        if not _addressed(node):
            return Health("starting", f"node {node.name} is waiting for its addresses", request, nodes)
    return Health("ready", "request ACTIVE, " * queued + "nodes READY", request, nodes)


def _addressed(node: Node) -> bool:
    public = node.body.get("networkConfig", {}).get("enableExternalIps")
    return bool(node.endpoints) and all(
        endpoint.get("ipAddress") and (not public or endpoint.get("accessConfig", {}).get("externalIp"))
        for endpoint in node.endpoints
    )


def find_owned(api: TpuApi, owner: str, zones: list[str], node: str | None) -> Health:
    """By label, since state lags behind an update that is waiting in the queue. Pass `node` if it has no request."""
    for zone in zones:
        ours = (
            [node] if node else [found.name for found in api.requests(zone) if found.labels.get(OWNER_LABEL) == owner]
        )
        health = examine(api, zone, ours[0], not node) if ours else None
        if health and health.phase != "absent":
            return health
    return Health("absent", "nothing of this stack's exists in its zones")


def examine_pod(api: TpuApi, pod: PodInfo) -> Health:
    """As `examine`, but new nodes under the old names are not this pod."""
    health = examine(api, pod.zone, pod.request or pod.nodes[0], bool(pod.request))
    if not health.lost and health.node_ids != pod.node_ids:
        return Health("dead", "it was replaced by another", health.request)
    return health


def require_alive(api: TpuApi, pod: PodInfo) -> None:
    health = examine_pod(api, pod)
    if health.lost:
        raise SliceLostError(f"The TPU was lost: {health.detail}. `pulumi up` gets a new one and sets it up again.")
