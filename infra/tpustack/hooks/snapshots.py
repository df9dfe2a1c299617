"""What was launched, kept in the bucket: enough for `watch` to launch it again from any checkout."""

import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from tpustack.agent.code import unpack
from tpustack.agent.wire import RefusedError
from tpustack.cloud.records import Records, Stored
from tpustack.errors import TpustackError
from tpustack.hooks.job import JobSpec
from tpustack.hooks.tree import Tree

# Set by `watch` to the JSON of a stack's place. The program then declares the last snapshot, not the tree.
RECOVERY_VARIABLE = "TPUSTACK_RECOVER"


class Snapshot(Stored):
    job: JobSpec
    lock: str
    # The stack as `pulumi up` last declared it: `config`, and the `gcp:` keys under `gcp`.
    stack: dict[str, Any]


class StoredCode(Stored):
    files: dict[str, Any]
    packs: dict[str, str]  # content hash: the object that holds it


class Lock(Stored):
    text: str


class Snapshots:
    def __init__(self, records: Records) -> None:
        self._records = records
        self._name = f"{records.prefix}/snapshot.json"
        self._stored: set[str] = set()

    def last(self) -> Snapshot | None:
        return self._records.read(self._name, Snapshot)

    def save(self, snapshot: Snapshot, attempt: int | None = None) -> None:
        self._records.write(self._name, snapshot)
        if attempt:
            self._records.write(f"{self._records.attempt_prefix(snapshot.job.name, attempt)}/snapshot.json", snapshot)

    def lock(self, key: str) -> str | None:
        stored = self._records.read(f"{self._records.prefix}/locks/{key}.json", Lock)
        return stored.text if stored else None

    def save_lock(self, key: str, text: str) -> None:
        self._records.write(f"{self._records.prefix}/locks/{key}.json", Lock(text=text))

    def manifest_name(self, digest: str) -> str:
        return f"{self._records.code_prefix}/manifests/{digest}.json"

    def store_code(self, tree: Tree) -> None:
        """Upload the content that no pack of this tree's, or of the last snapshot's, already holds."""
        if tree.digest in self._stored:
            return
        records = self._records
        same = records.read(self.manifest_name(tree.digest), StoredCode)
        last = None if same else self.last()
        earlier = same or (last and records.read(self.manifest_name(last.job.code), StoredCode))
        present = set(records.bucket.names(f"{records.code_prefix}/packs/"))  # a lifecycle rule may have deleted some
        packs = {content: pack for content, pack in earlier.packs.items() if pack in present} if earlier else {}
        missing = [name for name, entry in tree.files.items() if entry[0] not in packs]
        new_pack = f"{records.code_prefix}/packs/{uuid.uuid4().hex}.tar.gz"
        if missing:
            with tempfile.TemporaryFile() as file:
                tree.pack(missing, file)
                records.bucket.write(new_pack, file)
        if missing or not same:
            located = {entry[0]: packs.get(entry[0], new_pack) for entry in tree.files.values()}
            records.write(self.manifest_name(tree.digest), StoredCode(files=tree.files, packs=located))
        self._stored.add(tree.digest)

    def restore_code(self, digest: str, folder: Path) -> Tree:
        code = self._records.read(self.manifest_name(digest), StoredCode)
        try:
            if code:
                unpack(str(folder), code.files, self._download(set(code.packs.values())))
                return Tree(folder, code.files)
        except RefusedError:
            pass
        raise TpustackError("The code of the last launch is no longer whole in the bucket. Run `pulumi up`.")

    def _download(self, names: set[str]) -> Iterator[IO[bytes]]:
        for name in names:
            with tempfile.TemporaryFile() as file:
                if self._records.bucket.download(name, file):
                    yield file
