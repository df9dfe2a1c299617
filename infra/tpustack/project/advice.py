"""Makes the commands that a message recommends act on the stack that it is about.

A bare `pulumi destroy` acts on the selected stack, which may be another one. Messages are written with bare commands,
and every one passes through here on its way to the user.
"""

import os
import re
import shlex
from pathlib import Path

from tpustack.core.errors import ConfigError
from tpustack.core.files import project_root
from tpustack.project.workspace import TWIN_SUFFIX, selected_stack

_COMMAND = re.compile(
    r"`(pulumi (?:up|destroy|cancel|refresh|preview|config set)"
    r"|tpustack (?:run|submit|cancel|resume|renew|jobs|stop|status|logs"
    r"|exec|ssh|fetch|push|watch|doctor|orphans|ls|prune))"
    r"((?: [^`]*)?)`"
)
_PULUMI = re.compile(r"(`|^ +)pulumi ", re.MULTILINE)  # quoted, or on a line of its own as `doctor` prints them
# Plain Pulumi cannot see a rehearsal's private backend. Pulumi itself recommends `cancel`, when it finds a lock.
_REHEARSE_FLAGS = {"pulumi up": "--keep", "pulumi destroy": "--destroy", "pulumi cancel": "--destroy"}


def advise(stack: str, text: str) -> str:
    """Add the stack to each quoted command that names none."""
    original = stack.removesuffix(TWIN_SUFFIX)
    instead = _REHEARSE_FLAGS if original != stack else {}

    def name_the_stack(match: re.Match[str]) -> str:
        command, rest = match.groups()
        if re.search(r" (-s|--stack)\b", rest.partition(" -- ")[0]):
            return match[0]
        if command in instead:
            return f"`tpustack rehearse -s {stack} {instead[command]}`"
        if command == "pulumi config set":  # a rehearsal's config is made from its original's
            return f"`{command} -s {original}{rest}`"
        return f"`{command} -s {stack}{rest}`"

    return _COMMAND.sub(name_the_stack, text)


def advise_on_folder(text: str) -> str:
    """Add the project's folder to each Pulumi command, if Pulumi would not find it from here."""
    if not _PULUMI.search(text):
        return text
    try:
        root = project_root()
    except (ConfigError, OSError):
        return text
    if Path.cwd().is_relative_to(root):
        return text
    return _PULUMI.sub(lambda match: f"{match[0]}-C {shlex.quote(os.path.relpath(root))} ", text)


def advise_under_pulumi(root: Path, stack: str, text: str) -> str:
    """As `advise`, unless the stack is the selected one. A plugin is not told whether `-s` was given."""
    is_selected = (selected_stack(root) or "").rpartition("/")[2] == stack and not stack.endswith(TWIN_SUFFIX)
    return text if is_selected else advise(stack, text)
