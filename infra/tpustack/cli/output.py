"""Output that is right in a terminal, in a pipe and with NO_COLOR. Results go to stdout, all else to stderr."""

import os
import sys
import time
from typing import TextIO

from tpustack.cli.layout import folded_table, is_terminal, shorten, width_of, wrap
from tpustack.core.progress import Progress
from tpustack.core.terminal_text import safe_text
from tpustack.core.workers import worker_ranges
from tpustack.project.advice import advise, advise_on_folder

_COLOURS = {"error": 31, "warning": 33, "label": 36}
_PIPED_STATUS_INTERVAL = 5
_USUAL_WIDTH = 80


def paint(text: str, role: str, stream: TextIO) -> str:
    return f"\x1b[{_COLOURS[role]}m{text}\x1b[0m" if is_terminal(stream) and not os.environ.get("NO_COLOR") else text


class Terminal(Progress):
    """A status is one line that is redrawn, or in a pipe an occasional line."""

    def __init__(self) -> None:
        super().__init__()
        self.stack: str | None = None  # to name in the commands that messages recommend
        self.piped_statuses_left: float = float("inf")
        self._drawn = False
        self._piped: str | None = None
        self._last = ("", time.monotonic())

    def status(self, text: str) -> None:
        if is_terminal(sys.stderr):
            line = shorten("".join(filter(str.isprintable, text)), (width_of(sys.stderr) or _USUAL_WIDTH) - 1)
            print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
            self._drawn = True
        elif text != self._last[0] and time.monotonic() - self._last[1] > _PIPED_STATUS_INTERVAL:
            self._last = (text, time.monotonic())
            if self.piped_statuses_left > 0:
                self.piped_statuses_left -= 1
                self.note(text)
                self._piped = text

    def keep_status(self, text: str) -> None:
        """Leave a status on the screen. A pipe may have had it as its last line already."""
        if text != self._piped:
            self.note(text)

    def clear(self) -> None:
        if self._drawn:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
            self._drawn = False

    def note(self, text: str) -> None:
        self.clear()
        self._piped = None
        print(wrap(safe_text(self.for_stack(text)), width_of(sys.stderr)), file=sys.stderr, flush=True)

    def for_stack(self, text: str) -> str:
        """Return the text with the stack and the project named in the commands that it recommends."""
        return advise_on_folder(advise(self.stack, text) if self.stack else text)

    def warn(self, text: str) -> None:
        complain("warning", text)


terminal = Terminal()


def agrees(question: str) -> bool:
    """Ask a person in a terminal. Anywhere else, nobody can answer, and that counts as yes."""
    import typer

    return not (sys.stdin.isatty() and is_terminal(sys.stderr)) or typer.confirm(question, err=True)


def complain(level: str, text: str) -> None:
    terminal.note(f"{paint(f'{level}:', level, sys.stderr)} {text}")


def print_lines(workers: list[int], lines: list[bytes]) -> None:
    if lines:
        label = f"{paint(f'[{worker_ranges(workers)}]', 'label', sys.stdout)} ".encode()
        terminal.clear()
        sys.stdout.buffer.write(label + (b"\n" + label).join(lines) + b"\n")
        sys.stdout.buffer.flush()


def print_result(text: str) -> None:
    """Print sentences, or labels with their texts, to stdout."""
    print(wrap(safe_text(text), width_of(sys.stdout)), flush=True)


def print_table(rows: list[list[str]]) -> None:
    print(safe_text(folded_table(rows, width_of(sys.stdout))), flush=True)
