"""A command that a message recommends acts on the stack that the message is about."""

import re

import pytest

from support.agents import HOLD, bring_up
from tpustack.project.advice import advise
from tpustack.project.workspace import TWIN_SUFFIX

BARE = re.compile(r"`(?:pulumi|tpustack) (?![^`]*-s dev)[^`]*`")


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("Run `pulumi up`, or `pulumi destroy`.", "Run `pulumi up -s dev`, or `pulumi destroy -s dev`."),
        ("`pulumi up --replace '**:Slice::*'`", "`pulumi up -s dev --replace '**:Slice::*'`"),
        ("`pulumi config set --secret a`", "`pulumi config set -s dev --secret a`"),
        ("`tpustack exec -- ls -s`", "`tpustack exec -s dev -- ls -s`"),
        ("`pulumi up -s other`", "`pulumi up -s other`"),
        ("`tpustack init`", "`tpustack init`"),
    ],
)
def test_the_stack_is_added_to_commands_that_name_none(written, shown):
    assert advise("dev", written) == shown


def test_advice_in_a_rehearsal_never_acts_on_the_real_stack():
    shown = advise(f"dev{TWIN_SUFFIX}", "`pulumi up`, `pulumi destroy`")
    assert shown == "`tpustack rehearse -s dev-rehearsal --keep`, `tpustack rehearse -s dev-rehearsal --destroy`"
    assert advise(f"dev{TWIN_SUFFIX}", "`pulumi cancel`") == "`tpustack rehearse -s dev-rehearsal --destroy`"


def test_commands_name_the_stack_that_they_were_given(driver, project):
    project.workload(run=HOLD)
    bring_up(driver)
    said = project.tpustack("stop", "-s", "dev")
    assert "`pulumi destroy -s dev`" in said and not BARE.search(said)


def test_pulumi_and_commands_name_a_stack_that_is_not_the_selected_one(stack, cloud):
    stack.pulumi("stack", "init", "other")
    stack.pulumi("up", "-s", "dev")
    cloud.control("preempt")
    for command in (["exec", "--", "true"], ["run"], ["push", "Pulumi.yaml"]):
        said = stack.tpustack(command[0], "-s", "dev", *command[1:], code=1)
        assert "`pulumi up -s dev`" in said and not BARE.search(said)
    assert not BARE.search(stack.tpustack("status", "-s", "dev"))
    cloud.control("faults", refusing=[0], timing={"ssh": 1})
    said = stack.pulumi("up", "-s", "dev", code=True)
    assert "`pulumi destroy -s dev`" in said and not BARE.search(said)
