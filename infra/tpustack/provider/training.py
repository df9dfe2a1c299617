"""What Setup and Job share: their inputs, and the way from those to the workers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tpustack.code import frozen
from tpustack.core.pod import PodInfo
from tpustack.environment.job import JobSpec, secret_values
from tpustack.provider.lifecycle import Lifecycle, Place, Properties

if TYPE_CHECKING:
    from tpustack.hooks.context import JobContext
    from tpustack.hooks.pod import Pod


class TrainingInputs(Place):
    pod: Properties = {}  # empty once the slice has released itself
    private_key: str
    job: JobSpec | None = None
    code: str | None = None
    secrets: dict[str, str] = {}
    repository: str | None = None
    image: str | None = None

    @property
    def nodes(self) -> list[str]:
        return list(self.pod.get("node_ids", []))


class OnWorkers(Lifecycle):
    @contextmanager
    def connected(self, new: TrainingInputs) -> Iterator["Pod"]:
        from tpustack.provider.pods import watched_pod

        with watched_pod(self.cloud(new), PodInfo.load(new.pod), new.private_key, self.progress) as pod:
            pod.connect()
            yield pod

    def context(self, new: TrainingInputs, pod: "Pod") -> "JobContext":
        from tpustack.hooks.context import JobContext

        assert new.job and new.code
        tree, secrets = frozen.thaw(self.root / new.code), secret_values(new.job.secrets, new.secrets)
        context = JobContext(pod, self.cloud(new), self.records(new), new.job, tree, secrets, new.repository, new.image)
        context.inspect()
        return context
