"""tpustack run"""

import re
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from tpustack.cli.options import StackOption, shell_text
from tpustack.cli.output import is_terminal, print_lines, terminal
from tpustack.cli.stacks import find_workspace, open_session
from tpustack.control import follow
from tpustack.core.errors import TpustackError
from tpustack.core.records import Attempt, Teardown
from tpustack.core.threads import Task
from tpustack.project.workspace import Workspace

if TYPE_CHECKING:
    from tpustack.control.plan import Plan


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
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before ending another job.")] = False,
) -> None:
    """Send what changed, restart the job on all workers and follow it. Exits as the job did; Ctrl-C detaches."""
    workspace = find_workspace(stack)
    session = open_session(workspace)
    # Logging in is mostly waiting, so the config models are imported and the code is read meanwhile.
    sys.setswitchinterval(0.0002)  # or each packet of the login would wait 5 ms for this thread
    opening = Task(session.open_for_launch)
    from tpustack.control.submit import Submission, is_relaunch, submit, submitter
    from tpustack.project.secrets import read_secrets

    plan = _plan(workspace, name, shell_text(command) if command else None, env or [])
    assert plan.job and plan.tree
    job_name, secrets = plan.job.name, read_secrets(workspace, plan)
    pod, overview = opening.result()
    handle, repository = session.handle, plan.repository(session.deployment.owner)
    url = repository and handle.cloud.repository_url(plan.stack.config.tpu.region, repository)
    submission = Submission(plan.job, plan.tree, secrets, "run", plan.stack.config.job.stall_limit, url)
    if command and overview.desired and (teardown := overview.desired.limits.teardown) is not Teardown.NEVER:
        terminal.warn(f"This command is now the job, so job.teardown ({teardown.value}) frees the slice after it.")

    def before_ending(attempt: Attempt) -> None:
        if not is_relaunch(attempt.job, job_name, submitter()):
            _confirm(attempt.stop_warning(), ask=not yes)

    parting = "Interrupted during the launch. `tpustack status` shows what is running."
    try:
        job = submit(handle, pod, overview, submission, before_ending)
        parting = "Detached; the job goes on. `tpustack logs` follows it, `tpustack stop` ends it."
        attempt = follow.wait_for_start(pod, job)
        if not detach:
            attempt = follow.follow_logs(handle, pod, attempt, print_lines)
            terminal.note(attempt.describe())
            raise typer.Exit(attempt.exit_code)
    except KeyboardInterrupt:
        terminal.note(f"\n{parting}")
        raise typer.Exit(130) from None


def _confirm(warning: str, ask: bool) -> None:
    terminal.warn(warning)
    if ask and sys.stdin.isatty() and is_terminal(sys.stderr) and not typer.confirm("Stop it?", err=True):
        raise TpustackError("Nothing was launched, and that job goes on.")


def _plan(workspace: Workspace, name: str | None, command: str | None, assignments: list[str]) -> "Plan":
    from tpustack.config.document import Document
    from tpustack.config.stack import JobConfig
    from tpustack.config.stack_file import read_stack
    from tpustack.control.plan import make_plan, with_overrides

    if wrong := [text for text in assignments if not re.match(r"[^=]+=", text)]:
        raise TpustackError(f"--env {wrong[0]}: write NAME=VALUE.")
    variables = dict(text.split("=", 1) for text in assignments)
    if name is not None or variables:
        Document("the command line", {"name": name, "env": variables}, key_prefix="--").parse(JobConfig)
    plan = make_plan(workspace.root, read_stack(workspace.root, workspace.name), remember_hashes=True)
    if not plan.job:
        raise TpustackError(f"Stack {workspace.name} has no workload. Set tpustack:workload, or use `tpustack exec`.")
    return with_overrides(plan, name, command, variables)
