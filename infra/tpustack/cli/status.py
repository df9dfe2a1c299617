"""tpustack status"""

import json
import shutil
import sys
import time
from typing import Annotated, NoReturn

import typer

from tpustack import targets
from tpustack.cli.layout import is_terminal
from tpustack.cli.live_view import LiveView
from tpustack.cli.options import StackOption
from tpustack.cli.output import print_result, terminal
from tpustack.cli.report import render
from tpustack.cli.stacks import find_workspace
from tpustack.core.errors import TpustackError
from tpustack.core.terminal_text import safe_text
from tpustack.project.reporter import Reporter

_REFRESH_SECONDS = 3


def status(
    stack: StackOption = None,
    watch: Annotated[bool, typer.Option("--watch", help="A live view, with the chips' load over time.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object per refresh.")] = False,
) -> None:
    """Show the slice, its cost so far, and what each worker does."""
    reporter = Reporter(find_workspace(stack), targets.connect, terminal)
    if watch and not as_json and is_terminal(sys.stdout):
        _show_live(reporter)
    while True:
        report = reporter.gather()
        terminal.clear()
        if as_json:
            print(json.dumps(report), flush=True)
        else:
            print_result(terminal.for_stack(render(report)))
        if not watch:
            return
        time.sleep(_REFRESH_SECONDS)


def _show_live(reporter: Reporter) -> NoReturn:
    """Redraw in place until Ctrl-C. Once there is a picture, a look that fails does not end it."""
    view, report = LiveView(), reporter.gather()
    print("\x1b[H\x1b[J", end="")
    while True:
        terminal.clear()
        lines = view.draw(report, *shutil.get_terminal_size())
        print("\x1b[H" + "".join(f"{safe_text(line)}\x1b[K\n" for line in lines) + "\x1b[J", end="", flush=True)
        while True:
            time.sleep(_REFRESH_SECONDS)
            try:
                report = reporter.gather()
                break
            except TpustackError as error:
                terminal.status(f"Not up to date: {error}")
