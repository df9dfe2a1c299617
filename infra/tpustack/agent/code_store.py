"""Worker 0's copy of each job's code, as manifests and packs, from which every worker takes what it lacks."""

from __future__ import annotations

import os
import threading
import time
from typing import IO, Iterable

from tpustack.agent import home
from tpustack.agent.server import Call
from tpustack.core.codec import load_record
from tpustack.core.digests import digest_of
from tpustack.core.errors import TpustackError
from tpustack.core.protocol import AskChanges, CodeChanges, CodeName, Empty, HeldCode, SliceConfig, StoreCode, Text
from tpustack.core.spec import StoredCode
from tpustack.core.workers import WorkersError
from tpustack.store.records import Records

_MANIFESTS = home.path("store/manifests")
_PACKS = home.path("store/packs")
_MANIFESTS_KEPT = 3
_YOUNG_SECONDS = 600  # a launch that is under way may still need it
_RELAYED_BYTES = 20 * 10**6  # summed over workers; past this they download from the bucket
_GONE = "The code of this job is no longer whole in the bucket. Launch it again with `pulumi up`."


def _pack_path(name: str) -> str:
    return f"{_PACKS}/{os.path.basename(name)}"


def _manifest_path(digest: str) -> str:
    return f"{_MANIFESTS}/{os.path.basename(digest)}.json"


class CodeStore:
    def __init__(self, config: SliceConfig, records: Records | None) -> None:
        self._config = config
        self._records = records
        self._lock = threading.RLock()
        # Every worker asks the same at once, so the last few manifests and the last answer are remembered.
        self._loaded: dict[str, StoredCode] = {}
        self._answer: tuple[AskChanges, CodeChanges] | None = None
        for folder in (_MANIFESTS, _PACKS):
            os.makedirs(folder, exist_ok=True)

    def _digests(self) -> list[str]:
        """Return the digests of the manifests, the most recently used first."""
        entries = [entry for entry in os.scandir(_MANIFESTS) if entry.name.endswith(".json")]
        return [entry.name[:-5] for entry in sorted(entries, key=lambda entry: -entry.stat().st_mtime_ns)]

    def latest(self) -> str | None:
        try:
            return next(iter(self._digests()), None)
        except FileNotFoundError:  # pruned while it was being listed
            return None

    def _get(self, digest: str) -> StoredCode | None:
        with self._lock:
            code = self._loaded.pop(digest, None) or home.read_record(_manifest_path(digest), StoredCode)
            if code:
                self._remember(digest, code)
            return code

    def _remember(self, digest: str, code: StoredCode) -> None:
        self._loaded = {**dict(list(self._loaded.items())[-1:]), digest: code}

    def _touch(self, digest: str) -> bool:
        """Mark a manifest as the latest. Returns False if it is not held."""
        if not os.path.exists(_manifest_path(digest)):
            return False
        os.utime(_manifest_path(digest))
        return True

    def held(self, request: CodeName, call: Call) -> HeldCode:
        code = self._get(request.digest)
        return HeldCode(code.files if code else None)

    def put(self, request: StoreCode, call: Call) -> Empty:
        """Take code from a client whose stack has no bucket."""
        with self._lock:
            if self._touch(request.digest):
                return Empty()
            base = (self._get(request.base) if request.base else None) or StoredCode({}, {})
            deleted = set(request.deletes)
            files = {**{name: e for name, e in base.files.items() if name not in deleted}, **request.writes}
            if digest_of(files) != request.digest:
                raise TpustackError("Another client changed the code meanwhile. Try again.")
            new_pack = f"{os.urandom(16).hex()}.tar.gz"
            if call.payload:
                self._require_space(os.fstat(call.payload.fileno()).st_size)
                _copy(call.payload, _pack_path(new_pack))
            packs = {entry[0]: base.packs.get(entry[0], new_pack) for entry in files.values()}
            code = StoredCode(files, packs)
            home.write_record(_manifest_path(request.digest), code)
            self._remember(request.digest, code)
        return Empty()

    def obtain(self, digest: str) -> None:
        """Make sure that the code is held, downloading what is missing of it from the bucket."""
        with self._lock:
            if self._touch(digest):
                return
            records = self._records
            if not records:
                raise TpustackError("The code did not arrive. Launch again.")
            manifest = records.layout.manifest(digest)
            content = records.bucket.read(manifest)
            if content is None:
                raise TpustackError(_GONE)
            code = load_record(StoredCode, content, records.url(manifest))
            for name in set(code.packs.values()):
                if not os.path.exists(_pack_path(name)):
                    self._download(records, name)
            home.write_file(_manifest_path(digest), content)  # encoding it again would slow a large tree's launch
            self._remember(digest, code)

    def _require_space(self, size: int) -> None:
        try:
            home.require_space(self._config.spare_bytes + size)
        except TpustackError as error:
            raise WorkersError("storing the code", {0: error}) from None

    def _download(self, records: Records, name: str) -> None:
        self._require_space(0)
        draft = f"{_PACKS}/draft"
        try:
            with open(draft, "wb") as file:
                if not records.bucket.download(name, file):
                    raise TpustackError(_GONE)
            os.replace(draft, _pack_path(name))
        finally:
            home.remove(draft)

    def changes(self, request: AskChanges, call: Call) -> CodeChanges:
        with self._lock:
            if not self._answer or self._answer[0] != request:
                self._answer = (request, self._compare(request))
            return self._answer[1]

    def _compare(self, request: AskChanges) -> CodeChanges:
        base = self._get(request.base) if request.base else None
        wanted = self._get(request.digest)
        if not wanted:
            raise TpustackError("worker 0 no longer has this code. Launch again.")
        held, damaged = base.files if base else {}, set(request.damaged)
        writes = {name: e for name, e in wanted.files.items() if name in damaged or held.get(name) != e}
        packs = {entry[0]: wanted.packs[entry[0]] for entry in writes.values()}
        size = sum(os.path.getsize(_pack_path(name)) for name in set(packs.values()))
        in_bucket = self._records is not None and size * len(self._config.addresses) > _RELAYED_BYTES
        deletes = [name for name in held if name not in wanted.files]
        return CodeChanges(base is None, StoredCode(writes, packs), deletes, in_bucket)

    def open_pack(self, name: str) -> IO[bytes]:
        return open(_pack_path(name), "rb")

    def read_pack(self, request: Text, call: Call) -> Empty:
        with self.open_pack(request.text) as pack:
            while chunk := pack.read(1 << 19):
                call.output(pack.tell() - len(chunk), chunk)
        return Empty()

    def prune(self, needed: Iterable[str]) -> None:
        """Delete old manifests, and the packs that only they used."""
        with self._lock:
            self._answer = None
            digests, kept = self._digests(), set(needed)
            old = [
                digest
                for digest in digests[_MANIFESTS_KEPT:]
                if digest not in kept and time.time() - os.path.getmtime(_manifest_path(digest)) > _YOUNG_SECONDS
            ]
            if not old:
                return
            used: set[str] = set()
            for digest in digests:
                if digest in old:
                    self._loaded.pop(digest, None)
                    home.remove(_manifest_path(digest))
                elif code := home.read_record(_manifest_path(digest), StoredCode):
                    used.update(map(_pack_path, set(code.packs.values())))
            for entry in os.scandir(_PACKS):
                if entry.path not in used:
                    home.remove(entry.path)


def _copy(source: IO[bytes], path: str) -> None:
    source.seek(0)
    with open(path, "wb") as file:
        while chunk := source.read(1 << 20):
            file.write(chunk)
