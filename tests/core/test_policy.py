"""The policy as a table: what is desired and observed, and what follows."""

from dataclasses import replace

import pytest

from tpustack.core.policy import MOST_FAILED_STARTS, Action, Observed, decide, teardown_reason
from tpustack.core.records import Attempt, Counts, Desired, Ending, Intent, Job, Limits, Release, Status, Teardown

WINDOW = 420
ENDED = 1000
JOB = Job("id", "job", "digest", "up")
RUN = Desired(1, jobs=[JOB])
SAME, NEW, GONE = ["first"], ["second"], None
NO_RETRY, ONE_RETRY, NO_RECOVERY = Limits(), Limits(retries=1), Limits(preemption_retries=0)


def attempt(status=None, code=None, outlived=0, started=1, sequence=1, **counts):
    """`outlived` is how long after the ending worker 0 was last heard of."""
    ending = Ending(status, code=code, time=ENDED) if status else None
    return Attempt(JOB, sequence, 1, "up", SAME, 2, "bucket", Counts(**counts), 0, started, ENDED + outlived, ending)


def failed(code=1, **rest):
    return attempt(Status.FAILED, code, **rest)


TABLE = {
    "a new job starts": (None, SAME, NO_RETRY, Action.START, 0, 0),
    "a new job needs a slice": (None, GONE, NO_RETRY, Action.BUY, 0, 0),
    "a running job is left alone": (attempt(), SAME, NO_RETRY, Action.WAIT, 0, 0),
    "a slice vanishes under a job": (attempt(), GONE, NO_RETRY, Action.BUY, 0, 1),
    "its successor is there": (attempt(), NEW, NO_RETRY, Action.START, 0, 1),
    "no recovery is allowed": (attempt(), GONE, NO_RECOVERY, Action.GIVE_UP, 0, 0),
    "success": (attempt(Status.SUCCEEDED), SAME, ONE_RETRY, Action.FINISH, 0, 0),
    "success, and then a loss": (attempt(Status.SUCCEEDED), GONE, ONE_RETRY, Action.FINISH, 0, 0),
    "a stop, and then a loss": (attempt(Status.STOPPED), GONE, ONE_RETRY, Action.FINISH, 0, 0),
    "a replaced job": (attempt(Status.REPLACED), SAME, ONE_RETRY, Action.WAIT, 0, 0),
    "a reboot": (attempt(Status.INTERRUPTED), SAME, NO_RETRY, Action.START, 0, 1),
    "a notice": (attempt(Status.PREEMPTED), SAME, NO_RETRY, Action.AWAIT_LOSS, 0, 0),
    "a notice, and the loss": (attempt(Status.PREEMPTED), GONE, NO_RETRY, Action.BUY, 0, 1),
    "a notice with no loss": (attempt(Status.PREEMPTED, outlived=WINDOW), SAME, NO_RETRY, Action.START, 0, 1),
    "a fresh failure": (failed(), SAME, NO_RETRY, Action.AWAIT_LOSS, 0, 0),
    "a failure that the slice outlived": (failed(outlived=WINDOW), SAME, NO_RETRY, Action.GIVE_UP, 0, 0),
    "the same, read after a later loss": (failed(143, outlived=WINDOW), GONE, NO_RETRY, Action.GIVE_UP, 0, 0),
    "a failure with a retry": (failed(), SAME, ONE_RETRY, Action.START, 1, 0),
    "the retry fails too": (failed(outlived=WINDOW, failures=1), SAME, ONE_RETRY, Action.GIVE_UP, 0, 0),
    "a failure just before a loss": (failed(), GONE, NO_RETRY, Action.BUY, 0, 1),
    "an ordinary failure is excused once": (failed(excused=True), GONE, NO_RETRY, Action.GIVE_UP, 0, 0),
    "a shutdown's signal always is": (failed(143, excused=True), GONE, NO_RETRY, Action.BUY, 0, 1),
    "a retry spent as the slice went": (attempt(failures=1, recent_failures=[990]), GONE, ONE_RETRY, Action.BUY, 0, 1),
    "a retry spent long before": (attempt(failures=1, recent_failures=[10]), GONE, ONE_RETRY, Action.BUY, 1, 1),
    "the first set-up fails": (failed(started=None, outlived=WINDOW), SAME, ONE_RETRY, Action.GIVE_UP, 0, 0),
    "a later set-up fails": (failed(started=None, sequence=2), SAME, NO_RETRY, Action.START, 0, 0),
    "it keeps failing": (
        failed(started=None, sequence=9, outlived=WINDOW, failed_starts=MOST_FAILED_STARTS - 1),
        SAME,
        NO_RETRY,
        Action.GIVE_UP,
        0,
        0,
    ),
}


@pytest.mark.parametrize(("last", "nodes", "limits", "action", "failures", "preemptions"), TABLE.values(), ids=TABLE)
def test_what_follows(last, nodes, limits, action, failures, preemptions):
    decision = decide(RUN, limits, Observed(last, nodes), WINDOW)
    assert (decision.action, decision.counts.failures, decision.counts.preemptions) == (action, failures, preemptions)


@pytest.mark.parametrize(
    ("desired", "release"),
    [
        (replace(RUN, intent=Intent.HOLD), None),
        (replace(RUN, intent=Intent.GO), None),
        (replace(RUN, buying_suspended=True), None),
        (replace(RUN, jobs=[]), None),
        (RUN, Release("job.ttl")),
    ],
    ids=["stopped", "destroyed", "being replaced", "no job", "released"],
)
def test_nothing_is_bought_or_started_against_a_wish(desired, release):
    for last, nodes, limits, *_ in TABLE.values():
        assert decide(desired, limits, Observed(last, nodes, release), WINDOW).action not in (Action.BUY, Action.START)


def test_the_budget_in_the_record_grants_nothing():
    generous = replace(RUN, limits=Limits(preemption_retries=10**6))
    assert decide(generous, NO_RECOVERY, Observed(attempt(), GONE), WINDOW).action is Action.GIVE_UP


@pytest.mark.parametrize(
    ("last", "action", "idle_too_long", "frees"),
    [
        (attempt(Status.SUCCEEDED), Action.FINISH, False, {Teardown.ON_SUCCESS, Teardown.ALWAYS}),
        (failed(outlived=WINDOW), Action.GIVE_UP, False, {Teardown.ALWAYS}),
        (failed(), Action.AWAIT_LOSS, False, set()),
        (failed(started=None), Action.GIVE_UP, False, set()),
        (failed(started=None), Action.GIVE_UP, True, {Teardown.ALWAYS}),
        (attempt(Status.STOPPED), Action.FINISH, True, set()),
        (None, Action.FINISH, False, set()),
        (None, Action.FINISH, True, {Teardown.ALWAYS}),
    ],
)
def test_which_settings_free_the_slice(last, action, idle_too_long, frees):
    desired = {teardown: replace(RUN, limits=Limits(teardown=teardown)) for teardown in Teardown}
    assert {each for each in Teardown if teardown_reason(desired[each], last, action, idle_too_long)} == frees
