"""Splits a pasted shell command into words, as bash would. It expands variables, and runs nothing."""

import os
import re
from collections.abc import Iterator, Mapping

from tpustack.core.errors import ConfigError

_VARIABLE = r"\$(?:(?P<name>[A-Za-z_]\w*)|\{(?P<braced>[A-Za-z_]\w*)(?::?-(?P<fallback>[^}]*))?\})"
_UNSUPPORTED = r"(?P<unsupported>\$[({]|`)"
_PIECE = re.compile(
    # Copying from a web page leaves spaces after a line's backslash, or loses the line break after it.
    r"(?P<joint>\\\n)|(?P<gap>\s+|(?<!\S)\\\s+|(?<!\S)#[^\n]*|;|&&)"
    r"""|'(?P<single>[^']*)'|"(?P<double>(?:\\.|[^"\\])*)"|\\(?P<escaped>.)"""
    rf"|{_VARIABLE}|{_UNSUPPORTED}|(?P<plain>.)",
    re.DOTALL,
)
_IN_QUOTES = re.compile(rf'\\\n|\\(?P<escaped>[$`"\\])|{_VARIABLE}|{_UNSUPPORTED}')
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)


def command_words(text: str) -> list[str]:
    """The command itself, after any prompt sign and any lines that set variables."""
    variables, words = dict(os.environ), list[str]()
    for word in _words(text.replace("\r\n", "\n"), variables):
        if not words and (assignment := _ASSIGNMENT.fullmatch(word)):
            variables[assignment[1]] = assignment[2]
        elif words or word not in ("$", "export"):
            words.append(word)
    return words


def _words(text: str, variables: Mapping[str, str]) -> Iterator[str]:
    word: str | None = None
    for piece in _PIECE.finditer(text + " "):
        if piece["plain"] in ("'", '"'):
            raise ConfigError("A quote in the command is never closed. Paste the whole command.")
        if piece["joint"]:
            continue
        if piece["gap"] or piece["name"] or piece["braced"] or piece["unsupported"]:
            # Outside quotes, white space in a variable's value also ends a word.
            for index, part in enumerate(re.split(r"\s+", " " if piece["gap"] else _value(piece, variables))):
                if index and word is not None:
                    yield word
                    word = None
                word = (word or "") + part if part else word
        elif piece["double"] is not None:
            word = (word or "") + _IN_QUOTES.sub(lambda found: _value(found, variables), piece["double"])
        else:
            word = (word or "") + (piece["single"] or piece["escaped"] or piece["plain"] or "")


def _value(found: re.Match[str], variables: Mapping[str, str]) -> str:
    if found["unsupported"]:
        raise ConfigError(f"The command has {found[0]}..., which only a shell can work out. Write the value instead.")
    name = found["name"] or found["braced"]
    if not name:
        return found["escaped"] or ""
    if name not in variables and found["fallback"] is None:
        raise ConfigError(f"The command uses ${name}, which is not in the environment. Run: export {name}=VALUE")
    return variables.get(name) or found["fallback"] or ""
