"""tpustack doctor"""

import shutil
from collections.abc import Iterator

import typer

from tpustack import targets
from tpustack.cli.options import StackOption
from tpustack.cli.output import terminal
from tpustack.cli.stacks import find_workspace
from tpustack.config.stack_file import Stack, read_stack
from tpustack.control.readiness import Finding, Readiness
from tpustack.project.binary import OLDEST, installed_pulumi, version_of


def doctor(stack: StackOption = None) -> None:
    """Check that this machine and the Google Cloud project are ready for a stack. Changes nothing."""
    workspace = find_workspace(stack)
    failures = 0
    for finding in _findings(read_stack(workspace.root, workspace.name)):
        terminal.clear()
        print(f"{finding.level:8}{finding.topic}: {terminal.for_stack(finding.text)}", flush=True)
        for command in finding.fixes:
            print(f"{'':10}{command}", flush=True)
        failures += finding.level == "failed"
    if failures:
        print(terminal.for_stack(f"{failures} to mend before `pulumi up`."))
    else:
        print("No check failed. Quota and stock are not checked.")
    raise typer.Exit(bool(failures))


def _findings(stack: Stack) -> Iterator[Finding]:
    if found := installed_pulumi():
        yield Finding("ok", "Pulumi", ".".join(map(str, version_of(found))))
    else:
        problem = f"no CLI {'.'.join(map(str, OLDEST))} or later was found. This installs one:"
        yield Finding("failed", "Pulumi", problem, [f"tpustack init -s {stack.name}"])
    if not stack.project:
        yield Finding("failed", "project", "none is named.", [f"pulumi config set gcp:project PROJECT -s {stack.name}"])
        return
    cloud = targets.connect(stack.config.target, stack.project, stack.impersonate)
    if stack.config.network.access == "iap" and not shutil.which(cloud.route.tunnel[0]):
        yield Finding("failed", "IAP", "tunnels need gcloud. See https://cloud.google.com/sdk/docs/install")
    yield from Readiness(cloud, stack.config, terminal).findings()
