"""The editors' schemas and the config reference say what the models say."""

import runpy

import pytest
import yaml
from jsonschema import Draft202012Validator

from support.project import REPOSITORY
from tpustack.config.schema import stack_schema, workload_schema

STACK, WORKLOAD = Draft202012Validator(stack_schema()), Draft202012Validator(workload_schema())


def test_the_generated_files_are_current():
    for name, text in runpy.run_path(REPOSITORY / "tools/generate.py")["generated_files"]().items():
        assert (REPOSITORY / name).read_text(encoding="utf-8") == text, "run: python tools/generate.py"


@pytest.mark.parametrize(("validator", "pattern"), [(STACK, "stacks/*.yaml"), (WORKLOAD, "workloads/*/workload.yaml")])
def test_every_shipped_file_fits_its_schema(validator, pattern):
    validator.check_schema(validator.schema)
    paths = list(REPOSITORY.glob(pattern))
    assert paths
    for path in paths:
        validator.validate(yaml.safe_load(path.read_text()))


@pytest.mark.parametrize(
    ("keys", "valid"),
    [
        ("tpustack:tpu: {accelerator: v5e-8, zone: [us-west4-a], data_disks: d, tags: a, labels: {run: 7}}", True),
        ("tpustack:bucket: \ntpustack:registry: true\ntpustack:data: gs://a\ntpustack:job:\naws:region: x", True),
        ("tpustack:bucket: mine\ntpustack:job: {ttl: 1h30m, env: {A: 1, B: true, C: null}}", True),
        ("tpustack:buckett: {}", False),
        ("tpustack:tpu: {accelerator: v5e-8}", False),
        ("tpustack:tpu: {accelerator: v5e-8, zone: us-west4-a, capacity: cheap}", False),
        ("tpustack:job: {wiat: true}", False),
    ],
)
def test_the_stack_schema_takes_shorthands_and_flags_mistakes(keys, valid):
    assert STACK.is_valid({"config": yaml.safe_load(keys)}) is valid


@pytest.mark.parametrize(
    ("keys", "valid"),
    [
        ("python: 3.12\napt: git\nsecrets: TOKEN\nrequirements: requirements.txt", True),
        ("container: Dockerfile\nrehearsal: {container: null, env: {STEPS: 2}}", True),
        ("requirments: [flax]", False),
        ("rehearsal: {rnu: x}", False),
    ],
)
def test_the_workload_schema_takes_shorthands_and_flags_mistakes(keys, valid):
    assert WORKLOAD.is_valid(yaml.safe_load(f"framework: jax\nrun: x\n{keys}")) is valid
