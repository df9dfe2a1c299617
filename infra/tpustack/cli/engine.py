"""Runs `pulumi up` or `pulumi destroy` for a rehearsal, and shows a few lines in place of Pulumi's own display."""

import json
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from tpustack.cli.output import complain, terminal
from tpustack.control.plan import NEVER_FREED
from tpustack.project.binary import engine_variables, find_pulumi
from tpustack.project.workspace import Workspace

_STAGES = {"tpustack:index:Image": "image", "tpustack:index:Slice": "slice", "tpustack:index:Job": "job"}
_POLL = 0.05


def run_engine(workspace: Workspace, verb: str, verbose: bool) -> int:
    """Return Pulumi's exit code."""
    command = [str(find_pulumi()), verb, "--yes", "--skip-preview", "--suppress-outputs", "--stack", workspace.stack]
    if verbose:
        terminal.note(f"$ pulumi {verb} --stack {workspace.stack}")
        with subprocess.Popen(command, cwd=workspace.root, env=engine_variables()) as process:
            return _wait(process, None)
    with tempfile.NamedTemporaryFile() as events, tempfile.TemporaryFile() as printed:
        # Pulumi's Automation API reads the same log, and turns the flag on by the same variable.
        command += ["--non-interactive", "--color=never", "--event-log", events.name]
        variables = engine_variables() | {"PULUMI_DEBUG_COMMANDS": "true"}
        display = _Display(events, verb)
        with subprocess.Popen(command, cwd=workspace.root, env=variables, stdout=printed, stderr=printed) as process:
            code = _wait(process, display)
        display.update()
        terminal.clear()
        if code and not display.has_shown_error:  # it failed before the engine had begun
            printed.seek(0)
            terminal.note(printed.read().decode(errors="replace").strip())
        return code


def _wait(process: subprocess.Popen[bytes], display: "_Display | None") -> int:
    try:
        while True:
            with suppress(subprocess.TimeoutExpired):
                return process.wait(_POLL)
            if display:
                display.update()
    except KeyboardInterrupt:
        with suppress(subprocess.TimeoutExpired):
            process.wait(2)  # from a terminal it got the signal too
        process.terminate()
        process.wait()
        raise


class _Display:
    """Turns the engine's events into a status that is redrawn, and one line for each stage that has ended."""

    def __init__(self, events: IO[bytes], verb: str) -> None:
        self.has_shown_error = False
        self._events = events
        self._is_up = verb == "up"
        self._unfinished_line = b""
        self._last_status: dict[str, str] = {}  # by stage
        terminal.status(_line("slice", "starting Pulumi") if self._is_up else "cleaning up")

    def update(self) -> None:
        *lines, self._unfinished_line = (self._unfinished_line + self._events.read()).split(b"\n")
        for event in map(json.loads, lines):
            if "diagnosticEvent" in event:
                self._show(event["diagnosticEvent"])
            elif "resOutputsEvent" in event and self._is_up:
                stage = _STAGES.get(event["resOutputsEvent"]["metadata"]["type"])
                if stage != "job" and stage in self._last_status:
                    terminal.keep_status(_line(stage, self._last_status.pop(stage)))

    def _show(self, diagnostic: dict[str, Any]) -> None:
        text, severity = diagnostic["message"].strip(), diagnostic["severity"]
        text = text.removeprefix("1 error occurred:\n\t* ").replace(f"{Path.cwd()}/", "")
        kind = diagnostic.get("urn", "").rpartition("::")[0].rpartition("$")[2]
        stage = _STAGES.get(kind, "set-up")
        if severity in ("error", "warning"):
            # After the error that says why, the engine adds one that only says so.
            if not (self.has_shown_error and text in ("update failed", "preview failed")):
                complain(severity, text)
            self.has_shown_error = self.has_shown_error or severity == "error"
        elif severity == "debug" or not text or text == NEVER_FREED:
            return
        elif diagnostic.get("ephemeral"):
            self._last_status[stage] = text
            terminal.status(_line(stage, text) if self._is_up else "cleaning up")
        elif kind in _STAGES and self._is_up:
            terminal.note(_line(stage, text))
        else:
            terminal.note(text)


def _line(stage: str, text: str) -> str:
    """`Job` does the set-up too, so its own words tell the two apart."""
    if stage == "job" and text.startswith(("set-up", "Checked")):
        stage, text = "set-up", text.removeprefix("set-up ")
    return f"{stage:<7} {text}"
