"""Turns a description of the job's environment into owner-only scripts, and the command line that runs in it."""

from __future__ import annotations

import logging
import os
import subprocess
from shlex import join, quote

from tpustack.agent import home
from tpustack.core.protocol import Environment, WorkerConfig

log = logging.getLogger(__name__)

_MEGASCALE_PORT = 8081

# PID 1 of a container. It passes signals to every process, as the supervisor does outside one. A trap ends `wait`
# early, so that is repeated. What the job wrote as root goes to the owner of $0, who has to upload and delete it.
_CONTAINER_INIT = """
[ $$ = 1 ] || exit 125
trap 'stopping=1 woken=1; kill -TERM -1 2>/dev/null' TERM
trap 'stopping=1 woken=1; kill -ABRT -1 2>/dev/null' USR1
owner=$1
shift
(trap - INT QUIT; exec "$@") <&0 &
job=$! woken=1
while [ -n "$woken" ]; do woken=; wait $job 2>/dev/null; code=$?; done
while [ -n "$stopping" ] && kill -0 -1 2>/dev/null; do sleep 0.1; done
[ -O "$0" ] || chown -hR "$owner" "$0"/{code,source,runs,output} 2>/dev/null
exit $code
"""
# Joins the job's container, or starts a new one if that has ended. Ending an engine's client would leave the command
# running inside, so with no terminal to hang up, TERM is passed on.
_ENTER_CONTAINER = """
name=tpustack-exec-$BASHPID
inside=(-c 'echo $$ >"$2"; . "$0"; eval "$1"' {folder}/env.sh "$command" {folder}/$name)
if [ "$({docker} inspect -f '{{{{.State.Running}}}}' {job} 2>/dev/null)" = true ]; then
  [ -z "$terminal" ] || exec {docker} exec -it {job} bash "${{inside[@]}}"
  start=({docker} exec -i {job})
  end() {{ {docker} exec {job} bash -c 'kill -- -$(<"$0")' "${{inside[4]}}"; }}
else
  [ -z "$terminal" ] || exec {run} -t {image} "${{inside[@]}}"
  start=({run} --name=$name {image} {init})
  end() {{ {docker} kill --signal TERM $name; }}
fi
trap 'end >/dev/null 2>&1' TERM
trap 'rm -f "${{inside[4]}}"' EXIT
"${{start[@]}}" bash "${{inside[@]}}" <&0 &
wait $!
exit
"""
_RUN = '. "$0" && exec "$BASH" -eo pipefail "$@"'
DOCKER = home.path("docker")  # set-up writes it: docker, with sudo if that is needed


def _root(environment: Environment, code: str) -> str:
    return home.path("source") if environment.has_source else code


def workdir(environment: Environment, code: str = home.path("code")) -> str:
    return os.path.join(_root(environment, code), environment.workdir or "")


def _variables(config: WorkerConfig, environment: Environment, code: str) -> dict[str, str]:
    """The user's variables win over defaults, but not over ours."""
    slices, own_slice = len(config.slice.node_ids), config.slice.slices[config.index]
    defaults = dict(environment.defaults)
    if slices > 1:
        defaults.update(
            MEGASCALE_COORDINATOR_ADDRESS=config.slice.addresses[0],
            MEGASCALE_NUM_SLICES=str(slices),
            MEGASCALE_SLICE_ID=str(own_slice),
            MEGASCALE_PORT=str(_MEGASCALE_PORT),
        )
    ours = {
        "TPUSTACK_CODE": code,
        "TPUSTACK_WORKER": str(config.index),
        "TPUSTACK_WORKERS": str(len(config.slice.addresses)),
        "TPUSTACK_SLICE": str(own_slice),
        "TPUSTACK_SLICES": str(slices),
    }
    if environment.has_source:
        ours["TPUSTACK_SOURCE"] = _root(environment, code)
    return {**defaults, **environment.variables, **ours, **environment.secrets}


def _script(config: WorkerConfig, environment: Environment, code: str) -> str:
    """Return bash that sets the variables and enters the working folder."""
    lines = [f"export {name}={quote(value)}" for name, value in _variables(config, environment, code).items()]
    lines += [f"unset {name}" for name in environment.unset]
    if not environment.image:
        venv = quote(home.path("venv"))
        lines.append(f'export VIRTUAL_ENV={venv} PATH={venv}/bin:"$PATH"')
        lines.append(
            f'[ ! -d {venv}/shared ] || export LD_LIBRARY_PATH={venv}/shared"${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"'
        )
    return "\n".join([*lines, f"cd {quote(workdir(environment, code))}", ""])


def _docker_run(image: str, mounts: list[str], *options: str) -> list[str]:
    volumes = [f"--volume={path}:{path}" for path in (home.HOME, *mounts)]
    access = ["--privileged", "--net=host", "--shm-size=16G", "--user=0:0"]
    return [DOCKER, "run", "--rm", *access, *volumes, *options, "--entrypoint=bash", image]


def _init() -> list[str]:
    owner = os.stat(home.HOME)
    return ["-c", _CONTAINER_INIT, home.HOME, f"{owner.st_uid}:{owner.st_gid}"]


def prepare(
    config: WorkerConfig,
    folder: str,
    environment: Environment,
    command: str,
    container_name: str,
    code: str = home.path("code"),
) -> list[str]:
    """Write the scripts into `folder`, and return the command line. It holds no variable and no secret."""
    os.makedirs(_root(environment, code), exist_ok=True)
    home.write_file(f"{folder}/env.sh", _script(config, environment, code))
    home.write_file(f"{folder}/run.sh", command + "\n")
    run = ["bash", "-c", _RUN, f"{folder}/env.sh", f"{folder}/run.sh"]
    if environment.image:
        return [*_docker_run(environment.image, environment.mounts, f"--name={container_name}"), *_init(), *run]
    return run


def write_entrance(folder: str, environment: Environment, container_name: str) -> None:
    """Write the file that `exec` and `ssh` source, with $command set, and $terminal if they have one."""
    if not environment.image:
        home.write_file(home.path("enter"), f". {quote(folder)}/env.sh\n")
        return
    *run, entrypoint, image = _docker_run(environment.image, environment.mounts, "-i")
    words = {"docker": [DOCKER], "job": [container_name], "run": run, "image": [entrypoint, image], "init": _init()}
    words["folder"] = [folder]
    home.write_file(home.path("enter"), _ENTER_CONTAINER.format(**{key: join(each) for key, each in words.items()}))


def docker(*arguments: str) -> None:
    """Run a command that stops a container. Its exit code is ignored, since the container may well be gone."""
    try:
        subprocess.run([DOCKER, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=60)
    except (OSError, subprocess.SubprocessError) as error:
        log.warning("docker %s failed: %s", arguments[0], error)


def remove_container(name: str) -> None:
    docker("kill", name)
    docker("rm", "-f", name)
