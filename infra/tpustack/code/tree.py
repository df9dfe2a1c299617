"""A folder of code as a manifest: what .gitignore leaves, each file named by its content."""

import gzip
import hashlib
import json
import os
import stat
import tarfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import IO

from tpustack.code.ignores import IgnoreFile
from tpustack.core.digests import digest_of
from tpustack.core.errors import ConfigError, TpustackError
from tpustack.core.files import user_cache, write_private
from tpustack.core.spec import Manifest

MAX_BYTES = 1000 * 10**6
MAX_FILES = 100_000
_NEVER_SENT = {".git", ".tpustack", ".venv", "__pycache__"}
_LINK = 0
_BATCH_BYTES = 2 << 20
_PACKERS = 4

_Ignores = list[tuple[str, int, IgnoreFile]]  # a path's prefix to add, how much of it to drop, and the patterns


@dataclass(frozen=True)
class Tree:
    folder: Path
    files: Manifest

    @cached_property
    def digest(self) -> str:
        return digest_of(self.files)

    def read(self, name: str) -> bytes:
        """Return the content that the manifest names, whatever has happened to the file since."""
        content_hash, mode, _ = self.files[name]
        with suppress(OSError):
            path = self.folder / name
            content = os.fsencode(os.readlink(path)) if mode == _LINK else path.read_bytes()
            if hashlib.sha256(content).hexdigest()[:32] == content_hash:
                return content
        raise TpustackError(f"{name} changed while it was being sent. Launch again.")

    def pack(self, names: list[str], file: IO[bytes]) -> None:
        """Write one tar archive, as a series of gzip members that are compressed on several cores."""
        batches: dict[int, list[str]] = {}
        size = 0
        for name in {self.files[name][0]: name for name in names}.values():
            batches.setdefault(size // _BATCH_BYTES, []).append(name)
            size += self.files[name][2] + tarfile.BLOCKSIZE
        waiting = iter(batches.values())
        with ThreadPoolExecutor(_PACKERS) as pool:
            while turn := list(islice(waiting, _PACKERS)):  # a few at a time, to bound memory
                file.writelines(pool.map(self._compressed, turn))
        file.write(gzip.compress(bytes(2 * tarfile.BLOCKSIZE)))
        file.flush()

    def _compressed(self, names: list[str]) -> bytes:
        parts = []
        for name in names:
            member, content = tarfile.TarInfo(self.files[name][0]), self.read(name)
            member.size = len(content)
            parts += [member.tobuf(tarfile.USTAR_FORMAT), content, bytes(-len(content) % tarfile.BLOCKSIZE)]
        return gzip.compress(b"".join(parts), 1, mtime=0)


def scan(folder: Path, remember: bool = False) -> Tree:
    """List and hash a folder. With `remember`, hashes are kept so that only changed files are read again."""
    found = dict(_limited(folder, _walk(str(folder), "", _inherited_ignores(folder))))
    cache_file = user_cache() / "hashes" / f"{digest_of(str(folder))}.json"
    known: dict[str, list[str]] = {}
    with suppress(OSError, ValueError):
        known = json.loads(cache_file.read_bytes())
    files, fresh, settled = {}, {}, time.time() - 2  # a newer file could change again within its timestamp
    for name, facts in found.items():
        stamp, is_link = f"{facts.st_ino} {facts.st_size} {facts.st_ctime_ns}", stat.S_ISLNK(facts.st_mode)
        entry = known.get(name)
        if not entry or entry[0] != stamp:
            entry = [stamp, _hash(f"{folder}/{name}", is_link)]
        if facts.st_ctime < settled:
            fresh[name] = entry
        files[name] = (entry[1], _LINK if is_link else _mode(facts.st_mode), facts.st_size)
    if remember and fresh != known:
        write_private(cache_file, json.dumps(fresh))
    return Tree(folder, files)


def _hash(path: str, is_link: bool) -> str:
    try:
        if is_link:
            return hashlib.sha256(os.fsencode(os.readlink(path))).hexdigest()[:32]
        with open(path, "rb", buffering=0) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}. Fix that, or add it to .gitignore.") from None


def _mode(mode: int) -> int:
    """Executable or not, private or not: a checkout under another umask is the same code."""
    return (0o755 if mode & 0o100 else 0o644) & (0o777 if mode & 0o044 else 0o700)


def _patterns(path: str) -> IgnoreFile | None:
    try:
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            return IgnoreFile(file.read())
    except OSError:
        return None


def _inherited_ignores(folder: Path) -> _Ignores:
    """Return the patterns of the repository around the folder, unless they would leave out the folder itself."""
    top = next((above for above in (folder, *folder.parents) if (above / ".git").exists()), folder)
    files = [(top, ".git/info/exclude")] + [
        (p, ".gitignore") for p in reversed(folder.parents) if p.is_relative_to(top)
    ]
    ignores = []
    for base, name in files:
        prefix = f"{folder.relative_to(base)}/".removeprefix("./")
        spec = _patterns(str(base / name))
        steps = (prefix[: end + 1] for end, letter in enumerate(prefix) if letter == "/")
        if spec and not any(map(spec.verdict, steps)):
            ignores.append((prefix, 0, spec))
    return ignores


def _walk(root: str, inside: str, ignores: _Ignores) -> Iterator[tuple[str, os.stat_result]]:
    try:
        entries = list(os.scandir(f"{root}/{inside}"))
    except OSError as error:
        raise ConfigError(f"{root}/{inside} cannot be read: {error.strerror}. Add it to .gitignore.") from None
    if any(entry.name == ".gitignore" for entry in entries) and (spec := _patterns(f"{root}/{inside}.gitignore")):
        ignores = [*ignores, ("", len(inside), spec)]
    for entry in entries:
        is_folder = entry.is_dir(follow_symlinks=False)
        name = f"{inside}{entry.name}/" if is_folder else inside + entry.name
        # A stack file is no part of the job: editing a label must not restart training.
        is_stack_file = entry.name.startswith("Pulumi.") and entry.name.endswith(".yaml")
        if entry.name in _NEVER_SENT or is_stack_file or _ignored(name, ignores):
            continue
        if is_folder:
            yield from _walk(root, name, ignores)
        elif entry.is_symlink() or entry.is_file():
            yield name, entry.stat(follow_symlinks=False)


def _ignored(name: str, ignores: _Ignores) -> bool:
    for prefix, drop, spec in reversed(ignores):  # the deepest file with an opinion wins
        verdict = spec.verdict(prefix + name[drop:])
        if verdict is not None:
            return verdict
    return False


def _limited(folder: Path, files: Iterator[tuple[str, os.stat_result]]) -> Iterator[tuple[str, os.stat_result]]:
    sizes: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    for count, (name, facts) in enumerate(files):
        top = "".join(name.partition("/")[:2])
        sizes[top] += facts.st_size
        counts[top] += 1
        if count >= MAX_FILES:
            break
        yield name, facts
    if sizes.total() > MAX_BYTES or counts.total() > MAX_FILES:
        ranked = (sizes if sizes.total() > MAX_BYTES else counts).most_common(3)
        largest = ", ".join(
            f"{top} ({sizes[top] / 1e6:,.0f} MB" + (f", {counts[top]:,} files)" if counts[top] > 1 else ")")
            for top, _ in ranked
        )
        raise ConfigError(
            f"{folder} is past the limit of {MAX_BYTES // 10**6:,} MB or {MAX_FILES:,} files for code. "
            f"Largest: {largest}. Add data to .gitignore, and read it from a bucket."
        )
