"""tpustack watch"""

from typing import Annotated

import typer

from tpustack.cli.options import StackOption


def watch(
    stack: StackOption = None,
    once: Annotated[bool, typer.Option("--once", help="Make one pass and exit, for cron.")] = False,
) -> None:
    """Recover from preemption, from the last launch's snapshot, until the job ends. Needs a bucket."""
    from tpustack.project.watcher import Watcher
    from tpustack.project.workspace import open_workspace

    raise typer.Exit(Watcher(open_workspace(stack)).run(once))
