"""Runs `pulumi up` on the last snapshot through the Automation API, getting past a dead process's lock."""

import os
import re
import socket
from collections.abc import Callable
from typing import Any

from pulumi import automation

from tpustack.core.errors import TpustackError
from tpustack.hooks.snapshots import RECOVERY_VARIABLE
from tpustack.project.binary import find_pulumi
from tpustack.project.deployment import Deployment
from tpustack.project.workspace import Workspace
from tpustack.provider.lifecycle import Place


class StackBusyError(TpustackError):
    pass


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True


def holders_are_dead(message: str) -> bool:
    """Only a process on this machine can be known to be dead."""
    holders = re.findall(r"created by .*@(\S+) \(pid (\d+)\)", message)
    return bool(holders) and all(host == socket.gethostname() and not _is_alive(int(pid)) for host, pid in holders)


def recover(workspace: Workspace, deployment: Deployment, show: Callable[[str], Any]) -> None:
    place = Place(**{name: getattr(deployment, name) for name in Place.model_fields if name != "format"})
    program = find_pulumi()
    os.environ["PATH"] = os.pathsep.join([str(program.parent), os.environ["PATH"]])
    variables = {RECOVERY_VARIABLE: place.model_dump_json(), "no_grpc_proxy": "127.0.0.1"}
    try:
        local = automation.LocalWorkspace(work_dir=str(workspace.root), env_vars=variables)
        stack = automation.Stack.select(workspace.stack, local)
        try:
            stack.up(on_output=show, color="never", suppress_outputs=True)
        except automation.ConcurrentUpdateError as error:
            if not holders_are_dead(str(error)):
                raise
            show("Removing the lock of a Pulumi process that is dead.")
            stack.cancel()
            stack.up(on_output=show, color="never", suppress_outputs=True)
    except automation.ConcurrentUpdateError:
        raise StackBusyError("Another update holds the stack's lock. If it is dead, run: pulumi cancel") from None
    except automation.CommandError as error:
        last = str(error).rpartition("stderr:")[2].strip()
        raise TpustackError(f"`pulumi up` failed. {last or 'See its output above.'}") from None
