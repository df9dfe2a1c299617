"""Sweep: in state before any request is made, and on delete removes whatever carries the owner's label."""

import time

from tpustack.capacity.sweep import sweep
from tpustack.control.slices import mark_destroyed
from tpustack.provider.lifecycle import UNKNOWN, Change, Lifecycle, Location, Properties


class SweepState(Location):
    zones: list[str]  # every zone ever configured
    foundation: str  # a digest of the APIs, grants and rules under the slice
    foundation_changed: float = 0
    kept: str | None = None  # the bucket that outlives the stack


class Sweep(Lifecycle):
    def diff(self, state: Properties, inputs: Properties) -> Change:
        if inputs["owner"] != state["owner"]:
            return Change(["owner"], replace=True)
        changed = [key for key in ("foundation", "kept", "bucket", "impersonate") if state.get(key) != inputs.get(key)]
        if set(inputs["zones"]) - set(state["zones"]):
            changed.append("zones")
        return Change(changed)

    def preview(self, state: Properties | None, inputs: Properties) -> Properties:
        return self.apply(state, inputs) | ({} if state else {"foundation_changed": UNKNOWN})

    def apply(self, state: Properties | None, inputs: Properties) -> Properties:
        new = SweepState.load(inputs, "Sweep's inputs")
        new.foundation_changed = time.time()
        if state:
            old = SweepState.load(state, "Sweep's state")
            new.zones = list(dict.fromkeys(old.zones + new.zones))
            if old.foundation == new.foundation:
                new.foundation_changed = old.foundation_changed
        return new.model_dump()

    def delete(self, state: Properties, inputs: Properties) -> None:
        old = SweepState.load(state, "Sweep's state")
        handle = self.handle(old)
        mark_destroyed(handle)
        sweep(handle.backend, old.zones)
        if old.kept:
            self.progress.note(f"Your data stays in {self.cloud(old).bucket_url(old.kept)}.")
