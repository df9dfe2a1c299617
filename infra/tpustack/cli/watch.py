"""tpustack watch"""

from typing import Annotated

import typer

from tpustack.cli.options import StackOption
from tpustack.cli.stacks import find_workspace, open_session
from tpustack.project.watcher import Watcher


def watch(
    stack: StackOption = None,
    once: Annotated[bool, typer.Option("--once", help="Recover if that is needed now, and exit. For cron.")] = False,
) -> None:
    """Buy a new slice after each preemption, and hand it the job, until the job ends. Needs a bucket."""
    raise typer.Exit(Watcher(open_session(find_workspace(stack), cached=False), once).run())
