"""Copies files to and from workers as tar streams."""

import io
import os
import shutil
import tarfile
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path

from tpustack.agent.wire import Json
from tpustack.core.errors import TpustackError
from tpustack.hooks.pod import Pod, WorkersError
from tpustack.hooks.worker import Worker
from tpustack.store.records import Records

Meter = Callable[[int, int | None], None]  # bytes moved so far, and the total if it is known
_DIRECT_BYTES = 20 * 10**6


class _MeteredFile(io.FileIO):
    def __init__(self, path: Path, moved: Callable[[int], None]) -> None:
        super().__init__(path)
        self._moved = moved

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        self._moved(self.tell())
        return data


def push(pod: Pod, workers: list[Worker], source: Path, folder: str, records: Records | None, meter: Meter) -> None:
    """Put `source` inside `folder` on each worker."""
    with tempfile.TemporaryDirectory() as scratch:
        pack = Path(scratch, "pack")
        _pack(source, pack)
        size = pack.stat().st_size
        args, total = {"folder": folder, "size": size}, size * len(workers)
        if not (records and len(workers) > 1 and total > _DIRECT_BYTES):
            _deliver(pod, workers, args, pack, lambda: meter(sum(worker.sent for worker in workers), total))
            return
        name = f"{records.prefix}/transfers/{uuid.uuid4().hex}.tar.gz"
        site = records.site(pod.info.zone, pod.info.request, pod.info.nodes[0])
        with _MeteredFile(pack, lambda done: meter(done, size)) as file:
            records.bucket.write(name, file)
        try:
            _deliver(pod, workers, args | {"site": site, "name": name}, None, lambda: None)
        finally:
            records.bucket.delete(name)


def _pack(source: Path, pack: Path) -> None:
    try:
        with tarfile.open(pack, "w:gz", compresslevel=1) as tar:
            tar.add(source.resolve(), os.path.basename(os.path.abspath(source)))
    except OSError as error:
        raise TpustackError(f"{error.filename or source} cannot be packed: {error.strerror}.") from None


def _deliver(pod: Pod, workers: list[Worker], args: Json, payload: Path | None, tick: Callable[[], None]) -> None:
    outcomes = pod.attempt("", lambda worker: worker.call("files.receive", args, payload), workers, tick=tick)
    if outcomes.errors:
        pod.check_alive(now=True)
        raise WorkersError("pushing", outcomes.errors)


def fetch(pod: Pod, workers: list[Worker], path: str | None, destination: Path, meter: Meter) -> list[int]:
    """Copy `path`, or else the job's artifacts, into DESTINATION/worker-N. Returns the workers that had anything."""
    received = dict.fromkeys((worker.index for worker in workers), 0)

    def copy(worker: Worker) -> bool:
        with tempfile.TemporaryFile() as file:

            def restart() -> dict[str, str | None]:
                file.seek(0)
                file.truncate()
                return {"path": path}

            def keep(_: Json, data: bytes) -> None:
                file.write(data)
                received[worker.index] = file.tell()

            found = worker.call("files.send", restart, listener=keep)
            if found:
                file.seek(0)
                _extract(tarfile.open(fileobj=file), destination / f"worker-{worker.index}")  # noqa: SIM115
        return bool(found)

    outcomes = pod.attempt("", copy, workers, tick=lambda: meter(sum(received.values()), None))
    if outcomes.errors:
        pod.check_alive(now=True)
        raise WorkersError("fetching", outcomes.errors)
    return sorted(index for index, found in outcomes.results.items() if found)


def _extract(tar: tarfile.TarFile, folder: Path) -> None:
    """Files and folders only, as the agent follows links. Not `extractall`: Python before 3.11.4 has no safe one."""
    try:
        with tar:
            for member in tar:
                if ".." in member.name.split("/"):
                    raise tarfile.TarError(f"{member.name} is outside it")
                path = folder / member.name.lstrip("/")
                (path if member.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
                if (member.isfile() or member.islnk()) and (content := tar.extractfile(member)):
                    path.unlink(missing_ok=True)
                    with path.open("wb") as file:
                        shutil.copyfileobj(content, file)
                    path.chmod(member.mode & 0o755 | 0o600)
                    os.utime(path, (member.mtime, member.mtime))
    except (tarfile.TarError, OSError) as error:
        raise TpustackError(f"could not be unpacked into {folder}: {error}") from None
