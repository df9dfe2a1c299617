"""Installs the agent over each worker's own SSH connection. It is the one task that worker 0 does not relay."""

from tpustack.agent import bundle
from tpustack.core.codec import dumps
from tpustack.core.protocol import SliceConfig, WorkerConfig
from tpustack.core.workers import Tally, name_workers
from tpustack.hooks.pod import Pod
from tpustack.hooks.relay_key import relay_key
from tpustack.hooks.worker import Worker

_ACTIVITY = "installing the agent"
_WARNING = "its agent "  # a shell's start-up file may print too
# The folder of a build appears whole or not at all. The config holds the relay's key, and stays owner-only throughout.
_INSTALL = """set -e; mkdir -p -m 700 .tpustack; mkdir -p .tpustack/agent; cd .tpustack/agent
new=new.$$; trap 'rm -rf $new $new.json' EXIT; mkdir $new; tar -xzmf - -C $new; mv $new/{config} $new.json
[ -d {build} ] || mv -T $new {build} || [ -d {build} ]
python3 -IS {build} install $new.json"""
_UNINSTALL = "[ ! -d .tpustack/agent/current ] || python3 -IS .tpustack/agent/current uninstall"


def install_agents(pod: Pod, workers: list[int], config: SliceConfig, private_key: str) -> None:
    key, line = relay_key(private_key), _INSTALL.format(build=bundle.build(), config=bundle.CONFIG_MEMBER)

    def install(worker: Worker) -> str:
        return worker.run(line, bundle.archive(dumps(WorkerConfig(worker.index, config, key))))

    pod.connect(workers, pod.reconnect_timeout)  # nothing is sent to any before all host keys have been checked
    printed: dict[int, str] = {}
    # Worker 0 last, so that the coordinator finds the others ready.
    others = [index for index in workers if index != 0]
    for group in (others, [index for index in workers if index == 0]):
        printed |= pod.require(_ACTIVITY, pod.over_ssh(install, group, Tally(_ACTIVITY, group, pod.progress)))
    warnings = {
        index: line for index, text in printed.items() for line in text.splitlines() if line.startswith(_WARNING)
    }
    if warnings:
        pod.progress.warn(f"On {name_workers(warnings)}, {next(iter(warnings.values()))}.")


def uninstall_agents(pod: Pod) -> None:
    activity = "removing the agent"
    tally = Tally(activity, pod.everyone, pod.progress)
    pod.over_ssh(lambda worker: worker.run(_UNINSTALL, b""), pod.everyone, tally).require(activity)
