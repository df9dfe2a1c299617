"""A queue with no client: the keeper buys for it, recovers it and frees its slice."""

import json

import pytest

from support.deployed import KEEPER_TIMING, ZONES
from support.waiting import until
from tpustack.control.recovery import read_watch_record

QUEUE = ["WAITING_FOR_RESOURCES"]


@pytest.fixture
def released(kept, project, jobs):
    """A stack whose slice has freed itself."""
    project.configure(job={"teardown": "on-success"})
    kept.up()
    kept.await_rest()
    return kept


def test_submit_with_no_slice_says_the_price_and_the_queue_runs_through_a_preemption(released, jobs, cloud):
    released.up()  # so that Pulumi's state has the release too
    output = released.tpustack("submit", "--name", "{N}", "--each", "N=a,b")
    assert "the keeper buys a v6e-1" in output
    assert "per hour" in output
    assert "buys" not in released.tpustack("submit", "--name", "bad", "--env", "CODE=1")
    jobs.finish("a")
    jobs.await_starts("a", "b")
    cloud.control("preempt")
    jobs.await_starts("a", "b", "b")
    jobs.finish()
    released.await_rest()
    assert released.statuses() == {"job": "succeeded", "a": "succeeded", "b": "succeeded", "bad": "failed"}
    assert "In all: 3 slices" in released.tpustack("jobs")

    released.tpustack("submit", "--name", "again")
    jobs.await_starts("a", "b", "b", "bad", "again")
    released.await_rest()
    released.up()
    assert len(released.purchases()) == 4


@pytest.mark.parametrize("is_edited", [False, True])
def test_up_adopts_the_slice_that_submit_bought_and_stops_nothing(released, project, jobs, is_edited):
    released.up()
    released.tpustack("submit", "--name", "a")
    jobs.await_starts("a")
    jobs.count_job()
    if is_edited:
        project.configure(job={"env": {"EDIT": "1"}})
    released.up()
    jobs.finish()
    released.await_rest()
    assert jobs.starts() == (["a", "job"] if is_edited else ["a"])
    assert len(released.purchases()) == 2


def test_two_people_submit_at_once_with_no_slice(released, jobs):
    commands = [released.command("submit", "--name", "a"), released.command("submit", "--name", "b")]
    assert not any("held" in command.finish() for command in commands)
    jobs.finish()
    released.await_statuses(a="succeeded", b="succeeded")
    released.await_rest()
    assert (sorted(jobs.starts()), len(released.purchases())) == (["a", "b"], 2)


def test_cancelling_every_job_cancels_the_request(released, jobs):
    released.faults(hold=QUEUE)
    released.tpustack("submit", "--name", "{N}", "--each", "N=a,b")
    until(lambda: released.held() == (QUEUE, []))
    released.tpustack("cancel", "*")
    released.await_rest()
    assert jobs.starts() == []


def test_resume_has_a_slice_bought_for_a_queue_that_was_stopped(released, jobs):
    released.faults(hold=QUEUE)
    released.tpustack("submit", "--name", "a")
    assert "`tpustack resume`" in released.tpustack("stop")
    released.await_rest()
    released.faults(hold=[])
    assert "the keeper buys" in released.tpustack("resume")
    jobs.finish()
    released.await_statuses(a="succeeded")
    released.await_rest()


def test_a_detached_up_stores_its_sweep(kept, project, jobs):
    project.configure(keeper={"detach": True}, job={"teardown": "on-success", "each": {"N": [1, 2]}})
    kept.faults(hold=QUEUE)
    kept.up()
    assert kept.up() == {}
    kept.faults(hold=[])
    jobs.finish()
    jobs.await_starts("job-1", "job-2")
    kept.await_rest()


def test_workers_that_pass_the_turn_back_and_forth_cannot_reset_the_keepers_counts(kept, project, jobs, cloud):
    project.configure(job={"preemption_retries": 0})
    kept.up()
    kept.await_passes()  # so that the first slice is counted for the job of `up`, and not for `a`
    kept.tpustack("submit", "--name", "{N}", "--each", "N=a,b")
    jobs.await_starts("a")
    kept.await_passes()
    history = next(cloud.folder.glob("buckets/*/.tpustack/dev/history"))
    (_, first, second) = kept.desired().jobs
    done = json.loads(next(history.glob("*/1/ending.json")).read_text())

    def lose_the_slice_and_give_the_turn_to(job, other):
        kept.faults(errors=[{"call": "GET .*/desired.json", "who": "keeper"}])
        cloud.control("preempt")
        until(lambda: not kept.held()[1], "the node to go")  # or a last heartbeat could bring the attempt back
        for path in [*history.glob(f"{job.id}/*/*.json"), *history.glob(f"{other.id}/*/*.json")]:
            path.unlink()
        (history / other.id / "1").mkdir(parents=True, exist_ok=True)
        (history / other.id / "1/ending.json").write_text(json.dumps(done | {"job": done["job"] | {"id": other.id}}))
        kept.faults(errors=[])

    lose_the_slice_and_give_the_turn_to(first, second)
    jobs.await_starts("a", "a")
    kept.await_passes()
    lose_the_slice_and_give_the_turn_to(second, first)
    jobs.await_starts("a", "a", "b")
    kept.await_passes()
    lose_the_slice_and_give_the_turn_to(first, second)
    kept.await_rest()
    assert len(kept.purchases()) == 3


def test_a_slice_that_cannot_take_in_the_queue_is_replaced_and_fails_no_job(released, project, jobs, cloud):
    released.faults(hold=QUEUE)
    released.tpustack("submit", "--name", "{N}", "--each", "N=a,b")
    released.faults(hold=[], errors=[{"call": "GET .*/code/manifests/", "who": "worker", "code": 7}])
    until(lambda: len(released.purchases()) > 2, "another slice", limit=60)
    released.faults(errors=[])
    jobs.finish()
    released.await_statuses(a="succeeded", b="succeeded")


def test_a_slice_counts_for_the_job_that_it_was_bought_for_even_if_that_one_has_ended(released, jobs):
    released.faults(hold=QUEUE)
    released.tpustack("submit", "--name", "{N}", "--each", "N=a,b")
    first, second = released.desired().jobs[-2:]
    until(lambda: read_watch_record(released.records(), first.id).bought_for)
    released.faults(schedule_seconds=3600)
    until(lambda: not any(each["running"] for each in released.cloud.control("executions")), "the pass to end")
    released.faults(hold=[])
    jobs.finish("a")
    jobs.await_starts("a", "b")
    released.faults(schedule_seconds=2)
    until(lambda: not read_watch_record(released.records(), second.id).bought_for, "the slice to be counted")
    assert [read_watch_record(released.records(), job.id).slices for job in (first, second)] == [1, 0]


def test_a_new_slice_with_a_worker_that_never_answers_is_replaced_and_fails_no_job(kept, project, jobs, cloud):
    project.configure(tpu={"accelerator": "v5p-16", "zone": ZONES[0]}, keeper={"detach": True})
    kept.faults(hold=QUEUE, timing=KEEPER_TIMING | {"ssh": 15})
    kept.up()
    kept.tpustack("submit", "--name", "a")
    kept.faults(hold=[], errors=[{"call": "GET .*/restore.tar.gz", "who": "worker", "code": 7}])
    until(lambda: sum(call["call"].endswith("/restore.tar.gz") for call in cloud.control("journal")) >= 2)
    kept.faults(errors=[])
    cloud.control("reboot", workers=[0])  # so that only worker 0 tries again
    jobs.finish()
    until(lambda: len(kept.purchases()) > 1, "another slice")
    kept.await_statuses(job="succeeded", a="succeeded")
