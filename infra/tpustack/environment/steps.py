"""The steps of set-up, each a script with its arguments and files."""

import re

from tpustack.core.digests import digest_of
from tpustack.core.spec import Step
from tpustack.environment.frameworks import framework
from tpustack.environment.job import JobSpec
from tpustack.environment.scripts import script
from tpustack.gcp.context import WorkerTraits

UV = "uv==0.13.15"
TPU_LIBRARIES = ["libtpu", "libtpu-nightly"]
_GOOGLE_REGISTRY = re.compile(r"[\w.-]+\.pkg\.dev|([\w-]+\.)?gcr\.io")


def base_steps(job: JobSpec, traits: WorkerTraits) -> list[Step]:
    """Return the steps that come before the requirements can be resolved."""
    steps = []
    if job.python:
        wanted = [job.python, job.spare_pythons] if job.spare_pythons else [job.python]
        steps.append(Step("python", script("python"), wanted, {"uv.txt": UV}))
    if job.apt and traits.may_change_system:
        steps.append(Step("apt", script("apt"), job.apt, interruptible=False))  # killing dpkg damages the system
    if job.source:
        steps.append(source_step(job))
    return steps


def source_step(job: JobSpec) -> Step:
    assert job.source
    arguments = [job.source.git, job.source.commit, job.source.token or "", str(job.source.submodules).lower()]
    return Step("source", script("source"), arguments)


def lock_key(job: JobSpec, repository: str | None) -> str:
    """Return the digest of everything that decides the resolved requirements, or the image."""
    if job.container:
        return digest_of(job.container.image, job.build, job.build and repository)
    asked = {"framework", "version", "python", "source", "packages", "install"}
    return digest_of(job.model_dump(include=asked, exclude_defaults=True))


def resolve_step(job: JobSpec, has_chips: bool) -> Step:
    lines = [line for line in job.packages.lines if line != "--pre"]
    options = ["--prerelease=allow"] if "--pre" in job.packages.lines else []
    options += [] if has_chips else [f"--no-emit-package={name}" for name in TPU_LIBRARIES]
    ours = framework(job.framework).requirements(job.version, has_chips) if job.install else []
    inputs = {"requirements.in": [*lines, *ours, "pip"], "constraints.in": job.packages.constraints}
    files = {name: "".join(f"{line}\n" for line in content) for name, content in inputs.items()}
    return Step("resolve", script("resolve"), [job.packages.project or "", *options], files)


def pull_step(image: str, repository: str | None, own_image_tries: int) -> Step:
    host = image.partition("/")[0]
    ours = bool(repository and image.startswith(f"{repository}/"))
    login = host if ours or _GOOGLE_REGISTRY.fullmatch(host) else ""
    return Step("pull", script("pull"), [image, str(own_image_tries if ours else 3), login])


def install_step(job: JobSpec, traits: WorkerTraits) -> Step:
    chosen = framework(job.framework)
    files = {"hook.py": traits.site_hook + chosen.site_hook, "finish.py": chosen.finish}
    left_out = [] if traits.has_chips else TPU_LIBRARIES
    return Step("install", script("install"), [job.packages.project or "", *left_out], files)


def user_step(commands: str) -> Step:
    return Step("setup", commands, memo={"commands": digest_of(commands)})


def probe_step(name: str, program: str) -> Step:
    """Return a step whose Python sets `found`. It runs away from the code, which could shadow the framework."""
    report = "\nimport json, os\nwith open(os.environ['RESULT'], 'w') as file:\n    json.dump(found, file)\n"
    return Step(name, 'cd "$STEP" && exec python3 probe.py', files={"probe.py": program + report})
