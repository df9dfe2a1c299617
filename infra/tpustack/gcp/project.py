"""Read-only questions about a project: which APIs are on, and what the caller may do."""

from tpustack.core.progress import Progress
from tpustack.gcp.context import Cloud
from tpustack.gcp.http import Service


class ProjectApi:
    def __init__(self, cloud: Cloud, progress: Progress | None = None) -> None:
        self._project = cloud.project
        self._usage = Service(cloud, "serviceusage", progress)
        self._manager = Service(cloud, "cloudresourcemanager", progress)

    def is_enabled(self, service: str) -> bool:
        reply = self._usage.call("GET", f"v1/projects/{self._project}/services/{service}.googleapis.com")
        return reply.get("state") == "ENABLED"

    def held(self, project: str, permissions: list[str]) -> set[str]:
        """Those that the caller has on the whole project. Grants on single resources do not show."""
        reply = self._manager.call("POST", f"v1/projects/{project}:testIamPermissions", {"permissions": permissions})
        return set(reply.get("permissions", []))
