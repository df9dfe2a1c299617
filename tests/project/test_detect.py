"""What `init --run` makes of a repository."""

import pytest
import yaml

from tpustack.core.errors import TpustackError
from tpustack.project.detect import detect_workload
from tpustack.project.own_workload import describe_own_workload
from tpustack.project.workspace import Workspace


def pyproject(*dependencies, more=""):
    return f'[project]\nname = "model"\ndependencies = {list(dependencies)}\n{more}'


def detect(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return detect_workload(folder)


@pytest.mark.parametrize(
    ("files", "framework", "requirements"),
    [
        ({"pyproject.toml": pyproject("Flax>=0.10", "torch")}, "jax", "pyproject.toml"),
        ({"pyproject.toml": pyproject("numpy"), "requirements.txt": "jax"}, "none", "pyproject.toml"),
        ({"pyproject.toml": pyproject(more='optional-dependencies.tpu = ["jax[tpu]"]')}, "jax", "pyproject.toml[tpu]"),
        ({"pyproject.toml": "[tool.ruff]", "requirements.txt": "\ufeffjax==0.10.2\r\n"}, "jax", "requirements.txt"),
        ({"pyproject.toml": pyproject("jax"), "requirements.lock": "jax==0.10.2"}, "jax", "requirements.lock"),
        ({"pyproject.toml": pyproject("jax"), "uv.lock": "", "requirements.lock": ""}, "jax", "pyproject.toml"),
        (
            {"pyproject.toml": '[project]\ndynamic = ["dependencies"]', "requirements.txt": "jax"},
            "jax",
            "pyproject.toml",
        ),
        ({"pyproject.toml": '[tool.poetry.dependencies]\njax = "^0.10"'}, "jax", "pyproject.toml"),
        ({"setup.py": "", "requirements.txt": "", "src/m.py": "import jax"}, "jax", ["-r requirements.txt", "-e ."]),
        (
            {"pyproject.toml": pyproject("jax"), "requirements.lock": "jax", "src/m.py": ""},
            "jax",
            ["-r requirements.lock", "-e ."],
        ),
        ({"setup.py": "", "m.py": "def f():\n    from flax import nnx"}, "jax", ["-e ."]),
        ({"requirements.txt": "torch==2.8.0\njaxtyping\n# jax"}, "torch-xla==2.8.1", "requirements.txt"),
        ({"requirements.txt": "torch>=2\ntorch_xla[tpu] == 2.7.0"}, "torch-xla==2.7.0", "requirements.txt"),
        ({"requirements.txt": "torch\njax", "m.py": "import torch_xla.core"}, "torch-xla", "requirements.txt"),
        (
            {"pyproject.toml": pyproject("torch"), "uv.lock": '[[package]]\nname = "torch"\nversion = "2.6.0"'},
            "torch-xla==2.6.0",
            "pyproject.toml",
        ),
        ({"m.py": "import os, torch_xla.core as xm, jax"}, "torch-xla", None),
        ({"m.py": "print('import jax')", ".gitignore": "venv/", "venv/x.py": "import jax"}, "none", None),
    ],
)
def test_the_framework_and_the_requirements(tmp_path, files, framework, requirements):
    keys = detect(tmp_path, files).keys
    assert (keys["framework"], keys.get("requirements")) == (framework, requirements)


def test_what_may_surprise_is_said(tmp_path):
    found = detect(tmp_path, {"m.py": "import torch", "environment.yml": "", ".python-version": "3.11.4\n"})
    assert found.keys == {"framework": "torch-xla", "python": "3.11"}
    starts = ("Nothing here imports torch_xla", "No pyproject.toml or requirements", "environment.yml is not obeyed")
    assert all(doubt.startswith(start) for doubt, start in zip(found.doubts, starts, strict=True))


def test_a_broken_pyproject_is_refused(tmp_path):
    with pytest.raises(TpustackError, match=r"pyproject\.toml is not valid TOML"):
        detect(tmp_path, {"pyproject.toml": "[project"})


@pytest.mark.parametrize(
    ("files", "uses_tensorflow"),
    [
        ({"requirements.txt": "jax\ntensorboard\ntensorstore"}, False),
        ({"requirements.txt": "jax\ntensorflow_datasets"}, True),
        ({"m.py": "import tensorflow as tf"}, True),
        ({"pyproject.toml": pyproject("clu"), "uv.lock": '[[package]]\nname = "tensorflow-cpu"'}, True),
    ],
)
def test_rehearsals_get_gs_urls_unless_tensorflow_would_take_them_to_google(
    tmp_path, monkeypatch, files, uses_tensorflow
):
    detect(tmp_path, files)
    monkeypatch.chdir(tmp_path)
    keys = yaml.safe_load(describe_own_workload(Workspace(tmp_path / "tpu-stacks", "dev"), "true").text)
    assert keys.get("rehearsal") == (None if uses_tensorflow else {"storage": "gs"})
