"""Runs the workers' own resolve step on the client, for a real worker's platform, installing nothing."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

from uv import find_uv_bin

from tpustack.code.tree import Tree
from tpustack.core.errors import TpustackError
from tpustack.core.spec import Step
from tpustack.environment import steps
from tpustack.environment.frameworks import framework
from tpustack.environment.job import JobSpec
from tpustack.environment.requirements import is_local

_PLATFORM = "x86_64-manylinux_2_31"  # Ubuntu 20.04, the oldest runtime image


def resolve_for_worker(job: JobSpec, tree: Tree, has_chips: bool) -> str:
    """Resolve the requirements, and return a one-line summary of the lock."""
    if job.container:
        return "nothing to resolve: the image brings its own packages"
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        (home / "code").symlink_to(tree.folder)
        start = home / "code"
        if job.source and (job.packages.project or any(map(is_local, job.packages.lines))):
            start = home / "source"
            start.mkdir()
            _run(steps.source_step(job), [], job, home, start)
        lock = _run(
            steps.resolve_step(job, has_chips),
            [f"--python-platform={_PLATFORM}", f"--python-version={job.python}"],
            job,
            home,
            start,
        )
    pins = [line for line in lock.splitlines() if not line.startswith("-") or line.startswith("-e")]
    names = {name.replace("_", "-") for name in (*framework(job.framework).distributions, "libtpu")}
    shown = [pin for pin in pins if re.split(r"[=\s]", pin)[0] in names]
    summary = f"{len(pins)} packages for {_PLATFORM}"
    return f"{summary}: {', '.join(shown)}" if shown else summary


def _run(step: Step, more: list[str], job: JobSpec, home: Path, start: Path) -> str:
    for name, text in {**step.files, "result": ""}.items():
        (home / name).write_text(text)
    ours = {"UV": find_uv_bin(), "STEP": str(home), "RESULT": str(home / "result"), "TPUSTACK_POLL": "1"}
    ours |= {"TPUSTACK_CODE": str(home / "code"), "TPUSTACK_SOURCE": str(home / "source")}
    offline = {"UV_PYTHON_DOWNLOADS": "never"} if os.environ.get("TPUSTACK_NO_DOWNLOAD") else {}
    command = ["bash", "-eo", "pipefail", "-c", step.script, step.name, *step.arguments, *more]
    done = subprocess.run(
        command, cwd=start, env=os.environ | offline | job.variables | ours, capture_output=True, text=True
    )
    if done.returncode:
        words = done.stderr.strip()
        for name in job.secrets:
            words = words.replace(os.environ.get(name) or "\0", "[secret]")
        raise TpustackError(f"The step `{step.name}` of {job.name} would fail on a worker:\n{words[-3000:]}")
    return (home / "result").read_text()
