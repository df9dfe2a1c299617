"""What was launched, kept in the bucket: enough for `watch` to launch it again from any checkout."""

import json
import tempfile
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import IO, Any

from tpustack.agent.code import unpack
from tpustack.agent.wire import RefusedError
from tpustack.code.tree import Tree
from tpustack.core.errors import TpustackError
from tpustack.environment.job import JobSpec
from tpustack.store.records import Records, Stored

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


def at_once(*calls: Callable[[], Any]) -> list[Any]:
    """The results of small calls to the bucket, for the wait of one."""
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: call(), calls))


class Snapshots:
    def __init__(self, records: Records) -> None:
        self._records = records
        self._name = f"{records.prefix}/snapshot.json"
        self._stored: set[str] = set()

    def last(self) -> Snapshot | None:
        return self._records.read(self._name, Snapshot)

    def save(self, snapshot: Snapshot, attempt: int | None = None) -> None:
        names = [self._name]
        if attempt:
            names.append(f"{self._records.attempt_prefix(snapshot.job.name, attempt)}/snapshot.json")
        at_once(*(partial(self._records.write, name, snapshot) for name in names))

    def lock(self, key: str) -> str | None:
        stored = self._records.read(f"{self._records.prefix}/locks/{key}.json", Lock)
        return stored.text if stored else None

    def save_lock(self, key: str, text: str) -> None:
        self._records.write(f"{self._records.prefix}/locks/{key}.json", Lock(text=text))

    def manifest_name(self, digest: str) -> str:
        return f"{self._records.code_prefix}/manifests/{digest}.json"

    def _code(self, digest: str | None) -> StoredCode | None:
        return self._records.read(self.manifest_name(digest), StoredCode) if digest else None

    def store_code(self, tree: Tree, held: str | None = None) -> None:
        """Upload the content that is in no pack of this tree, of the one `held` by workers, or of the last snapshot."""
        if tree.digest in self._stored:
            return
        records = self._records
        same, earlier, present = at_once(
            lambda: self._code(tree.digest),
            lambda: self._code(held if held != tree.digest else None),
            lambda: set(records.bucket.names(f"{records.code_prefix}/packs/")),  # a lifecycle rule may delete some
        )
        last = None if same or earlier else self.last()
        earlier = same or earlier or (last and self._code(last.job.code))
        packs = {content: pack for content, pack in earlier.packs.items() if pack in present} if earlier else {}
        missing = [name for name, entry in tree.files.items() if entry[0] not in packs]
        new_pack = f"{records.code_prefix}/packs/{uuid.uuid4().hex}.tar.gz"
        if missing:
            with tempfile.TemporaryFile() as file:
                tree.pack(missing, file)
                records.bucket.write(new_pack, file)
        if missing or not same:
            located = {entry[0]: packs.get(entry[0], new_pack) for entry in tree.files.values()}
            # Not pydantic's own JSON, which changes a file name that is not UTF-8.
            manifest = json.dumps(dict(StoredCode(files=tree.files, packs=located)), separators=(",", ":"))
            records.bucket.write(self.manifest_name(tree.digest), manifest.encode())
        self._stored.add(tree.digest)

    def restore_code(self, digest: str, folder: Path) -> Tree:
        code = self._code(digest)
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
