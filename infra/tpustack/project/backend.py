"""Gives a new stack a home in the user's Pulumi backend."""

import json
import os
import subprocess
from pathlib import Path

from tpustack.core.errors import TpustackError
from tpustack.core.progress import Progress
from tpustack.project.binary import find_pulumi
from tpustack.project.workspace import Workspace, init_command, local_backend


def log_in(workspace: Workspace, progress: Progress) -> None:
    """Log in only if it is certain that nobody is. State goes under the home folder, to outlive a deleted project."""
    if workspace.backend_url == "" and not os.environ.get("PULUMI_ACCESS_TOKEN"):
        workspace.pulumi("login", local_backend(Path.home()))
        progress.note("Nobody was logged in to Pulumi, so state is kept on this machine, in ~/.pulumi.")


def has_stack(workspace: Workspace) -> bool:
    # Pulumi lists the stacks of every organisation, and leaves out the default one's name unless it is told not to.
    is_qualified = "/" in workspace.stack
    printed = workspace.pulumi("stack", "ls", "--json", *(["--fully-qualify-stack-names"] if is_qualified else []))
    listed = [stack["name"] for stack in json.loads(printed or "[]")]
    return (workspace.full_name if is_qualified else workspace.name) in listed


def select_or_create(workspace: Workspace, exists: bool) -> bool:
    """Returns whether the stack was given an empty passphrase, as there was nobody to ask for one."""
    attended = os.isatty(0) and os.isatty(1) and not os.environ.get("CI")
    has_passphrase = any(name.startswith("PULUMI_CONFIG_PASSPHRASE") for name in os.environ)
    empty = not (exists or attended or has_passphrase) and (workspace.backend_url or "").startswith("file:")
    # Pulumi asks for a passphrase only when it has the terminal to itself.
    done = subprocess.run(
        [find_pulumi(), "stack", "select" if exists else "init", workspace.stack],
        cwd=workspace.root,
        env=os.environ | ({"PULUMI_CONFIG_PASSPHRASE": ""} if empty else {}),
        capture_output=not attended,
        text=True,
    )
    if done.returncode:
        words = (done.stderr or "see above").strip().removeprefix("error: ")
        raise TpustackError(
            f"The files are written, but Pulumi has no stack yet: {words}. To try again, run: {init_command(workspace)}"
        )
    return empty
