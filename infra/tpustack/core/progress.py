"""How long-running code reports to whoever started it, and learns that it was cancelled."""

import threading
import time
from collections.abc import Iterator

from tpustack.core.errors import CancelledError


class Progress:
    """Says nothing. Subclasses write to Pulumi's display or to the terminal."""

    def __init__(self, cancelled: threading.Event | None = None) -> None:
        self.cancelled = cancelled or threading.Event()

    def status(self, text: str) -> None:
        """What is happening now; the next status replaces it."""

    def note(self, text: str) -> None:
        """Something that stays on the screen."""

    def warn(self, text: str) -> None:
        """Something that the user should act on."""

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
