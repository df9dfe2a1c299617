"""From a stack's name to its workers, through the cache, which is refilled once if it has gone stale."""

from dataclasses import replace
from typing import TYPE_CHECKING

from tpustack import targets
from tpustack.cli.output import terminal
from tpustack.core.errors import SliceLostError, TpustackError
from tpustack.core.pod import PodInfo
from tpustack.gcp.context import Cloud
from tpustack.hooks.pod import Pod, WorkersError
from tpustack.hooks.worker import Worker
from tpustack.project.deployment import Deployment, cache_deployment, cached_deployment, export_deployment
from tpustack.project.workspace import Workspace, way_up

if TYPE_CHECKING:
    from tpustack.gcp.tpu import TpuApi
    from tpustack.store.records import Records


class NotUpError(SliceLostError):
    pass


class Session:
    def __init__(self, workspace: Workspace, cached: bool = True) -> None:
        self.workspace = workspace
        remembered = cached_deployment(workspace) if cached else None
        self._fresh = not remembered
        self.deployment = remembered or self._export()

    def _export(self) -> Deployment:
        deployment = export_deployment(self.workspace)
        if not deployment:
            raise NotUpError(f"Stack {self.workspace.name} is not up. Run `{way_up(self.workspace.stack)}`.")
        return deployment

    @property
    def cloud(self) -> Cloud:
        return targets.connect(self.deployment.target, self.deployment.project, self.deployment.impersonate)

    def api(self) -> "TpuApi":
        from tpustack.gcp.tpu import TpuApi

        return TpuApi(self.cloud, terminal)

    def records(self) -> "Records | None":
        from tpustack.store.records import Records

        known = self.deployment
        return Records(self.cloud, known.bucket, known.stack, known.owner, terminal) if known.bucket else None

    def info(self) -> PodInfo:
        if not self.deployment.pod:
            self._refuse_if_released()
            fix = f"See `tpustack status`, or run `{way_up(self.workspace.stack)}`"
            raise NotUpError(f"Stack {self.workspace.name} has no ready slice. {fix}.")
        return PodInfo.load(self.deployment.pod)

    def reach(self, selection: str | None = None) -> tuple[Pod, list[Worker], dict[int, TpustackError]]:
        """The pod, the selected workers, and the errors of those among them that cannot be reached."""
        pod, chosen, errors = self._connect(selection)
        if errors and self._refill():
            pod.close()
            pod, chosen, errors = self._connect(selection)
        if self._fresh:
            cache_deployment(self.workspace, self.deployment)
        return pod, chosen, errors

    def pod(self, selection: str | None = None) -> tuple[Pod, list[Worker]]:
        """As `reach`, for work that needs every selected worker and outlasts a cut link."""
        pod, chosen, errors = self.reach(selection)
        if errors:
            raise WorkersError("connecting", errors)
        self.keep_watch(pod)
        return pod, chosen

    def keep_watch(self, pod: Pod) -> None:
        pod.be_patient(pod.timing.ssh)
        pod.require_alive = self._require_alive

    def _require_alive(self) -> None:
        from tpustack.capacity.health import require_alive

        try:
            require_alive(self.api(), self.info())
        except SliceLostError:
            self._refuse_if_released()
            raise

    def _refuse_if_released(self) -> None:
        records = self.records()
        if release := records and records.release():
            raise SliceLostError(release.describe())

    def _connect(self, selection: str | None) -> tuple[Pod, list[Worker], dict[int, TpustackError]]:
        from tpustack.cli.options import parse_workers

        info = self.info()
        try:
            indexes = parse_workers(selection, len(info.workers))
        except TpustackError:
            if self._fresh or not self._refill():  # the slice may have grown
                raise
            return self._connect(selection)
        pod = Pod(info, self.deployment.private_key, self.cloud.route, self.cloud.timing, terminal)
        chosen = [pod.workers[index] for index in indexes]
        return pod, chosen, pod.attempt("connecting", Worker.connect, chosen).errors

    def _refill(self) -> bool:
        """Whether there is anything new to try."""
        from tpustack.capacity import access, health

        before = self.deployment
        self.deployment = before if self._fresh else self._export()
        self._fresh = True
        self._require_alive()
        api, info = self.api(), self.info()
        seen = health.examine_pod(api, info)
        if seen.phase == "ready":  # addresses change when a node is stopped and started
            pod = access.describe_pod(api, seen, info.access, info.user, info.accelerator)
            self.deployment = replace(self.deployment, pod=pod.dump())
        return (before.private_key, PodInfo.load(before.pod)) != (self.deployment.private_key, self.info())
