"""JSON over HTTP with fresh tokens, paging, and retries of passing faults."""

from collections.abc import Iterator
from typing import IO, Any

import requests
import tenacity

from tpustack import __version__
from tpustack.core.progress import Progress
from tpustack.gcp.context import Cloud
from tpustack.gcp.errors import ApiError, Kind

Json = dict[str, Any]


class Service:
    """One Google API. Every call made through it must be safe to repeat."""

    def __init__(self, cloud: Cloud, name: str, progress: Progress | None = None) -> None:
        self.cloud = cloud
        self.progress = progress or Progress()
        self._name = name
        self._session = requests.Session()
        self._session.trust_env = cloud.use_proxy
        self._session.headers["User-Agent"] = f"tpustack/{__version__}"

    def call(self, method: str, path: str, body: Json | None = None, **query: Any) -> Json:
        response = self.send(method, path, query, json=body)
        reply: Json = response.json() if response.content else {}
        return reply

    def find(self, path: str) -> Json | None:
        """The resource, or None when the API says 404. No other failure means gone."""
        try:
            return self.call("GET", path)
        except ApiError as error:
            if error.kind is Kind.NOT_FOUND:
                return None
            raise

    def pages(self, path: str, key: str, **query: Any) -> Iterator[Any]:
        while True:
            page = self.call("GET", path, **query)
            if page.get("unreachable"):
                raise ApiError(Kind.PASSING, f"The list leaves out {', '.join(page['unreachable'])}.")
            yield from page.get(key, [])
            if not page.get("nextPageToken"):
                return
            query["pageToken"] = page["nextPageToken"]

    def send(
        self, method: str, path: str, query: Json, upload: IO[bytes] | None = None, **options: Any
    ) -> requests.Response:
        timing = self.cloud.timing
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: isinstance(error, ApiError) and error.kind is Kind.PASSING),
            wait=tenacity.wait_random_exponential(timing.poll / 10, timing.poll * 2),
            stop=tenacity.stop_after_delay(timing.api_retry),
            sleep=self.progress.sleep,
            before_sleep=lambda _: self.progress.status(f"the {self._name} API is not answering; trying again"),
            reraise=True,
        )
        url = f"{self.cloud.endpoints[self._name]}/{path}"
        return retrying(self._send_once, method, url, upload, {"params": query, **options})

    def _send_once(self, method: str, url: str, upload: IO[bytes] | None, options: Json) -> requests.Response:
        try:
            for renew in (False, True):
                if upload:
                    upload.seek(0)
                    options["data"] = upload
                headers = self.cloud.tokens.headers(renew)
                # `auth` keeps requests from replacing the token with an entry of ~/.netrc.
                response = self._session.request(method, url, headers=headers, timeout=60, auth=_as_is, **options)
                if response.status_code != 401:
                    break
        except OSError as error:
            raise ApiError(Kind.PASSING, f"{type(error).__name__} on the way to {url.split('/')[2]}.") from None
        if response.ok:
            return response
        raise _error_of(response)


def _as_is(request: requests.PreparedRequest) -> requests.PreparedRequest:
    return request


def _error_of(response: requests.Response) -> ApiError:
    try:
        status = dict(response.json()["error"])
    except (ValueError, KeyError, TypeError):
        status = {"message": response.text[:200].strip()}
    return ApiError.from_status(status, response.status_code)
