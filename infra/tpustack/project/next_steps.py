"""The commands that `init` suggests once it has written a stack."""

import os
import shlex
import shutil
from contextlib import suppress
from pathlib import Path

from tpustack.config.stack_file import read_stack
from tpustack.core.errors import ConfigError
from tpustack.core.files import project_root
from tpustack.project.binary import find_pulumi
from tpustack.project.workspace import Workspace


def _is_on_path() -> bool:
    """Whether a plain `pulumi` is the CLI that we chose, and not one that is too old."""
    found = shutil.which("pulumi")
    return found is not None and Path(found).resolve() == find_pulumi()


def _is_found(root: Path) -> bool:
    """Whether tpustack's commands find the project from the current folder."""
    with suppress(ConfigError):
        return project_root() == root
    return False


def next_steps(workspace: Workspace, has_engine: bool, empty_passphrase: bool) -> list[list[str]]:
    stack = read_stack(workspace.root, workspace.name)
    google = stack.config.target == "gcp"
    cost = stack.config.tpu.hourly_cost
    price = f", at about ${cost:,.2f} per hour" if cost and google else ""
    rehearse = "tpustack rehearse" if has_engine else f"tpustack rehearse -s {workspace.name}"
    is_inside, is_found = workspace.root in (Path.cwd(), *Path.cwd().parents), _is_found(workspace.root)
    go_there = f"cd {shlex.quote(os.path.relpath(workspace.root))}"
    steps = [
        (not is_found, go_there, ""),
        (True, rehearse, "trains on this machine, for free"),
        (is_found and not is_inside, go_there, "pulumi runs there"),
        (has_engine and not _is_on_path(), "source .venv/bin/activate", "puts pulumi on your PATH"),
        (not has_engine, f"tpustack init -s {workspace.stack}", "again, once Pulumi is installed"),
        (empty_passphrase, "export PULUMI_CONFIG_PASSPHRASE=", "with no terminal to ask on, it was left empty"),
        (not stack.project, "pulumi config set gcp:project PROJECT", "names your Google Cloud project"),
        (
            stack.config.tpu.capacity == "spot" and not stack.config.keeper,
            "pulumi config set tpustack:keeper true",
            "optional: recovers with your laptop shut, for about $10 a month",
        ),
        (google, "tpustack doctor", "checks credentials, permissions and the zone"),
        (True, "pulumi up", f"gets the {stack.config.tpu.accelerator}{price}, and starts the job"),
        (True, "pulumi destroy", "gives it back"),
    ]
    return [[command, why and f"# {why}"] for needed, command, why in steps if needed]
