"""tpustack exec"""

from typing import Annotated

import typer

from tpustack.cli.options import StackOption, WorkerOption, parse_duration, shell_text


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
    from tpustack.cli.output import print_lines, terminal
    from tpustack.hooks.lines import LineMerger
    from tpustack.hooks.shell import execute, summary
    from tpustack.project.session import Session
    from tpustack.project.workspace import open_workspace

    limit, text = parse_duration("--timeout", timeout), shell_text(command)
    pod, chosen, errors = Session(open_workspace(stack)).reach(worker)
    reachable = [each for each in chosen if each.index not in errors]
    merger = LineMerger([each.index for each in reachable], print_lines, window=2)
    try:
        outcomes = pod.attempt(
            "running", lambda each: execute(each, text, not host, limit, merger), reachable, tick=merger.tick
        )
    finally:
        merger.close()
        terminal.clear()
    errors |= outcomes.errors
    if errors or any(outcomes.results.values()):
        terminal.note(summary(outcomes.results, errors))
        raise typer.Exit(max(outcomes.results.values(), default=0) or 1)
