"""A worker's metadata server, and the tokens of the worker's service account."""

from __future__ import annotations

import json
import os
import threading
import time
from contextlib import closing
from http.client import HTTPConnection, HTTPException


def read_metadata(key: str) -> str:
    """Return one value. Every failure is an OSError."""
    host, slash, prefix = os.environ.get("GCE_METADATA_HOST", "metadata.google.internal").partition("/")
    try:
        with closing(HTTPConnection(host, timeout=5)) as connection:
            connection.request(
                "GET", f"{slash}{prefix}/computeMetadata/v1/{key}", headers={"Metadata-Flavor": "Google"}
            )
            reply = connection.getresponse()
            if reply.status != 200:
                raise OSError(f"the metadata server answered {reply.status} for {key}")
            return reply.read().decode()
    except HTTPException as error:
        raise OSError(f"the metadata server's reply for {key} is broken: {error!r}") from None


class MetadataTokens:
    def __init__(self) -> None:
        self._token = ""
        self._expires = 0.0
        self._lock = threading.Lock()

    def token(self, renew: bool = False) -> str:
        with self._lock:
            if renew or time.monotonic() >= self._expires:
                reply = json.loads(read_metadata("instance/service-accounts/default/token"))
                self._token, self._expires = reply["access_token"], time.monotonic() + reply["expires_in"] - 60
            return self._token

    def headers(self, renew: bool = False) -> dict[str, str]:
        return {"authorization": f"Bearer {self.token(renew)}"}
