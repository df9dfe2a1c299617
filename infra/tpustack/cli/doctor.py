"""tpustack doctor"""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from tpustack import targets
from tpustack.capacity.access import check_tunnel
from tpustack.cli.options import StackOption
from tpustack.cli.output import print_result, terminal
from tpustack.cli.stacks import find_workspace
from tpustack.config.stack_file import Stack, read_stack
from tpustack.control.finding import Finding
from tpustack.control.readiness import Readiness
from tpustack.core.errors import TpustackError
from tpustack.core.webhook import Message, format_of, send
from tpustack.gcp.context import Cloud
from tpustack.project.binary import OLDEST, installed_pulumi, version_of
from tpustack.project.deployment import cached_deployment, outputs_of
from tpustack.project.secrets import read_webhook
from tpustack.project.workspace import Workspace


def doctor(
    stack: StackOption = None,
    bundle: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a file for a bug report, with secrets hidden.")
    ] = None,
    notify: Annotated[bool, typer.Option("--notify", help="Also send a test message to job.notify's webhook.")] = False,
) -> None:
    """Check that this machine and the Google Cloud project are ready for a stack. Changes nothing."""
    workspace = find_workspace(stack)
    if bundle and (bundle.is_dir() or not bundle.parent.is_dir()):
        raise TpustackError(f"--bundle {bundle}: name a file in a folder that exists.")
    findings = []
    for finding in _findings(workspace, notify):
        terminal.clear()
        print_result(terminal.for_stack(finding.describe()))
        findings.append(finding)
    levels = [finding.level for finding in findings]
    print_result(terminal.for_stack(_summary(levels.count("failed"), levels.count("unknown"))))
    if bundle:
        _write_bundle(workspace, findings, bundle)
    raise typer.Exit("failed" in levels or "unknown" in levels)


def _summary(failed: int, unknown: int) -> str:
    parts = []
    if failed:
        parts.append(f"{failed} to mend before `pulumi up`.")
    if unknown:
        parts.append(f"{unknown} could not be checked.")
    return " ".join(parts) or "No check failed. Stock, and the Cloud TPU API's quota, are not checked."


def _findings(workspace: Workspace, sends_test: bool) -> Iterator[Finding]:
    if found := installed_pulumi():
        yield Finding("ok", "Pulumi", ".".join(map(str, version_of(found))))
    else:
        problem = f"no CLI {'.'.join(map(str, OLDEST))} or later was found. This installs one:"
        yield Finding("failed", "Pulumi", problem, [f"tpustack init -s {workspace.name}"])
    try:
        stack = read_stack(workspace.root, workspace.name)
    except TpustackError as error:
        yield Finding("failed", "stack file", str(error))
        return
    if stack.config.job.notify or sends_test:
        yield _webhook(workspace, stack, sends_test)
    if not stack.project:
        yield Finding("failed", "project", "none is named.", [f"pulumi config set gcp:project PROJECT -s {stack.name}"])
        return
    cloud = targets.connect(stack.config.target, stack.project, stack.impersonate)
    if stack.config.network.access == "iap":
        yield _tunnel(cloud)
    yield from Readiness(cloud, stack, terminal, lambda: _owner(workspace)).findings()


def _webhook(workspace: Workspace, stack: Stack, sends_test: bool) -> Finding:
    try:
        webhook = read_webhook(workspace, stack)
        if not webhook:
            return Finding("failed", "webhook", "there is none to test. Set job.notify to the name of its secret.")
        if not sends_test:
            return Finding("ok", "webhook", f"{format_of(webhook)} format. `tpustack doctor --notify` sends a test")
        message = Message("test", f"test-{time.time():.0f}", "This is a test from `tpustack doctor`.")
        send(webhook, stack.name, message, targets.ca_file())
    except TpustackError as error:
        return Finding("failed", "webhook", str(error))
    return Finding("ok", "webhook", f"it took a test message in {format_of(webhook)} format")


def _tunnel(cloud: Cloud) -> Finding:
    try:
        check_tunnel(cloud)
    except TpustackError as error:
        return Finding("failed", "IAP", str(error))
    return Finding("ok", "IAP", "a tunnel can be started")


def _owner(workspace: Workspace) -> str | None:
    if known := cached_deployment(workspace):
        return known.owner
    try:
        return outputs_of(workspace.resources(secrets=False), "Claim").get("owner") if installed_pulumi() else None
    except TpustackError:  # as when the stack has not been created
        return None


def _write_bundle(workspace: Workspace, findings: list[Finding], path: Path) -> None:
    from tpustack.project.bug_report import BugReport  # it loads the SSH libraries

    text = BugReport(workspace, targets.connect, terminal).text("\n".join(finding.describe() for finding in findings))
    path.touch(0o600)
    path.write_text(text, encoding="utf-8", errors="replace")
    terminal.note(f"Wrote {path}. Secrets are hidden, but it names your project, account and addresses: read it first.")
