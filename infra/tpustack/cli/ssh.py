"""tpustack ssh"""

import os
import shlex
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from tpustack.cli.options import StackOption
from tpustack.core.errors import TpustackError

if TYPE_CHECKING:
    from pathlib import Path

    from tpustack.project.session import Session

_SHELL = "command='exec bash'; terminal={terminal}; {enter}; exec bash"


def ssh(
    context: typer.Context,
    stack: StackOption = None,
    worker: Annotated[int, typer.Option("--worker", "-w", min=0, metavar="N", help="The worker to log in to.")] = 0,
    forward: Annotated[
        list[str] | None, typer.Option("--forward", "-L", metavar="PORT", help="PORT, LOCAL:REMOTE or ssh's own form.")
    ] = None,
    container: Annotated[bool, typer.Option("--container", help="Open the shell inside the job's container.")] = False,
    config: Annotated[bool, typer.Option("--config", help="Print an SSH config for editors, and exit.")] = False,
) -> None:
    """Open a shell on one worker, in the job's environment."""
    from tpustack.cli.output import terminal
    from tpustack.hooks.shell import ENTER
    from tpustack.project.session import Session
    from tpustack.project.workspace import open_workspace

    if context.args:
        raise TpustackError("`ssh` only opens a shell. Choose its worker with -w N, or use `tpustack exec -- COMMAND`.")
    options = [f"-L{_forwarding(text)}" for text in forward or []] + ["-t" if sys.stdin.isatty() else "-T"]
    session = Session(open_workspace(stack))
    pod, (chosen,) = session.pod(str(worker))
    in_container = chosen.call("jobs.inspect", {"with_memo": False})["job"].get("container")
    pod.close()
    file = _write_config(session)
    if config:
        print(file.read_text(), end="")
        terminal.note(f"For an editor, put this first in ~/.ssh/config: Include {file}")
        return
    if container and not in_container:
        raise TpustackError("The job does not run in a container. Leave out --container.")
    line = _SHELL.format(terminal="yes" * sys.stdin.isatty(), enter=ENTER if container or not in_container else ":")
    terminal.clear()
    try:
        os.execvp("ssh", ["ssh", "-F", str(file), *options, f"{session.workspace.name}-{worker}", line])
    except FileNotFoundError:
        raise TpustackError("`tpustack ssh` needs the OpenSSH client. Install it, or use `tpustack exec`.") from None


def _forwarding(text: str) -> str:
    ports = text.split(":")
    if len(ports) > 2:
        return text
    if not all(port.isdecimal() and 0 < int(port) < 1 << 16 for port in ports):
        raise TpustackError(f"--forward {text}: write a port such as 6006, or LOCAL:REMOTE such as 8080:6006.")
    return f"{ports[0]}:localhost:{ports[-1]}"


def _write_config(session: "Session") -> "Path":
    """With a known_hosts file of its own: addresses are reused, and the user's must not be touched."""
    from tpustack.core.files import digest_of, user_cache, write_private
    from tpustack.hooks.connection import tunnel_command

    info, route, stack = session.info(), session.cloud.route, session.workspace.name
    folder = user_cache() / "ssh" / f"{stack}-{digest_of(str(session.workspace.root))[:8]}"
    hosts, known = [], []
    for worker in info.workers:
        alias = f"{stack}-{worker.index}"
        known += [f"{alias} {kind} {blob}\n" for kind, blob in worker.host_keys.items()]
        settings = {"HostName": info.address(worker), "Port": route.port, "User": info.user, "HostKeyAlias": alias}
        settings |= {
            "IdentityFile": f'"{folder}/key"',
            "IdentitiesOnly": "yes",
            "UserKnownHostsFile": f'"{folder}/known_hosts"',
        }
        settings |= {
            "StrictHostKeyChecking": "yes",
            "UpdateHostKeys": "no",
            "CheckHostIP": "no",
            "ServerAliveInterval": 30,
            "ExitOnForwardFailure": "yes",
        }
        if info.access == "iap":
            settings["ProxyCommand"] = shlex.join(tunnel_command(route, info, worker))
        hosts.append(f"Host {alias}\n" + "".join(f"  {key} {value}\n" for key, value in settings.items()))
    for name, text in (
        ("key", session.deployment.private_key),
        ("known_hosts", "".join(known)),
        ("config", "".join(hosts)),
    ):
        write_private(folder / name, text)
    return folder / "config"
