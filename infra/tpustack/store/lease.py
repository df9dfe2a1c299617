"""The lease that lets one process at a time buy or delete an owner's slice. It covers one step, never a wait."""

from __future__ import annotations

import os
import time
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Iterator

from tpustack.core.codec import FORMAT, load_record
from tpustack.core.errors import CancelledError, NewerFormatError, TpustackError
from tpustack.gcp.storage import ABSENT
from tpustack.store.records import Records, Versioned

_WAITING = "waiting for another tpustack process to finish a step"


@dataclass(frozen=True)
class LeaseRecord:
    holder: str = ""  # empty when it is free
    expires: float = 0
    format: int = FORMAT


class Lease:
    def __init__(self, records: Records, name: str = "lease.json") -> None:
        """Another `name` is a lease for other work, which holds no step up."""
        self._records = records.control
        self._name = self._records.layout.of_owner(name)
        self._is_ours = False
        self._duration = records.cloud.timing.lease
        self._first_seen = (ABSENT, 0.0)  # a version, and when

    @contextmanager
    def take(self) -> Iterator[bool]:
        """Hold the lease for the block. Yields False if another process has it. Blocks may be nested."""
        if self._is_ours:
            yield True
            return
        current = self._read()
        version = None
        if not self._is_held(current):
            ours = LeaseRecord(os.urandom(8).hex(), time.time() + self._duration)
            version = self._records.write_if(self._name, ours, current.version)
        self._is_ours = version is not None
        try:
            yield self._is_ours
        finally:
            self._is_ours = False
            if version is not None:
                self._give_back(version)

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Wait for the lease, and hold it for the block."""
        progress = self._records.progress
        for _ in progress.polls(self._records.cloud.timing.poll / 5, 3 * self._duration):
            with self.take() as held:
                if held:
                    yield
                    return
            progress.status(_WAITING)
        raise TpustackError("Other tpustack processes keep this stack busy, so nothing was changed. Try again.")

    @contextmanager
    def hold_or_break(self) -> Iterator[None]:
        """Hold the lease for the block. If others keep it busy, run the block anyway and wait out their step."""
        progress, pause = self._records.progress, self._records.cloud.timing.poll / 5
        for _ in progress.polls(pause, self._duration + 2 * pause):
            with self.take() as held:
                if held:
                    yield
                    return
            progress.status(_WAITING)
        yield
        self.wait_out()

    def _give_back(self, version: int) -> None:
        # With no `Progress`, so that Ctrl-C does not leave the next command to wait for the expiry.
        records = self._records
        quiet = Records(records.cloud.retrying_for(10), records.bucket.name, records.layout.stack, records.layout.owner)
        try:
            quiet.write_if(self._name, LeaseRecord(), version)
        except CancelledError:
            raise
        except TpustackError as error:
            records.progress.status(f"the lease is left to expire: {error}")

    def wait_out(self) -> None:
        """Wait until a step in progress has ended, or its lease has."""
        for _ in self._records.progress.polls(self._records.cloud.timing.poll / 5, self._duration):
            if not self._is_held(self._read()):
                return
            self._records.progress.status(_WAITING)

    def _read(self) -> Versioned[LeaseRecord]:
        found = self._records.bucket.get(self._name)
        if not found:
            return Versioned(None, ABSENT)
        try:
            return Versioned(load_record(LeaseRecord, found.content, self._records.url(self._name)), found.generation)
        except NewerFormatError:
            raise
        except TpustackError:  # nobody holds a damaged lease
            return Versioned(None, found.generation)

    def _is_held(self, lease: Versioned[LeaseRecord]) -> bool:
        if self._first_seen[0] != lease.version:
            self._first_seen = (lease.version, time.monotonic())
        # The holder's clock may be ahead of ours, so we also time the lease ourselves.
        outlasted = time.monotonic() - self._first_seen[1] > self._duration
        return bool(lease.record and lease.record.holder and time.time() < lease.record.expires and not outlasted)
