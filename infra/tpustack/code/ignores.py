"""One .gitignore file, read as git reads it.

Not pathspec, whose patterns also match whatever is below a match. With a `!` line, that differs from git.
"""

import re

_CLASSES = {"alnum": "a-zA-Z0-9", "alpha": "a-zA-Z", "blank": r" \t", "digit": "0-9", "lower": "a-z", "upper": "A-Z"}
_CLASSES |= {"space": r"\s", "xdigit": "0-9a-fA-F", "punct": r"!-/:-@\[-`{-~", "graph": "!-~", "print": " -~"}
_CLASSES |= {"cntrl": r"\x00-\x1f"}
_TOKEN = re.compile(r"\*+|\[[!^]?+\]?+(?:\[:\w+:\]|\\.|[^\]])*\]|\\.|.", re.DOTALL)
_MEMBER = re.compile(r"\[:(\w+):\]|\\?(.)(?:-\\?(.))?", re.DOTALL)
_NEVER = "(?!)"


class IgnoreFile:
    def __init__(self, text: str) -> None:
        lines = [re.sub(r"(?<!\\) +$", "", line.removesuffix("\r")) for line in text.split("\n")]
        # Last first: the first alternative that matches is then the line that decides.
        self._lines = [line for line in reversed(lines) if line and not line.startswith("#")]
        patterns = [(_translate(line.removeprefix("!").removesuffix("/")), line.endswith("/")) for line in self._lines]
        self._folders = _any_of([pattern for pattern, _ in patterns])
        self._files = _any_of([_NEVER if folders_only else pattern for pattern, folders_only in patterns])

    def verdict(self, path: str) -> bool | None:
        """Whether this very path is ignored, or None if no line names it. A folder's path ends in a slash."""
        match = (self._folders if path.endswith("/") else self._files).fullmatch(path.removesuffix("/"))
        return not self._lines[match.lastindex - 1].startswith("!") if match and match.lastindex else None


def _any_of(patterns: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(f"({pattern})" for pattern in patterns), re.DOTALL)


def _translate(pattern: str) -> str:
    *folders, last = pattern.removeprefix("/").split("/") if "/" in pattern else ["**", pattern]
    above = "".join("(?:.*/)?" if _spans_folders(part) else _segment(part) + "/" for part in folders)
    return above + (".+" if _spans_folders(last) else _segment(last))


def _spans_folders(part: str) -> bool:
    return len(part) > 1 and not part.strip("*")


def _segment(part: str) -> str:
    return "".join(map(_token, _TOKEN.findall(part)))


def _token(token: str) -> str:
    if token[0] in "*?":
        return "[^/]" if token == "?" else "[^/]*"
    if token in ("[", "\\"):  # left open
        return _NEVER
    if token[0] != "[":
        return re.escape(token[-1])
    negated = token[1] in "!^"
    members = "".join(
        _CLASSES.get(name, "/") if name else _span(low, high)
        for name, low, high in _MEMBER.findall(token[1 + negated : -1])
    )
    return f"(?!/)[^{members}]" if negated else f"(?!/)[{members}]"


def _span(low: str, high: str) -> str:
    return f"{re.escape(low)}-{re.escape(high)}" if high > low else re.escape(low)
