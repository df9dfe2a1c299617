"""Stack and workload files as people type them."""

import codecs
import json
import time

import pytest
import typer

from support.project import REPOSITORY
from tpustack.capacity.quota import addresses_needed
from tpustack.cli.check import check
from tpustack.config.stack_file import read_stack, stack_names, stack_path
from tpustack.control.plan import make_plan
from tpustack.core.errors import ConfigError

STACK = """\
config:
  tpustack:tpu:
    accelerator: v5litepod-16
    zone: us-west4-a
  tpustack:workload: job
"""
WORKLOAD = "framework: jax\nrun: python train.py\n"


@pytest.fixture
def load(tmp_path):
    def load(stack=STACK, workload=WORKLOAD):
        for path, content in (
            (stack_path(tmp_path, "dev"), stack),
            (tmp_path / "workloads/job/workload.yaml", workload),
        ):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return make_plan(tmp_path, read_stack(tmp_path, "dev"))

    return load


@pytest.fixture
def refusal(load):
    def refusal(*files):
        with pytest.raises(ConfigError) as caught:
            load(*files)
        assert "\n" not in str(caught.value)
        return str(caught.value)

    return refusal


def stack(*lines, **tpu):
    """Keys of `tpu` start on line 3, with accelerator and zone first. `lines` follow the workload's."""
    keys = {"accelerator": "v5litepod-16", "zone": "us-west4-a"} | tpu
    inner = "".join(f"    {key}: {value}\n" for key, value in keys.items())
    return f"config:\n  tpustack:tpu:\n{inner}" + "".join(f"  tpustack:{line}\n" for line in ("workload: job", *lines))


@pytest.mark.parametrize("typed", ["v5e-16", "V5LITEPOD-16", "V5e-16", "' v5litepod-16 '"])
def test_spellings_of_a_type(load, typed):
    assert load(stack(accelerator=typed)).stack.config.tpu.accelerator == "v5litepod-16"


@pytest.mark.parametrize("typed", ["90m", "1h30m", "1h 30m", "1.5H", "5400s"])
def test_spellings_of_a_duration(load, typed):
    assert load(stack(queue_limit=typed)).stack.config.tpu.queue_limit == 5400


def test_variables_keep_the_text_that_was_typed(load):
    workload = WORKLOAD + "python: 3.10\nenv: {A: 1.10, B: 1e-4, C: True, D: 0755, E: no, F: 1, G: 2026-01-31}\n"
    job = load(stack("job: {env: {N: 100, R: 0.5, Y: true, S: on, F: null}}"), workload).job
    assert job.variables == {
        "A": "1.10",
        "B": "1e-4",
        "C": "True",
        "D": "0755",
        "E": "no",
        "G": "2026-01-31",
        "N": "100",
        "R": "0.5",
        "Y": "true",
        "S": "on",
    }
    assert (job.python, job.unset) == ("3.10", ["F"])


@pytest.mark.parametrize(
    "typed", ["1.10", "0755", "1e-4", "0x1F", "1_000", "2026-01-31", "12345678901234567890", "True"]
)
def test_a_scalar_that_the_engine_would_change_must_be_quoted(load, refusal, typed):
    message = refusal(stack(f"job: {{env: {{V: {typed}}}}}"))
    assert message.startswith("stacks/Pulumi.dev.yaml:6: tpustack:job.env.V: ")
    assert f'Put it in quotes: "{typed}"' in message
    assert load(stack(f"job: {{env: {{V: '{typed}'}}}}")).job.variables == {"V": typed}


SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "no last newline": str.rstrip,
    "markers": lambda text: f"---\n{text}...\n",
    "trailing spaces": lambda text: text.replace("\n", "  \n"),
    "trailing tabs": lambda text: text.replace("\n", "\t\n"),
    "tab after a colon": lambda text: text.replace(": ", ":\t"),
    "comments": lambda text: "# café\n" + text.replace("\n", "\t# a remark\n\n"),
}


@pytest.mark.parametrize("way", SAVED)
def test_ways_of_saving_a_file_change_nothing(load, way):
    saved, plain = load(SAVED[way](STACK), SAVED[way](WORKLOAD)), load()
    assert (saved.stack, saved.job.framework, saved.job.run) == (plain.stack, "jax", "python train.py")


def test_a_script_keeps_its_tabs_and_loses_its_carriage_returns(load):
    workload = "framework: none\nrun: |\n  if true; then\n  \techo 'a\tb'\n  fi\n".replace("\n", "\r\n")
    assert load(STACK, workload).job.run == "if true; then\n\techo 'a\tb'\nfi\n"


@pytest.mark.parametrize(
    ("typed", "has"), [("", True), ("{}", True), ("true", True), ("gs://a-b/", True), ("false", False)]
)
def test_shorthands_for_a_bucket(load, typed, has):
    assert bool(load(stack(f"bucket: {typed}")).stack.config.bucket) is has


TWO_ZONES = "[us-west4-a, us-central1-a]"


@pytest.mark.parametrize(
    ("text", "place", "fix"),
    [
        (stack(capcity="spot"), "5: tpustack:tpu.capcity", "Did you mean 'capacity'?"),
        (stack("buckett: {}"), "6: tpustack:buckett", "Did you mean 'bucket'?"),
        (STACK + "  tpustak:bucket: {}\n", "6: config.tpustak:bucket", "Did you mean 'tpustack:bucket'?"),
        (STACK + "tpustack:bucket: {}\n", "6: tpustack:bucket", "Indent it under `config:`"),
        (stack("workload: job"), "6: tpustack:workload", "already set on line 5"),
        (
            stack(zone="us-west4"),
            "4: tpustack:tpu.zone",
            "is a region, not a zone. Use one of its zones, such as us-west4-a",
        ),
        (stack(zone="Las Vegas"), "4: tpustack:tpu.zone", "such as us-west4-a"),
        (stack(zone="[us-west4-a, mars]"), "4: tpustack:tpu.zone.1", "is not a zone"),
        (stack(accelerator="v5litepod16"), "3: tpustack:tpu.accelerator", "such as v5litepod-16"),
        (stack(accelerator="tpu9z-8"), "3: tpustack:tpu.accelerator", "not an accelerator type"),
        (stack(queue_limit="90"), "5: tpustack:tpu.queue_limit", "with units"),
        (stack(capacity="cheap"), "5: tpustack:tpu.capacity", "'spot'"),
        (stack(capacity="spot", reservation="r"), "6: tpustack:tpu.reservation", "Set `capacity: reserved`"),
        (
            STACK.replace(": job", ": jobs"),
            "5: tpustack:workload",
            "no workloads/jobs/workload.yaml. Did you mean 'job'?",
        ),
        (stack(accelerator="v6e-8", runtime="tpu-ubuntu2204-base"), "5: tpustack:tpu.runtime", "get v2-alpha-tpuv6e"),
        (stack(slices=2, create="direct"), "5: tpustack:tpu.slices", "needs a queue"),
        (stack(topology="2x2"), "5: tpustack:tpu.topology", "such as 4x4"),
        (stack(accelerator="v3-32", slices=2), "5: tpustack:tpu.slices", "Use v4 or later"),
        (stack(capacity="spot", create="direct"), "5: tpustack:tpu.capacity", "needs a queue"),
        (stack(capacity="flex-start", create="direct"), "5: tpustack:tpu.capacity", "needs a queue"),
        (stack(zone=TWO_ZONES, capacity="reserved"), "4: tpustack:tpu.zone", "reserved capacity is tied to one zone"),
        (stack(zone=TWO_ZONES, data_disks="d"), "4: tpustack:tpu.zone", "a data disk is tied to one zone"),
        (stack(zone=TWO_ZONES, create="direct"), "4: tpustack:tpu.zone", "List only that zone"),
        (stack("network: {nat: true}", zone=TWO_ZONES), "6: tpustack:network.nat", "List zones of one region"),
        (stack("job: {ttl: 1h}"), "6: tpustack:job.ttl", "Add `tpustack:bucket: {}`"),
        (stack("secrets: {TOKEN: hush}"), "6: tpustack:secrets.TOKEN", "pulumi config set --secret"),
        (stack("secrets: [TOKEN]"), "6: tpustack:secrets", "pulumi config set --secret"),
        (STACK.replace("    zone", "\tzone"), "4: not valid YAML", "Use spaces, not tabs"),
        (STACK.replace("    zone", "\xa0\xa0\xa0\xa0zone"), "4", "no-break space"),
        (f"```yaml\n{STACK}```\n", "1: not valid YAML", "Remove the ``` lines"),
        (stack(boot_disk="{image: mine}"), "5: tpustack:tpu.boot_disk.image", "projects/PROJECT/global/images/NAME"),
        (STACK.encode() + b"# caf\xe9\n", "6", "Save the file as UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) and value[0].isdigit() else "",
)
def test_a_mistake_in_a_stack_gets_one_message_with_file_key_and_fix(refusal, text, place, fix):
    message = refusal(text)
    assert message.startswith(f"stacks/Pulumi.dev.yaml:{place}: ")
    assert fix in message
    assert "hush" not in message


@pytest.mark.parametrize(
    ("keys", "place", "fix"),
    [
        ("framework: jax\nrequirments: [flax]", "3: requirments", "Did you mean 'requirements'?"),
        ("framework: jax\nrun: again", "3: run", "already set on line 1"),
        ("framework: jaxx", "2: framework", "Did you mean 'jax'?"),
        ("framework: torch-xla==2.9\nrequirements: [torch==2.6.0]", "3: requirements", "needs torch 2.9.0"),
        ("framework: torch-xla\nrequirements: [torch==2.8.0]", "3: requirements", "`framework: torch-xla==2.8.1`"),
        ("framework: jax==0.12.1\npython: 3.10", "3: python", "needs Python 3.12 or later"),
        ("framework: jax\npython: 3.10\nrequirements: [jax>=0.7]", "3: python", "needs Python 3.11 or later"),
        ("framework: torch-xla\nenv: {XRT_TPU_CONFIG: x}", "3: env", "PJRT is set up for you"),
        ("framework: jax\ncontainer: python:3.12\napt: [git]", "4: apt", "Move this into the image"),
        ("framework: jax\nrehearsal: {rnu: x}", "3: rnu", "Did you mean 'run'?"),
        ("framework: jax\nenv: {TPUSTACK_JOB: x}", "3: env.TPUSTACK_JOB", "Choose another"),
        ("framework: jax\nrequirements: {flax: 1}", "3: requirements", "Write a list"),
        ("framework: jax\nsource: {git: https://me:key@host/r, commit: " + "a" * 40 + "}", "3: source.git", "`token`"),
    ],
)
def test_a_mistake_in_a_workload_gets_one_message_with_file_key_and_fix(refusal, keys, place, fix):
    message = refusal(STACK, f"run: python train.py\n{keys}\n")
    assert message.startswith(f"workloads/job/workload.yaml:{place}: ")
    assert fix in message


def test_a_dockerfile_needs_a_registry(load, refusal, tmp_path):
    load()
    (tmp_path / "workloads/job/Dockerfile").write_text("FROM scratch\n")
    workload = WORKLOAD + "container: Dockerfile\n"
    assert "Add `tpustack:registry: {}`" in refusal(STACK, workload)
    assert load(stack("registry: {}"), workload).job.build


@pytest.mark.parametrize(
    ("key", "value"), [("runtime", "v9-image"), ("zone", "mars-north1-a"), ("accelerator", "v5e-12")]
)
def test_what_the_catalog_does_not_know_only_warns(load, key, value):
    (warning,) = load(stack(**{key: value})).warnings()
    assert f"tpustack:tpu.{key}: " in warning


@pytest.mark.parametrize("runtime", ["v2-alpha-tpuv5", "tpu-ubuntu2204-base", "v2-alpha-tpuv6e"])
def test_the_runtime_of_another_generation_only_warns(load, runtime):
    (warning,) = load(stack(runtime=runtime)).warnings()
    assert f"tpustack:tpu.runtime: Google does not list {runtime} for v5litepod" in warning
    assert load(stack(runtime="v2-tpuv5-litepod")).warnings() == []


def test_an_existing_tpu_may_be_a_multislice(load):
    assert load(stack(create="existing", name="theirs", slices=2)).stack.config.tpu.slices == 2


@pytest.mark.parametrize("name", stack_names(REPOSITORY))
def test_a_shipped_stack_fits_a_new_project_or_says_what_it_needs(name):
    config, text = read_stack(REPOSITORY, name).config, stack_path(REPOSITORY, name).read_text()
    tpu, addresses = config.tpu, addresses_needed(config.tpu, config.network)
    needs = {
        f"{addresses} public addresses": addresses >= 4,  # which is all that some new projects have
        "serving quota": tpu.hardware.exceeds_serving_quota,
        "v4 quota": tpu.hardware.family == "v4",
        "reservation": tpu.capacity == "reserved",
    }
    comments = " ".join(line.removeprefix("# ") for line in text.splitlines() if line.startswith("#"))
    unsaid = [need for need, applies in needs.items() if applies and need not in comments]
    assert config.target == "local" or unsaid == []


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("# padding\n" * 30_000, "256 KiB"),
        ("a: " + "[" * 100_000, "20 levels"),
        ("a: &a [*a]", "20 levels"),
        ("a: &a {<<: *a}", "20 levels"),
        (BOMB, "10000 values"),
    ],
    ids=["large", "deep", "circular", "circular merge", "aliases"],
)
def test_oversized_files_are_refused_quickly_at_a_stated_limit(refusal, text, limit):
    start = time.process_time()
    assert f"the limit of {limit}" in refusal(text)
    assert f"the limit of {limit}" in refusal(STACK, text)
    assert time.process_time() - start < 3


@pytest.mark.parametrize("name", stack_names(REPOSITORY))
def test_check_passes_on_every_shipped_stack(name, monkeypatch, capsys):
    monkeypatch.chdir(REPOSITORY)
    with pytest.raises(typer.Exit) as ending:
        check(name)
    printed = capsys.readouterr().out
    assert not ending.value.exit_code
    assert f"Stack {name} is valid" in printed
    assert "per hour" in printed
    # SkyPilot's catalog has no price for TPU7x or for flex-start.
    listed = name in ("dev-tpu7x-8", "prod-tpu7x-32", "dev-v5p-8")
    first_price = next(line for line in printed.splitlines() if "per hour" in line)
    assert ("Google's list price" if listed else "skypilot-catalog") in first_price


SHOW_CONFIG = """
import json, pathlib
from tpustack import program

seen = program._plan(None).stack.config.model_dump(mode="json")
pathlib.Path("seen.json").write_text(json.dumps(seen))
"""
AWKWARD = """\
{A: on, B: true, C: 0.0001, D: "1e-4", E: null, F: 123456789012345, G: "12345678901234567890", H: no, I: -1.5, J: "",
      K: "null", L: 1:30, M: ~, N: 0.000001, O: "[1]", P: 100000000, Q: false, R: 1234567.5, S: "007", T: y}"""


def test_the_program_and_the_commands_read_a_stack_alike(project, engine):
    project.pulumi("stack", "init", "dev")
    path, program = stack_path(project.root, "dev"), project.root / "infra/__main__.py"
    salt = next(line for line in path.read_text().splitlines() if line.startswith("encryptionsalt"))
    lines = ("target: local", "bucket:", "registry: false", f"job: {{wait: yes, retries: 3, env: {AWKWARD}}}")
    text = f"{salt}\n{stack(*lines, labels='{a: 1, b: on}')}"
    path.write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    original = program.read_text()
    program.write_text(SHOW_CONFIG)
    project.pulumi("preview")
    config = read_stack(project.root, "dev").config
    assert json.loads((project.root / "infra/seen.json").read_text()) == config.model_dump(mode="json")
    assert (config.job.env["A"], config.job.env["C"], config.job.env["E"]) == ("on", "0.0001", None)
    assert (bool(config.bucket), config.registry) == (True, None)

    program.write_text(original)
    path.write_text(f"{salt}\n{stack('target: local', capcity='spot')}")
    message = project.tpustack("check", code=1).strip()
    previewed = project.pulumi("preview", code=True)
    diagnostics = previewed.partition("Diagnostics:")[2].partition("Resources:")[0]
    assert [line.strip() for line in diagnostics.strip().splitlines()[1:]] == [message]


@pytest.mark.parametrize("key", ["credentials", "accessToken", "externalCredentials"])
@pytest.mark.parametrize("value", ["ya29.secret", "{identityToken: ya29.secret}", "{secure: v1:ya29.secret}"])
def test_a_credential_in_the_stack_file_is_refused_and_not_repeated(refusal, key, value):
    message = refusal(f"{STACK}  gcp:{key}: {value}\n")
    assert f"gcp:{key}: this would be stored in state" in message
    assert "ya29" not in message
