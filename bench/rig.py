"""A private rehearsal cloud, a slice of OpenSSH workers in it, and each tool's way of driving them."""

import os
import random
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest.mock import patch

from bench.results import Sample, measure
from support.driver import Driver
from support.gcloud import Gcloud
from support.project import BIN, Project
from support.waiting import processes_under, until
from tpustack.core.files import user_cache
from tpustack.rehearsal.client import Rehearsal

FILE_BYTES = 25_000
JOB = "sleep 3600"
_KILL = "[ ! -f job.pid ] || kill $(cat job.pid)"
_START = f"setsid {JOB} </dev/null >job.log 2>&1 & echo $! >job.pid"
_SSH = "ssh -F ssh_config -o KexAlgorithms=curve25519-sha256"


@contextmanager
def private_cloud() -> Iterator[Rehearsal]:
    """Also keeps this process, and all that it starts, out of the user's Pulumi and Google settings."""
    shared = user_cache()
    with tempfile.TemporaryDirectory(prefix="tpustack-bench-") as scratch:
        for name in list(os.environ):
            if name.startswith(("GOOGLE_", "GCLOUD_", "PULUMI_", "CLOUDSDK_", "PYTHONDONTWRITEBYTECODE")):
                del os.environ[name]
        os.environ.setdefault("UV_CACHE_DIR", str(shared.parent / "uv"))
        os.environ.update(
            PATH=f"{BIN}:{os.environ['PATH']}",
            XDG_CACHE_HOME=scratch,
            TPUSTACK_REHEARSAL_DIR=f"{scratch}/cloud",
            TPUSTACK_NO_DOWNLOAD="1",
            PULUMI_HOME=f"{scratch}/pulumi",
            PULUMI_CONFIG_PASSPHRASE="",
            PULUMI_SKIP_UPDATE_CHECK="true",
            PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION="true",
        )
        user_cache().mkdir()
        (user_cache() / "engine").symlink_to(shared / "engine")
        cloud = Rehearsal.join()
        try:
            yield cloud
        finally:
            cloud.control("wipe")
            cloud.control("quit_when_idle")
            until(lambda: not processes_under(cloud.folder), "the rehearsal to exit")


@contextmanager
def empty_project(cloud: Rehearsal, workers: int) -> Iterator[Project]:
    project = Project(Path(tempfile.mkdtemp(dir=cloud.folder.parent), "project"))
    project.configure(tpu={"accelerator": f"v4-{8 * workers}"})
    project.workload(run=f"exec {JOB}")
    os.environ["PULUMI_BACKEND_URL"] = project.backend_url
    with chdir(project.root):
        yield project
    cloud.control("reset")
    shutil.rmtree(project.root.parent)
    until(lambda: not any(cloud.folder.glob("workers/*/*")), "the workers' disks to go")  # or it slows the next case


class Rig:
    """Bringing the slice up is not measured, so it is done without the engine. The first `run` sets it up."""

    def __init__(self, cloud: Rehearsal, project: Project) -> None:
        self.cloud, self.project = cloud, project
        self.driver = Driver(project, cloud)
        project.configure(workload=None)
        with patch("tpustack.hooks.setup.prepare_slice"):  # it installs the agent, which `run` also does
            self.driver.up()
        project.configure(workload="job")
        deployment = self.driver.open_to_commands()
        cloud.control("faults", ssh_server="openssh")
        self.homes = self.driver.homes()
        self.workers = len(self.homes)
        self._chance = random.Random(0)
        self._files = self._edits = 0
        self._node = [deployment.pod["nodes"][0], f"--zone={deployment.pod['zone']}"]
        config = subprocess.run(["tpustack", "ssh", "-s", "dev", "--config"], capture_output=True, check=True)
        Path("ssh_config").write_bytes(config.stdout)
        self._gcloud = None

    def tpustack(self, command: str, *arguments: str) -> Sample:
        return measure("tpustack", command, "-s", "dev", *arguments)

    def gcloud(self, line: str) -> Sample:
        """`line` is shell in which $SSH and $SCP address every worker."""
        first = not self._gcloud
        self._gcloud = gcloud = self._gcloud or Gcloud(self.cloud, self.project.root / "gcloud")
        if first:  # it adds its key to the node
            gcloud("compute", "tpus", "tpu-vm", "ssh", *self._node, *gcloud.ssh_flags, "--command=true")
        start, (node, zone) = "gcloud compute tpus tpu-vm", self._node
        variables = {
            "NODE": node,
            "SSH": f"{start} ssh {node} {zone} --worker=all {' '.join(gcloud.ssh_flags)}",
            "SCP": f"{start} scp {zone} --worker=all --recurse --scp-flag=-P{gcloud.port} --scp-flag=-F/dev/null",
        }
        return measure("sh", "-ec", line, env=gcloud.env | variables)

    def parallel(self, line: str) -> Sample:
        """`line` is shell that runs for all workers at once, each as the host dev-$0."""
        return measure("sh", "-c", f'seq 0 {self.workers - 1} | xargs -P 0 -n 1 sh -ec "$0"', line)

    def exec_with_ssh(self) -> Sample:
        return self.parallel(f"{_SSH} dev-$0 true")

    def write_tree(self, files: int) -> None:
        """Text that compresses to about half, in folders of 50 files. Trees of different sizes share no content."""
        if files == self._files:
            return
        self._files = files
        for index in range(files):
            path = self.project.code / f"package{index // 50}" / f"module{index}.py"
            path.parent.mkdir(exist_ok=True)
            path.write_text(self._chance.randbytes(FILE_BYTES // 2).hex())

    def relaunch(self, tool: str) -> Sample:
        """Change one file and restart the job. The edit is then looked for on every worker."""
        self._edits += 1
        edited = self.project.code / "package0" / "module0.py"
        edited.write_text(f"{self._edits:{FILE_BYTES}}")
        code = shlex.quote(str(self.project.code))
        if tool == "tpustack":
            sample, folder = self.tpustack("run", "--detach"), ".tpustack/code"
        elif tool == "gcloud":
            steps = f"$SCP {code} $NODE:; $SSH --command='{_KILL}'; $SSH --command='{_START}'"
            sample, folder = self.gcloud(steps), "job"
        else:
            steps = f"rsync -a --delete -e '{_SSH}' {code}/ dev-$0:synced/; {_SSH} dev-$0 '{_KILL}; {_START}'"
            sample, folder = self.parallel(steps), "synced"
        copies = {(home / folder / "package0" / edited.name).read_text() for home in self.homes}
        assert copies == {edited.read_text()}, f"{tool} did not deliver the edit"
        return sample

    def bytes_sent(self) -> int:
        """Over SSH, while links are metered, and to the bucket."""
        state = self.cloud.control("state")
        return state["uploaded_by_user"] + sum(worker["received"] for worker in state["workers"])

    @contextmanager
    def relayed(self, delay: float) -> Iterator[None]:
        self.cloud.control("faults", link_delay=delay)
        yield
        self.cloud.control("faults", link_delay=None)
