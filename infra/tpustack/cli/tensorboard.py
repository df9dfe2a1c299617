"""tpustack tensorboard"""

import importlib.util
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tpustack.cli.options import OfOption, ProjectOption, StackOption
from tpustack.cli.output import terminal
from tpustack.cli.signals import exit_on_termination
from tpustack.cli.sources import Source, open_source
from tpustack.control import event_files
from tpustack.control.event_files import Mirror
from tpustack.core.errors import TpustackError
from tpustack.store.records import Records

_HOST = "127.0.0.1"
_FIRST_PORT, _PORTS_TRIED = 6006, 10
_START_SECONDS = 120


def tensorboard(
    pattern: Annotated[str, typer.Argument(help="A job's name, or a pattern such as 'lr-*'. All by default.")] = "*",
    stack: StackOption = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, metavar="N", help="The first free one from 6006 by default.")
    ] = None,
    of: OfOption = None,
    project: ProjectOption = None,
) -> None:
    """Open TensorBoard, for this machine alone, on the event files in jobs' artifacts and output. Ctrl-C ends it."""
    if not importlib.util.find_spec("tensorboard"):
        raise TpustackError(
            f"TensorBoard is the optional extra tpustack[tensorboard]. Run: {sys.executable} -m pip install tensorboard"
        )
    source, chosen = open_source(stack, of, project, cached=False), _free_port(port)
    exit_on_termination()  # so that TensorBoard and the copies go too
    with tempfile.TemporaryDirectory(prefix="tpustack-tensorboard-") as folder:
        update, pause = _updater(source, pattern, Mirror(Path(folder), terminal.warn))
        terminal.status("copying event files")
        if not update():
            terminal.warn(
                f"No job that matches {pattern} has event files yet. They are looked for in $TPUSTACK_ARTIFACTS and "
                "$TPUSTACK_OUTPUT."
            )
        _serve(folder, chosen, update, pause)


def _updater(source: Source, pattern: str, mirror: Mirror) -> tuple[Callable[[], int], float]:
    """Return a call that copies what is new and says how many files it saw, and the pause between two calls."""
    if source.session and not source.session.handle.records:
        pod, _ = source.session.open()
        return partial(event_files.update_from_workers, mirror, pod, pattern, {}), pod.timing.poll
    records = source.records()
    if not records:
        raise TpustackError(f"{source.absence} Event files outlive a slice only with a bucket.")
    return partial(_update_from_bucket, mirror, records, pattern), records.cloud.timing.heartbeat


def _update_from_bucket(mirror: Mirror, records: Records, pattern: str) -> int:
    files = event_files.in_bucket(records, pattern)
    mirror.update(files)
    return len(files)


def _free_port(port: int | None) -> int:
    for candidate in range(_FIRST_PORT, _FIRST_PORT + _PORTS_TRIED) if port is None else [port]:
        try:
            with socket.create_server((_HOST, candidate)) as probe:
                return int(probe.getsockname()[1])
        except OSError:
            continue
    raise TpustackError(f"Port {_FIRST_PORT if port is None else port} cannot be used. Choose another with --port.")


def _serve(folder: str, port: int, update: Callable[[], int], pause: float) -> None:
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", folder, "--host", _HOST, "--port", str(port)]
    # By default, TensorBoard stops reading a run's file once a later one is there.
    command += ["--load_fast=false", "--reload_multifile=true", "--reload_multifile_inactive_secs=-1"]
    with tempfile.TemporaryFile() as said:
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=said, stderr=said)
        try:
            if _await_port(server, port):
                terminal.clear()
                print(f"TensorBoard is at http://{_HOST}:{port}/. Ctrl-C ends it.", flush=True)
                _keep_updating(server, update, pause)
        finally:
            server.kill()
            server.wait()
        said.seek(0)
        raise TpustackError(f"TensorBoard has stopped. It said: {said.read()[-2000:].decode(errors='replace').strip()}")


def _await_port(server: "subprocess.Popen[bytes]", port: int) -> bool:
    for _ in terminal.polls(0.1, _START_SECONDS):
        with socket.socket() as probe:
            if probe.connect_ex((_HOST, port)) == 0:
                return True
        if server.poll() is not None:
            break
    return False


def _keep_updating(server: "subprocess.Popen[bytes]", update: Callable[[], int], pause: float) -> None:
    complaint = ""
    while server.poll() is None:
        time.sleep(pause)
        try:
            update()
            complaint = ""
        except TpustackError as error:
            if str(error) != complaint:
                terminal.warn(f"The curves are not being updated. {error}")
            complaint = str(error)
