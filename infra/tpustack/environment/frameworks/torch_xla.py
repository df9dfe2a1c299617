"""PyTorch/XLA. torch_xla does not declare torch, so the three are pinned here as a set."""

from typing import ClassVar, NamedTuple

from packaging.specifiers import SpecifierSet

from tpustack.config.document import InvalidKeyError
from tpustack.environment.frameworks import Framework, Version, numbers
from tpustack.environment.job import JobSpec
from tpustack.environment.requirements import pinned_version


class Release(NamedTuple):
    torch: str
    torchvision: str
    pythons: tuple[Version, Version]


RELEASES = {
    "2.9.0": Release("2.9.0", "0.24.0", ((3, 10), (3, 13))),
    "2.8.1": Release("2.8.0", "0.23.0", ((3, 10), (3, 13))),
    "2.7.0": Release("2.7.0", "0.22.0", ((3, 10), (3, 11))),
    "2.6.0": Release("2.6.0", "0.21.0", ((3, 10), (3, 11))),
    "2.5.1": Release("2.5.1", "0.20.1", ((3, 10), (3, 11))),
}
NEWEST = next(iter(RELEASES))
_OLD_LIBTPU = [f"-f https://storage.googleapis.com/libtpu-{name}/index.html" for name in ("releases", "wheels")]

# Only this one library goes on the path: the rest of a Python's lib folder could shadow the system's.
_SHARE_LIBPYTHON = """
import ctypes, os, sys, sysconfig

name = "libpython%d.%d.so.1.0" % sys.version_info[:2]
folders = [os.path.join(sys.base_prefix, "lib"), sysconfig.get_config_var("LIBDIR") or ""]
found = [path for path in (os.path.join(folder, name) for folder in folders) if os.path.exists(path)]
link = os.path.join(sys.prefix, "shared", name)
if found and not os.path.lexists(link):
    os.makedirs(os.path.dirname(link), exist_ok=True)
    os.symlink(found[0], link)
try:
    ctypes.CDLL(link if found else name)
except OSError:
    sys.exit("torch_xla needs %s, which this Python lacks. Add %s to `apt`." % (name, name[:-7]))
"""
# Each process needs a cache folder of its own. One that torch_xla.launch starts learns its rank only after this has
# run, through os.environ, and reads the cache's variable later still. So the folder follows the rank's variable.
_CACHE_PER_PROCESS = """
import os

def _choose_cache(rank):
    root, chosen = os.environ.get("TPUSTACK_COMPILE_CACHE"), os.environ.get("XLA_PERSISTENT_CACHE_PATH")
    if root and (chosen is None or chosen.startswith(root + "/process-")):
        os.environ["XLA_PERSISTENT_CACHE_PATH"] = "%s/process-%s" % (root, rank)

def _putenv(name, value, _plain=os.putenv):
    _plain(name, value)
    if os.fsdecode(name) == "PJRT_LOCAL_PROCESS_RANK":
        _choose_cache(os.fsdecode(value))

if "TPUSTACK_COMPILE_CACHE" in os.environ:
    _choose_cache(os.environ.get("PJRT_LOCAL_PROCESS_RANK") or os.environ.get("LOCAL_RANK") or "0")
    os.putenv = _putenv
"""
_DEVICE_CHECK = """
import torch_xla.runtime as runtime

platform = (runtime.device_type() or "none").lower()
found = {"platform": platform, "local devices": runtime.addressable_runtime_device_count()}
"""


def _versions_with(release: str) -> dict[str, str]:
    return {"torch_xla": release, "torch": RELEASES[release].torch, "torchvision": RELEASES[release].torchvision}


def _advice_on_pin(name: str, wanted: SpecifierSet) -> str:
    remove = f"Remove that line from your list of packages, so that tpustack chooses {name}"
    fitting = next((release for release in RELEASES if wanted.contains(_versions_with(release)[name])), None)
    return f"{remove}, or set `framework: torch-xla=={fitting}`" if fitting else remove


class TorchXla(Framework):
    distributions = ("torch_xla", "torch")
    variables: ClassVar[dict[str, str]] = {"PJRT_DEVICE": "TPU"}
    site_hook = _CACHE_PER_PROCESS
    cache_variable = "XLA_PERSISTENT_CACHE_PATH"
    finish = _SHARE_LIBPYTHON
    device_check = _DEVICE_CHECK
    cpu_caveat = "On CPU, each worker runs torch_xla alone, with one device: collectives were not tested."

    def python_range(self, version: str | None) -> tuple[Version, Version]:
        release = RELEASES.get(version or NEWEST)
        return release.pythons if release else super().python_range(version)

    def version_within(self, versions: SpecifierSet) -> str | None:
        if newest := next(iter(versions.filter(RELEASES)), None):
            return newest
        raise InvalidKeyError("framework", f"no known release is {versions}. Use one of {', '.join(RELEASES)}")

    def validate(self, job: JobSpec) -> None:
        if any(name.startswith("XRT_") for name in job.variables) or "XRT_TPU_CONFIG" in (job.run or ""):
            key = "run" if "XRT_TPU_CONFIG" in (job.run or "") else "env"
            raise InvalidKeyError(key, "the XRT runtime no longer exists. Remove its variables; PJRT is set up for you")
        if job.container or not job.install:
            return
        version = self.version_for(job) or NEWEST
        if version not in RELEASES:
            if pinned_version(job.packages, "torch"):  # as for a nightly
                return
            fix = f"Use {', '.join(RELEASES)}, or add its torch to `requirements`"
            raise InvalidKeyError("framework", f"no matching torch is known for {version}. {fix}")
        for name, needed in _versions_with(version).items():
            line = pinned_version(job.packages, name)
            if line and not line.specifier.contains(needed):
                problem = f"{line} does not match torch-xla {version}, which needs {name} {needed}"
                raise InvalidKeyError("requirements", f"{problem}. {_advice_on_pin(name, line.specifier)}")

    def validate_for_compute_engine(self, job: JobSpec) -> None:
        problem = "torch_xla reads metadata that Compute Engine's TPU VMs lack, so it could not drive the chips"
        raise InvalidKeyError("framework", f"{problem}. Use v6e or earlier, with no `api: compute`")

    def requirements(self, version: str | None, has_chips: bool) -> list[str]:
        version = version or NEWEST
        release = RELEASES.get(version)
        links = _OLD_LIBTPU if has_chips and numbers(version) < (2, 7) else []
        pins = [f"torch=={release.torch}", f"torchvision=={release.torchvision}"] if release else []
        package = "torch_xla[tpu]" if has_chips else "torch_xla"
        return [*links, *pins, f"{package}=={version}"]

    def has_cache(self, job: JobSpec) -> bool:
        # These write entries that they cannot read: https://github.com/pytorch/xla/issues/9094
        return numbers(self.version_for(job) or NEWEST)[:2] not in ((2, 8), (2, 9))

    def device_counts(self, has_chips: bool) -> list[str]:
        return ["local devices"] if has_chips else []


FRAMEWORK = TorchXla()
