"""Finds a Pulumi CLI that is new enough, or installs the official release into our cache."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from tpustack.core.errors import TpustackError
from tpustack.core.files import user_cache

VERSION = "3.277.0"
OLDEST = (3, 260, 0)


class NoEngineError(TpustackError):
    pass


def cached_root() -> Path:
    return user_cache() / "engine" / VERSION


def version_of(program: Path) -> tuple[int, ...]:
    with suppress(OSError, subprocess.SubprocessError):
        quiet = os.environ | {"PULUMI_SKIP_UPDATE_CHECK": "true"}
        printed = subprocess.run([program, "version"], env=quiet, capture_output=True, text=True, timeout=30).stdout
        return tuple(map(int, re.findall(r"\d+", printed)[:3]))
    return ()


def installed_pulumi() -> Path | None:
    candidates = [shutil.which("pulumi"), Path(sys.prefix, "bin", "pulumi"), cached_root() / "bin" / "pulumi"]
    return next((Path(path).resolve() for path in candidates if path and version_of(Path(path)) >= OLDEST), None)


@cache
def find_pulumi() -> Path:
    if found := installed_pulumi():
        return found
    why = "TPUSTACK_NO_DOWNLOAD is set"
    if not os.environ.get("TPUSTACK_NO_DOWNLOAD"):
        from pulumi.automation import PulumiCommand
        from semver import VersionInfo

        try:
            return Path(PulumiCommand.install(root=str(cached_root()), version=VersionInfo.parse(VERSION)).command)
        except (OSError, subprocess.SubprocessError) as error:
            why = f"the download failed: {error}"
    oldest = ".".join(map(str, OLDEST))
    raise NoEngineError(
        f"No Pulumi CLI {oldest} or later was found, and {why}. See https://www.pulumi.com/docs/install/"
    )


def link_into_environment() -> None:
    """So that activating the Python environment is all that a user does to get `pulumi`."""
    link, program = Path(sys.prefix, "bin", "pulumi"), find_pulumi()
    if program.is_relative_to(cached_root().resolve()) and link.resolve() != program:
        with suppress(OSError):
            link.unlink(missing_ok=True)
            link.symlink_to(program)
