"""The few calls that a worker makes to Google, as its own service account."""

from __future__ import annotations

import json
import os
import time
from http.client import HTTPException
from typing import IO, Iterator
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import HTTPHandler, OpenerDirector, Request, urlopen

from .wire import Json


def metadata(key: str) -> str:
    host = os.environ.get("GCE_METADATA_HOST", "metadata.google.internal")
    direct = OpenerDirector()  # no proxy, and no costly TLS set-up
    direct.add_handler(HTTPHandler())
    request = Request(f"http://{host}/computeMetadata/v1/{key}", headers={"Metadata-Flavor": "Google"})
    with direct.open(request, timeout=5) as response:
        if response.status != 200:
            raise OSError(f"the metadata server answered {response.status} for {key}")
        return str(response.read().decode())


def fresh_token() -> tuple[str, float]:
    reply = json.loads(metadata("instance/service-accounts/default/token"))
    return reply["access_token"], time.monotonic() + reply["expires_in"] - 60


def _first_bytes(file: IO[bytes], size: int) -> Iterator[bytes]:
    """Exactly as many as were announced, though the job may still be writing the file."""
    file.seek(0)
    while size:
        chunk = file.read(min(size, 1 << 20))
        if not chunk:
            raise OSError("the file shrank while it was being sent")
        size -= len(chunk)
        yield chunk


class Google:
    """`site` names the endpoints, the bucket, and this owner's prefix in it."""

    def __init__(self, site: Json, patience: float = 30) -> None:
        self.site = site
        self._patience = patience
        self._token = ("", 0.0)

    def call(
        self, method: str, url: str, body: bytes | IO[bytes] | None = None, sink: IO[bytes] | None = None
    ) -> bytes:
        deadline, pause = time.monotonic() + self._patience, 0.1
        while True:
            try:
                return self._once(method, url, body, sink)
            except (OSError, HTTPException) as error:
                passing = not isinstance(error, HTTPError) or error.code in (401, 408, 429) or error.code >= 500
                if not passing or time.monotonic() > deadline:
                    raise error if isinstance(error, OSError) else OSError(repr(error)) from None
            self._token = ("", 0.0)
            time.sleep(pause)
            pause = min(pause * 2, 10)

    def _once(self, method: str, url: str, body: bytes | IO[bytes] | None, sink: IO[bytes] | None) -> bytes:
        if time.monotonic() >= self._token[1]:
            self._token = fresh_token()
        headers = {"Authorization": f"Bearer {self._token[0]}", "Content-Type": "application/octet-stream"}
        data: bytes | Iterator[bytes] | None
        if body is None or isinstance(body, bytes):
            data = body
        else:
            size = body.seek(0, os.SEEK_END)
            headers["Content-Length"], data = str(size), _first_bytes(body, size)
        with urlopen(Request(url, data, headers, method=method), timeout=60) as response:
            if sink is None:
                return bytes(response.read())
            sink.seek(0)
            sink.writelines(iter(lambda: response.read(1 << 20), b""))
            return b""

    def _object_url(self, name: str) -> str:
        return f"{self.site['storage']}/storage/v1/b/{self.site['bucket']}/o/{quote(name, safe='')}?alt=media"

    def download(self, name: str, sink: IO[bytes]) -> None:
        self.call("GET", self._object_url(name), sink=sink)

    def upload(self, name: str, body: bytes | IO[bytes]) -> None:
        query = f"uploadType=media&name={quote(name, safe='', errors='replace')}"
        self.call("POST", f"{self.site['storage']}/upload/storage/v1/b/{self.site['bucket']}/o?{query}", body)

    def read(self, record: str) -> Json:
        try:
            return dict(json.loads(self.call("GET", self._object_url(f"{self.site['prefix']}/{record}.json"))))
        except HTTPError as error:
            if error.code == 404:
                return {}
            raise

    def write(self, record: str, content: Json) -> None:
        self.upload(f"{self.site['prefix']}/{record}.json", json.dumps(content).encode())

    def tpu(self, method: str, path: str) -> Json:
        return dict(json.loads(self.call(method, f"{self.site['tpu']}/v2alpha1/{path}")))
