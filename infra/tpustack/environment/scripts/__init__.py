"""The shell scripts of set-up."""

from functools import cache
from pathlib import Path

from tpustack.core.spec import Step


@cache
def script(name: str) -> str:
    folder = Path(__file__).parent
    return (folder / "prelude.sh").read_text() + (folder / f"{name}.sh").read_text()


def startup_step() -> Step:
    """Return the step that waits for tpu.startup_script."""
    return Step("startup", script("startup"))
