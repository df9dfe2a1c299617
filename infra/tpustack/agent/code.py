"""Keeps a folder equal to a manifest, touching only files that it wrote itself.

A manifest maps each path to [content hash, mode, size]; mode 0 is a symbolic link whose content is its target.
A pack is a .tar.gz whose members are named by content hash.
"""

from __future__ import annotations

import io
import json
import os
import shutil
from contextlib import suppress
from typing import IO, Iterator

from . import home
from .server import Call
from .wire import Json, RefusedError


def _stamp(path: str) -> list[int] | None:
    try:
        stat = os.lstat(path)
    except OSError:
        return None
    return [stat.st_size, stat.st_mtime_ns, stat.st_mode]


def summary() -> Json:
    """Which manifest the code folder holds, and the files that were since changed on the worker."""
    record = home.read_record(home.path("code.json"))
    folder = home.path("code") + "/"
    changed = [name for name, entry in record.get("files", {}).items() if _stamp(folder + name) != entry[3:]]
    return {"digest": record.get("digest"), "changed": changed}


def manifest(call: Call) -> Json:
    return {name: entry[:3] for name, entry in home.read_record(home.path("code.json")).get("files", {}).items()}


def update(call: Call, digest: str, spare: int, delta: Json | None = None, stored: Json | None = None) -> None:
    """Apply `delta` with the pack in the payload, or the `stored` manifest with its packs from the bucket."""
    lock = home.take_lock("code", patience=120)
    if lock is None:
        raise RefusedError("another client is sending code. Try again.")
    try:
        record_path, folder = home.path("code.json"), home.path("code")
        record = home.read_record(record_path)
        files = record.get("files", {})
        if stored:
            writes, deletes, packs = _from_bucket(stored, files)
        else:
            assert delta
            if record.get("digest") not in (delta["base"], digest, f"{delta['base']}-{digest}"):
                raise RefusedError("another client changed the code meanwhile. Try again.")
            writes, deletes, packs = delta["writes"], delta["deletes"], _from_payload(call)
        home.require_space(spare + sum(entry[2] for entry in writes.values()))
        try:
            # If this is cut short, the folder holds a mixture that only this worker's record describes.
            record["digest"] = f"{delta['base'] if delta else os.urandom(8).hex()}-{digest}"
            for name in deletes:
                _delete(folder, name)
                files.pop(name, None)
            files.update(writes)  # with no stamp, each counts as changed until it is whole
            unpack(folder, writes, packs)
            files.update({name: entry + _stamp(f"{folder}/{name}") for name, entry in writes.items()})
            record["digest"] = digest
        finally:
            home.write_record(record_path, {"digest": record["digest"], "files": files})
    finally:
        os.close(lock)


def _from_payload(call: Call) -> Iterator[IO[bytes]]:
    if call.payload_size:
        with home.spool() as file:
            file.writelines(call.payload())
            yield file


def _from_bucket(stored: Json, files: Json) -> tuple[Json, list[str], Iterator[IO[bytes]]]:
    from .google import Google

    google = Google(stored["site"])

    def fetch(names: set[str]) -> Iterator[IO[bytes]]:
        for name in sorted(names):
            with home.spool() as file:
                google.download(name, file)
                file.seek(0)
                yield file

    (wanted,) = [json.load(file) for file in fetch({stored["manifest"]})]
    changed = set(summary()["changed"])
    writes = {name: e for name, e in wanted["files"].items() if name in changed or files.get(name, [])[:3] != e}
    deletes = [name for name in files if name not in wanted["files"]]
    return writes, deletes, fetch({wanted["packs"][entry[0]] for entry in writes.values()})


def _delete(folder: str, name: str) -> None:
    with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
        os.unlink(f"{folder}/{name}")
    with suppress(OSError):  # stops at the first folder that still holds something
        while "/" in name:
            name = os.path.dirname(name)
            shutil.rmtree(f"{folder}/{name}/__pycache__", ignore_errors=True)
            os.rmdir(f"{folder}/{name}")


def unpack(folder: str, writes: Json, packs: Iterator[IO[bytes]]) -> None:
    """Write each entry of a manifest from the packs."""
    import tarfile

    os.makedirs(folder, exist_ok=True)
    by_content: dict[str, list[str]] = {}
    for name, entry in writes.items():
        if name.startswith("/") or ".." in name.split("/"):
            raise RefusedError(f"{name} is outside the code folder.")
        by_content.setdefault(entry[0], []).append(name)
    for pack in packs:
        pack.seek(0)
        with tarfile.open(fileobj=pack, mode="r:gz") as tar:
            for member in tar:
                names, content = by_content.pop(member.name, []), tar.extractfile(member)
                assert content
                if len(names) > 1:  # going back in a compressed file would read it again from its start
                    content = io.BytesIO(content.read())
                for name in names:
                    content.seek(0)
                    try:
                        _write(f"{folder}/{name}", writes[name][1], content)
                    except (IsADirectoryError, NotADirectoryError, FileExistsError):
                        raise RefusedError(
                            f"{name} cannot be written: something that tpustack did not send is in its way. "
                            "Move that with `tpustack exec`, and launch again."
                        ) from None
    if by_content:
        raise RefusedError(f"the content of {next(iter(by_content.values()))[0]} did not arrive. Launch again.")


def _write(path: str, mode: int, content: IO[bytes]) -> None:
    parent = os.path.dirname(path)
    os.makedirs(parent, exist_ok=True)
    draft = f"{parent}/.tpustack-draft"
    home.remove(draft)
    if mode:
        with open(draft, "wb") as file:
            shutil.copyfileobj(content, file, 1 << 20)
            os.fchmod(file.fileno(), mode)
    else:
        os.symlink(content.read(), draft)
    try:
        os.replace(draft, path)
    except OSError:
        os.unlink(draft)
        raise
    if path.endswith(".py"):
        # Bytecode is trusted by size and whole seconds, which a quick edit can leave the same.
        stem = os.path.basename(path)[:-2]
        with suppress(OSError):
            for cached in os.listdir(f"{parent}/__pycache__"):
                if cached.startswith(stem):
                    os.unlink(f"{parent}/__pycache__/{cached}")
