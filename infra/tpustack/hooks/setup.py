"""Brings every worker's environment to what the job asks for, doing only the steps that each one lacks."""

import json
from typing import Any

from tpustack.agent.leader import FAILURE_GRACE
from tpustack.agent.wire import Json
from tpustack.config import catalog
from tpustack.core.errors import TpustackError
from tpustack.core.pod import name_workers
from tpustack.environment import image, steps
from tpustack.environment.frameworks import framework
from tpustack.environment.steps import Step
from tpustack.hooks import sync
from tpustack.hooks.context import JobContext
from tpustack.hooks.pod import Pod, WorkersError
from tpustack.hooks.worker import Worker
from tpustack.store.records import Policy, Records

_VERSIONS = "from importlib.metadata import version\nfound = {{name: version(name) for name in {names!r}}}\n"
_NO_ENVIRONMENT: Json = {"variables": {}, "unset": [], "secrets": {}}


def prepare_slice(pod: Pod, records: Records | None, policy: Policy) -> None:
    """What a slice needs with or without a job: the agent, its startup script finished, and its time limit."""
    pod.call("installing the agent", "jobs.inspect", {"with_memo": False})
    if records:
        site = records.site(pod.info.zone, pod.info.request, pod.info.nodes[0])
        records.set_policy(policy)
        args = {"site": site, "releases": policy.releases, "patience": pod.timing.settle}
        pod.each("checking the workers' access", lambda w: w.call("release.check_access", args), pod.workers[:1])
        if policy.releases:
            pod.each("starting the timer", lambda w: w.call("release.start_timer", {"site": site}), pod.workers[:2])
    if pod.info.has_startup_script:
        step = {"step": steps.startup_step().dump(), "environment": _NO_ENVIRONMENT, "position": None}
        pod.call("the startup script", "steps.run", step | {"limit": pod.timing.step, "spare": 0})


class Setup:
    def __init__(self, context: JobContext) -> None:
        self._context = context
        self._pod = context.pod
        self._job = context.job
        self._traits = context.cloud.workers
        self._position = 0
        self._digest = ""
        self._way_made = False

    def ensure(self) -> str:
        """Returns the lock: the pinned requirements, or the image by digest."""
        job = self._job
        for step in steps.base_steps(job, self._traits):
            for other in {text.strip() for text in self._ensure(step).values() if text}:  # only `python` answers
                self._pod.progress.warn(f"Python {job.python} cannot be had here, so this runs on {other}.")
        key = steps.lock_key(job, self._context.repository)
        lock = self._lock(key)
        step = self._pull_step(lock) if job.container else steps.install_step(job, lock, self._traits)
        if self._ensure(step.remembering(key=key, lock=lock)) and job.apt and not self._traits.may_change_system:
            self._pod.progress.note(f"Skipped apt ({', '.join(job.apt)}): these workers share this machine.")
        if job.setup:
            self._ensure(steps.user_step(job.setup))
        self._ensure_devices(lock if job.container else None)
        return lock

    def _advance(self, step: Step) -> tuple[Step, int, list[Worker]]:
        """The step with its digest, its position, and the workers that have not done it."""
        step, position = step.after(self._digest), self._position
        self._digest, self._position = step.digest, position + 1
        done = {index: seen["setup"]["done"] for index, seen in self._context.seen.items()}
        return step, position, [w for w in self._pod.workers if done[w.index][position : position + 1] != [step.digest]]

    def _ensure(self, step: Step) -> dict[int, Any]:
        """The results of the workers that had to run it."""
        step, position, behind = self._advance(step)
        if not behind:
            return {}
        self._make_way()
        results = self._run(step, behind, position)
        for worker in behind:
            self._context.seen[worker.index]["setup"]["done"][position:] = [step.digest]
        return results

    def _make_way(self) -> None:
        """A running job must not have its environment changed under it."""
        if not self._way_made:
            args = {"status": "replaced", "reason": "", "grace": FAILURE_GRACE}
            for index, job in self._pod.call("stopping the old job", "jobs.stop", args).items():
                self._context.seen[index]["job"] = job
            sync.send_code(self._context)
            self._way_made = True

    def _run(
        self, step: Step, workers: list[Worker], position: int | None = None, image: str | None = None, limit: float = 0
    ) -> dict[int, Any]:
        timing = self._pod.timing
        common = {
            "step": step.dump(),
            "position": position,
            "limit": limit or timing.step,
            "spare": self._traits.spare_bytes,
        }

        def run(worker: Worker) -> Any:
            environment = self._context.environment(worker, {"TPUSTACK_POLL": str(timing.poll)}, image)
            return worker.call("steps.run", common | {"environment": environment})

        self._pod.progress.status(f"set-up step {step.name}")
        return self._pod.each(f"set-up step {step.name}", run, workers, together=bool(limit))

    def _lock(self, key: str) -> str:
        """Resolved once: every worker, and every later slice of this stack, gets the same answer."""
        context, snapshots = self._context, self._context.snapshots
        memo = context.seen[0]["setup"]
        if memo.get("key") == key and context.image in (None, memo["lock"]):
            return str(memo["lock"])
        lock = context.image or (snapshots and snapshots.lock(key)) or self._resolve()
        if snapshots:
            snapshots.save_lock(key, lock)
        return lock

    def _resolve(self) -> str:
        context, job, first = self._context, self._job, self._pod.workers[:1]
        if job.build:
            assert context.repository
            return image.build_and_push(context.cloud, job, context.tree, context.repository, self._pod.progress)
        if job.container and job.container.image:
            reference = job.container.image
            return image.by_digest(reference, self._run(self._pull_step(reference), first)[0].split())
        if job.packages.local_files:
            sync.send_code(context)
        return str(self._run(steps.resolve_step(job, self._traits.has_chips), first)[0])

    def _pull_step(self, reference: str) -> Step:
        timing = self._pod.timing
        return steps.pull_step(reference, self._context.repository, round(timing.settle / timing.poll))

    def _ensure_devices(self, image: str | None) -> None:
        chosen, pod = framework(self._job.framework), self._pod
        mark = Step("check", "", [self._job.framework, self._job.version or "", *pod.info.node_ids])
        mark, position, behind = self._advance(mark)
        if not (behind and chosen.device_check):
            return
        self._make_way()
        pod.call("freeing the chips", "jobs.make_way", self._context.way_arguments(None))
        # Versions first and apart: workers that disagree would hang in the device check rather than fail.
        versions = self._probe("versions", _VERSIONS.format(names=chosen.distributions), image)
        common = max(versions.values(), key=list(versions.values()).count)
        pinned = self._job.version and not common[chosen.distributions[0]].startswith(self._job.version)
        _compare(versions, common | ({chosen.distributions[0]: self._job.version} if pinned else {}))
        hardware = catalog.accelerator(pod.info.accelerator)
        expected = chosen.expected_devices(hardware, len(pod.info.nodes), self._traits.has_chips)
        devices = self._probe("devices", chosen.device_check, image)
        _compare(devices, expected)
        self._run(mark, pod.workers, position)
        facts = ", ".join(f"{name} {value}" for name, value in (common | devices[0]).items())
        pod.progress.note(f"Checked {name_workers(list(devices))}: {facts}.")
        if chosen.cpu_caveat and not self._traits.has_chips:
            pod.progress.warn(chosen.cpu_caveat)

    def _probe(self, name: str, program: str, image: str | None) -> dict[int, Json]:
        found = self._run(steps.probe_step(name, program), self._pod.workers, None, image, self._pod.timing.check)
        return {index: json.loads(text) for index, text in found.items()}


def _compare(found: dict[int, Json], expected: Json) -> None:
    errors = {}
    for index, facts in found.items():
        if wrong := [
            f"{key}: expected {value}, found {facts[key]}" for key, value in expected.items() if facts[key] != value
        ]:
            errors[index] = TpustackError(
                f"{'; '.join(wrong)}. Check `framework`, `setup` and `env`; nothing was launched."
            )
    if errors:
        raise WorkersError("the framework check", errors)
