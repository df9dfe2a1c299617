"""Reads the logs that workers shipped to the bucket."""

import re
from collections.abc import Iterator

from tpustack.cloud.records import JobRecord, Records


def log_objects(records: Records, job: str, attempt: int) -> dict[int, list[tuple[int, str]]]:
    """For each worker, its log's objects in order, with the offset at which each starts."""
    prefix = records.attempt_prefix(job, attempt)
    found: dict[int, list[tuple[int, str]]] = {}
    for name in records.bucket.names(f"{prefix}/worker-"):
        if match := re.fullmatch(r"/worker-(\d+)/log\.(\d+)", name.removeprefix(prefix)):
            found.setdefault(int(match[1]), []).append((int(match[2]), name))
    return {worker: sorted(objects) for worker, objects in sorted(found.items())}


def chunks(records: Records, objects: list[tuple[int, str]]) -> Iterator[tuple[int, bytes]]:
    for offset, name in objects:
        yield offset, records.bucket.read(name) or b""


def tail(records: Records, job: JobRecord, worker: int, size: int) -> str:
    objects = log_objects(records, job.name, job.attempt).get(worker, [])
    return b"".join(data for _, data in chunks(records, objects[-2:]))[-size:].decode(errors="replace")
