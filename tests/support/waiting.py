"""Waiting on conditions, and finding processes."""

import os
import shutil
import time

import psutil
import pytest


def until(condition, what="the condition", limit=90):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + limit
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value


def is_alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def processes_under(folder):
    """Other live processes whose working folder is in `folder`."""
    found = psutil.process_iter(["cwd", "cmdline"])
    return [p for p in found if p.pid != os.getpid() and f"{p.info['cwd']}/".startswith(f"{folder}/")]


def need(*programs):
    """Skips the test where a program is missing. In CI that is a failure."""
    for program in programs:
        if not shutil.which(program, path=os.environ["PATH"] + ":/usr/sbin"):
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {program}")
