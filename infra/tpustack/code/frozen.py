"""A private copy of the code as `pulumi up` saw it, so that edits made during hours in the queue are not launched."""

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from tpustack.code.tree import Tree
from tpustack.core.errors import TpustackError
from tpustack.core.files import write_private


def location(stack: str, digest: str) -> str:
    """Relative to the project, since it is stored in state."""
    return f".tpustack/code/{stack}/{digest}"


def freeze(place: Path, fill: Callable[[Path], Tree]) -> None:
    """Replaces the stack's earlier copy."""
    if not (place / "manifest.json").exists():
        shutil.rmtree(place.parent, ignore_errors=True)
        (place / "files").mkdir(parents=True)
        write_private(place / "manifest.json", json.dumps(fill(place / "files").files))


def copy_of(tree: Tree, folder: Path) -> Tree:
    for name, (_, mode, _) in tree.files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if mode:
            path.write_bytes(tree.read(name))
            path.chmod(mode)
        else:
            os.symlink(tree.read(name), path)
    return Tree(folder, tree.files)


def thaw(place: Path) -> Tree:
    try:
        return Tree(place / "files", json.loads((place / "manifest.json").read_bytes()))
    except FileNotFoundError:
        raise TpustackError(f"{place} was deleted during this update. Run `pulumi up` again.") from None
