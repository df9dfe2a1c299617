"""Opens the stack that a command names."""

from typing import TYPE_CHECKING

from tpustack import targets
from tpustack.cli.output import terminal
from tpustack.project.workspace import TWIN_SUFFIX, Workspace, open_workspace, twin_folder

if TYPE_CHECKING:
    from tpustack.project.session import Session


def find_workspace(stack: str | None) -> Workspace:
    """Find the stack. If it was named, so is it in every command that is recommended from here on."""
    workspace = open_workspace(stack)
    if stack or workspace.stack.endswith(TWIN_SUFFIX):
        terminal.stack = workspace.stack
    elif _has_kept_rehearsal(workspace):
        terminal.note(f"This is stack {workspace.name}. For its kept rehearsal, add -s {workspace.name}{TWIN_SUFFIX}.")
    return workspace


def _has_kept_rehearsal(workspace: Workspace) -> bool:
    folder = twin_folder(workspace.root, workspace.name) / "cloud"
    if not folder.is_dir():
        return False
    from tpustack.rehearsal.client import is_running  # most commands never need it

    return is_running(folder)


def open_session(workspace: Workspace, cached: bool = True) -> "Session":
    from tpustack.project.session import Session  # it loads the SSH libraries, which `run` puts off

    return Session(workspace, targets.connect, terminal, cached)
