"""Gives a new stack a home in the user's Pulumi backend."""

import json
import os
import subprocess
from pathlib import Path

from tpustack.core.errors import TpustackError
from tpustack.core.progress import Progress
from tpustack.project.binary import find_pulumi
from tpustack.project.workspace import Workspace, backend_url, local_backend


def log_in(workspace: Workspace, progress: Progress) -> None:
    """Only when nobody is logged in. State goes under the home folder, where it outlives a deleted project."""
    if not (backend_url() or os.environ.get("PULUMI_ACCESS_TOKEN")):
        workspace.pulumi("login", local_backend(Path.home()))
        progress.note("Nobody was logged in to Pulumi, so state is kept on this machine, in ~/.pulumi.")


def has_stack(workspace: Workspace) -> bool:
    listed = [stack["name"] for stack in json.loads(workspace.pulumi("stack", "ls", "--json") or "[]")]
    return workspace.stack in listed or workspace.name in listed


def select_or_create(workspace: Workspace, exists: bool) -> bool:
    """Returns whether the stack was given an empty passphrase, as there was nobody to ask for one."""
    attended = os.isatty(0) and os.isatty(1) and not os.environ.get("CI")
    has_passphrase = any(name.startswith("PULUMI_CONFIG_PASSPHRASE") for name in os.environ)
    empty = not (exists or attended or has_passphrase) and backend_url().startswith("file:")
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
            f"The files are written, but Pulumi has no stack yet: {words}. "
            f"Mend that, then run: tpustack init -s {workspace.stack}"
        )
    return empty
