"""Redraws the README's picture: runs its two commands in a terminal, on a copy of examples/repository."""

import io
import os
import pty
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from rich.console import Console
from rich.text import Text

ROOT = Path(__file__).resolve().parent.parent
COMMANDS = ("tpustack init --run 'python -m model.train'", "tpustack rehearse")
COLUMNS = 110
# Rich's own frame loads a font from the web.
FRAME = """<svg viewBox="0 0 {width} {height}" xmlns="http://www.w3.org/2000/svg">
<style>
.{unique_id}-matrix {{ font-family: monospace; font-size: {char_height}px; line-height: {line_height}px; }}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})">{backgrounds}<g class="{unique_id}-matrix">{matrix}</g></g>
</svg>
"""


def run_in_terminal(command: str, folder: Path, variables: dict[str, str]) -> list[str]:
    """Return the lines that stay on the screen. Of one that was redrawn, that is its last state."""
    ours, theirs = pty.openpty()
    shown = b""
    with subprocess.Popen(["bash", "-c", command], cwd=folder, env=variables, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        with open(ours, "rb", 0) as screen, suppress(OSError):  # which is how a terminal says that all have left
            while data := screen.read(4096):
                shown += data
    if process.returncode:
        sys.exit(shown.decode())
    return [line.rpartition("\r\x1b[K")[2] for line in shown.decode().split("\r\n")[:-1]]


def main() -> None:
    console = Console(record=True, width=COLUMNS, file=io.StringIO())
    with tempfile.TemporaryDirectory() as home:
        folder = Path(shutil.copytree(ROOT / "examples/repository", Path(home, "model")))
        variables = os.environ | {"TERM": "xterm", "COLUMNS": str(COLUMNS), "PULUMI_CONFIG_PASSPHRASE": ""}
        variables |= {"PULUMI_HOME": f"{home}/.pulumi", "PULUMI_BACKEND_URL": Path(home).as_uri()}
        variables["PATH"] = f"{sys.prefix}/bin:{os.environ['PATH']}"
        for command in COMMANDS:
            console.print(Text(f"$ {command}", "bold"))
            for line in run_in_terminal(command, folder, variables):
                console.print(Text.from_ansi(line))
    picture = console.export_svg(title="", code_format=FRAME, unique_id="terminal")
    (ROOT / "docs/terminal.svg").write_text(picture, encoding="utf-8")


if __name__ == "__main__":
    main()
