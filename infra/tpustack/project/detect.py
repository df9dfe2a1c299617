"""Works out a workload for somebody's own repository, from the files in it. It runs none of them."""

import re
import tomllib
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from tpustack.code.listing import list_code
from tpustack.core.errors import TpustackError
from tpustack.environment.frameworks.torch_xla import RELEASES

_PINNED_FILES = ("requirements-tpu.txt", "requirements/tpu.txt", "requirements.lock")
_PLAIN_FILES = ("requirements.txt", "requirements.in", "requirements/requirements.txt", "requirements/base.txt")
_UNREAD_FILES = ("poetry.lock", "pdm.lock", "Pipfile", "pylock.toml", "environment.yml", "environment.yaml")
_NEEDS_JAX = {"jax", "jaxlib", "flax", "optax", "equinox", "dm-haiku", "haiku"}
_TENSORFLOW = ("tensorflow", "tf-nightly", "tf-keras", "tfds-nightly")  # with the packages that are built on it
_IMPORT = re.compile(rb"^[ \t]*(?:from[ \t]+(\w+)|import[ \t]+([\w., \t]+))", re.MULTILINE)
_MOST_SOURCE_FILES = 2000


@dataclass
class Detected:
    keys: dict[str, Any] = field(default_factory=dict)  # of workload.yaml
    doubts: list[str] = field(default_factory=list)
    uses_tensorflow: bool = False


def detect_workload(folder: Path) -> Detected:
    found, project = Detected(), _read_toml(folder / "pyproject.toml")
    requirements, lines = _find_requirements(folder, project)
    declared, imported = {_package_of(line) for line in lines}, _imported(folder)
    locked = _locked_versions(folder)
    # Projects seldom declare torch_xla, since only a TPU's machine needs it.
    framework = _framework_among(declared | (imported & {"torch-xla"})) or _framework_among(imported)
    found.keys["framework"] = framework or "none"
    if framework == "torch-xla":
        found.keys["framework"] += _matching_release(lines, locked)
        if "torch-xla" not in declared | imported:
            found.doubts.append(
                "Nothing here imports torch_xla. PyTorch uses a TPU only for tensors on `torch_xla.device()`."
            )
    found.uses_tensorflow = any(name.startswith(_TENSORFLOW) for name in declared | imported | locked.keys())
    if python := re.match(r"3\.\d+", _read(folder / ".python-version")):
        found.keys["python"] = python[0]
    if requirements:
        found.keys["requirements"] = requirements
    else:
        found.doubts.append("No pyproject.toml or requirements file lists packages. Add them to `requirements`.")
    if unread := [name for name in _UNREAD_FILES if (folder / name).is_file()]:
        found.doubts.append(f"{unread[0]} is not obeyed. To keep its versions, export it as a requirements file.")
    return found


def _find_requirements(folder: Path, project: dict[str, Any]) -> tuple[str | list[str] | None, list[str]]:
    """Return the value for `requirements`, and the lines that it stands for, as far as they can be read."""
    extra = _at(project, "project", "optional-dependencies", "tpu")
    listed = [*_at(project, "project", "dependencies"), *extra, *_at(project, "tool", "poetry", "dependencies")]
    pyproject = ("pyproject.toml[tpu]" if extra else "pyproject.toml", listed)
    if project and (folder / "uv.lock").is_file():
        return pyproject
    pinned = _first_file(folder, _PINNED_FILES)
    if listed and not pinned:
        return pyproject
    name = pinned or _first_file(folder, _PLAIN_FILES)
    lines = _read(folder / name).splitlines() if name else []
    if "dependencies" in _at(project, "project", "dynamic") and not pinned:
        return pyproject[0], lines
    is_package = (folder / "setup.py").is_file() or "project" in project
    # Code under src/ cannot be imported unless the project is installed.
    if is_package and name and (folder / "src").is_dir():
        return [f"-r {name}", "-e ."], lines
    if name:
        return name, lines
    return (["-e ."] if is_package else None), []


def _first_file(folder: Path, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if (folder / name).is_file()), None)


def _framework_among(packages: set[str]) -> str | None:
    """JAX programs often load their data with torch, so torch alone counts last."""
    if "torch-xla" in packages:
        return "torch-xla"
    if packages & _NEEDS_JAX:
        return "jax"
    return "torch-xla" if "torch" in packages else None


def _matching_release(lines: list[str], locked: dict[str, str]) -> str:
    """Return a pin such as `==2.8.1` for the torch_xla that goes with the project's own pin, if it has one."""
    pins = {}
    for line in [*lines, *(f"{name}=={version}" for name, version in locked.items())]:
        if version := re.search(r"== *(\d+\.\d+\.\d+)", line.partition(";")[0]):
            pins[_package_of(line)] = version[1]
    by_torch = {release.torch: name for name, release in RELEASES.items()}
    chosen = pins.get("torch-xla") or by_torch.get(pins.get("torch", ""))
    return f"=={chosen}" if chosen else ""


def _locked_versions(folder: Path) -> dict[str, str]:
    packages = _read_toml(folder / "uv.lock").get("package")
    if not isinstance(packages, list):
        return {}
    return {str(each.get("name")): str(each.get("version")) for each in packages if isinstance(each, dict)}


def _imported(folder: Path) -> set[str]:
    sources = [name for name in list_code(folder).files if name.endswith(".py")]
    found = set()
    for name in sources[:_MOST_SOURCE_FILES]:
        with suppress(OSError):
            for package, listed in _IMPORT.findall((folder / name).read_bytes()):
                modules = (package or listed).decode().split(",")  # as in `import os, jax.numpy as jnp`
                found |= {_package_of(module.partition(".")[0]) for module in modules}
    return found


def _package_of(line: str) -> str:
    return str(canonicalize_name(re.split(r"[^\w.-]", line.strip(), maxsplit=1)[0]))


def _at(table: Any, *keys: str) -> list[str]:
    """Return the strings in the list under the nested keys, or the keys of the table there."""
    for key in keys:
        table = table.get(key) if isinstance(table, dict) else None
    return [each for each in table if isinstance(each, str)] if isinstance(table, list | dict) else []


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(encoding="utf-8-sig", errors="replace")
    return ""


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(_read(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise TpustackError(f"{path.name} is not valid TOML ({error}). Correct it.") from None
