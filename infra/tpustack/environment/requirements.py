"""Reads a workload's `requirements` on the client, so that a change to any file they name changes the digest."""

import os
import re
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from tpustack.code.tree import Tree
from tpustack.config.document import InvalidKeyError, read_text
from tpustack.config.workload import Workload
from tpustack.core.digests import digest_of
from tpustack.environment.job import Packages

_INCLUDE = re.compile(r"(-r|--requirement|-c|--constraint)[ =]*(\S+)")
_PACKAGE_FILES = ("pyproject.toml", "uv.lock", "setup.py", "setup.cfg", ".whl", ".tar.gz")


def read_packages(workload: Workload, folder: Path, tree: Tree) -> Packages:
    wanted = workload.requirements
    packages = Packages()
    if isinstance(wanted, list):
        _add(packages, packages.lines, wanted, [folder, tree.folder], workload, 0)
    elif (path := _find(wanted, [folder, tree.folder])) and path.name != "pyproject.toml":
        _add(packages, packages.lines, [f"-r {wanted}"], [folder, tree.folder], workload, 0)
    elif path:
        name = os.path.relpath(path, tree.folder)
        if name not in tree.files:
            raise InvalidKeyError("requirements", f"{wanted} is not in the code folder. Set `code` to its folder")
        packages.project = f"../code/{name}" if workload.source else f"./{name}"
    elif workload.source:
        packages.project = f"./{wanted}"
    else:
        raise InvalidKeyError("requirements", f"there is no file {wanted!r}. For packages, write a list: [flax, optax]")
    if packages.project or any(is_local(line) for line in packages.lines):
        local = {name: entry[0] for name, entry in tree.files.items() if name.endswith(_PACKAGE_FILES)}
        packages.local_files = digest_of(local)
    return packages


def is_local(line: str) -> bool:
    """Whether a line names something in the code or the source, rather than in an index."""
    return "://" not in line and bool(re.match(r"-e|--editable|-f|--find-links|-r|-c|\.|.*(/|\.whl$)", line))


def pinned_version(packages: Packages, name: str) -> Requirement | None:
    """The user's own line about a package."""
    for line in packages.lines:
        try:
            requirement = Requirement(line)
        except InvalidRequirement:
            continue
        if canonicalize_name(requirement.name) == canonicalize_name(name):
            return requirement
    return None


def _find(name: str, folders: list[Path]) -> Path | None:
    return next(((folder / name).resolve() for folder in folders if (folder / name).is_file()), None)


def _add(
    packages: Packages, into: list[str], lines: list[str], folders: list[Path], workload: Workload, depth: int
) -> None:
    if depth > 10:
        raise InvalidKeyError("requirements", "the files include one another in a circle. Remove one `-r` line")
    for line in filter(None, (re.sub(r"(^|\s)#.*", "", line).strip() for line in lines)):
        include = _INCLUDE.fullmatch(line)
        path = include and _find(include[2], folders)
        if include and path:
            target = packages.constraints if include[1] in ("-c", "--constraint") else into
            text = read_text(path, include[2]).replace("\\\n", " ")
            _add(packages, target, text.splitlines(), [path.parent], workload, depth + 1)
        elif include and not workload.source and "://" not in line:
            raise InvalidKeyError("requirements", f"there is no file {include[2]!r}. Correct the path")
        else:
            _check(line)
            into.append(line)


def _check(line: str) -> None:
    if not (line.startswith("-") or "://" in line or is_local(line)):
        try:
            Requirement(line.partition(" --")[0])
        except InvalidRequirement:
            problem = f"{line!r} is not a requirement. Write one per item, such as flax>=0.12; quote any with a comma"
            raise InvalidKeyError("requirements", problem) from None
