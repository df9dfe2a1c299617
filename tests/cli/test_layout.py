"""Text and tables in a terminal of a given width."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpustack.cli.layout import folded_table, shorten, table, wrap

WORDS = st.lists(st.text("ab-/.", min_size=1, max_size=12), min_size=1, max_size=60)


@given(WORDS, st.sampled_from(["", "slice   ", "  cost  "]), st.integers(40, 160))
def test_wrapping_keeps_every_word_whole_and_within_the_width(words, label, width):
    lines = wrap(label + " ".join(words), width).splitlines()
    assert " ".join(lines).split() == [*label.split(), *words]
    assert max(map(len, lines)) <= width
    assert all(line.startswith(" " * len(label)) for line in lines[1:])


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        (
            "The slice is still up; `pulumi destroy -s dev` frees it.",
            ["The slice is still up;", "`pulumi destroy -s dev` frees it."],
        ),
        ("It is not set up yet. Run: tpustack init -s dev", ["It is not set up yet. Run:", "tpustack init -s dev"]),
        (
            "It has no stack file. Make one: tpustack init -s dev",
            ["It has no stack file. Make one:", "tpustack init -s dev"],
        ),
        ("    gcloud services enable tpu.googleapis.com", ["    gcloud services enable tpu.googleapis.com"]),
    ],
)
def test_a_command_stays_on_one_line(text, lines):
    assert wrap(text, 40).splitlines() == lines


def test_a_table_that_is_too_wide_goes_on_below_and_a_pipe_gets_it_whole():
    rows = [["NAME", "STATUS", "COST"], ["lr-1", "succeeded", "$1.00"]]
    assert folded_table(rows, 21) == "NAME  STATUS\nlr-1  succeeded\n\nNAME  COST\nlr-1  $1.00"
    assert folded_table(rows, 22) == folded_table(rows, None) == table(rows)


def test_a_line_that_is_cut_says_so():
    assert [shorten("request ACTIVE", width) for width in (14, 10)] == ["request ACTIVE", "request..."]
    assert shorten("学習中 損失", 8) == "学習..."


def test_an_error_about_an_argument_names_the_stack_too(project):
    assert "`tpustack exec -s other -- COMMAND`" in project.tpustack("ssh", "-s", "other", "--", "ls", code=1)
