"""Runs a user's command on workers, once, with no agent in between."""

import time
from collections.abc import Iterator

import paramiko

from tpustack.core.errors import TpustackError
from tpustack.core.pod import name_workers
from tpustack.hooks.connection import BROKEN, LinkError
from tpustack.hooks.lines import LineMerger
from tpustack.hooks.worker import Worker

_LINGER = 2
ENTER = "[ ! -f .tpustack/enter ] || . .tpustack/enter"
# The command arrives on standard input, and runs only if all of it did. A watcher gives a sign of life on standard
# error each second. When the input closes early the client has gone, and the watcher ends the command's group.
_EXEC = """IFS= read -r -d '' command || exit; set -m
( {enter}; eval "$command" ) </dev/null 2>&1 & job=$!
( trap '' PIPE; while read -r -t 1 _; [ $? -gt 128 ]; do echo >&2; done; kill -- -$job ) >/dev/null & watcher=$!
set +m; wait $job 2>/dev/null; code=$?; kill $watcher 2>/dev/null; exit $code"""


def execute(worker: Worker, command: str, in_job: bool, limit: float | None, merger: LineMerger) -> int:
    """Returns the exit code. A cut link is an error, never a reason to run the command again."""
    try:
        channel = worker.link.run(_EXEC.format(enter=ENTER if in_job else ":"))
        channel.sendall(command.encode("utf-8", "surrogateescape") + b"\0")
    except BROKEN as error:
        raise LinkError(f"the connection was lost: {error}") from None
    try:
        for data in _output(channel, limit, worker.link.timing.silence):
            merger.feed(worker.index, data)
    finally:
        merger.end(worker.index)
    if channel.exit_status < 0:
        raise LinkError("the connection was lost; the command was not run again")
    return channel.exit_status


def _output(channel: paramiko.Channel, limit: float | None, silence: float) -> Iterator[bytes]:
    """Until the command has ended, or the link has."""
    started = heard = time.monotonic()
    channel.settimeout(0.25)
    while True:
        exited = channel.exit_status_ready()
        try:
            data = channel.recv(1 << 16)
            if not data:
                channel.status_event.wait(silence)
                return
            yield data
            heard = time.monotonic()
        except TimeoutError:
            if channel.recv_stderr_ready() and channel.recv_stderr(1 << 16):
                heard = time.monotonic()
            # What the command left in the background may hold its output open for ever.
            if (exited and time.monotonic() - heard > _LINGER) or time.monotonic() - heard > silence:
                return
        if limit and time.monotonic() - started > limit:
            channel.close()
            raise TpustackError(f"still running after {limit:g} s, so it was ended")


def summary(codes: dict[int, int], errors: dict[int, TpustackError]) -> str:
    """One line for each different outcome."""
    outcomes = {index: f"exited with {code}" if code else "succeeded" for index, code in codes.items()}
    groups: dict[str, list[int]] = {}
    for index, text in sorted((outcomes | {index: str(error) for index, error in errors.items()}).items()):
        groups.setdefault(text, []).append(index)
    return "\n".join(f"{name_workers(indexes)}: {text}" for text, indexes in groups.items())
