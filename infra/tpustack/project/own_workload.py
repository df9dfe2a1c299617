"""The workload that `init --run` writes for the user's own code."""

import os
from dataclasses import dataclass
from pathlib import Path

from tpustack.config import names
from tpustack.config.stack_file import read_stack
from tpustack.control.plan import make_plan
from tpustack.core.errors import ConfigError, TpustackError
from tpustack.core.files import REPOSITORY_FOLDER
from tpustack.core.progress import Progress
from tpustack.project import scaffold
from tpustack.project.detect import detect_workload
from tpustack.project.stack_text import yaml_text
from tpustack.project.workspace import Workspace

_ABOUT_OUTPUT = """\
# Save to and resume from $TPUSTACK_OUTPUT, which is a gs:// URL on a TPU. For open() and torch.save, set
# `mount: true` under tpustack:bucket in the stack file, and use the folder $TPUSTACK_OUTPUT_DIR.
"""
_GS_URLS = "rehearsal: {storage: gs}  # a gs:// URL in rehearsals too, so that they fail where a TPU would\n"


@dataclass(frozen=True)
class OwnWorkload:
    name: str
    text: str
    summary: str
    doubts: list[str]


def describe_own_workload(workspace: Workspace, command: str) -> OwnWorkload:
    """Describe the code in the current folder as a workload."""
    if not command.strip():
        raise TpustackError("--run needs the command that trains, such as: --run 'python train.py'")
    root, code = workspace.root, Path.cwd()
    if root.name == REPOSITORY_FOLDER and code.is_relative_to(root):
        code = root.parent
    workloads = root / "workloads"
    stem = names.slug(code.name, 30) or "job"
    name = next(
        (each for each in (stem, names.slug(f"{stem}-{workspace.name}")) if not (workloads / each).exists()), None
    )
    if not name:
        raise TpustackError(f"The workload {stem} exists already. Name it with --workload, or choose another -s.")
    found = detect_workload(code)
    keys = {**found.keys, "code": os.path.relpath(code, workloads / name), "run": command}
    text = scaffold.schema_line("../../schemas/workload.json") + yaml_text(keys) + _ABOUT_OUTPUT
    if not found.uses_tensorflow:  # which cannot be pointed at the rehearsal's Storage
        text += _GS_URLS
    summary = ", ".join(
        f"{key} {value if isinstance(value, str) else ' '.join(value)}" for key, value in found.keys.items()
    )
    return OwnWorkload(name, text, summary, found.doubts)


def report_workload(workspace: Workspace, own: OwnWorkload, progress: Progress) -> None:
    progress.note(f"Workload {own.name}: {own.summary}.")
    for doubt in own.doubts:
        progress.warn(doubt)
    try:
        make_plan(workspace.root, read_stack(workspace.root, workspace.name))
    except ConfigError as error:
        progress.warn(f"The workload needs an edit before it runs: {error}")
