"""Shows how far a transfer has come."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tpustack.cli.layout import is_terminal
from tpustack.cli.output import terminal


@contextmanager
def show_transfer(title: str) -> Iterator[Callable[[int, int | None], None]]:
    if not is_terminal(sys.stderr):
        yield lambda done, total: terminal.status(f"{title}: {done / 1e6:,.0f} MB")
        return
    from rich import console, progress  # slow to import, and of no use in a pipe

    terminal.clear()
    columns = (title, progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn())
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
