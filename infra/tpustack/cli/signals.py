"""Lets a command clean up when it is ended by something other than Ctrl-C."""

import signal
import sys
from collections.abc import Callable
from types import FrameType


def interrupt_on_termination() -> None:
    """Treat SIGTERM and a closed terminal as Ctrl-C."""
    _handle_termination(signal.default_int_handler)


def exit_on_termination() -> None:
    """On SIGTERM or a closed terminal, run the clean-ups and exit with the shell's code for that signal."""
    _handle_termination(lambda number, _: sys.exit(128 + number))


def _handle_termination(handler: Callable[[int, FrameType | None], None]) -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # under nohup, it stays ignored
            signal.signal(number, handler)
