"""A stack and its workload, read and checked as a whole before anything is called."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from tpustack.capacity.spec import Policy
from tpustack.code.tree import Tree, scan
from tpustack.config import names
from tpustack.config.catalog import PRICE_SOURCE
from tpustack.config.document import InvalidKeyError, suggestion
from tpustack.config.stack_file import Stack
from tpustack.config.workload import Workload, load_workload
from tpustack.environment import frameworks
from tpustack.environment.image import build_digest
from tpustack.environment.job import JobSpec
from tpustack.environment.requirements import read_packages


@dataclass(frozen=True)
class Plan:
    stack: Stack
    job: JobSpec | None = None
    tree: Tree | None = None

    @property
    def bucket(self) -> str | None:
        bucket = self.stack.config.bucket
        return (bucket.name or names.default_bucket(self.stack.required_project(), self.stack.name)) if bucket else None

    def repository(self, owner: str) -> str | None:
        registry = self.stack.config.registry
        return (registry.name or names.Names(self.stack.name, owner).tag) if registry else None

    @property
    def policy(self) -> Policy:
        job = self.stack.config.job
        limits = job.model_dump(include={"teardown", "retries", "preemption_retries"})
        return Policy(ttl=job.ttl, digest=self.job and self.job.digest, **limits)

    def warnings(self) -> list[str]:
        config = self.stack.config
        doubts = [(("tpu", key), problem) for key, problem in config.tpu.doubts()]
        if config.network.access != "external" and not config.network.nat and self.job and not self.job.container:
            doubts.append(
                (("network", "access"), "workers cannot reach PyPI unless the network has NAT. See network.nat")
            )
        if config.tpu.capacity == "spot" and self.job and not config.bucket:
            doubts.append((("tpu", "capacity"), "with no bucket, a preemption loses every checkpoint"))
        return [self.stack.document.describe(path, problem) for path, problem in doubts]

    def cost(self) -> str:
        tpu = self.stack.config.tpu
        if tpu.hourly_cost is None:
            return "unknown for this type"
        terms = "spot" if tpu.capacity == "spot" else "on demand"
        caveat = "" if tpu.capacity in ("spot", "on-demand") else f", which {tpu.capacity} terms may undercut"
        return f"about ${tpu.hourly_cost:,.2f} per hour {terms} in {tpu.region}{caveat} ({PRICE_SOURCE})"


def make_plan(root: Path, stack: Stack, remember_hashes: bool = False) -> Plan:
    if not stack.config.workload:
        return Plan(stack)
    folder = workload_folder(root, stack)
    workload, document = load_workload(folder, root, rehearsed=stack.config.target == "local")
    try:
        code = (folder / workload.code).resolve()
        if not code.is_dir():
            raise InvalidKeyError("code", f"there is no folder {workload.code} beside this file. Correct the path")
        tree = scan(code, remember_hashes)
        job = _job_spec(stack, workload, folder, tree)
        frameworks.framework(job.framework).validate(job)
    except InvalidKeyError as error:
        raise document.error(error.path, str(error)) from None
    if job.build and not stack.config.registry:
        problem = "this workload builds a Dockerfile, and the image needs a home. Add `tpustack:registry: {}`"
        raise stack.document.error(("workload",), problem)
    return Plan(stack, job, tree)


def workload_folder(root: Path, stack: Stack) -> Path:
    name = (stack.config.workload or "").removesuffix("workload.yaml")
    for folder in (root / "workloads" / name, root / os.path.expanduser(name)):
        if (folder / "workload.yaml").is_file():
            return folder.resolve()
    known = [path.parent.name for path in root.glob("workloads/*/workload.yaml")]
    missing = name if "/" in name else f"workloads/{name}"
    raise stack.document.error(("workload",), f"there is no {missing}/workload.yaml. {suggestion(name, known)}")


def _job_spec(stack: Stack, workload: Workload, folder: Path, tree: Tree) -> JobSpec:
    name, _, version = (part.strip() for part in workload.framework.replace("_", "-").partition("=="))
    if version.count(".") == 1:
        version += ".0"
    variables = workload.env | stack.config.job.env
    container, build = workload.container, None
    if container and container.dockerfile:
        dockerfile = os.path.relpath(folder / container.dockerfile, tree.folder)
        if dockerfile not in tree.files:
            raise InvalidKeyError(
                "container", f"there is no {container.dockerfile} in the code folder. Correct the path"
            )
        container, build = container.model_copy(update={"dockerfile": dockerfile}), build_digest(tree, dockerfile)
    # The user's own machine may be unable to download a Python that they never asked for.
    any_python = stack.config.target == "local" and not (workload.python or container)
    return JobSpec(
        name=stack.config.job.name or names.slug(folder.name) or "job",
        framework=name,
        version=version or None,
        python=None if container else frameworks.choose_python(name, version or None, workload.python),
        spare_pythons=frameworks.supported_pythons(name, version or None) if any_python else None,
        packages=read_packages(workload, folder, tree),
        container=container,
        build=build,
        variables={key: value for key, value in variables.items() if value is not None},
        unset=sorted(key for key, value in variables.items() if value is None),
        code=tree.digest,
        **workload.model_dump(include={"apt", "source", "install", "setup", "run", "workdir", "secrets"}),
    )


def with_overrides(plan: Plan, name: str | None, command: str | None, variables: dict[str, str]) -> Plan:
    assert plan.job
    job = plan.job
    changes = {"name": name or job.name, "run": command or job.run, "variables": job.variables | variables}
    return replace(
        plan, job=job.model_copy(update=changes | {"unset": [key for key in job.unset if key not in variables]})
    )
