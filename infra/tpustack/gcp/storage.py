"""As much of the Cloud Storage JSON API as the records, snapshots and logs need."""

import io
from collections.abc import Iterator
from typing import IO
from urllib.parse import quote

from tpustack.core.progress import Progress
from tpustack.gcp.context import Cloud
from tpustack.gcp.errors import ApiError, Kind
from tpustack.gcp.http import Service


class Bucket:
    def __init__(self, cloud: Cloud, name: str, progress: Progress | None = None) -> None:
        self.name = name
        self._service = Service(cloud, "storage", progress)
        self._objects = f"storage/v1/b/{name}/o"

    def location(self) -> str | None:
        """Where the bucket is, or None unless it exists in this project. Names are global, so a GET would not do."""
        buckets = self._service.pages("storage/v1/b", "items", project=self._service.cloud.project, prefix=self.name)
        return next((bucket["location"].lower() for bucket in buckets if bucket["name"] == self.name), None)

    def read(self, name: str) -> bytes | None:
        content = io.BytesIO()
        return content.getvalue() if self.download(name, content) else None

    def download(self, name: str, file: IO[bytes]) -> bool:
        try:
            with self._service.send("GET", self._path(name), {"alt": "media"}, stream=True) as response:
                file.writelines(response.iter_content(1 << 20))
        except ApiError as error:
            if error.kind is Kind.NOT_FOUND:
                return False
            raise
        return True

    def write(self, name: str, content: bytes | IO[bytes]) -> None:
        file = io.BytesIO(content) if isinstance(content, bytes) else content
        self._service.send("POST", f"upload/{self._objects}", {"uploadType": "media", "name": name}, upload=file)

    def delete(self, name: str) -> None:
        try:
            self._service.call("DELETE", self._path(name))
        except ApiError as error:
            if error.kind is not Kind.NOT_FOUND:
                raise

    def names(self, prefix: str) -> Iterator[str]:
        return (item["name"] for item in self._service.pages(self._objects, "items", prefix=prefix))

    def _path(self, name: str) -> str:
        return f"{self._objects}/{quote(name, safe='')}"
