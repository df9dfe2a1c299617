"""Fits text and tables to the width of a terminal. What goes into a pipe is left as it is."""

import os
import re
import textwrap
from bisect import bisect_right
from contextlib import suppress
from itertools import accumulate
from typing import TextIO
from unicodedata import east_asian_width

# People copy these, so no line may end inside one.
_COMMAND = re.compile(r"`[^`]*`|(?<=[Rr]un: ).*|(?<=: )(?:tpustack|pulumi|gcloud) .*")
_LABEL = re.compile(r" *\S.*?  +(?=\S)")
_NO_BREAK = "\0"
_NARROWEST_TEXT = 30


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def width_of(stream: TextIO) -> int | None:
    """Return None for a pipe, and for a terminal that does not tell."""
    if not is_terminal(stream):
        return None
    with suppress(ValueError):
        return max(0, int(os.environ.get("COLUMNS", ""))) or None
    with suppress(OSError):
        return os.get_terminal_size(stream.fileno()).columns or None
    return None


def shorten(line: str, width: int) -> str:
    """Cut the line to that many of a terminal's cells, and mark the cut."""
    ends = list(accumulate(2 if east_asian_width(character) in ("W", "F") else 1 for character in line))
    if not ends or ends[-1] <= width:
        return line
    return line[: bisect_right(ends, width - 3)] + "..."[:width]


def wrap(text: str, width: int | None) -> str:
    """Break long lines between words. A line that starts with a label goes on under the text after that label."""
    if width is None:
        return text
    return "\n".join(_wrap_line(line, width) for line in text.split("\n"))


def _wrap_line(line: str, width: int) -> str:
    found = _LABEL.match(line)
    label = found[0] if found and found.end() <= width - _NARROWEST_TEXT else ""
    is_quoted = line[:1].isspace() and not label  # a command, or part of a log
    if len(line) <= width or is_quoted or _NO_BREAK in line:
        return line
    rest = _COMMAND.sub(lambda command: command[0].replace(" ", _NO_BREAK), line.removeprefix(label))
    indent = " " * len(label) + ("# " if rest.startswith("# ") else "")
    wrapper = textwrap.TextWrapper(width, label, indent, break_long_words=False, break_on_hyphens=False)
    return wrapper.fill(rest).replace(_NO_BREAK, " ")


def table(rows: list[list[str]]) -> str:
    widths = _column_widths(rows)
    return "\n".join(
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows
    )


def folded_table(rows: list[list[str]], width: int | None) -> str:
    """Put the columns that do not fit into further tables, each of which repeats the first column."""
    widths, parts = _column_widths(rows), [[0]]
    for column in range(1, len(widths)):
        needed = sum(widths[each] + 2 for each in parts[-1]) + widths[column]
        if width is not None and needed > width and len(parts[-1]) > 1:
            parts.append([0])
        parts[-1].append(column)
    return "\n\n".join(table([[row[column] for column in part] for row in rows]) for part in parts)


def _column_widths(rows: list[list[str]]) -> list[int]:
    return [max(map(len, column)) for column in zip(*rows, strict=True)]
