"""How long-running code reports to whoever started it, and learns that it was cancelled."""

from __future__ import annotations

import threading
import time
from typing import Iterator

from tpustack.core.errors import CancelledError


class Progress:
    """Says nothing. Subclasses write to Pulumi's display or to the terminal."""

    def __init__(self, cancelled: threading.Event | None = None) -> None:
        self.cancelled = cancelled or threading.Event()

    def status(self, text: str) -> None:
        """Show what is happening now. The next status replaces it."""

    def note(self, text: str) -> None:
        """Show something that stays on the screen."""

    def warn(self, text: str) -> None:
        """Show something that the user should act on."""

    def sleep(self, seconds: float) -> None:
        if self.cancelled.wait(seconds):
            raise CancelledError("Interrupted.")

    def polls(self, interval: float, limit: float) -> Iterator[float]:
        """Yield the seconds elapsed, at once and then every `interval`, until `limit` has passed."""
        start = time.monotonic()
        while True:
            yield time.monotonic() - start
            if time.monotonic() - start >= limit:
                return
            self.sleep(interval)
