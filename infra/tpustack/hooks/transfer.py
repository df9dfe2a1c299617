"""Copies files to and from workers as tar streams."""

import tarfile
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path

from tpustack.cloud.records import Records
from tpustack.errors import TpustackError
from tpustack.hooks.pod import Pod, WorkersError
from tpustack.hooks.worker import Worker

Meter = Callable[[int, int | None], None]  # bytes just moved, and the total if it is known
_DIRECT_BYTES = 20 * 10**6


def push(pod: Pod, workers: list[Worker], source: Path, folder: str, records: Records | None, meter: Meter) -> None:
    """Put `source` inside `folder` on each worker."""
    with tempfile.NamedTemporaryFile() as file:
        with tarfile.open(fileobj=file, mode="w:gz", compresslevel=1) as tar:
            tar.add(source.resolve(), source.absolute().name or source.resolve().name)
        file.flush()
        size = file.tell()
        args = {"folder": folder, "size": size}
        if not (records and len(workers) > 1 and size * len(workers) > _DIRECT_BYTES):
            total = size * len(workers)
            pod.each(
                "pushing",
                lambda w: w.call("files.receive", args, Path(file.name), lambda m, _: meter(m["count"], total)),
                workers,
            )
            return
        name = f"{records.prefix}/transfers/{uuid.uuid4().hex}.tar.gz"
        stored = args | {"site": records.site(pod.info.zone, pod.info.request, pod.info.nodes[0]), "name": name}
        total = size * (len(workers) + 1)
        records.bucket.write(name, file)
        meter(size, total)
        try:
            pod.each(
                "pushing",
                lambda w: w.call("files.receive", stored, None, lambda m, _: meter(m["count"], total)),
                workers,
            )
        finally:
            records.bucket.delete(name)


def fetch(pod: Pod, workers: list[Worker], path: str | None, destination: Path, meter: Meter) -> list[int]:
    """Copy `path`, or else the job's artifacts, into DESTINATION/worker-N. Returns the workers that had anything."""

    def copy(worker: Worker) -> bool:
        with tempfile.TemporaryFile() as file:

            def restart() -> dict[str, str | None]:
                file.seek(0)
                file.truncate()
                return {"path": path}

            found = worker.call("files.send", restart, listener=lambda _, data: meter(file.write(data), None))
            if found:
                file.seek(0)
                _extract(tarfile.open(fileobj=file), destination / f"worker-{worker.index}")  # noqa: SIM115
        return bool(found)

    outcomes = pod.attempt("", copy, workers)
    if outcomes.errors:
        raise WorkersError("fetching", outcomes.errors)
    return sorted(index for index, found in outcomes.results.items() if found)


def _extract(tar: tarfile.TarFile, folder: Path) -> None:
    try:
        with tar:
            tar.extractall(folder, filter="data")
    except (tarfile.TarError, OSError) as error:
        raise TpustackError(f"could not be unpacked into {folder}: {error}") from None
