"""Runs a user's command on workers, once, with no agent in between."""

import time

from tpustack.cloud.pod import name_workers
from tpustack.errors import TpustackError
from tpustack.hooks.lines import LineMerger
from tpustack.hooks.link import BROKEN, LinkError
from tpustack.hooks.worker import Worker

ENTER = "[ ! -f .tpustack/enter ] || . .tpustack/enter"
# The command arrives on standard input. When that closes early the client has gone, and the command's group is ended.
_EXEC = """IFS= read -r -d '' command; set -m
( {enter}; eval "$command" ) </dev/null 2>&1 & job=$!
( read -r _; kill -- -$job ) >/dev/null 2>&1 & watcher=$!
set +m; wait $job 2>/dev/null; code=$?; kill $watcher 2>/dev/null; exit $code"""


def execute(worker: Worker, command: str, in_job: bool, limit: float | None, merger: LineMerger) -> int:
    """Returns the exit code. A cut link is an error, never a reason to run the command again."""
    deadline = time.monotonic() + limit if limit else float("inf")
    try:
        channel = worker.link.run(_EXEC.format(enter=ENTER if in_job else ":"))
        channel.sendall(command.encode("utf-8", "surrogateescape") + b"\0")
    except BROKEN as error:
        raise LinkError(f"the connection was lost: {error}") from None
    channel.settimeout(0.25)
    try:
        while time.monotonic() < deadline:
            try:
                data = channel.recv(1 << 16)
            except TimeoutError:
                continue
            if not data:
                channel.status_event.wait(worker.link.timing.silence)
                if channel.exit_status < 0:
                    raise LinkError("the connection was lost; the command was not run again")
                return channel.exit_status
            merger.feed(worker.index, data)
        channel.close()
        raise TpustackError(f"still running after {limit:g} s, so it was ended")
    finally:
        merger.end(worker.index)


def summary(codes: dict[int, int], errors: dict[int, TpustackError]) -> str:
    """One line for each different outcome."""
    outcomes = {index: f"exited with {code}" if code else "succeeded" for index, code in codes.items()}
    groups: dict[str, list[int]] = {}
    for index, text in sorted((outcomes | {index: str(error) for index, error in errors.items()}).items()):
        groups.setdefault(text, []).append(index)
    return "\n".join(f"{name_workers(indexes)}: {text}" for text, indexes in groups.items())
