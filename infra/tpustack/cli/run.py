"""tpustack run"""

import re
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tpustack.cli.options import StackOption, shell_text
from tpustack.core.errors import TpustackError

if TYPE_CHECKING:
    from tpustack.control.plan import Plan
    from tpustack.hooks.pod import Pod
    from tpustack.project.session import Session
    from tpustack.project.workspace import Workspace


def run(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND]", help="Instead of the workload's `run`.")
    ] = None,
    stack: StackOption = None,
    name: Annotated[str | None, typer.Option(metavar="JOB", help="The job's name, and so its output folder.")] = None,
    env: Annotated[
        list[str] | None, typer.Option("--env", "-e", metavar="K=V", help="Set a variable. Repeatable.")
    ] = None,
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Return once the job runs everywhere.")] = False,
) -> None:
    """Send what changed, restart the job on all workers and follow it. Exits as the job did; Ctrl-C detaches."""
    from concurrent.futures import ThreadPoolExecutor

    from tpustack.project.session import Session
    from tpustack.project.workspace import open_workspace

    workspace = open_workspace(stack)
    session = Session(workspace)
    # Logging in is mostly waiting, so it goes on while the code is read. Nothing changes before both have succeeded.
    sys.setswitchinterval(0.0002)  # or each packet of each login would wait 5 ms for this thread
    looking = ThreadPoolExecutor(1).submit(_look, session)
    plan = _plan(workspace, name, shell_text(command) if command else None, env or [])
    secrets = read_secrets(workspace, plan)

    from tpustack.cli.logs import follow_to_end
    from tpustack.hooks.context import JobContext
    from tpustack.hooks.launch import LaunchOptions, launch

    assert plan.job and plan.tree
    pod, seen = looking.result()
    cloud, repository = session.cloud, plan.repository(session.deployment.owner)
    url = repository and cloud.repository_url(plan.stack.config.tpu.region, repository)
    context = JobContext(pod, cloud, session.records(), plan.job, plan.tree, secrets, url, seen=seen)
    if command and (teardown := plan.stack.config.job.teardown) != "never":
        pod.progress.warn(f"This command is now the job, so job.teardown ({teardown}) frees the slice after it.")
    flag = f" -s {stack}" if stack else ""
    parting = f"Interrupted during the launch. `tpustack status{flag}` shows what is running."
    try:
        record = launch(context, LaunchOptions("run", plan.stack.config.job.stall_limit, plan.declared()))
        parting = f"Detached; the job goes on. `tpustack logs{flag}` follows it, `tpustack stop{flag}` ends it."
        raise typer.Exit(0 if detach else follow_to_end(pod, pod.workers, record.name, record.attempt))
    except KeyboardInterrupt:
        pod.progress.note(f"\n{parting}")
        raise typer.Exit(130) from None


def _look(session: "Session") -> tuple["Pod", dict[int, Any]]:
    pod, _ = session.pod()
    return pod, pod.inspect()


def _plan(workspace: "Workspace", name: str | None, command: str | None, assignments: list[str]) -> "Plan":
    from tpustack.config.document import Document
    from tpustack.config.stack import JobConfig
    from tpustack.config.stack_file import read_stack
    from tpustack.control.plan import make_plan, with_overrides

    if wrong := [text for text in assignments if not re.match(r"[^=]+=", text)]:
        raise TpustackError(f"--env {wrong[0]}: write NAME=VALUE.")
    variables = dict(text.split("=", 1) for text in assignments)
    Document("the command line", {"name": name, "env": variables}, key_prefix="--").parse(JobConfig)
    plan = make_plan(workspace.root, read_stack(workspace.root, workspace.name), remember_hashes=True)
    if not plan.job:
        raise TpustackError(f"Stack {workspace.name} has no workload. Set tpustack:workload, or use `tpustack exec`.")
    return with_overrides(plan, name, command, variables)


def read_secrets(workspace: "Workspace", plan: "Plan") -> dict[str, str]:
    import json

    from tpustack.environment.job import secret_values

    names = plan.job.secrets if plan.job else []
    configured = {}
    if plan.stack.secrets.keys() & set(names):
        configured = json.loads(workspace.pulumi("config", "get", "tpustack:secrets", "--stack", workspace.stack))
    return secret_values(
        names, {name: value if isinstance(value, str) else json.dumps(value) for name, value in configured.items()}
    )
