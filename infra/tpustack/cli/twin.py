"""A stack's local twin: a private project under .tpustack/ with its own backend and cloud."""

import os
import re
import shutil
import signal
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import yaml

from tpustack.cli.logs import exit_code, follow_to_end
from tpustack.cli.output import print_lines, terminal
from tpustack.cli.run import read_secrets
from tpustack.config.stack_file import read_stack, stack_names, stack_path
from tpustack.control.plan import Plan, make_plan, workload_folder
from tpustack.core.errors import SliceLostError, TpustackError
from tpustack.core.files import project_root
from tpustack.project.binary import NoEngineError, find_pulumi, installed_pulumi
from tpustack.project.scaffold import write_project
from tpustack.project.session import Session
from tpustack.project.watcher import Watcher
from tpustack.project.workspace import TWIN_SUFFIX, Workspace, enter_twin, selected_stack, twin_folder
from tpustack.rehearsal.client import Rehearsal, is_held

_LIMITS = (
    "A rehearsal cannot show speed, chip memory, TPU kernels, quota, IAM or Google's network. "
    "It ran on CPU devices, against a stand-in for Google Cloud."
)
_NOTICE = 2
# JAX's CPU collectives announce every connection, from several threads at once. A TPU prints none of it.
_GLOO = re.compile(rb"(\[Gloo\] Rank |is connected to|peer ranks\.|Expected number of connected peer ranks is :)")


def _print_without_gloo(workers: list[int], lines: list[bytes]) -> None:
    print_lines(
        workers, [line for line in lines if not _GLOO.search(line) or _GLOO.sub(b"", line).strip(b" 0123456789")]
    )


class Twin:
    def __init__(self, stack: str | None) -> None:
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
        self._preempted = False

    def rehearse(self, workload: Path | None, keep: bool, preempt_after: float | None) -> int:
        plan = self._plan(workload)
        if preempt_after and not (plan.job and plan.stack.config.bucket and plan.stack.config.tpu.create == "queued"):
            raise TpustackError("--preempt recovers as `watch` does, which needs a workload, a bucket and a queue.")
        os.environ.update(read_secrets(self._original, plan))  # while the user's own backend is still selected
        kept = self._is_running()
        if not kept:
            shutil.rmtree(self._folder, ignore_errors=True)
        workspace = self._write(plan)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        signal.signal(signal.SIGHUP, signal.default_int_handler)
        cloud = Rehearsal.join()
        try:
            code = self._run(workspace, cloud, plan, preempt_after)
        except KeyboardInterrupt:
            code = 130
        finally:
            if not keep:
                self._tear_down(workspace, cloud)
        terminal.note(_LIMITS)
        if plan.stack.config.bucket and not keep and installed_pulumi():
            terminal.note("The next rehearsal empties the bucket's folder.")
        terminal.note(f"The rehearsal failed with exit code {code}; see above." if code else "The rehearsal succeeded.")
        if keep:
            name = self._original.name
            terminal.note(
                f"Kept. Try `tpustack status -s {workspace.name}`; end it with `tpustack rehearse -s {name} --destroy`."
            )
        return code

    def destroy_kept(self) -> int:
        if not self._is_running():
            raise TpustackError(f"No rehearsal of {self._original.name} is up.")
        self._tear_down(enter_twin(self._root, self._original.name), Rehearsal.join())
        return 0

    def _is_running(self) -> bool:
        return (self._folder / "cloud").is_dir() and is_held(self._folder / "cloud" / "daemon.lock")

    def _plan(self, workload: Path | None) -> Plan:
        stack = read_stack(self._root, self._original.name)
        tpu = stack.config.tpu
        changes = {
            "target": "local",
            "workload": str(workload.absolute()) if workload else stack.config.workload,
            "job": stack.config.job.model_copy(update={"wait": False}),
            # What exists only in the real project is made afresh.
            "tpu": tpu.model_copy(update={"create": "queued"}) if tpu.create == "existing" else tpu,
            **{key: type(store)() for key in ("bucket", "registry") if (store := getattr(stack.config, key))},
        }
        return make_plan(self._root, replace(stack, config=stack.config.model_copy(update=changes)))

    def _write(self, plan: Plan) -> Workspace:
        write_project(self._folder)
        (self._root / ".tpustack" / ".gitignore").write_text("*\n")
        (self._folder / "backend").mkdir(exist_ok=True)
        workspace = enter_twin(self._root, self._original.name)
        config = plan.stack.config.model_dump(mode="json", exclude_defaults=True)
        if plan.job:
            config["workload"] = os.path.relpath(workload_folder(self._root, plan.stack), self._folder)
        path = stack_path(self._folder, workspace.name)
        earlier = yaml.safe_load(path.read_text()) if path.exists() else {}  # for its salt
        # Quoted, so that the engine changes no scalar.
        path.write_text(
            yaml.safe_dump(earlier | {"config": {f"tpustack:{k}": v for k, v in config.items()}}, default_style='"')
        )
        return workspace

    def _run(self, workspace: Workspace, cloud: Rehearsal, plan: Plan, preempt_after: float | None) -> int:
        try:
            find_pulumi()
        except NoEngineError as error:
            from tpustack.rehearsal.engineless import train_without_engine

            terminal.warn(f"{error}\nRehearsing through the hooks alone, without Pulumi or a bucket.")
            return train_without_engine(plan, cloud, _print_without_gloo)
        workspace.pulumi("stack", "select", "--create", workspace.stack)
        if code := self._pulumi(workspace, "up"):
            return code
        if not plan.job:
            return 0
        timer = threading.Timer(preempt_after or 0, self._preempt, [cloud])
        if preempt_after:
            timer.start()
        try:
            code = self._follow(workspace)
        finally:
            timer.cancel()
        if preempt_after and not self._preempted:
            terminal.warn("The job ended before --preempt took the slice away. Choose a shorter time.")
        if self._preempted and code not in (0, 130):
            timer.join()
            records = Session(workspace).records()
            saved = records and records.has_output(plan.job.name)
            Watcher(workspace).run(once=True)
            code = self._follow(workspace)
            if not saved:
                terminal.warn("The job had saved nothing in $TPUSTACK_OUTPUT when preempted, so it started over.")
        return code

    def _preempt(self, cloud: Rehearsal) -> None:
        self._preempted = True
        terminal.note("Taking the slice away, as a preemption would.")
        cloud.control("preempt", notice=_NOTICE)

    def _follow(self, workspace: Workspace) -> int:
        session = Session(workspace, cached=False)
        try:
            pod, workers = session.pod()
            with pod:
                job = workers[0].call("jobs.inspect", {"with_memo": False})["job"]
                return follow_to_end(pod, workers, job["name"], job["attempt"], _print_without_gloo)
        except SliceLostError as error:
            records = session.records()
            record = records and records.job()  # it may have ended, and the slice released itself
            terminal.note(record.describe() if record and record.status != "running" else str(error))
            return exit_code(record or None)

    def _pulumi(self, workspace: Workspace, verb: str) -> int:
        command = [
            str(find_pulumi()),
            verb,
            "--yes",
            "--skip-preview",
            "--suppress-outputs",
            "--stack",
            workspace.stack,
        ]
        terminal.note(f"$ pulumi {verb} --stack {workspace.stack}")
        with subprocess.Popen(command, cwd=workspace.root) as process:
            try:
                return process.wait()
            except KeyboardInterrupt:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(2)  # from a terminal it got the signal too
                process.terminate()
                process.wait()
                raise

    def _tear_down(self, workspace: Workspace, cloud: Rehearsal) -> None:
        try:
            with suppress(NoEngineError):
                self._pulumi(workspace, "destroy")
        finally:
            cloud.control("wipe")
            cloud.control("quit_when_idle")
            deadline = time.monotonic() + 60
            while self._is_running() and time.monotonic() < deadline:
                time.sleep(0.05)
