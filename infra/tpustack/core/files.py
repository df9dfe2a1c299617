"""Small helpers for files on the client."""

import hashlib
import json
import os
import tempfile
from pathlib import Path

from tpustack.core.errors import ConfigError


def digest_of(*values: object) -> str:
    """A stable name for JSON-like values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def write_private(path: Path, text: str) -> None:
    """Replace the file in one step, readable by its owner alone."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    descriptor, draft = tempfile.mkstemp(dir=path.parent)
    with open(descriptor, "w", encoding="utf-8") as file:
        file.write(text)
    os.replace(draft, path)


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tpustack"


def project_root() -> Path:
    """The nearest folder at or above the current one that holds Pulumi.yaml."""
    here = Path.cwd()
    for folder in (here, *here.parents):
        if (folder / "Pulumi.yaml").is_file():
            return folder
    raise ConfigError(f"No Pulumi.yaml in {here} or above it. Change to your project, or make one: tpustack init")
