"""A stack's local twin: a private project under .tpustack/ with its own backend and cloud."""

import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from enum import Enum
from pathlib import Path

import yaml

from tpustack.capacity.backend import Phase
from tpustack.cli.engine import run_engine
from tpustack.cli.output import print_lines, terminal
from tpustack.cli.preemption import NOTICE_SECONDS, Preemption
from tpustack.cli.signals import interrupt_on_termination
from tpustack.cli.stacks import open_session
from tpustack.config.data import DatasetConfig
from tpustack.config.stack import BucketConfig, RegistryConfig
from tpustack.config.stack_file import read_stack, stack_names, stack_path
from tpustack.control import follow
from tpustack.control.datasets import put_stand_ins, stand_ins
from tpustack.control.handle import StackHandle
from tpustack.control.plan import Plan, make_plan, workload_folder
from tpustack.core.errors import SliceLostError, TpustackError
from tpustack.core.files import project_root
from tpustack.core.records import Job
from tpustack.hooks.lines import Sink
from tpustack.hooks.pod import Pod
from tpustack.project.binary import NoEngineError, find_pulumi, installed_pulumi
from tpustack.project.scaffold import write_project
from tpustack.project.secrets import read_secrets, read_webhook
from tpustack.project.watcher import Watcher
from tpustack.project.workspace import TWIN_SUFFIX, Workspace, enter_twin, selected_stack, twin_folder
from tpustack.rehearsal.client import Rehearsal, is_running
from tpustack.rehearsal.engineless import train_without_engine

_LIMITS = (
    "A rehearsal cannot show speed, chip memory, TPU kernels, quota, IAM or Google's network. "
    "It ran on CPU devices, against a stand-in for Google Cloud."
)
_RECOVERING = "The TPU was lost. Recovering, as `watch` or a keeper would."
_EMPTY_FOLDER = ".tpustack/empty"
_MAINTENANCE_SECONDS = 5
_PIPED_STATUSES = 6


def _read_settings(path: Path) -> dict[str, object]:
    """Return what a twin's stack file holds, or nothing if it is missing or damaged."""
    with suppress(FileNotFoundError, ValueError, RecursionError, yaml.YAMLError):
        if isinstance(settings := yaml.safe_load(path.read_bytes()), dict):
            return settings
    return {}


class Fault(Enum):
    PREEMPT = "preempt"
    REBOOT = "reboot"
    MAINTENANCE = "maintenance"


class Twin:
    def __init__(self, stack: str | None, verbose: bool = False) -> None:
        self._verbose = verbose
        self._root = project_root()
        names = stack_names(self._root)
        name = (
            stack
            or selected_stack(self._root)
            or ("local" if "local" in names else names[0] if len(names) == 1 else None)
        )
        if not name:
            raise TpustackError(
                f"Which stack? Pass -s with one of: {', '.join(names) or '(none; run `tpustack init`)'}"
            )
        self._original = Workspace(self._root, name.removesuffix(TWIN_SUFFIX))
        self._folder = twin_folder(self._root, self._original.name)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Refuse while another `rehearse` has this twin, since each would tear down the other's cloud."""
        self._folder.parent.mkdir(parents=True, exist_ok=True)
        (self._root / ".tpustack" / ".gitignore").write_text("*\n")
        with (self._root / ".tpustack" / f"rehearse-{self._original.name}.lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise TpustackError(
                    f"Another `tpustack rehearse` of {self._original.name} is running. "
                    "Wait for it, or end it with Ctrl-C."
                ) from None
            yield

    def rehearse(self, workload: Path | None, keep: bool, preemption: Preemption) -> int:
        plan = self._plan(workload)
        can_recover = plan.job and plan.stack.config.bucket and plan.stack.config.tpu.create == "queued"
        if preemption.is_wanted and not can_recover:
            raise TpustackError("--preempt recovers as `watch` does, which needs a workload, a bucket and a queue.")
        os.environ.update(read_secrets(self._original, plan))  # while the user's own backend is still selected
        notify, webhook = plan.stack.config.job.notify, read_webhook(self._original, plan.stack)
        if notify and webhook:
            os.environ[notify.secret] = webhook.url
        kept = self._is_running()
        if not kept:
            shutil.rmtree(self._folder, ignore_errors=True)
        workspace = self._write(plan)
        terminal.stack = workspace.stack
        if not self._verbose:
            terminal.piped_statuses_left = _PIPED_STATUSES
        interrupt_on_termination()
        cloud = Rehearsal.join()
        try:
            code = self._run(workspace, cloud, plan, preemption)
            verdict = f"failed with exit code {code}; see above" if code else "succeeded"
        except KeyboardInterrupt:
            code, verdict = 130, "was interrupted"
        finally:
            if not keep:
                self._tear_down(workspace, cloud)
        terminal.note(_LIMITS)
        if plan.stack.config.bucket and not keep and installed_pulumi():
            terminal.note("The next rehearsal empties the bucket's folder.")
        terminal.note(f"The rehearsal {verdict}.")
        if keep:
            terminal.note(
                f"Kept. Try `tpustack status`; end it with `tpustack rehearse -s {workspace.name} --destroy`."
            )
        return code

    def destroy_kept(self) -> int:
        if not self._is_running():
            raise TpustackError(f"No rehearsal of {self._original.name} is up.")
        self._tear_down(enter_twin(self._root, self._original.name), Rehearsal.join())
        terminal.note(f"The rehearsal of {self._original.name} is destroyed.")
        return 0

    def cause(self, fault: Fault) -> None:
        """Make a fault happen to the kept rehearsal, or else to the stack itself if it is a local one."""
        name = self._original.name
        workspace = enter_twin(self._root, name) if self._is_running() else self._original
        if workspace is self._original and read_stack(self._root, name).config.target != "local":
            raise TpustackError(
                f"--fault needs a rehearsal that is up, and {name} is a real stack. "
                f"Run: tpustack rehearse -s {name}{TWIN_SUFFIX} --keep"
            )
        terminal.stack = workspace.stack
        session = open_session(workspace, cached=False)
        status = session.locate() if session.deployment.target == "local" else None
        if not status or status.phase is not Phase.READY:
            raise TpustackError(f"Stack {workspace.name} has no local slice that is ready. See `tpustack status`.")
        mender = "The keeper" if session.deployment.keeper else "`tpustack watch` or `pulumi up`"
        if fault is Fault.PREEMPT:
            Rehearsal.join().control("preempt", notice=NOTICE_SECONDS, node_ids=status.node_ids)
            terminal.note(f"Took {status.name} away, as a preemption would. {mender} recovers.")
        elif fault is Fault.MAINTENANCE:
            Rehearsal.join().control("maintenance", seconds=_MAINTENANCE_SECONDS, node_ids=status.node_ids)
            terminal.note(
                f"Began maintenance on {status.name}. Its workers return in {_MAINTENANCE_SECONDS} seconds with empty "
                f"disks and new host keys. {mender} has them set up again."
            )
        else:
            Rehearsal.join().control("reboot", node_ids=status.node_ids)
            terminal.note(f"Rebooted the workers of {status.name}. A job that was running starts again by itself.")

    def _is_running(self) -> bool:
        return is_running(self._folder / "cloud")

    def _plan(self, workload: Path | None) -> Plan:
        stack = read_stack(self._root, self._original.name)
        tpu, keeper, bucket = stack.config.tpu, stack.config.keeper, stack.config.bucket
        changes = {
            "target": "local",
            "workload": str(workload.absolute()) if workload else stack.config.workload,
            "job": stack.config.job.model_copy(update={"wait": False}),
            "keeper": keeper.model_copy(update={"detach": False}) if keeper else None,
            # What exists only in the real project is made afresh.
            "tpu": tpu.model_copy(update={"create": "queued"}) if tpu.create == "existing" else tpu,
            "bucket": bucket and BucketConfig(mount=bucket.mount),
            "registry": stack.config.registry and RegistryConfig(),
            "data": self._with_stand_ins(stack.config.datasets) or stack.config.data,
        }
        return make_plan(self._root, replace(stack, config=stack.config.model_copy(update=changes)))

    def _with_stand_ins(self, datasets: dict[str, DatasetConfig]) -> dict[str, DatasetConfig]:
        """Give an empty folder to each dataset that has no stand-in, since the twin's cloud has no data."""
        filled = dict(datasets)
        for name, dataset in datasets.items():
            if not dataset.rehearsal:
                terminal.warn(f"$TPUSTACK_DATA/{name} is empty here. Add `rehearsal: FOLDER` to it, to stand in.")
                (self._root / _EMPTY_FOLDER).mkdir(parents=True, exist_ok=True)
                filled[name] = dataset.model_copy(update={"rehearsal": _EMPTY_FOLDER})
        return filled

    def _write(self, plan: Plan) -> Workspace:
        write_project(self._folder)
        (self._folder / "backend").mkdir(exist_ok=True)
        workspace = enter_twin(self._root, self._original.name)
        config = plan.stack.config.model_dump(mode="json", exclude_defaults=True)
        if plan.job:
            config["workload"] = os.path.relpath(workload_folder(self._root, plan.stack), self._folder)
        for name, folder in stand_ins(plan.stack).items():
            config["data"][name]["rehearsal"] = os.path.relpath(self._root / folder, self._folder)
        path = stack_path(self._folder, workspace.name)
        earlier = _read_settings(path)  # for its salt
        # Quoted, so that the engine changes no scalar.
        path.write_text(
            yaml.safe_dump(earlier | {"config": {f"tpustack:{k}": v for k, v in config.items()}}, default_style='"')
        )
        return workspace

    def _run(self, workspace: Workspace, cloud: Rehearsal, plan: Plan, preemption: Preemption) -> int:
        try:
            find_pulumi()
        except NoEngineError as error:
            terminal.warn(f"{error}\nRehearsing through the hooks alone, without Pulumi.")
            put_stand_ins(cloud.cloud(plan.stack.required_project()), self._root, plan.stack)
            return train_without_engine(plan, cloud, print_lines, terminal)
        workspace.pulumi("stack", "select", "--create", workspace.stack)
        if code := run_engine(workspace, "up", self._verbose):
            return code
        if not plan.job:
            return 0

        def print_and_read(workers: list[int], lines: list[bytes]) -> None:
            print_lines(workers, lines)
            preemption.read(lines)

        preemption.start(cloud)
        try:
            code = self._follow(workspace, print_and_read, preemption)
        finally:
            preemption.finish()
        if preemption.is_wanted and not preemption.has_happened:
            terminal.warn(preemption.describe_miss())
        if preemption.has_happened and code not in (0, 130):
            session = open_session(workspace, cached=False)
            records = session.handle.records
            saved = records and records.has_output(plan.job.name)
            Watcher(session, once=True).run()
            code = self._follow(workspace, print_lines)
            if not saved:
                terminal.warn("The job had saved nothing in $TPUSTACK_OUTPUT when preempted, so it started over.")
        return code

    def _follow(self, workspace: Workspace, sink: Sink, preemption: Preemption | None = None) -> int:
        """Show the job's output until it ends or its slice is lost. Returns its exit code."""
        session = open_session(workspace, cached=False)
        try:
            pod, overview = session.open_for_launch()
            desired = overview.desired
            if desired and desired.has_queue:
                with pod:
                    return _follow_queue(session.handle, pod, desired.jobs, sink)
            assert overview.attempt
            with pod:
                started = overview.attempt if overview.attempt.started else None
                attempt = started or follow.wait_for_start(pod, overview.attempt.job)
                ended = follow.follow_logs(session.handle, pod, attempt, sink)
        except SliceLostError as error:
            stored = follow.ended_by_itself(session.handle)
            loss = _RECOVERING if preemption and preemption.has_happened else str(error)
            terminal.note(stored.describe() if stored else loss)
            return stored.exit_code if stored else 1
        terminal.note(ended.describe())
        return ended.exit_code

    def _tear_down(self, workspace: Workspace, cloud: Rehearsal) -> None:
        # A Pulumi that was killed leaves its lock, and only `rehearse` can reach this backend to lift it.
        shutil.rmtree(self._folder / "backend" / ".pulumi" / "locks", ignore_errors=True)
        try:
            with suppress(NoEngineError):
                run_engine(workspace, "destroy", self._verbose)
        finally:
            cloud.control("wipe")
            cloud.control("quit_when_idle")
            deadline = time.monotonic() + 60
            while self._is_running() and time.monotonic() < deadline:
                time.sleep(0.05)


def _follow_queue(handle: StackHandle, pod: Pod, jobs: list[Job], sink: Sink) -> int:
    """Show one job after another. Returns the exit code of the first that failed."""
    codes = []
    for job in jobs:
        try:
            ended = follow.follow_logs(handle, pod, follow.wait_for_start(pod, job), sink)
        except SliceLostError:
            raise
        except TpustackError as error:
            terminal.note(str(error))
            codes.append(1)
        else:
            terminal.note(ended.describe())
            codes.append(ended.exit_code)
    return next((code for code in codes if code), 0)
