"""Where a slice's workers are and how to recognise them. Plain data: it is stored in state and in the cache."""

from dataclasses import asdict, dataclass
from typing import Any, Self


@dataclass(frozen=True)
class WorkerInfo:
    index: int
    slice: int
    internal: str
    external: str | None
    vm: str
    host_keys: dict[str, str]


@dataclass(frozen=True)
class PodInfo:
    project: str
    zone: str
    accelerator: str
    nodes: list[str]
    node_ids: list[str]
    request: str | None
    access: str
    user: str
    has_startup_script: bool
    workers: list[WorkerInfo]

    def address(self, worker: WorkerInfo) -> str:
        return worker.external if self.access == "external" and worker.external else worker.internal

    def dump(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def load(cls, data: dict[str, Any]) -> Self:
        # The engine drops nulls and stores every number as a float.
        workers = [
            WorkerInfo(int(w["index"]), int(w["slice"]), w["internal"], w.get("external"), w["vm"], w["host_keys"])
            for w in data["workers"]
        ]
        return cls(**{name: data.get(name) for name in cls.__dataclass_fields__} | {"workers": workers})  # type: ignore[arg-type]


def worker_ranges(indexes: list[int]) -> str:
    """[0, 2, 3, 4] as `0,2-4`."""
    runs: list[list[int]] = []
    for index in sorted(indexes):
        if runs and runs[-1][-1] == index - 1:
            runs[-1][1:] = [index]
        else:
            runs.append([index])
    return ",".join("-".join(map(str, run)) for run in runs)


def name_workers(indexes: list[int]) -> str:
    return f"worker{'s' * (len(indexes) != 1)} {worker_ranges(indexes)}"
