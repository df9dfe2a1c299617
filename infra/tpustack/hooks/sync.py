"""Works out what each worker's code folder lacks, and the cheapest way to get it there."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tpustack.agent.wire import Json
from tpustack.code.tree import Manifest, Tree
from tpustack.core.files import user_cache, write_private
from tpustack.hooks.context import JobContext

_DIRECT_BYTES = 2 * 10**6  # summed over workers; past this the bucket does the copying
_ENTRY_BYTES = 150
_MANIFESTS_KEPT = 20

Transfers = dict[int, tuple[Json, Path | None]]  # per worker: the arguments of `code.update`, and its payload


@contextmanager
def transfers(context: JobContext) -> Iterator[Transfers]:
    """Workers that are up to date have no entry. Leaving the block without an error marks the rest as synced."""
    tree = context.tree
    groups: dict[str, list[int]] = {}
    for index, seen in context.seen.items():
        if seen["code"] != {"digest": tree.digest, "changed": []}:
            mixed = "-" in (seen["code"]["digest"] or "")
            groups.setdefault(json.dumps([seen["code"], mixed and index]), []).append(index)
    with tempfile.TemporaryDirectory() as scratch:
        planned: Transfers = {}
        for indexes in groups.values():
            transfer = _plan(context, indexes, Path(scratch) / str(indexes[0]))
            planned |= dict.fromkeys(indexes, transfer)
        yield planned
    for seen in context.seen.values():
        seen["code"] = {"digest": tree.digest, "changed": []}
    _remember(tree)


def send_code(context: JobContext) -> None:
    with transfers(context) as planned:
        behind = [worker for worker in context.pod.workers if worker.index in planned]
        context.pod.each("sending code", lambda worker: worker.call("code.update", *planned[worker.index]), behind)


def _plan(context: JobContext, indexes: list[int], pack: Path) -> tuple[Json, Path | None]:
    tree, held = context.tree, context.seen[indexes[0]]["code"]
    base = _manifest_on(context, indexes[0])
    changed = set(held["changed"])
    writes = {name: entry for name, entry in tree.files.items() if name in changed or base.get(name) != entry}
    common = {"digest": tree.digest, "spare": context.cloud.workers.spare_bytes}
    size = sum(entry[2] + _ENTRY_BYTES for entry in writes.values())
    if context.snapshots and size * len(indexes) > _DIRECT_BYTES:
        context.pod.progress.status(f"uploading {size / 1e6:.0f} MB of code to the bucket")
        context.snapshots.store_code(tree, held["digest"])
        return common | {
            "stored": {"site": context.site(), "manifest": context.snapshots.manifest_name(tree.digest)}
        }, None
    with pack.open("wb") as file:
        tree.pack(list(writes), file)
    deletes = [name for name in base if name not in tree.files]
    return common | {"delta": {"base": held["digest"], "writes": writes, "deletes": deletes}}, pack


def _cached(digest: str) -> Path:
    return user_cache() / "manifests" / f"{digest}.json"


def _manifest_on(context: JobContext, index: int) -> Manifest:
    digest = context.seen[index]["code"]["digest"]
    if digest in (None, context.tree.digest):
        return context.tree.files if digest else {}
    with suppress(OSError, ValueError):
        return dict(json.loads(_cached(digest).read_bytes()))
    asked = context.pod.each("comparing code", lambda w: w.call("code.manifest", {}), [context.pod.workers[index]])
    return dict(asked[index])


def _remember(tree: Tree) -> None:
    """Saves the next launch a round trip."""
    with suppress(OSError):
        if not _cached(tree.digest).exists():
            write_private(_cached(tree.digest), json.dumps(tree.files))
            for old in sorted(_cached("").parent.iterdir(), key=lambda path: path.stat().st_mtime)[:-_MANIFESTS_KEPT]:
                old.unlink()
