"""The one preemption that a rehearsal can be asked to suffer."""

import threading

from tpustack.cli.output import terminal
from tpustack.rehearsal.client import Rehearsal

NOTICE_SECONDS = 2


class Preemption:
    """Takes the slice away after a time, or when the job prints a text, whichever comes first."""

    def __init__(self, after: float | None = None, text: str | None = None) -> None:
        self.is_wanted = bool(after or text)
        self.has_happened = False
        self._after = after
        self._text = text
        self._woken = threading.Event()
        self._is_cancelled = False
        self._thread: threading.Thread | None = None

    def start(self, cloud: Rehearsal) -> None:
        if self.is_wanted:
            self._thread = threading.Thread(target=self._await_the_moment, args=[cloud])
            self._thread.start()

    def read(self, lines: list[bytes]) -> None:
        if self._text and any(self._text in line.decode(errors="replace") for line in lines):
            self._woken.set()

    def finish(self) -> None:
        """Call it off, or wait for the end of one that has begun."""
        self._is_cancelled = True
        self._woken.set()
        if self._thread:
            self._thread.join()

    def describe_miss(self) -> str:
        if self._text:
            return "The job ended before --preempt-at took the slice away. Choose a text that it prints earlier."
        return "The job ended before --preempt took the slice away. Choose a shorter time."

    def _await_the_moment(self, cloud: Rehearsal) -> None:
        self._woken.wait(self._after)
        if not self._is_cancelled:
            self.has_happened = True
            terminal.note("Taking the slice away, as a preemption would.")
            cloud.control("preempt", notice=NOTICE_SECONDS)
