"""`tpustack init`, as a new user meets it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.project import BIN, REPOSITORY, Command
from tpustack.config import catalog
from tpustack.config.stack_file import read_stack
from tpustack.control.plan import Plan, make_plan
from tpustack.core.errors import ConfigError
from tpustack.core.files import project_name, project_root
from tpustack.project.scaffold import write_project


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a command for a user who has never used Pulumi."""
    monkeypatch.delenv("PULUMI_CONFIG_PASSPHRASE")
    (tmp_path / "home").mkdir()
    (tmp_path / "work").mkdir()
    home = {"HOME": str(tmp_path / "home"), "PULUMI_HOME": str(tmp_path / "home" / ".pulumi")}

    def run(*arguments, cwd="work", code=0, env=None):
        return Command(arguments, tmp_path / cwd, home | (env or {})).finish(code)

    return run


def files_of(folder):
    walked = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return {str(path.relative_to(folder)): path.read_bytes() for path in walked}


def test_an_empty_folder_becomes_a_project_and_takes_more_stacks(run, tmp_path, engine):
    work = tmp_path / "work"
    said = run("tpustack", "init")
    for words in ("state is kept on this machine", "tpustack rehearse", "PULUMI_CONFIG_PASSPHRASE=", "gcp:project"):
        assert words in said
    example = (REPOSITORY / "workloads/jax-digits").glob("*.*")
    assert all((work / "workloads/jax-digits" / path.name).read_text().endswith(path.read_text()) for path in example)
    assert ".tpustack/" in (work / ".gitignore").read_text()
    for path in (work / "stacks/Pulumi.dev.yaml", work / "workloads/jax-digits/workload.yaml"):
        assert (path.parent / path.read_text().splitlines()[0].partition("$schema=")[2]).is_file()

    before = files_of(work)
    said = run(
        "tpustack", "init", "-s", "big", "--accelerator", "V6E-64", "--private", "--project", "p", cwd="work/stacks"
    )
    assert "logged in" not in said
    assert files_of(work).items() - before.items() == {
        ("stacks/Pulumi.big.yaml", files_of(work)["stacks/Pulumi.big.yaml"])
    }
    stack = read_stack(work, "big")
    assert (stack.project, stack.config.tpu.zone, stack.config.network.access) == ("p", ["us-central1-b"], "iap")
    listed = json.loads(run("pulumi", "stack", "ls", "--json"))
    assert {entry["name"]: entry["current"] for entry in listed} == {"dev": False, "big": True}
    assert "Stack big is valid" in run("tpustack", "check")
    refusal = run("tpustack", "init", "--zone", "us-west1-c", code=1)
    assert "exists already" in refusal
    assert refusal.endswith("run: tpustack init -s dev\n")

    # Another checkout has this project's state, so it must not take a stack over with a new file.
    shutil.copytree(work, tmp_path / "other", symlinks=True, ignore=shutil.ignore_patterns("Pulumi.dev.yaml", ".venv"))
    before = files_of(tmp_path / "other")
    assert "already has a stack dev" in run("tpustack", "init", "../other", "-s", "dev", code=1)
    assert (files_of(tmp_path / "other"), (tmp_path / "other/.venv").exists()) == (before, False)
    refusal = run("tpustack", "init", "../other", "-s", "big", "--private", code=1)
    assert refusal.endswith("run: tpustack init ../other -s big\n")

    run("tpustack", "init", "-s", "third")
    assert read_stack(work, "third").project == "p"


def test_two_projects_each_have_a_dev_with_its_own_state_bucket_and_slice(run, tmp_path, cloud, engine):
    quiet = {"PULUMI_CONFIG_PASSPHRASE": "", "PULUMI_SKIP_CONFIRMATIONS": "true"}
    for name in ("a/model", "b/model"):
        (tmp_path / name).mkdir(parents=True)
        run("tpustack", "init", "--accelerator", "v5e-1", cwd=name)
        run("pulumi", "config", "set", "tpustack:target", "local", cwd=name, env=quiet)
        run("pulumi", "config", "rm", "tpustack:workload", cwd=name, env=quiet)
        run("pulumi", "up", "--skip-preview", cwd=name, env=quiet)
    first, second = (run("pulumi", "stack", "output", "bucket", cwd=name, env=quiet) for name in ("a/model", "b/model"))
    assert (first != second, "rehearsal-model-tpustack-" in first) == (True, True)
    assert "No orphans" in run("tpustack", "orphans", cwd="a/model", env=quiet)
    run("pulumi", "destroy", "--skip-preview", cwd="a/model", env=quiet)
    assert len(cloud.control("state")["nodes"]) == 1
    assert ": ready" in run("tpustack", "status", cwd="b/model", env=quiet)


@pytest.mark.parametrize(
    ("name", "bucket"),
    [
        ("tpustack", "p-tpustack-dev"),
        ("my-program", "p-tpustack-dev"),
        ("runs-tpustack-241001", "p-tpustack-dev"),
        ("model-tpustack-a1b2c3", "p-model-tpustack-a1b2c3-dev"),
    ],
)
def test_only_a_project_that_init_named_has_buckets_of_its_own(project, name, bucket):
    (project.root / "Pulumi.yaml").write_text(f"name: {name}\n")
    config = (
        "config: {'gcp:project': p, 'tpustack:bucket': {}, 'tpustack:tpu': {accelerator: v4-8, zone: us-central2-b}}"
    )
    (project.root / "stacks/Pulumi.dev.yaml").write_text(config)
    assert Plan(read_stack(project.root, "dev")).bucket == bucket


@pytest.mark.parametrize("key", ["workload", "model-tpustack-a1b2c3:workload"])
def test_a_key_that_pulumi_would_not_pass_on_is_refused(project, key):
    (project.root / "Pulumi.yaml").write_text("name: model-tpustack-a1b2c3\n")
    (project.root / "stacks/Pulumi.dev.yaml").write_text(f"config:\n  {key}: job\n")
    with pytest.raises(ConfigError, match="Write 'tpustack:workload'"):
        read_stack(project.root, "dev")


def test_a_repository_trains_in_two_commands_and_a_clone_of_it_in_one_more(run, tmp_path, engine):
    work = tmp_path / "work"
    run("git", "init")
    (work / "model").mkdir()
    (work / "model/train.py").write_text("print('trained')\n")
    (work / "requirements.txt").write_text("# nothing yet\n")
    said = run("tpustack", "init", "--run", "python -m model.train", "--accelerator", "v5e-1", "-s", "small")
    assert "Workload work: framework none, requirements requirements.txt." in said
    assert said.index("tpustack rehearse") < said.index("cd tpu-stacks") < said.index("pulumi up")
    assert [path.name for path in (work / "tpu-stacks/workloads").iterdir()] == ["work"]
    assert "[0] trained" in run("tpustack", "rehearse")
    assert "`pulumi -C tpu-stacks config set gcp:project" in run("tpustack", "check")
    assert " pulumi -C tpu-stacks config set gcp:project" in run("tpustack", "doctor", code=1)
    assert "`pulumi -C ../tpu-stacks up " in run(
        "tpustack", "stop", cwd="work/model", env={"PULUMI_CONFIG_PASSPHRASE": ""}, code=1
    )

    assert "Export it as PULUMI_CONFIG_PASSPHRASE" in run("tpustack", "jobs", code=1)

    shutil.copytree(work, tmp_path / "clone", ignore=shutil.ignore_patterns(".venv", ".tpustack"))
    assert run("tpustack", "status", cwd="clone", code=1).endswith("Run: tpustack init\n")
    assert "wrote" not in run("tpustack", "init", cwd="clone")
    assert "Stack small is valid" in run("tpustack", "check", cwd="clone")

    def plan(name):
        return make_plan(work / "tpu-stacks", read_stack(work / "tpu-stacks", name))

    before = plan("small").job.digest
    run("tpustack", "init", "-s", "big")
    run("tpustack", "init", "-s", "other", "--run", "true", cwd="work/tpu-stacks")
    assert (plan("small").job.digest, plan("big").job.digest, plan("other").tree.folder) == (before, before, work)
    assert plan("big").stack.config.tpu.hardware.hosts == plan("other").stack.config.tpu.hardware.hosts == 1
    shutil.copytree(work, tmp_path / "second", ignore=shutil.ignore_patterns(".venv", ".tpustack"))
    assert "one of: big, other, small" in run("tpustack", "init", cwd="second", code=1)


def test_a_project_is_not_looked_for_beside_another_repository(tmp_path, monkeypatch):
    write_project(tmp_path / "tpu")
    for name in ("code/.git", "empty"):
        (tmp_path / name).mkdir(parents=True)
        monkeypatch.chdir(tmp_path / name.removesuffix("/.git"))
        with pytest.raises(ConfigError, match=r"No Pulumi\.yaml"):
            project_root()
    monkeypatch.chdir(tmp_path)
    assert project_root() == tmp_path / "tpu"


@pytest.mark.parametrize("capacity", ["spot", "on-demand"])
@pytest.mark.parametrize("name", ["v5litepod-16", "v6e-8", "v5p-8"])
def test_the_usual_zone_is_the_cheapest(name, capacity):
    hardware = catalog.accelerator(name)
    prices = {zone: hardware.hourly_cost(zone, capacity == "spot") for zone in hardware.generation.zones.split()}
    assert prices[hardware.cheapest_zone(capacity)] == min(prices.values())


def test_a_repository_gets_a_subfolder_and_keeps_its_files_and_its_login(run, tmp_path, engine):
    work, backend = tmp_path / "work", tmp_path / "team"
    backend.mkdir()
    for name in ("train.py", ".gitignore", "Pulumi.yaml"):
        (work / name).write_text("name: theirs\nruntime: yaml\n")
    before = files_of(work)
    run("pulumi", "login", backend.as_uri())
    said = run("tpustack", "init", env={"PULUMI_CONFIG_PASSPHRASE": "words"})
    assert "cd tpu" in said
    assert "PASSPHRASE" not in said
    assert {name: text for name, text in files_of(work).items() if not name.startswith("tpu/")} == before
    assert list(backend.glob(".pulumi/stacks/work-tpustack-*/dev.json"))
    assert "already holds Pulumi.yaml" in run("tpustack", "init", ".", code=1)


def test_a_login_in_the_credentials_path_is_used_and_stacks_are_found_by_their_full_names(run, tmp_path, engine):
    for name in ("team", "logins"):
        (tmp_path / name).mkdir()
    elsewhere = {"PULUMI_CREDENTIALS_PATH": str(tmp_path / "logins")}
    run("pulumi", "login", (tmp_path / "team").as_uri(), env=elsewhere)
    run("tpustack", "init", env=elsewhere)
    assert json.loads((tmp_path / "logins/credentials.json").read_text())["current"] == (tmp_path / "team").as_uri()
    name = project_name(tmp_path / "work")
    assert (tmp_path / f"team/.pulumi/stacks/{name}/dev.json").exists()
    assert "Stack dev is valid" in run("tpustack", "check", env=elsewhere)
    (tmp_path / "work/stacks/Pulumi.dev.yaml").unlink()
    said = run("tpustack", "init", "-s", f"organization/{name}/dev", env=elsewhere, code=1)
    assert f"already has a stack organization/{name}/dev" in said


@pytest.mark.parametrize(
    "content",
    # An envelope of a later version, so that Pulumi does not turn to this machine's keyring.
    [
        '{"$pulumiSecureStore": 999, "backend": "b", "algo": "a", "nonce": "", "data": ""}',
        '{"current": "file://',
        "[1]",
    ],
    ids=["encrypted", "cut-short", "a-list"],
)
def test_a_login_that_cannot_be_read_is_left_alone(run, tmp_path, engine, content):
    login = tmp_path / "home/.pulumi/credentials.json"
    login.parent.mkdir()
    login.write_text(content)
    said = run("tpustack", "init", code=1)
    assert "`pulumi stack ls` failed" in said
    assert str(login) in said
    assert (login.read_text(), list((tmp_path / "work").iterdir())) == (content, [])


def test_a_closed_pipe_ends_init_quietly_with_the_project_made(run, tmp_path, engine):
    reader, writer = os.pipe()
    os.close(reader)
    variables = os.environ | {"HOME": str(tmp_path / "home"), "PULUMI_HOME": str(tmp_path / "home/.pulumi")}

    def init(stack, stderr):
        streams = {"stdin": subprocess.DEVNULL, "stdout": writer, "stderr": stderr}
        return subprocess.run([BIN / "tpustack", "init", "-s", stack], cwd=tmp_path / "work", env=variables, **streams)

    assert init("first", stderr=writer).returncode == 1
    second = init("second", stderr=subprocess.PIPE)
    os.close(writer)
    assert (second.returncode, second.stderr) == (1, b"")
    assert [entry["name"] for entry in json.loads(run("pulumi", "stack", "ls", "--json"))] == ["first", "second"]


def test_with_no_pulumi_the_files_are_written_with_a_notice(tmp_path, monkeypatch, capsys):
    from tpustack.cli.init import init
    from tpustack.project import binary

    monkeypatch.setattr(binary, "OLDEST", (99, 0, 0))
    monkeypatch.setattr(binary, "find_pulumi", binary.find_pulumi.__wrapped__)
    monkeypatch.chdir(tmp_path)
    init(from_gcloud="gcloud compute tpus tpu-vm create a --zone us-central2-b --range 10.0.0.0/29")
    printed = capsys.readouterr()
    assert "No Pulumi CLI" in printed.err
    assert "Not carried over, since no key holds them: --range." in printed.err
    assert "tpustack init -s dev" in printed.out
    assert read_stack(tmp_path, "dev").config.tpu.create == "direct"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--zone", "us-west4"], "tpustack:tpu.zone: 'us-west4' is a region"),
        (["--workload", "nowhere"], "--workload nowhere"),
        (["-s", "my stack"], "-s my stack"),
        (["--run", " "], "--run needs the command"),
        (["--run", "true", "--workload", "job"], "Give one of the two"),
        (["--from-gcloud", "gcloud compute tpus tpu-vm create a --zone us-west4"], "error: --zone: "),
    ],
)
def test_a_mistake_leaves_no_file(run, tmp_path, arguments, words):
    assert words in run("tpustack", "init", *arguments, code=1)
    assert not list((tmp_path / "work").iterdir())


def test_a_generation_whose_spot_needs_an_allowlist_starts_on_demand(run, tmp_path, engine):
    run("tpustack", "init", "--accelerator", "tpu7x-16")
    assert read_stack(tmp_path / "work", "dev").config.tpu.capacity == "on-demand"


def test_the_component_works_in_a_program_of_the_users_own(tmp_path, cloud, engine):
    folder = shutil.copytree(
        REPOSITORY / "examples/own_program", tmp_path / "own", ignore=shutil.ignore_patterns(".venv")
    )
    (folder / ".venv").symlink_to(sys.prefix)
    with (folder / "job/workload.yaml").open("a") as file:
        file.write("python: {}.{}\n".format(*sys.version_info))

    def pulumi(*arguments):
        return Command([engine, *arguments], folder, {"PULUMI_BACKEND_URL": tmp_path.as_uri()}).finish()

    pulumi("stack", "init", "dev")
    pulumi("up", "--yes", "--skip-preview", "--config", "target=local")
    assert pulumi("stack", "output", "status").strip() == "succeeded"
    (worker,) = cloud.control("state")["workers"]
    assert [path.read_text() for path in Path(worker["home"]).glob(".tpustack/runs/*/log.*")] == ["batches of 512\n"]
    pulumi("destroy", "--yes", "--skip-preview")
    assert cloud.control("state")["nodes"] == []
