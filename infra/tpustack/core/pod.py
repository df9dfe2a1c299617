"""Where a slice's workers are and how to recognise them. It is stored in Pulumi's state and in the cache."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, Dict, List, Optional

from tpustack.core.codec import decode


@dataclass(frozen=True)
class WorkerInfo:
    index: int
    slice: int
    internal: str
    external: Optional[str]
    vm: str
    host_keys: Dict[str, str]


@dataclass(frozen=True)
class PodInfo:
    project: str
    zone: str
    accelerator: str
    nodes: List[str]
    node_ids: List[str]
    request: Optional[str]
    access: str
    user: str
    has_startup_script: bool
    workers: List[WorkerInfo]

    def address(self, worker: WorkerInfo) -> str:
        return worker.external if self.access == "external" and worker.external else worker.internal

    def has_workers(self, node_ids: list[str], addresses: list[tuple[str, str | None]]) -> bool:
        """Whether these are its nodes and addresses. Addresses change when a node is stopped and started."""
        return (self.node_ids, [(worker.internal, worker.external) for worker in self.workers]) == (node_ids, addresses)

    def dump(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def load(data: object) -> PodInfo:
        return decode(PodInfo, data)
