"""What every hook needs for one job on one pod."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tpustack.agent.wire import Json
from tpustack.code.tree import Tree
from tpustack.environment.frameworks import framework
from tpustack.environment.job import JobSpec
from tpustack.gcp.context import Cloud
from tpustack.hooks.pod import Pod
from tpustack.hooks.snapshots import Snapshots
from tpustack.hooks.worker import Worker
from tpustack.store.records import Records

_MEGASCALE_PORT = 8081


@dataclass
class JobContext:
    pod: Pod
    cloud: Cloud
    records: Records | None
    job: JobSpec
    tree: Tree
    secrets: dict[str, str] = field(repr=False)
    repository: str | None = None
    image: str | None = None  # by digest, when it has just been built
    # Each worker's answer to `jobs.inspect`, kept up to date by the hooks that change it.
    seen: dict[int, Any] = field(default_factory=dict)

    @cached_property
    def snapshots(self) -> Snapshots | None:
        return Snapshots(self.records) if self.records else None

    def inspect(self) -> None:
        self.seen = self.pod.inspect()

    def site(self) -> Json | None:
        info = self.pod.info
        return self.records.site(info.zone, info.request, info.nodes[0]) if self.records else None

    def way_arguments(self, sync: Json | None) -> Json:
        """For the agent's `jobs.make_way`."""
        traits = self.cloud.workers
        return {"may_change_system": traits.may_change_system, "spare": traits.spare_bytes, "sync": sync}

    def environment(self, worker: Worker, extra: Mapping[str, str], image: str | None) -> Json:
        """For the agent's `environment` module. The user's variables win over defaults, but not over ours."""
        info, job = self.pod.info, self.job
        defaults = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", **framework(job.framework).variables}
        if len(info.nodes) > 1:
            defaults |= {
                "MEGASCALE_COORDINATOR_ADDRESS": info.workers[0].internal,
                "MEGASCALE_NUM_SLICES": str(len(info.nodes)),
                "MEGASCALE_SLICE_ID": str(worker.info.slice),
                "MEGASCALE_PORT": str(_MEGASCALE_PORT),
            }
        ours = {
            "TPUSTACK_WORKER": str(worker.index),
            "TPUSTACK_WORKERS": str(len(info.workers)),
            "TPUSTACK_SLICE": str(worker.info.slice),
            "TPUSTACK_SLICES": str(len(info.nodes)),
        }
        return {
            "variables": defaults | job.variables | ours | dict(extra),
            "unset": job.unset,
            "secrets": self.secrets,
            "has_source": job.source is not None,
            "container": {"image": image, "mounts": job.container.mounts} if image and job.container else None,
        }
