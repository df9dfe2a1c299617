"""Reads the logs and artifacts that workers shipped to the bucket."""

import re
from collections.abc import Iterator
from pathlib import Path

from tpustack.core.errors import TpustackError
from tpustack.core.files import replacing
from tpustack.store.records import Records


def log_objects(records: Records, job: str, number: int) -> dict[int, list[tuple[int, str]]]:
    """Return each worker's log objects in order, with the offset at which each starts."""
    prefix = records.layout.attempt(job, number)
    found: dict[int, list[tuple[int, str]]] = {}
    for name in records.bucket.names(f"{prefix}/worker-"):
        if match := re.fullmatch(r"/worker-(\d+)/log\.(\d+)", name.removeprefix(prefix)):
            found.setdefault(int(match[1]), []).append((int(match[2]), name))
    return {worker: sorted(objects) for worker, objects in sorted(found.items())}


def download_artifacts(
    records: Records, job: str, number: int, workers: list[int] | None, destination: Path
) -> list[int]:
    """Copy an attempt's artifacts into DESTINATION/worker-N. Returns the workers that had any."""
    prefix, found = records.layout.attempt(job, number), set()
    for name in records.bucket.names(f"{prefix}/worker-"):
        match = re.fullmatch(r"/worker-(\d+)/artifacts/+(.*[^/])", name.removeprefix(prefix), re.DOTALL)
        if match and ".." not in match[2].split("/") and (workers is None or int(match[1]) in workers):
            path = Path(f"{destination}/worker-{match[1]}/{match[2]}")
            try:
                with replacing(path) as file:
                    if not records.bucket.download(name, file):
                        raise TpustackError(f"{records.url(name)} was deleted while it was being fetched.")
            except OSError as error:
                raise TpustackError(f"{path} could not be fetched: {error.strerror or error}.") from None
            found.add(int(match[1]))
    return sorted(found)


def chunks(records: Records, objects: list[tuple[int, str]]) -> Iterator[tuple[int, bytes]]:
    for offset, name in objects:
        yield offset, records.bucket.read(name) or b""


def tail(records: Records, job: str, number: int, worker: int, size: int) -> str:
    objects = log_objects(records, job, number).get(worker, [])
    return b"".join(data for _, data in chunks(records, objects[-2:]))[-size:].decode(errors="replace")


def agent_logs(records: Records, node_id: str, workers: list[int] | None) -> dict[int, str]:
    """Return the log of each agent of the slice that had this first node."""
    found = {}
    for name in records.bucket.names(records.layout.agent_logs(node_id)):
        match = re.search(r"/worker-(\d+)\.log$", name)
        if match and (workers is None or int(match[1]) in workers):
            found[int(match[1])] = (records.bucket.read(name) or b"").decode(errors="replace")
    return found
