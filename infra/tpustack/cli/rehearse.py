"""tpustack rehearse"""

from pathlib import Path
from typing import Annotated

import typer

from tpustack.cli.options import StackOption, parse_duration
from tpustack.cli.preemption import Preemption
from tpustack.cli.twin import Fault, Twin
from tpustack.core.errors import TpustackError


def rehearse(
    stack: StackOption = None,
    workload: Annotated[Path | None, typer.Option(metavar="DIR", help="Instead of the stack's workload.")] = None,
    keep: Annotated[bool, typer.Option("--keep", help="Leave it up, for commands with -s STACK-rehearsal.")] = False,
    preempt: Annotated[
        str | None, typer.Option(metavar="AFTER", help="Take the slice away once, such as after 30s.")
    ] = None,
    preempt_at: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Take the slice away once, when the job prints this.")
    ] = None,
    destroy: Annotated[bool, typer.Option("--destroy", help="Only tear down a kept rehearsal.")] = False,
    fault: Annotated[
        Fault | None, typer.Option(help="Only make this happen now, to a kept rehearsal or a `target: local` stack.")
    ] = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Show all that Pulumi prints.")] = False,
) -> None:
    """Run a stack on this machine, for free: up, logs and destroy on a local twin. Exits as the job did."""
    preemption = Preemption(parse_duration("--preempt", preempt), preempt_at)
    twin = Twin(stack, verbose)
    if fault:
        if workload or keep or preemption.is_wanted or destroy:
            raise TpustackError("--fault acts on a rehearsal that is already up. Give it with no other flag than -s.")
        twin.cause(fault)
        return
    with twin.locked():
        raise typer.Exit(twin.destroy_kept() if destroy else twin.rehearse(workload, keep, preemption))
