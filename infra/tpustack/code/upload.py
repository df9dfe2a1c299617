"""Stores a tree in the bucket, uploading only the content that no pack there holds."""

import tempfile
import uuid
from functools import lru_cache

from tpustack.code.tree import Tree
from tpustack.core.spec import StoredCode
from tpustack.core.threads import Task
from tpustack.store.records import Records


@lru_cache(maxsize=1)
def start_reading_manifest(records: Records, digest: str) -> Task[StoredCode | None]:
    """Begin to download an earlier manifest. A launch calls this early, while its own code is still being read."""
    return Task(lambda: records.code(digest))


def upload_code(records: Records, tree: Tree, earlier_digest: str | None) -> None:
    """`earlier_digest` names a stored manifest that probably shares most of the tree's content."""
    layout = records.layout
    present = Task(lambda: set(records.bucket.names(layout.packs)))  # a lifecycle rule may delete some
    earlier = None
    if earlier_digest and earlier_digest != tree.digest:
        earlier = start_reading_manifest(records, earlier_digest)
    same = records.code(tree.digest)
    base, existing = same or (earlier and earlier.result()) or StoredCode({}, {}), present.result()
    packs = {content: pack for content, pack in base.packs.items() if pack in existing}
    missing = [name for name, entry in tree.files.items() if entry[0] not in packs]
    new_pack = f"{layout.packs}{uuid.uuid4().hex}.tar.gz"
    if missing:
        size = sum(tree.files[name][2] for name in missing)
        records.progress.status(f"uploading {size / 1e6:,.1f} MB of code to the bucket")
        with tempfile.TemporaryFile() as file:
            tree.pack(missing, file)
            records.bucket.write(new_pack, file)
    if missing or not same:
        located = {entry[0]: packs.get(entry[0], new_pack) for entry in tree.files.values()}
        records.write(layout.manifest(tree.digest), StoredCode(tree.files, located))
