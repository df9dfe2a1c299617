"""tpustack init"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from tpustack.cli.layout import table
from tpustack.cli.output import print_result, terminal
from tpustack.core.progress import Progress
from tpustack.project.init import Choices, initialise


class _Notices(Progress):
    """Prints to the terminal, and goes on if the reader has left, so that no project is left half made."""

    def note(self, text: str) -> None:
        with suppress(OSError):
            terminal.note(text)

    def warn(self, text: str) -> None:
        with suppress(OSError):
            terminal.warn(text)


def init(
    folder: Annotated[
        Path | None,
        typer.Argument(
            help="By default the project you are in, this folder if it is empty, or ./tpu (./tpu-stacks with --run)."
        ),
    ] = None,
    stack: Annotated[
        str | None, typer.Option("--stack", "-s", metavar="STACK", help="Its name, dev by default.")
    ] = None,
    accelerator: Annotated[
        str | None, typer.Option(metavar="TYPE", help="By default v5litepod-16, or v5litepod-4 with --run.")
    ] = None,
    zone: Annotated[str | None, typer.Option(metavar="NAME", help="By default the cheapest that has the type.")] = None,
    capacity: Annotated[
        str | None,
        typer.Option(
            metavar="TERMS", help="spot, on-demand, reserved or flex-start. Spot by default, except for tpu7x."
        ),
    ] = None,
    project: Annotated[str | None, typer.Option(metavar="ID", help="The Google Cloud project.")] = None,
    private: Annotated[bool, typer.Option("--private", help="No public addresses: IAP and Cloud NAT.")] = False,
    keeper: Annotated[
        bool, typer.Option("--keeper", help="Recover from the cloud, and free the slice after 30 idle minutes.")
    ] = False,
    workload: Annotated[
        str | None, typer.Option(metavar="NAME", help="A name under workloads/, or a path. An example by default.")
    ] = None,
    from_gcloud: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="A `tpu-vm create` or `queued-resources create` to convert.")
    ] = None,
    run: Annotated[
        str | None,
        typer.Option(metavar="COMMAND", help="Write a workload that runs this on the current folder's code."),
    ] = None,
) -> None:
    """Start a project, or add a stack to one. Overwrites nothing, and calls nothing on Google Cloud."""
    choices = Choices(accelerator, zone, capacity, project, private, workload, from_gcloud, keeper, run)
    created = initialise(folder, stack, choices, _Notices())
    for path in created.written:
        print(f"wrote {os.path.relpath(path)}")
    print_result(f"\nNext:\n{table([['', *step] for step in created.next_steps])}")
