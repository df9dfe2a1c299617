"""Runs work on other threads."""

from __future__ import annotations

import threading
from typing import Callable, Generic, TypeVar

T = TypeVar("T")


def spawn(target: Callable[[], object]) -> threading.Thread:
    """Start a thread that does not keep the process alive."""
    thread = threading.Thread(target=target, daemon=True)
    thread.start()
    return thread


class Task(Generic[T]):
    """Starts a call at once, and hands over its result or its error later. Unlike a pool, it never delays an exit."""

    def __init__(self, call: Callable[[], T]) -> None:
        self._results: list[T] = []
        self._error: Exception | None = None
        self._thread = spawn(lambda: self._run(call))

    def _run(self, call: Callable[[], T]) -> None:
        try:
            self._results.append(call())
        except Exception as error:
            self._error = error

    def result(self) -> T:
        self._thread.join()
        if self._error:
            raise self._error
        return self._results[0]
