"""tpustack stop"""

from typing import Annotated

import typer

from tpustack.cli.options import StackOption, parse_duration


def stop(
    stack: StackOption = None,
    grace: Annotated[str, typer.Option(metavar="DURATION", help="The time between SIGTERM and SIGKILL.")] = "10s",
) -> None:
    """Stop the job on all workers. The slice stays, and bills."""
    from tpustack.cli.output import terminal
    from tpustack.hooks import verdict
    from tpustack.project.session import Session
    from tpustack.project.workspace import open_workspace

    seconds = parse_duration("--grace", grace) or 0
    session = Session(open_workspace(stack))
    pod, _, _ = session.reach()
    record = verdict.stop(pod, seconds)
    if record:
        verdict.mend_record(session.records(), record)
    terminal.note(record.describe() if record else "No job has run.")
    terminal.note("The slice is still up; `pulumi destroy` frees it.")
