"""Reads the logs and artifacts that workers shipped to the bucket."""

import re
from collections.abc import Iterator
from pathlib import Path

from tpustack.core.errors import TpustackError
from tpustack.store.records import JobRecord, Records


def log_objects(records: Records, job: str, attempt: int) -> dict[int, list[tuple[int, str]]]:
    """For each worker, its log's objects in order, with the offset at which each starts."""
    prefix = records.attempt_prefix(job, attempt)
    found: dict[int, list[tuple[int, str]]] = {}
    for name in records.bucket.names(f"{prefix}/worker-"):
        if match := re.fullmatch(r"/worker-(\d+)/log\.(\d+)", name.removeprefix(prefix)):
            found.setdefault(int(match[1]), []).append((int(match[2]), name))
    return {worker: sorted(objects) for worker, objects in sorted(found.items())}


def download_artifacts(
    records: Records, job: str, attempt: int, workers: list[int] | None, destination: Path
) -> list[int]:
    """Into DESTINATION/worker-N. Returns the workers that had any."""
    prefix, found = records.attempt_prefix(job, attempt), set()
    for name in records.bucket.names(f"{prefix}/worker-"):
        match = re.fullmatch(r"/worker-(\d+)/artifacts/+(.*[^/])", name.removeprefix(prefix), re.DOTALL)
        if match and ".." not in match[2].split("/") and (workers is None or int(match[1]) in workers):
            path = Path(f"{destination}/worker-{match[1]}/{match[2]}")
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    records.bucket.download(name, file)
            except OSError as error:
                raise TpustackError(f"{path} could not be fetched: {error.strerror or error}.") from None
            found.add(int(match[1]))
    return sorted(found)


def chunks(records: Records, objects: list[tuple[int, str]]) -> Iterator[tuple[int, bytes]]:
    for offset, name in objects:
        yield offset, records.bucket.read(name) or b""


def tail(records: Records, job: JobRecord, worker: int, size: int) -> str:
    objects = log_objects(records, job.name, job.attempt).get(worker, [])
    return b"".join(data for _, data in chunks(records, objects[-2:]))[-size:].decode(errors="replace")
