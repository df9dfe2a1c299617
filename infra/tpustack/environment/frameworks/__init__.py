"""One module per framework, found by its file name. Each defines `FRAMEWORK`, an instance of `Framework`."""

import pkgutil
from importlib import import_module
from typing import ClassVar

from tpustack.config.document import InvalidKeyError, suggestion
from tpustack.environment.job import JobSpec

DEFAULT_PYTHON = (3, 12)
Version = tuple[int, ...]


class Framework:
    distributions: ClassVar[tuple[str, ...]] = ()  # whose versions must agree across workers, the main one first
    variables: ClassVar[dict[str, str]] = {}
    site_hook = ""  # Python that runs at the start of every interpreter in the environment
    finish = ""  # Python that runs once, after the install
    device_check = ""  # Python that sets `found` to a dict with `platform` and the counts below
    cpu_caveat = ""

    def python_range(self, version: str | None) -> tuple[Version, Version]:
        return (3, 8), (3, 99)

    def validate(self, job: JobSpec) -> None:
        """Raise InvalidKeyError for what cannot work."""

    def requirements(self, version: str | None, has_chips: bool) -> list[str]:
        return []

    def device_counts(self, has_chips: bool) -> list[str]:
        """Name the counts of `device_check` that must match the hardware."""
        return []


def numbers(version: str) -> Version:
    return tuple(map(int, version.split(".")))


def framework(name: str) -> Framework:
    known = [module.name.replace("_", "-") for module in pkgutil.iter_modules(__path__)]
    if name not in known:
        raise InvalidKeyError("framework", f"unknown framework {name!r}. {suggestion(name, known)}")
    found: Framework = import_module(f"{__name__}.{name.replace('-', '_')}").FRAMEWORK
    return found


def supported_pythons(name: str, version: str | None) -> str:
    oldest, newest = framework(name).python_range(version)
    return f">=3.{oldest[1]},<3.{newest[1] + 1}"


def choose_python(name: str, version: str | None, wanted: str | None) -> str:
    oldest, newest = framework(name).python_range(version)
    if wanted and not oldest <= numbers(wanted)[:2] <= newest:
        span = f"3.{oldest[1]} " + ("or later" if newest[1] == 99 else f"to 3.{newest[1]}")
        raise InvalidKeyError("python", f"{name} {version or 'today'} needs Python {span}. Change one of the two")
    return wanted or ".".join(map(str, max(oldest, min(newest, DEFAULT_PYTHON))))
