"""tpustack exec"""

from typing import Annotated

import typer

from tpustack.cli.options import StackOption, WorkerOption, parse_duration, parse_workers, shell_text
from tpustack.cli.output import print_lines, terminal
from tpustack.cli.stacks import find_workspace, open_session
from tpustack.core.protocol import Execute
from tpustack.hooks.shell import execute, summary


def exec_(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND", help="One line of shell, or a program and its arguments.")
    ],
    stack: StackOption = None,
    worker: WorkerOption = None,
    host: Annotated[bool, typer.Option("--host", help="In the worker's home, outside the job's environment.")] = False,
    timeout: Annotated[str | None, typer.Option(metavar="DURATION", help="End the command after this long.")] = None,
) -> None:
    """Run a command once on every worker, in the job's environment. Fails if it fails on any."""
    request = Execute(shell_text(command), not host, parse_duration("--timeout", timeout))
    pod, _ = open_session(find_workspace(stack)).open()
    try:
        outcomes = execute(pod, parse_workers(worker, len(pod.everyone)), request, print_lines)
    finally:
        terminal.clear()
    highest = max((reply.code for reply in outcomes.results.values()), default=0)
    if outcomes.errors or highest:
        terminal.note(summary(outcomes))
        raise typer.Exit(highest or 1)
