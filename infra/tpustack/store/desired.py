"""Changes the desired record with conditional writes, wherever it is kept."""

from __future__ import annotations

from dataclasses import replace
from typing import Callable, Protocol

from tpustack.core.errors import TpustackError
from tpustack.core.records import Desired
from tpustack.store.records import Versioned

_MOST_TRIES = 20


class DesiredStore(Protocol):
    """The bucket; or, for a stack that has none, worker 0."""

    def read_desired(self) -> Versioned[Desired]: ...

    def write_desired(self, desired: Desired, version: int) -> bool:
        """Return False if the record has changed since `version`."""


def change_desired(
    store: DesiredStore, change: Callable[[Desired], Desired], known: Versioned[Desired] | None = None
) -> Desired:
    """Apply `change` to the latest record, and again if another writer got in between. Returns what is stored.

    `known` saves the first read. `change` may raise, to give way to the other writer.
    """
    for _ in range(_MOST_TRIES):
        current = known or store.read_desired()
        before = current.record or Desired()
        after = change(before)
        if current.record and after == before:
            return before
        after = replace(after, generation=before.generation + 1)
        if store.write_desired(after, current.version):
            return after
        known = None
    raise TpustackError("Other commands keep changing what this stack should run. Try again when they have ended.")
