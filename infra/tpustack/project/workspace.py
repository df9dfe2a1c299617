"""A project and one of its stacks, found the way Pulumi finds them."""

import hashlib
import json
import os
import pwd
import shlex
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tpustack.core.errors import TpustackError
from tpustack.core.files import project_root
from tpustack.project.binary import find_pulumi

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
            raise PulumiError(f"`pulumi {' '.join(arguments[:2])}` failed: {words}.{self._hint(words)}")
        return done.stdout

    def _hint(self, words: str) -> str:
        if "no stack named" in words:
            from tpustack.config.document import suggestion
            from tpustack.config.stack_file import stack_names

            names = stack_names(self.root)
            if self.name in names:
                return f" Create it with `pulumi stack init {self.name}`, then run `pulumi up`."
            twins = [name + TWIN_SUFFIX for name in names if twin_folder(self.root, name).is_dir()]
            return f" {suggestion(self.name, names + twins)}"
        if "checkpoint: EOF" in words and backend_url().startswith("file://"):
            folder = os.path.expanduser(backend_url().removeprefix("file://").partition("?")[0])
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


def _pulumi_file(name: str) -> dict[str, Any]:
    home = Path(
        os.environ.get("PULUMI_HOME") or Path(pwd.getpwuid(os.getuid()).pw_dir, ".pulumi")
    )  # Pulumi ignores $HOME
    for path in home.glob(name):
        with suppress(OSError, ValueError):
            return dict(json.loads(path.read_bytes()))
    return {}


def backend_url() -> str:
    """Return the backend, or nothing if nobody is logged in. Asking Pulumi itself would slow every command."""
    return os.environ.get("PULUMI_BACKEND_URL") or str(_pulumi_file("credentials.json").get("current", ""))


def local_backend(folder: Path) -> str:
    """Return a backend with no .attrs files. Pulumi rewrites those in place, and a kill then spoils the stack."""
    return f"{folder.as_uri()}?metadata=skip"


def selected_stack(root: Path) -> str | None:
    key = hashlib.sha1(os.fsencode((root / "Pulumi.yaml").resolve())).hexdigest()
    settings = _pulumi_file(f"workspaces/*-{key}-workspace.json")
    return os.environ.get("PULUMI_STACK") or settings.get("stacks", {}).get(backend_url()) or settings.get("stack")


def up_command(stack: str) -> str:
    """Return the command that brings a stack up. A bare `pulumi up` would buy the selected one, which may be real."""
    original = stack.removesuffix(TWIN_SUFFIX)
    return f"pulumi up -s {stack}" if original == stack else f"tpustack rehearse -s {original} --keep"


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
    if not name:
        raise TpustackError("No stack is selected. Pass -s STACK, or run: pulumi stack select STACK")
    if name.endswith(TWIN_SUFFIX) and twin_folder(root, name.removesuffix(TWIN_SUFFIX)).is_dir():
        return enter_twin(root, name.removesuffix(TWIN_SUFFIX))
    return Workspace(root, name)
