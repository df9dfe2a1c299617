"""The installed gcloud, pointed at the rehearsal and at nothing else."""

import getpass
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from support.waiting import need


def sdk_folder():
    need("gcloud")
    return Path(shutil.which("gcloud")).resolve().parents[1]


class Gcloud:
    def __init__(self, cloud, folder):
        need("gcloud", "ssh", "ssh-keygen")
        self.folder = folder
        self.port = cloud.facts["ssh_port"]
        # Add these to `ssh`; `scp` takes --scp-flag=-PPORT.
        self.ssh_flags = [f"--ssh-flag=-p{self.port}", "--ssh-flag=-F/dev/null"]
        key = folder / "home" / ".ssh" / "google_compute_engine"
        key.parent.mkdir(parents=True)
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        token = cloud.cloud("rehearsal").tokens.headers()["authorization"].removeprefix("Bearer ")
        (folder / "token").write_text(token)
        address = cloud.url.removeprefix("http://")
        # All are needed: CHECK_GCE_METADATA alone does not stop gcloud's probe of the metadata address.
        self.env = {
            "PATH": os.environ["PATH"],
            "USER": getpass.getuser(),
            "HOME": str(folder / "home"),
            "CLOUDSDK_CONFIG": str(folder / "cfg"),
            "CLOUDSDK_AUTH_ACCESS_TOKEN_FILE": str(folder / "token"),
            "CLOUDSDK_CORE_PROJECT": "rehearsal",
            "CLOUDSDK_CORE_DISABLE_PROMPTS": "1",
            "CLOUDSDK_CORE_DISABLE_USAGE_REPORTING": "true",
            "CLOUDSDK_COMPONENT_MANAGER_DISABLE_UPDATE_CHECK": "true",
            "CLOUDSDK_CORE_CHECK_GCE_METADATA": "false",
            "NO_GCE_CHECK": "True",
            "CLOUDSDK_METRICS_ENVIRONMENT": "rehearsal",
            **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), address),
            "CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU": f"{cloud.url}/",
            "CLOUDSDK_API_ENDPOINT_OVERRIDES_OSLOGIN": f"{cloud.url}/",
            "CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE": f"{cloud.url}/compute/v1/",
            "CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE": f"{cloud.url}/storage/v1/",
            "https_proxy": cloud.url,
            "http_proxy": cloud.url,
            "no_proxy": "127.0.0.1",
        }

    def __call__(self, *arguments):
        """Returns what gcloud prints on standard output."""
        return self._run(["gcloud", *arguments], {})

    def shell(self, line, **variables):
        """A command line as a user would paste it into bash."""
        # conda-forge's build has none, and gcloud would try to download them.
        if line.startswith("gcloud alpha") and not (sdk_folder() / "lib/surface/alpha").is_dir():
            pytest.skip("needs gcloud's alpha commands")
        return self._run(["bash", "-c", line], variables)

    def _run(self, command, variables):
        done = subprocess.run(
            command, env=self.env | variables, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=180
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout
