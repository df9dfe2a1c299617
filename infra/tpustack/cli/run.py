"""tpustack run"""

import sys
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from tpustack import targets
from tpustack.cli import forked
from tpustack.cli.job_options import CommandArgument, EnvOption, read_command
from tpustack.cli.options import StackOption
from tpustack.cli.output import agrees, print_lines, terminal
from tpustack.cli.stacks import find_workspace, open_session
from tpustack.core.errors import TpustackError
from tpustack.core.people import submitter
from tpustack.core.records import Attempt, Desired, Teardown
from tpustack.core.threads import Task
from tpustack.project.deployment import Deployment, cached_deployment

if TYPE_CHECKING:
    from tpustack.control.handle import StackHandle
    from tpustack.control.submission import Submission
    from tpustack.core.protocol import Overview
    from tpustack.hooks.pod import Pod


def run(
    command: CommandArgument = None,
    stack: StackOption = None,
    name: Annotated[str | None, typer.Option(metavar="JOB", help="The job's name, and so its output folder.")] = None,
    env: EnvOption = None,
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Return once the job runs everywhere.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before ending another job.")] = False,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Add a number to a used name, for a new output folder.")
    ] = False,
) -> None:
    """Send what changed, restart the job on all workers and follow it. Exits as the job did; Ctrl-C detaches."""
    line = read_command(command, has_variables=bool(env))
    workspace = find_workspace(stack)

    def read(deployment: Deployment, job_name: str | None = name) -> "Submission":
        from tpustack.project.launch import CommandLine, read_submission

        return read_submission(workspace, deployment, targets.connect, CommandLine("run", job_name, line, env or []))

    # Reading the project and logging in each begin with slow imports, so they go side by side.
    session = None
    known = cached_deployment(workspace)
    if not known:
        session = open_session(workspace)
        known = session.deployment
    await_submission = forked.start(partial(read, known))
    session = session or open_session(workspace)
    opening = Task(session.open_for_launch)
    sys.setswitchinterval(0.0002)  # or each packet of the login would wait 5 ms for this thread
    from tpustack.code.upload import start_reading_manifest
    from tpustack.control import follow
    from tpustack.control.launch import is_relaunch, submit

    def read_ahead() -> None:
        held = opening.result()[1].code
        if held and session.handle.records:
            start_reading_manifest(session.handle.records, held)

    Task(read_ahead)  # a failure of the login is raised below
    submission = await_submission()
    pod, overview = opening.result()
    handle = session.handle
    if session.deployment.owner != known.owner:  # the cache was of a stack that has been made again since
        submission = read(session.deployment)
    given_name = submission.name
    if fresh and (unused := _unused_name(handle, pod, overview, given_name)) != given_name:
        submission = read(session.deployment, unused)
        terminal.note(
            f"This is job {unused}, and {given_name} keeps its output. Give --name {unused} to go on with it."
        )
    for warning in submission.warnings:
        terminal.warn(warning)
    desired = overview.desired or Desired()
    has_queue = any(job.queued for job in overview.results.unfinished(desired.jobs))
    if command and not has_queue and (teardown := desired.limits.teardown) is not Teardown.NEVER:
        terminal.warn(f"This command is now the job, so job.teardown ({teardown.value}) frees the slice after it.")

    if session.deployment.keeper and (unstored := sorted(submission.secrets.keys() - set(session.deployment.secrets))):
        terminal.warn(
            f"The keeper does not have the secret {', '.join(unstored)}, so it cannot recover this job. "
            "`pulumi up` stores it."
        )

    def before_ending(attempt: Attempt) -> None:
        if not submission.has_command:
            raise TpustackError(
                f"The workload has no `run`, so job {attempt.job.name} goes on. Give a command after `--`."
            )
        if attempt.job.launcher == "up" and attempt.job.name == submission.name:  # it is replaced, and not put back
            attempt = replace(attempt, job=replace(attempt.job, queued=False))
        is_dropped = not attempt.job.queued and attempt.job.name != submission.name
        if is_dropped and any(job.after == attempt.job.id for job in overview.results.unfinished(desired.jobs)):
            _confirm(f"{attempt.stop_warning()} The jobs whose --after names it are skipped.", ask=not yes)
        elif not is_relaunch(attempt.job, given_name, submitter()):
            _confirm(attempt.stop_warning(), ask=not yes)

    parting = "Interrupted during the launch. `tpustack status` shows what is running."
    try:
        try:
            job = submit(handle, pod, overview, submission, before_ending)
        except TpustackError:
            if fresh:
                _give_back_name(handle, submission.name)
            raise
        parting = "Detached; the job goes on. `tpustack logs` follows it, `tpustack stop` ends it."
        attempt = follow.wait_for_start(pod, job)
        if not detach:
            attempt = follow.follow_logs(handle, pod, attempt, print_lines)
            terminal.note(attempt.describe())
            raise typer.Exit(attempt.exit_code)
    except KeyboardInterrupt:
        terminal.note(f"\n{parting}")
        raise typer.Exit(130) from None


def _unused_name(handle: "StackHandle", pod: "Pod", overview: "Overview", name: str) -> str:
    from tpustack.control.job_names import take_fresh_name
    from tpustack.control.queue import queue_on

    return take_fresh_name(queue_on(handle, pod, overview), name, pod.info.zone)


def _give_back_name(handle: "StackHandle", name: str) -> None:
    from tpustack.control.job_names import give_back_names

    if handle.records:
        give_back_names(handle.records, [name])


def _confirm(warning: str, ask: bool) -> None:
    terminal.warn(warning)
    if ask and not agrees("Stop it?"):
        raise TpustackError("Nothing was launched, and that job goes on.")
