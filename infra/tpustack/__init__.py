"""Typed Pulumi stacks for training on Google Cloud TPUs. The names in `__all__` are the public Python API."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.2.0"
__all__ = ["StackConfig", "TpuStack", "TpustackError", "main"]

if TYPE_CHECKING:
    from tpustack.config.stack import StackConfig
    from tpustack.core.errors import TpustackError
    from tpustack.program import TpuStack, main

_MODULES = {"StackConfig": "config.stack", "TpuStack": "program", "TpustackError": "core.errors", "main": "program"}


def __getattr__(name: str) -> object:
    # Lazy, so that the command line starts without importing Pulumi.
    if name not in _MODULES:
        raise AttributeError(f"module 'tpustack' has no attribute {name!r}")
    return getattr(import_module(f"tpustack.{_MODULES[name]}"), name)
