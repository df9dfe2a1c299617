"""Options that several commands share."""

import re
import shlex
from typing import Annotated

import typer

from tpustack.cli.output import terminal
from tpustack.core import durations
from tpustack.core.errors import TpustackError


def _stack_names(incomplete: str) -> list[str]:
    from tpustack.config.stack_file import stack_names
    from tpustack.core.files import project_root

    try:
        return [name for name in stack_names(project_root()) if name.startswith(incomplete)]
    except TpustackError:
        return []


def _name_in_advice(stack: str | None) -> str | None:
    """Have even an error about another argument recommend commands for this stack."""
    terminal.stack = stack or None
    return stack


StackOption = Annotated[
    str | None,
    typer.Option(
        "--stack",
        "-s",
        metavar="STACK",
        help="Pulumi's selected stack by default.",
        autocompletion=_stack_names,
        callback=_name_in_advice,
    ),
]
WorkerOption = Annotated[
    str | None, typer.Option("--worker", "-w", metavar="LIST", help="Such as 0,2-5. All by default.")
]
OfOption = Annotated[
    str | None, typer.Option("--of", metavar="SLICE", help="Read a colleague's: a slice or bucket from `tpustack ls`.")
]
ProjectOption = Annotated[
    str | None, typer.Option("--project", metavar="PROJECT", help="The Google project. The stack's by default.")
]


def parse_workers(text: str | None, count: int) -> list[int]:
    if text in (None, "all"):
        return list(range(count))
    chosen: set[int] = set()
    for part in str(text).split(","):
        span = re.fullmatch(r"\s*(\d+)(?:-(\d+))?\s*", part)
        if not span or not int(span[1]) <= int(span[2] or span[1]) < count:
            if count == 1:
                raise TpustackError(f"--worker {text}: the slice has only worker 0.")
            raise TpustackError(f"--worker {text}: the workers are 0 to {count - 1}. Write a list such as 0,2-5.")
        chosen.update(range(int(span[1]), int(span[2] or span[1]) + 1))
    return sorted(chosen)


def parse_archived_workers(text: str | None) -> list[int] | None:
    """Parse a selection for a slice whose size is no longer known. None stands for all."""
    return parse_workers(text, 1 << 16) if text not in (None, "all") else None


def parse_duration(flag: str, text: str | None) -> float | None:
    if text is None:
        return None
    try:
        return durations.parse_duration(text)
    except ValueError as error:
        raise TpustackError(f"{flag}: {error}.") from None


def shell_text(words: list[str]) -> str:
    """Return a line of shell: one argument is that already. Several are a program and its exact arguments."""
    return words[0] if len(words) == 1 else shlex.join(words)
