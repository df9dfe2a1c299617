"""Starts the rehearsal cloud when it is first needed, keeps it alive while we are, and describes it as a `Cloud`."""

import fcntl
import getpass
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

from tpustack.core.data import Gcsfuse
from tpustack.core.durations import Timing
from tpustack.core.errors import TpustackError
from tpustack.core.files import project_root, user_cache
from tpustack.gcp.context import GOOGLE_ENDPOINTS, Cloud, Route, WorkerTraits
from tpustack.rehearsal import MODEL
from tpustack.rehearsal.stand_ins import put_stand_in
from tpustack.rehearsal.tokens import RehearsalTokens

FOLDER_VARIABLE = "TPUSTACK_REHEARSAL_DIR"
GCSFUSE_VARIABLE = "TPUSTACK_REHEARSAL_GCSFUSE"
PLUGIN_VERSION = "999.0.0-rehearsal"  # above pulumi-gcp's, or `destroy` warns that it uses an older version
_FIRST_PLUGIN_VERSION = "0.0.1-rehearsal"
_HIDDEN_LINES = (
    # JAX's CPU collectives announce every connection, from several threads at once.
    r"^(?:[ \d]*(?:\[Gloo\] Rank|is connected to|peer ranks\.|Expected number of connected peer ranks is :))+[ \d]*$"
    # Clients of Storage remark that the rehearsal gives them no credentials.
    r"|Using GOOGLE_AUTH_TOKEN_FOR_TESTING|^WARNING:google\.auth\._default:Authentication failed using Compute Engine"
    r"|^WARNING:absl:Cannot query GCS bucket \S+ \(credentials/config error\)"
)
_TIMING = Timing(
    poll=0.25,
    api_retry=10,
    settle=15,
    provisioning=120,
    ssh=60,
    silence=30,
    retry_grace=60,
    heartbeat=4,
    provisional=8,
    lease=15,
    upload=5,
    upload_hold=60,
    backstop=20,
    keeper_pass=10,
)
# What points each client of Storage at the rehearsal.
_GS_VARIABLES = {
    "STORAGE_EMULATOR_HOST": "$TPUSTACK_REHEARSAL_STORAGE",  # gcsfs and google-cloud-storage
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # or it would ask Google, over gRPC, what kind of bucket this is
    "TENSORSTORE_GCS_HTTP_URL": "$TPUSTACK_REHEARSAL_STORAGE",
    "TENSORSTORE_GCS_BACKEND": "gcs",  # Orbax: not gRPC
    "GOOGLE_AUTH_TOKEN_FOR_TESTING": "rehearsal",  # tensorstore then looks for no credentials
    "EPATH_USE_TF": "0",
}


def is_held(lock: Path) -> bool:
    with lock.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def is_running(folder: Path) -> bool:
    """Whether the cloud that keeps its files in that folder is up."""
    return folder.is_dir() and is_held(folder / "daemon.lock")


class Rehearsal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.facts: dict[str, Any] = json.loads((folder / "endpoint.json").read_text())
            self.url = f"http://127.0.0.1:{self.facts['port']}"
        except (ValueError, KeyError, TypeError):
            raise TpustackError(f"{folder}/endpoint.json is damaged. Delete {folder} to end that rehearsal.") from None

    @classmethod
    def join(cls, folder: Path | None = None) -> Self:
        """Join the cloud, starting it if need be. It stays up while this process lives."""
        if sys.platform != "linux":
            raise TpustackError("The rehearsal runs on Linux only. Use a Linux machine or container for it.")
        folder = (folder or Path(os.environ.get(FOLDER_VARIABLE) or user_cache() / "rehearsal")).absolute()
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        # A daemon that is leaving holds this lock exclusively, so we never join one that is about to exit.
        hold = os.open(folder / "clients.lock", os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(hold, fcntl.LOCK_SH)
        with (folder / "start.lock").open("a") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            if not is_held(folder / "daemon.lock"):
                _start_daemon(folder)
            _await_endpoint(folder)
            joined = cls(folder)
            return joined if joined.facts.get("model", 1) >= MODEL else joined._replace_daemon()

    def _replace_daemon(self) -> Self:
        """Put this release's daemon in the place of an older one. The workers' processes are not its to take along."""
        self.control("state")  # it saves its state after each call
        os.kill(self.facts["pid"], signal.SIGKILL)
        with (self.folder / "daemon.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)  # returns when it has died
        _start_daemon(self.folder)
        _await_endpoint(self.folder)
        type(self)(self.folder).control("faults", timing=self.facts["timing"])
        return type(self)(self.folder)

    def cloud(self, project: str) -> Cloud:
        return Cloud(
            project,
            RehearsalTokens(self.facts["secret"]),
            endpoints=dict.fromkeys(GOOGLE_ENDPOINTS, self.url),
            use_proxy=False,
            route=Route(
                self.facts["ssh_port"],
                [sys.executable, "-IS", _beside("tunnel.py"), "{address}", str(self.facts["ssh_port"])],
            ),
            ssh_user=getpass.getuser(),
            timing=replace(_TIMING, **self.facts["timing"]),
            workers=WorkerTraits(
                has_chips=False,
                may_change_system=False,
                spare_bytes=200 << 20,
                site_hook=Path(_beside("site_hook.py")).read_text(),
                hidden_lines=_HIDDEN_LINES,
                gs_variables=_GS_VARIABLES,
                gcsfuse=self._gcsfuse(),
            ),
            storage_root=f"{self.folder}/buckets/",
            registry_host=self.url.removeprefix("http://"),
            container_engines=[str(self.folder / "bin" / "docker")],
            gcp_plugin_version=_listed_plugin_version(),
            put_stand_in=partial(put_stand_in, self.folder / "buckets"),
            has_ended=self._has_ended,
        )

    def _has_ended(self) -> bool:
        """Whether the cloud that we joined has gone, even if a new one has its folder."""
        try:
            return not is_running(self.folder) or type(self)(self.folder).url != self.url
        except OSError:  # the new one has yet to listen
            return True

    def _gcsfuse(self) -> Gcsfuse | None:
        program = shutil.which(os.environ.get(GCSFUSE_VARIABLE, "gcsfuse"))
        if not (program and os.access("/dev/fuse", os.R_OK | os.W_OK) and _has_our_flags(program)):
            return None
        flags = [
            f"--custom-endpoint={self.url}/storage/v1/",
            "--machine-type=ct6e-standard-4t",  # a TPU's defaults, and no call to Google's metadata address for them
            "--enable-hns=false",  # it would ask over gRPC
            "--experimental-enable-json-read",  # the XML API is not modelled
        ]
        return Gcsfuse(os.path.abspath(program), flags)

    def control(self, action: str, **arguments: Any) -> Any:
        """Set faults, or make something happen now. `control.py` has the actions."""
        from tpustack.gcp.http import Service

        return Service(self.cloud(""), "tpu").call("POST", f"rehearsal/{action}", arguments).get("result")


@cache
def _has_our_flags(gcsfuse: str) -> bool:
    """Whether this gcsfuse is recent enough. One that was built from source does not tell its version."""
    newest = ["--profile=aiml-training", "--trace-exporters=stdout", "--experimental-enable-json-read"]
    try:
        return subprocess.run([gcsfuse, *newest, "--help"], capture_output=True, timeout=60).returncode == 0
    except (OSError, subprocess.SubprocessError):
        return False


def _listed_plugin_version() -> str:
    """Return the version under which Pulumi.yaml lists the stand-in for gcp. Release 0.1 wrote only the first."""
    with suppress(TpustackError, OSError):
        if PLUGIN_VERSION.encode() not in (project_root() / "Pulumi.yaml").read_bytes():
            return _FIRST_PLUGIN_VERSION
    return PLUGIN_VERSION


def _beside(name: str) -> str:
    return str(Path(__file__).with_name(name))


def _start_daemon(folder: Path) -> None:
    (folder / "endpoint.json").unlink(missing_ok=True)
    with (folder / "daemon.lock").open("a") as lock, (folder / "daemon.log").open("w") as log:
        fcntl.flock(lock, fcntl.LOCK_EX)  # inherited, so the daemon counts as running from its first instant
        command = [sys.executable, "-P", "-Wignore", "-m", "tpustack.rehearsal.daemon", str(folder), str(lock.fileno())]
        subprocess.run(
            ["sh", "-c", '"$@" &', "sh", *command],  # not our child: it outlives us
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[lock.fileno()],
            cwd=folder,
            start_new_session=True,
            check=True,
        )


def _await_endpoint(folder: Path) -> None:
    deadline = time.monotonic() + 120
    while not (folder / "endpoint.json").exists():
        if not is_held(folder / "daemon.lock") or time.monotonic() > deadline:
            words = "no message"
            with suppress(OSError, IndexError):
                words = (folder / "daemon.log").read_text().strip().splitlines()[-1]
            raise TpustackError(f"The rehearsal cloud did not start ({words}). See {folder}/daemon.log.")
        time.sleep(0.02)
