"""The manual's links, its quotations of errors, and the tutorial's commands."""

import ast
import json
import re
import shutil

import pytest

from support.project import REPOSITORY, Command
from support.waiting import processes_under, until

PAGES = [REPOSITORY / "README.md", REPOSITORY / "CONTRIBUTING.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[2:] if f"](docs/{page.name}) |" not in readme] == []


def test_troubleshooting_quotes_words_that_the_product_says():
    package = REPOSITORY / "infra/tpustack"
    said = [path.read_text() for path in package.rglob("*.sh")]
    for path in package.rglob("*.py"):
        said += [str(node.value) for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Constant)]
    everything = "\n".join(said)
    cells = re.findall(r"^\| (`.*?) \|", (REPOSITORY / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    quoted = [words for cell in cells for words in re.findall("`([^`]+)`", cell)]
    assert len(quoted) > 30
    assert [words for words in quoted if words not in everything] == []


@pytest.mark.heavy
@pytest.mark.timeout(900)
def test_the_tutorial_on_a_local_stack(tmp_path, cloud, engine):
    """Every command but the login to Google."""
    blocks = re.findall(r"```sh\n(.*?)```", (REPOSITORY / "docs/tutorial.md").read_text(), re.DOTALL)
    folder = shutil.copytree(REPOSITORY / "examples/repository", tmp_path / "model")
    variables = {"PULUMI_HOME": str(tmp_path / "home"), "PULUMI_BACKEND_URL": tmp_path.as_uri()}
    variables["PULUMI_SKIP_CONFIRMATIONS"] = "true"

    def run(line):
        return Command(["bash", "-ec", line], folder, variables).finish()

    def statuses():
        return [job["status"] for job in json.loads(run("tpustack jobs --json").splitlines()[-1])]

    said = {}
    for line in "".join(blocks).splitlines():
        if line.startswith("cd "):
            folder /= line.removeprefix("cd ")
        elif line.startswith("gcloud auth"):
            run("pulumi config set tpustack:target local")
        else:
            said[line] = run(line)
        if line.startswith("tpustack submit"):
            until(lambda: statuses() == ["succeeded"] * 4, "the night to pass", limit=300)
    assert "saved step 40000" in said["tpustack rehearse"]
    assert "resumed from step" in said["tpustack rehearse --preempt-at 'saved step 10000'"]
    assert re.findall(r"^lr-\S+", said["tpustack jobs --sort loss"], re.MULTILINE) == ["lr-0.5", "lr-0.1", "lr-0.01"]
    assert len(list(folder.glob("fetched/lr-*/worker-0/metrics.json"))) == 3
    assert list(folder.glob("fetched/lr-0.1/output/*"))
    assert cloud.control("state")["requests"] == []
    until(lambda: not processes_under(folder / ".tpustack"), "the rehearsals to exit")
