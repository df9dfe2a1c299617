"""Keeps a framework's compile cache in the bucket. The framework sees a plain folder, so it needs no client of Storage.

The cache only saves time. So whatever goes wrong here is logged, and neither fails a job nor holds it up for long.
"""

from __future__ import annotations

import logging
import os
import stat
import threading
import time
from contextlib import suppress
from typing import Callable

from tpustack.agent import home
from tpustack.agent.data_folders import CACHE_FOLDER
from tpustack.agent.downloads import Downloader
from tpustack.core.data import CachePlan
from tpustack.core.errors import TpustackError
from tpustack.core.progress import Progress
from tpustack.core.threads import Task, spawn
from tpustack.gcp.storage import ObjectVersion
from tpustack.store.records import Records

_LOAD_WAIT = 60
_SAVE_WAIT = 20
_CALL_RETRY = 5
_INTERVAL = 2

log = logging.getLogger(__name__)


class CompileCache:
    def __init__(self, records: Records, plan: CachePlan, worker: int) -> None:
        self.folder = home.path(CACHE_FOLDER, plan.name)
        self._limit = plan.limit
        self._bucket = records.retrying_for(_CALL_RETRY).bucket
        self._root = records.layout.compile_cache(plan.name if plan.is_shared else f"{plan.name}/worker-{worker}")
        self._prefix = f"{self._root}{plan.environment}/"
        self._stored: dict[str, int] | None = None  # the size of each entry in the bucket, once that is known
        self._seen: dict[str, int] = {}  # the size of each entry in the folder at the last look
        self._uploaded = 0
        self._may_load = True
        self._saved = threading.Event()

    def load(self, progress: Progress) -> None:
        """Make the folder hold what the bucket does, as far as that can be done in a minute."""
        if not os.path.isdir(self.folder):
            home.remove(self.folder)  # whatever a job has left in its place
        os.makedirs(self.folder, exist_ok=True)
        loading = Task(self._load)
        deadline = time.monotonic() + _LOAD_WAIT
        while not loading.wait(0.5):
            if time.monotonic() > deadline or progress.cancelled.is_set():
                self._may_load = False
                log.warning("the compile cache is slow to load, so the job starts with a part of it")
                return
            progress.status("loading the compile cache")
        try:
            loading.result()
        except (TpustackError, OSError) as error:
            log.warning("the compile cache could not be loaded: %s", error)

    def _load(self) -> None:
        entries = self._trim_bucket()
        self._stored = {name: version.size for name, version in entries.items()}
        for name in self._local_entries():
            if name not in entries and self._may_load:
                home.remove(f"{self.folder}/{name}")
        drafts = home.path(CACHE_FOLDER, "drafts")
        home.remove_tree(drafts)
        if sum(version.size for version in entries.values()) * 2 > home.free_bytes():
            raise TpustackError("the disk is nearly full")
        wanted = ((version, f"{self.folder}/{name}") for name, version in entries.items() if self._may_load)
        Downloader(self._bucket, drafts).download(wanted)

    def _trim_bucket(self) -> dict[str, ObjectVersion]:
        """Delete the oldest entries past the limit, of any environment. Returns this one's by path, newest first."""
        kept, total = {}, 0
        for version in sorted(self._bucket.versions(self._root), key=lambda version: version.created, reverse=True):
            total, name = total + version.size, version.name[len(self._prefix) :]
            if total > self._limit:
                self._bucket.delete(version.name)
            elif version.name.startswith(self._prefix) and not {"", ".", ".."} & set(name.split("/")):
                kept[name] = version
        return kept

    def _local_entries(self) -> dict[str, os.stat_result]:
        found = {}
        for folder, _, files in os.walk(self.folder):
            for name in files:
                with suppress(FileNotFoundError):
                    found[os.path.relpath(f"{folder}/{name}", self.folder)] = os.lstat(f"{folder}/{name}")
        return found

    def follow(self, over: threading.Event, exit_code: Callable[[], int | None]) -> None:
        """Save new entries until the job is over, and once more after that."""

        def save_until_over() -> None:
            while not over.wait(_INTERVAL):
                self._try_saving(are_whole=False)
            code = exit_code()
            self._try_saving(are_whole=code is not None and code <= 128)  # no signal has cut a write short
            self._saved.set()

        spawn(save_until_over)

    def await_saved(self) -> None:
        """Give the last uploads a while, so that the next launch and the next slice find them."""
        if not self._saved.wait(_SAVE_WAIT):
            self._saved.set()  # no later launch waits for the same again

    def _try_saving(self, are_whole: bool) -> None:
        try:
            self._save(self._trim_folder(), are_whole)
        except (TpustackError, OSError) as error:
            log.warning("the compile cache could not be saved: %s", error)

    def _trim_folder(self) -> dict[str, int]:
        """Delete the oldest entries past the limit, and any that is larger by itself. Returns the others' sizes."""
        kept, total = {}, 0
        for name, facts in sorted(self._local_entries().items(), key=lambda entry: -entry[1].st_mtime):
            if facts.st_size <= self._limit:
                total += facts.st_size
            if max(total, facts.st_size) > self._limit:
                home.remove(f"{self.folder}/{name}")
            elif stat.S_ISREG(facts.st_mode) and facts.st_size:
                kept[name] = facts.st_size
        return kept

    def _save(self, sizes: dict[str, int], are_whole: bool) -> None:
        """Upload what is new. Frameworks write an entry in place, so one counts once it has stopped growing."""
        seen, self._seen = self._seen, sizes
        if self._stored is None:
            self._stored = {name: version.size for name, version in self._trim_bucket().items()}
        before = self._uploaded
        for name, size in sizes.items():
            is_due = self._stored.get(name) != size and (are_whole or seen.get(name) == size)
            if is_due and self._uploaded + size <= self._limit:  # a job that never stops compiling gains nothing
                with open(f"{self.folder}/{name}", "rb") as file:
                    self._bucket.write(self._prefix + name, file)
                self._stored[name] = size
                self._uploaded += size
        if self._uploaded > before:
            self._trim_bucket()
