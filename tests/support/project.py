"""A user's project in a temporary folder, and the real `pulumi` and `tpustack` commands in it."""

import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from contextlib import suppress
from pathlib import Path

import yaml

from tpustack.project.scaffold import write_project
from tpustack.project.workspace import local_backend

REPOSITORY = Path(__file__).parents[2]
BIN = Path(sys.prefix, "bin")
TPU = {"accelerator": "v4-16", "zone": "us-central2-b"}


class Command(subprocess.Popen):
    """A process in a group of its own, whose output can be read while it runs."""

    def __init__(self, arguments, cwd, env=None):
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        variables = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"} | (env or {})
        streams = {"stdin": subprocess.DEVNULL, "stdout": self._log, "stderr": self._log}
        super().__init__(list(map(str, arguments)), cwd=cwd, env=variables, start_new_session=True, **streams)

    @property
    def output(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode(errors="replace")

    def finish(self, code=0):
        """Returns the output. `code` is the exit status to expect; True for any failure, None for any."""
        self.wait(380)
        assert code is None or (self.returncode != 0 if code is True else self.returncode == code), self.output
        assert "bug in tpustack" not in self.output, self.output
        return self.output


class Project:
    def __init__(self, root):
        self.root = root
        self.backend = root.parent / "backend"
        self.backend.mkdir(parents=True, exist_ok=True)
        self.backend_url = local_backend(self.backend)
        write_project(root)
        self.code = root / "workloads" / "job"
        self.config = {"target": "local", "tpu": dict(TPU), "bucket": {}, "workload": "job"}
        self.spec = {"framework": "none", "python": "{}.{}".format(*sys.version_info), "run": "echo hello"}
        self._started = []
        self.configure()
        self.workload()

    def configure(self, **changes):
        """Mappings are merged one level deep, and None removes a key."""
        for key, value in changes.items():
            merged = self.config.get(key, {}) | value if isinstance(value, dict) else value
            self.config[key] = {k: v for k, v in merged.items() if v is not None} if isinstance(value, dict) else value
        self.config = {key: value for key, value in self.config.items() if value is not None}
        path = self.root / "stacks" / "Pulumi.dev.yaml"
        earlier = yaml.safe_load(path.read_text()) if path.exists() else {}
        kept = {k: v for k, v in earlier.get("config", {}).items() if k == "tpustack:secrets"}
        config = kept | {key if ":" in key else f"tpustack:{key}": value for key, value in self.config.items()}
        path.write_text(yaml.safe_dump(earlier | {"config": config}))

    def workload(self, **changes):
        self.spec = {key: value for key, value in (self.spec | changes).items() if value is not None}
        self.write("workload.yaml", yaml.safe_dump(self.spec))

    def write(self, name, text):
        """A file of the workload."""
        path = self.code / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def start(self, *arguments, env=None):
        self._started.append(Command(arguments, self.root, env))
        return self._started[-1]

    def pulumi(self, *arguments, code=0, env=None):
        if arguments[0] in ("up", "destroy", "refresh") and "--yes" not in arguments:
            arguments = (*arguments, "--yes", "--skip-preview")
        return self.start("pulumi", *arguments, env=env).finish(code)

    def tpustack(self, *arguments, code=0, env=None):
        return self.start("tpustack", *arguments, env=env).finish(code)

    def end_processes(self):
        for command in self._started:
            if command.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(command.pid, signal.SIGKILL)
                command.wait()
