"""Workers share the bytecode of their packages, across stacks and versions."""

import os
import shutil
import subprocess
import venv

from tpustack.rehearsal import site_hook


def import_version(folder, version, bytecode):
    """Make an environment with a module of that version, and return the version that importing it gives."""
    venv.create(folder)
    (packages,) = folder.glob("lib/*/site-packages")
    shutil.copyfile(site_hook.__file__, packages / "hook.py")
    (packages / "package.py").write_text(f"VERSION = {version!r}\n")
    os.utime(packages / "package.py", (1e9, 1e9))
    variables = {"TPUSTACK_REHEARSAL_CLUSTER": "127.0.0.1,1,0,1", "TPUSTACK_REHEARSAL_BYTECODE": str(bytecode)}
    command = [folder / "bin/python", "-c", "import hook, package; print(package.VERSION)"]
    return subprocess.check_output(command, env=variables, text=True).strip()


def test_two_versions_of_one_size_and_time_are_kept_apart(tmp_path):
    bytecode = tmp_path / "bytecode"
    for name, version in (("first", "0.11.1"), ("second", "0.12.1"), ("third", "0.11.1")):
        assert import_version(tmp_path / name, version, bytecode) == version
    assert len(list(bytecode.rglob("package.*.pyc"))) == 2
