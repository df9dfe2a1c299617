"""Installs the agent over each worker's own SSH connection. It is the one task that worker 0 does not relay."""

from tpustack.agent import bundle
from tpustack.core.codec import dumps
from tpustack.core.protocol import RESTORE_EXIT_FILE, SliceConfig, WorkerConfig
from tpustack.core.workers import Tally, name_workers
from tpustack.hooks.pod import Pod
from tpustack.hooks.relay_key import relay_key
from tpustack.hooks.worker import Worker

_ACTIVITY = "installing the agent"
# An install goes on when its connection closes, and would swap the agent under whichever command comes next.
_INTERRUPT_GRACE = 5
_WARNING = "its agent "  # a shell's start-up file may print too
_UNINSTALL = "[ ! -d .tpustack/agent/current ] || python3 -IS .tpustack/agent/current uninstall"

# It prints as it waits, so that the connection is not taken for dead.
_AWAIT_RESTORE = """left={ticks}; until [ -f "${{TPUSTACK_SYSTEM_ROOT:-}}{file}" ] || [ $left = 0 ]; do
echo; sleep 0.2; left=$((left - 1)); done"""


def await_restore(pod: Pod, workers: list[int]) -> None:
    """Wait until these workers have installed their own agents, or failed to. Ours would belong to another login."""
    activity = "waiting for the slice to set itself up"
    line = _AWAIT_RESTORE.format(ticks=round(5 * (pod.timing.settle + pod.timing.ssh)), file=RESTORE_EXIT_FILE)
    pod.connect(workers, pod.reconnect_timeout)
    tally = Tally(activity, workers, pod.progress)
    pod.require(activity, pod.over_ssh(lambda worker: worker.run(line, b""), workers, tally))


def install_agents(pod: Pod, workers: list[int], config: SliceConfig, private_key: str) -> None:
    key, line = relay_key(private_key), bundle.install_line()

    def install(worker: Worker) -> str:
        return worker.run(line, bundle.archive(dumps(WorkerConfig(worker.index, config, key))))

    pod.connect(workers, pod.reconnect_timeout)  # nothing is sent to any before all host keys have been checked
    printed: dict[int, str] = {}
    # Worker 0 last, so that the coordinator finds the others ready.
    others = [index for index in workers if index != 0]
    for group in (others, [index for index in workers if index == 0]):
        tally = Tally(_ACTIVITY, group, pod.progress)
        printed |= pod.require(_ACTIVITY, pod.over_ssh(install, group, tally, _INTERRUPT_GRACE))
    warnings = {
        index: line for index, text in printed.items() for line in text.splitlines() if line.startswith(_WARNING)
    }
    if warnings:
        pod.progress.warn(f"On {name_workers(warnings)}, {next(iter(warnings.values()))}.")


def uninstall_agents(pod: Pod) -> None:
    activity = "removing the agent"
    tally = Tally(activity, pod.everyone, pod.progress)
    pod.over_ssh(lambda worker: worker.run(_UNINSTALL, b""), pod.everyone, tally).require(activity)
