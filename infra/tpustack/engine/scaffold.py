"""Writes the files that make a folder a tpustack project."""

import shutil
import sys
from pathlib import Path

TEMPLATES = Path(__file__).parent.parent / "templates"
_FILES = {
    "Pulumi.yaml": "Pulumi.yaml",
    "program.py.txt": "infra/__main__.py",
    "pulumi-resource-gcp": "infra/plugins/gcp/pulumi-resource-gcp",
}


def write_project(folder: Path) -> list[Path]:
    """Overwrites nothing. Returns the files that it wrote."""
    written = []
    for template, name in _FILES.items():
        if not (path := folder / name).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(TEMPLATES / template, path)
            path.chmod(0o755 if "resource" in name else 0o644)
            written.append(path)
    (folder / "stacks").mkdir(exist_ok=True)
    environment = folder / ".venv"
    if not environment.exists():
        environment.unlink(missing_ok=True)  # a link to an environment that is gone
        environment.symlink_to(sys.prefix)
    return written
