"""tpustack status"""

import json
import sys
import time
from typing import Annotated

import typer

from tpustack.cli.options import StackOption


def status(
    stack: StackOption = None,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh until Ctrl-C.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object per refresh.")] = False,
) -> None:
    """Show the slice, its cost so far, and what each worker does."""
    from tpustack.cli.output import is_terminal, terminal
    from tpustack.cli.report import Reporter, render
    from tpustack.project.workspace import open_workspace

    reporter = Reporter(open_workspace(stack))
    while True:
        report = reporter.gather()
        terminal.clear()
        redraw = "\x1b[H\x1b[J" * (watch and is_terminal(sys.stdout))
        print(json.dumps(report) if as_json else redraw + render(report), flush=True)
        if not watch:
            return
        time.sleep(3)
