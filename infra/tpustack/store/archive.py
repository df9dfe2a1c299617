"""Reads the logs, artifacts and output that workers put in the bucket."""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

from tpustack.core.codec import DamagedRecordError
from tpustack.core.errors import TpustackError
from tpustack.core.files import path_inside, receiving
from tpustack.store.artifacts import INDEX, ArtifactIndex, artifact_name, object_name
from tpustack.store.records import Records

_DOWNLOADERS = 8
_MISSING_NAMED = 5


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
    prefix = records.layout.attempt(job, number)
    stored: dict[int, set[str]] = {}
    for name in records.bucket.names(f"{prefix}/worker-"):
        match = re.fullmatch(r"/worker-(\d+)/(artifacts.+)", name.removeprefix(prefix), re.DOTALL)
        if match and (workers is None or int(match[1]) in workers):
            stored.setdefault(int(match[1]), set()).add(match[2])
    return [
        worker
        for worker, objects in sorted(stored.items())
        if _download_folder(records, f"{prefix}/worker-{worker}", objects, destination / f"worker-{worker}")
    ]


def _read_index(records: Records, name: str) -> ArtifactIndex | None:
    try:
        return records.read(name, ArtifactIndex)
    except DamagedRecordError:
        records.progress.warn(f"{records.url(name)} is damaged, so files come without their modes and times.")
        return None


def _download_folder(records: Records, prefix: str, objects: set[str], folder: Path) -> bool:
    """Copy one worker's artifacts. An attempt that was cut short has no index, and then every object counts."""
    index = _read_index(records, f"{prefix}/{INDEX}") if INDEX in objects else None
    if index:
        wanted = {name: object_name(name) for name in index.files}
    else:
        wanted, index = {name: each for each in objects if (name := artifact_name(each))}, ArtifactIndex()
    missing = [f"{name} (it never reached the bucket)" for name, each in wanted.items() if each not in objects]
    more = [f"and {len(missing) - _MISSING_NAMED} more"] if missing[_MISSING_NAMED:] else []
    if left_out := [*index.skipped, *missing[:_MISSING_NAMED], *more]:
        records.progress.warn(f"Left out of {folder}: {', '.join(left_out)}.")

    arrived = {name: f"{prefix}/{each}" for name, each in wanted.items() if each in objects}
    _download_files(records, arrived, folder, index)
    return bool(wanted or index.folders)


def download_output(records: Records, job: str, pattern: str, folder: Path) -> int:
    """Copy the files of a job's output that match the pattern, or are in a folder that does. Returns how many.

    The pattern has no `.` part and no slash at either end. An empty one matches all.
    """
    prefix, chosen = f"{records.layout.output(job)}/", pattern or "*"
    names = [name.removeprefix(prefix) for name in records.bucket.names(prefix) if not name.endswith("/")]
    wanted = {name: prefix + name for name in names if fnmatchcase(name, chosen) or fnmatchcase(name, f"{chosen}/*")}
    _download_files(records, wanted, folder, ArtifactIndex())
    return len(wanted)


def _download_files(records: Records, objects: dict[str, str], folder: Path, index: ArtifactIndex) -> None:
    """`objects` has the object for each file's name. The index adds empty folders, modes and times."""

    def download(name: str) -> None:
        with receiving(folder, name, index.files.get(name)) as file:
            if not records.bucket.download(objects[name], file):
                raise TpustackError(f"{records.url(objects[name])} was deleted while it was being fetched.")

    pool = ThreadPoolExecutor(_DOWNLOADERS)
    try:
        for name in index.folders:
            path_inside(folder, name).mkdir(parents=True, exist_ok=True)
        for done, _ in enumerate(pool.map(download, objects), 1):
            records.progress.status(f"fetching: {done:,} of {len(objects):,} files")
    except OSError as error:
        raise TpustackError(f"{error.filename or folder} could not be fetched: {error.strerror or error}.") from None
    finally:
        pool.shutdown(cancel_futures=True)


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


def tpu_logs(records: Records, job: str, number: int) -> dict[int, str]:
    """Return the end of libtpu's log on each worker, which is kept for an attempt that failed."""
    prefix, found = records.layout.attempt(job, number), {}
    for name in records.bucket.names(f"{prefix}/worker-"):
        if match := re.fullmatch(r"/worker-(\d+)/libtpu\.log", name.removeprefix(prefix)):
            found[int(match[1])] = (records.bucket.read(name) or b"").decode(errors="replace")
    return found
