"""tpustack push"""

from pathlib import Path
from typing import Annotated

import typer

from tpustack.cli.meter import show_transfer
from tpustack.cli.options import StackOption, WorkerOption, parse_workers
from tpustack.cli.output import terminal
from tpustack.cli.stacks import find_workspace, open_session
from tpustack.core.workers import name_workers
from tpustack.hooks import transfer


def push(
    source: Annotated[Path, typer.Argument(exists=True, help="A file or folder.")],
    folder: Annotated[str, typer.Argument(help="Where to put it, relative to the job's working folder.")] = ".",
    stack: StackOption = None,
    worker: WorkerOption = None,
) -> None:
    """Copy a file or folder into a folder on every worker."""
    session = open_session(find_workspace(stack))
    pod, _ = session.open()
    chosen = parse_workers(worker, len(pod.everyone))
    with show_transfer("pushing") as meter:
        transfer.push(pod, chosen, source, folder, session.handle.records, meter)
    place = "the working folder" if folder == "." else f"the folder {folder}"
    terminal.note(f"Pushed {source} into {place} on {name_workers(chosen)}.")
