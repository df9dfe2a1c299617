"""Cuts one worker's output into lines. A progress bar, which redraws one line, becomes a line now and then."""

import math
import re

_LONGEST_LINE = 1 << 16
_CURSOR_UP = b"\x1b[A"  # a nested bar goes down a line, draws, and comes back up
_WAY_DOWN = re.compile(rb"\n{2,8}(?=\r[^\n]*\x1b\[A)")  # one newline for each level


class LineSplitter:
    def __init__(self, redraw_interval: float) -> None:
        self.unfinished = b""  # what follows the last newline or redraw
        self._interval = redraw_interval
        self._is_bar = False  # whether that text began with a redraw
        self._unshown = b""  # the bar's latest whole state, until it is shown
        self._shown = b""
        self._shown_at = self._fed_at = -math.inf

    def feed(self, data: bytes, now: float) -> list[bytes]:
        text = self.unfinished + data
        has_nested_bars = _CURSOR_UP in text
        if has_nested_bars:
            text = _WAY_DOWN.sub(b"\n", text)
        *lines, rest = text.split(b"\n")
        if data:
            self._fed_at = now
        if lines:
            lines = self._finish(lines, has_nested_bars)
        if b"\r" in rest[:-1]:
            drawn, _, rest = rest.rpartition(b"\r")
            self._is_bar, self._unshown = True, _last_state(drawn) or self._unshown
        elif len(rest) > _LONGEST_LINE:
            lines, rest = [*lines, rest], b""
        self.unfinished = rest
        return lines + self.due(now)

    def _finish(self, lines: list[bytes], has_nested_bars: bool) -> list[bytes]:
        """Return these whole lines, but for those that only redraw a nested bar."""
        if self._unshown and not lines[0].strip(b"\r"):  # the newline ends the bar
            lines[0] = self._unshown
        elif self._is_bar:
            lines[0] = b"\r" + lines[0]  # as it came
        self._is_bar, self._unshown, self._shown = False, b"", b""
        if not has_nested_bars:
            return lines
        kept = []
        for line in lines:
            if b"\r" in line and line.endswith(_CURSOR_UP):
                self._unshown = _last_state(line)
            else:
                kept.append(line)
        return kept

    def due(self, now: float) -> list[bytes]:
        """Return the bar's state if it is time to show one. tqdm redraws ten times a second."""
        if now - self._shown_at < self._interval:
            return []
        is_stalled = self._is_bar and now - self._fed_at >= self._interval
        state = self._unshown or (_last_state(self.unfinished) if is_stalled else b"")
        self._unshown = b""
        if not state or state == self._shown:
            return []
        self._shown, self._shown_at = state, now
        return [state]

    def end(self) -> list[bytes]:
        last, self.unfinished, self._unshown = self.unfinished or self._unshown, b"", b""
        return [last] if last and last != self._shown else []


def _last_state(drawn: bytes) -> bytes:
    return drawn.replace(_CURSOR_UP, b"").rstrip(b"\r ").rpartition(b"\r")[2]
