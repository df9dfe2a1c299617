"""A project and one of its stacks, found the way Pulumi finds them."""

import json
import os
import shlex
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from tpustack.core.errors import TpustackError
from tpustack.core.files import is_project, nearest_project, project_name, project_root
from tpustack.project import pulumi_files
from tpustack.project.binary import find_pulumi, installed_pulumi

TWIN_SUFFIX = "-rehearsal"


class PulumiError(TpustackError):
    """A command of the Pulumi CLI failed."""


@dataclass(frozen=True)
class Workspace:
    root: Path
    stack: str  # as Pulumi takes it, perhaps organisation/project/name

    @property
    def name(self) -> str:
        return self.stack.rpartition("/")[2]

    @property
    def full_name(self) -> str:
        """Return organisation/project/name, which unlike `name` means one stack in its backend."""
        *above, name = self.stack.split("/")
        organisation = above[0] if above else pulumi_files.default_organisation(self.root)
        return "/".join([organisation, *(above[1:] or [project_name(self.root)]), name])

    @property
    def backend_url(self) -> str | None:
        return pulumi_files.backend_url(self.root)

    def pulumi(self, *arguments: str) -> str:
        """Run a quick command, such as `stack export`, and return what it prints."""
        done = subprocess.run(
            [find_pulumi(), *arguments],
            cwd=self.root,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE if self._unattended() else None,
            text=True,
        )
        if done.returncode:
            words = (done.stderr or "see above").strip().removeprefix("error: ")
            if "passphrase must be set" in words:
                raise PulumiError(
                    f"Stack {self.name} is locked by its passphrase, and there is no terminal to ask on. "
                    "Export it as PULUMI_CONFIG_PASSPHRASE, even if it is empty."
                )
            raise PulumiError(f"`pulumi {' '.join(arguments[:2])}` failed: {words}.{self._hint(words)}")
        return done.stdout

    def _hint(self, words: str) -> str:
        if "no stack named" in words:
            from tpustack.config.document import suggestion
            from tpustack.config.stack_file import stack_names

            names = stack_names(self.root)
            if self.name in names and is_fresh_clone(self.root):
                return f" This copy of the project is not set up yet. Run: tpustack init -s {self.stack}"
            if self.name in names:
                return f" Create it with `pulumi stack init {self.stack}`, then run `pulumi up`."
            twins = [name + TWIN_SUFFIX for name in names if twin_folder(self.root, name).is_dir()]
            return f" {suggestion(self.name, names + twins)}"
        if "checkpoint: EOF" in words and (url := self.backend_url or "").startswith("file://"):
            folder = os.path.expanduser(url.removeprefix("file://").partition("?")[0])
            mend = shlex.join(["find", f"{folder}/.pulumi", "-name", "*.attrs", "-empty", "-delete"])
            return f" A killed Pulumi left an empty file beside the state, which is whole. Run: {mend}"
        return ""

    @staticmethod
    def _unattended() -> bool:
        """Whether Pulumi's errors can be captured. Otherwise it may have to ask for the passphrase."""
        return not os.isatty(0) or any(name.startswith("PULUMI_CONFIG_PASSPHRASE") for name in os.environ)

    def resources(self, secrets: bool = True) -> list[dict[str, Any]]:
        exported = self.pulumi("stack", "export", "--stack", self.stack, *(["--show-secrets"] if secrets else []))
        return list(json.loads(exported).get("deployment", {}).get("resources") or [])


def is_fresh_clone(root: Path) -> bool:
    """Whether the project lacks the link to an environment, which git ignores. Only Pulumi's program needs that."""
    return is_project(root) and not (root / ".venv").exists()


def local_backend(folder: Path) -> str:
    """Return a backend with no .attrs files. Pulumi rewrites those in place, and a kill then spoils the stack."""
    return f"{folder.as_uri()}?metadata=skip"


def selected_stack(root: Path) -> str | None:
    stored = os.environ.get("PULUMI_STACK") or pulumi_files.stored_selection(root)
    return (_ask_for_selection(root) if stored is None else stored) or None


@cache
def _ask_for_selection(root: Path) -> str:
    """Ask Pulumi, which keeps a selection for each backend and alone can tell the backend of an encrypted login."""
    if program := installed_pulumi():
        command = [str(program), "stack", "--show-name", "--fully-qualify-stack-names", "--non-interactive"]
        with suppress(OSError, subprocess.SubprocessError):
            return subprocess.run(
                command, cwd=root, capture_output=True, text=True, timeout=60, check=True
            ).stdout.strip()
    return ""


def up_command(stack: str) -> str:
    """Return the command that brings a stack up. A bare `pulumi up` would buy the selected one, which may be real."""
    return f"tpustack rehearse -s {stack} --keep" if stack.endswith(TWIN_SUFFIX) else f"pulumi up -s {stack}"


def init_command(workspace: Workspace) -> str:
    """Return the command that sets up a stack whose file exists. It names the folder unless that is found from here."""
    folder = [] if nearest_project() == workspace.root else [os.path.relpath(workspace.root)]
    return shlex.join(["tpustack", "init", *folder, "-s", workspace.stack])


def twin_folder(root: Path, stack: str) -> Path:
    return root / ".tpustack" / "rehearsals" / stack


def enter_twin(root: Path, stack: str) -> Workspace:
    """Point this process, and what it starts, at a rehearsal's private backend and cloud."""
    folder = twin_folder(root, stack)
    for name in ("PULUMI_CONFIG_PASSPHRASE_FILE", "PULUMI_STACK"):
        os.environ.pop(name, None)
    os.environ.update(
        PULUMI_BACKEND_URL=local_backend(folder / "backend"),
        PULUMI_HOME=str(folder / "home"),
        PULUMI_CONFIG_PASSPHRASE="",
        PULUMI_SKIP_UPDATE_CHECK="true",
        PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION="true",
        no_grpc_proxy="127.0.0.1",  # Python's gRPC would send even loopback calls through https_proxy
        TPUSTACK_REHEARSAL_DIR=str(folder / "cloud"),
    )
    return Workspace(folder, stack + TWIN_SUFFIX)


def open_workspace(stack: str | None) -> Workspace:
    root = project_root()
    name = stack or selected_stack(root)
    if not name and is_fresh_clone(root):
        raise TpustackError("This copy of the project is not set up yet. Run: tpustack init")
    if not name:
        raise TpustackError("No stack is selected. Pass -s STACK, or run `pulumi stack select STACK`.")
    if name.endswith(TWIN_SUFFIX) and twin_folder(root, name.removesuffix(TWIN_SUFFIX)).is_dir():
        return enter_twin(root, name.removesuffix(TWIN_SUFFIX))
    return Workspace(root, name)
