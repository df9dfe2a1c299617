"""Small helpers for files on the client."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from tpustack.core.errors import ConfigError, TpustackError
from tpustack.core.spec import MAX_DEPTH

EXAMPLE_FOLDER = "tpu"  # where `init` puts a project, in a folder that has other files
# Where `init --run` does. With a name that Python could import, setuptools would take it for one more package.
REPOSITORY_FOLDER = "tpu-stacks"
PROJECT_FOLDERS = (REPOSITORY_FOLDER, EXAMPLE_FOLDER)
_NOT_IN_A_PATH = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")  # the other surrogates stand for bytes


def write_private(path: Path, text: str) -> None:
    """Replace the file in one step, readable by its owner alone."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    descriptor, draft = tempfile.mkstemp(dir=path.parent)
    with open(descriptor, "w", encoding="utf-8") as file:
        file.write(text)
    os.replace(draft, path)


def path_inside(folder: Path, name: str) -> Path:
    """Return the path of a name that came from a worker or the bucket, neither of which may choose another folder."""
    if ".." in name.split("/") or _NOT_IN_A_PATH.search(name) or name.count("/") > MAX_DEPTH:
        raise TpustackError(f"{name[:200]!r} is not a name inside {folder}.")
    return folder / name.lstrip("/")


@contextmanager
def receiving(folder: Path, name: str, mode_and_time: tuple[int, int] | None) -> Iterator[IO[bytes]]:
    """Yield a file that takes its place in `folder` once it is whole, so that a failure keeps an earlier copy."""
    path = path_inside(folder, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".tpustack-{os.urandom(6).hex()}")
    try:
        with draft.open("wb") as file:
            yield file
        if mode_and_time:
            mode, time = mode_and_time
            draft.chmod(mode & 0o755 | 0o600)
            if abs(time) < 1 << 62:
                os.utime(draft, (time, time))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tpustack"


def places_of_a_project() -> list[Path]:
    """List where the current folder's project may be, nearest first.

    That is each folder at or above it, and the project folders of those in its own repository.
    """
    here = Path.cwd()
    above = [here, *here.parents]
    top = next((folder for folder in above if (folder / ".git").exists() and folder != Path.home()), here)
    places: list[Path] = []
    for folder in above:
        # The repository may be a Pulumi project of another kind as well.
        if folder.is_relative_to(top) and "tpustack" not in project_text(folder):
            places += filter(is_project, (folder / name for name in PROJECT_FOLDERS))
        places.append(folder)
    return places


def nearest_project() -> Path | None:
    """Return the tpustack project that the current folder belongs to, if there is one."""
    return next(filter(is_project, places_of_a_project()), None)


def project_root() -> Path:
    here = Path.cwd()
    for folder in places_of_a_project():
        if (folder / "Pulumi.yaml").is_file():
            return folder
    raise ConfigError(f"No Pulumi.yaml in {here} or above it. Change to your project, or make one: tpustack init")


def project_text(root: Path) -> str:
    with suppress(OSError):
        return (root / "Pulumi.yaml").read_text(encoding="utf-8", errors="replace")
    return ""


def project_name(root: Path) -> str:
    found = re.search(r"""^name: *["']?([\w.-]+)""", project_text(root), re.MULTILINE)
    return found[1] if found else ""


def is_project(folder: Path) -> bool:
    """Whether this is a Pulumi project that loads our plugin, and keeps its stack files where the commands look."""
    text = project_text(folder)
    return "tpustack" in text and "stackConfigDir" in text
