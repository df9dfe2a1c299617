"""A private copy of the code as `pulumi up` saw it, so that edits made during hours in the queue are not launched."""

import json
import os
import shutil
from pathlib import Path

from tpustack.code.tree import Tree
from tpustack.core.codec import decode
from tpustack.core.errors import TpustackError
from tpustack.core.files import write_private
from tpustack.core.spec import Manifest


def location(stack: str, digest: str) -> str:
    """Return the copy's folder, relative to the project, since it is stored in state."""
    return f".tpustack/code/{stack}/{digest}"


def freeze(copy: Path, tree: Tree) -> None:
    """Copy the tree, in place of the stack's earlier copy."""
    if not (copy / "manifest.json").exists():
        shutil.rmtree(copy.parent, ignore_errors=True)
        (copy / "files").mkdir(parents=True)
        _copy(tree, copy / "files")
        write_private(copy / "manifest.json", json.dumps(tree.files))


def _copy(tree: Tree, folder: Path) -> None:
    for name, (_, mode, _) in tree.files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if mode:
            path.write_bytes(tree.read(name))
            path.chmod(mode)
        else:
            os.symlink(tree.read(name), path)


def thaw(copy: Path) -> Tree:
    try:
        return Tree(copy / "files", decode(Manifest, json.loads((copy / "manifest.json").read_bytes())))
    except FileNotFoundError:
        raise TpustackError(f"{copy} was deleted during this update. Run `pulumi up` again.") from None
