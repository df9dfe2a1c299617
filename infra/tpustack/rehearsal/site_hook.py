"""Runs at the start of every Python on a rehearsal worker: keeps it on CPU, and joins JAX into one cluster.

This file is copied to workers, so it imports nothing of ours and stays within Python 3.8. It patches private names
of JAX, which is why a missing one is a loud error.
"""

from __future__ import annotations

import functools
import os
import sys
from importlib import _bootstrap_external as _importing
from importlib.machinery import PathFinder
from importlib.util import source_hash
from typing import Any

_COORDINATOR_PORT = 8476
# Commands often export PJRT_DEVICE=TPU or JAX_PLATFORMS=tpu themselves, so defaults would not be enough.
_FORCED = {"JAX_PLATFORMS": "cpu", "PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1", "NO_GCE_CHECK": "true"}


def _join_cluster(jax: Any) -> None:
    leader, count, index, devices = os.environ["TPUSTACK_REHEARSAL_CLUSTER"].split(",")
    jax.config.update("jax_num_cpu_devices", int(devices))
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    # On jax 0.12, collectives hang on CPU unless all workers' programs have the same source locations. They differ
    # with the workers' homes, and between a program from the compile cache and a new one.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    source = jax._src
    initialize = source.distributed.State.initialize
    address = f"{leader}:{_COORDINATOR_PORT}"
    place = {
        "coordinator_address": address,
        "coordinator_bind_address": address,
        "cluster_detection_method": "deactivate",
    }

    def initialize_here(*args: Any, **kwargs: Any) -> Any:
        import inspect

        given = inspect.signature(initialize).bind(*args, **kwargs).arguments
        return initialize(**{**given, **place, "num_processes": int(count), "process_id": int(index)})

    registration = source.xla_bridge._backend_factories["cpu"]
    make_backend = registration.factory

    def join_then_make_backend(*args: Any, **kwargs: Any) -> Any:
        # On a TPU the runtime finds its peers at first use, whether or not the script calls initialize().
        if int(count) > 1 and source.distributed.global_state.client is None:
            source.distributed.global_state.initialize()
        return make_backend(*args, **kwargs)

    source.distributed.State.initialize = initialize_here
    registration.factory = join_then_make_backend
    native = getattr(source.lib, "_jax", None) or source.lib.xla_extension
    native.make_gloo_tcp_collectives = functools.partial(native.make_gloo_tcp_collectives, hostname="127.0.0.1")


class _AfterJax:
    """A finder that patches JAX once it is imported."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = PathFinder.find_spec(name, path) if name == "jax" else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_then_patch(module: Any) -> None:
                os.environ.update(_FORCED)
                execute(module)
                try:
                    _join_cluster(module)
                except (AttributeError, KeyError) as error:
                    sys.exit(
                        f"The rehearsal cannot join jax {module.__version__} into a cluster ({error!r}). Pin another."
                    )

            spec.loader.exec_module = execute_then_patch
        elif name == "torch_xla":
            os.environ.update(_FORCED)
        return spec


class _WithoutTensorFlow:
    """A finder that fails the import of TensorFlow, whose addresses for Storage are fixed to Google's."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = PathFinder.find_spec(name, path) if name == "tensorflow" else None
        if spec and spec.loader:
            spec.loader.exec_module = self._refuse  # not at once: libraries only look whether it is installed
        return spec

    @staticmethod
    def _refuse(module: Any) -> None:
        raise ImportError(
            "TensorFlow would take a gs:// path to Google, and cannot be pointed at the rehearsal. "
            "Remove `storage: gs` from the workload's `rehearsal` keys."
        )


def _share_bytecode(folder: str) -> None:
    """Workers have the same packages under different homes. Each compiling its own copy would take minutes."""
    plain = _importing.cache_from_source

    def shared(path: Any, *args: Any, **kwargs: Any) -> str:
        cached = plain(path, *args, **kwargs)
        if not cached.startswith(sys.prefix + "/lib/"):
            return cached
        # Python trusts bytecode by size and whole seconds, which two versions of a package can have in common.
        try:
            with open(path, "rb") as source:
                content = source_hash(source.read()).hex()
        except OSError:
            return cached
        return f"{folder}{cached[len(sys.prefix) : -len('.pyc')]}.{content}.pyc"

    _importing.cache_from_source = shared


if "TPUSTACK_REHEARSAL_CLUSTER" in os.environ:
    os.environ.update(_FORCED)
    sys.meta_path.insert(0, _AfterJax())
    if os.environ.get("TENSORSTORE_GCS_HTTP_URL", "") == os.environ.get("TPUSTACK_REHEARSAL_STORAGE"):
        sys.meta_path.insert(0, _WithoutTensorFlow())
    if "TPUSTACK_REHEARSAL_BYTECODE" in os.environ:
        _share_bytecode(os.environ["TPUSTACK_REHEARSAL_BYTECODE"])
