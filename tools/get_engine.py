"""Gets a Pulumi CLI for development and links it into the environment. With no release at hand, Go builds one."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tpustack.project import binary

PACKAGE = "github.com/pulumi/pulumi/pkg/v3/cmd/pulumi"
LAUNCHER = """#!/bin/sh
# Runs the host with the Python of the project that the engine was started in.
folder=$PWD
while [ ! -x "$folder/.venv/bin/python" ] && [ "$folder" != / ]; do folder=$(dirname "$folder"); done
exec "$folder/.venv/bin/python" "$(dirname "$0")/language_host.py" "$@"
"""


def build(programs: Path) -> None:
    if not shutil.which("go"):
        raise FileNotFoundError("Go is not installed.")
    print(f"Building Pulumi {binary.VERSION} with Go. This takes a few minutes, once.", flush=True)
    programs.mkdir(parents=True, exist_ok=True)
    version = f"-s -w -X github.com/pulumi/pulumi/sdk/v3/go/common/version.Version={binary.VERSION}"
    with tempfile.TemporaryDirectory(dir=programs.parent) as module:  # `go install` refuses this module
        for command in (
            ["mod", "init", "tools"],
            ["get", "-tool", f"{PACKAGE}@v{binary.VERSION}"],
            ["build", "-trimpath", "-gcflags=all=-l -dwarf=false", "-ldflags", version, "-o", "pulumi", PACKAGE],
        ):
            subprocess.run(
                ["go", *command], cwd=module, env=os.environ | {"CGO_ENABLED": "0", "GOGC": "400"}, check=True
            )
        install_host(programs)
        Path(module, "pulumi").replace(programs / "pulumi")


def install_host(programs: Path) -> None:
    shutil.copyfile(Path(__file__).with_name("language_host.py"), programs / "language_host.py")
    (programs / "pulumi-language-python").write_text(LAUNCHER)
    (programs / "pulumi-language-python").chmod(0o755)


def main() -> None:
    programs = binary.cached_root() / "bin"
    try:
        binary.find_pulumi()
    except binary.NoEngineError as error:
        try:
            build(programs)
        except (OSError, subprocess.CalledProcessError) as failure:
            print(f"{error}\nIt could not be built with Go either: {failure}", file=sys.stderr)
            sys.exit(os.environ.get("CI") == "true")
    if (programs / "language_host.py").exists():
        install_host(programs)
    binary.link_into_environment()


if __name__ == "__main__":
    main()
