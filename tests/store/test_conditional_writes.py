"""Writers that race for the desired record, an attempt's ending or a lease."""

import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest

from support.waiting import until
from support.webhooks import WebhookServer
from tpustack.control.messages import send_in_order
from tpustack.core.errors import TpustackError
from tpustack.core.records import Attempt, Desired, Ending, Intent, Job, Status
from tpustack.core.webhook import Message, Webhook
from tpustack.store.desired import change_desired
from tpustack.store.lease import Lease, LeaseRecord
from tpustack.store.records import Records

ATTEMPT = Attempt(Job("a", "job", "digest", "up"), 1, 1, "up", ["node"], 2, "records", started=1)


def adding(name):
    return lambda desired: replace(desired, jobs=[*desired.jobs, Job(name, name, "digest", "run")])


def test_no_change_is_lost_when_eight_writers_race(records):
    names = list("abcdefgh")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: change_desired(records, adding(name)), names))
    desired = records.read_desired().record
    assert (sorted(job.id for job in desired.jobs), desired.generation) == (names, 8)


def test_a_change_made_on_an_old_reading_is_made_again_on_the_latest(records):
    stale = records.read_desired()
    change_desired(records, lambda desired: replace(desired, intent=Intent.HOLD))
    desired = change_desired(records, adding("a"), stale)
    assert (desired.intent, desired.job.id, desired.generation) == (Intent.HOLD, "a", 2)


@pytest.mark.parametrize("when", ["after", "mid-body"])
def test_a_write_whose_answer_is_lost_counts_once(records, cloud, when):
    cloud.control("faults", errors=[{"call": "POST .*desired.json", "when": when, "times": 1}])
    change_desired(records, adding("a"))
    assert [job.id for job in records.read_desired().record.jobs] == ["a"]


def test_writes_in_quick_succession_outlast_the_limit_on_one_object(records, cloud):
    cloud.control("faults", write_interval=1)
    for name in "abc":
        change_desired(records, adding(name))
    assert [job.id for job in records.read_desired().record.jobs] == list("abc")


def test_the_first_ending_of_an_attempt_stands(records):
    first = records.save_ending(replace(ATTEMPT, ending=Ending(Status.PREEMPTED)))
    second = records.save_ending(replace(ATTEMPT, ending=Ending(Status.FAILED, code=143)))
    records.save_status(ATTEMPT)  # a heartbeat that was still on its way
    assert first.status is second.status is records.latest_attempt("a").status is Status.PREEMPTED


@pytest.mark.parametrize("content", [b"", b"[]", b'{"jobs": 3}', b'{"intent": "maybe"}', b"\xff"])
def test_a_damaged_desired_record_is_named_and_not_overwritten(records, content):
    name = records.layout.of_owner("desired.json")
    records.bucket.write(name, content)
    with pytest.raises(TpustackError, match=r"gs://records/.*desired\.json is damaged"):
        change_desired(records, lambda _: Desired())
    assert records.bucket.read(name) == content


def test_the_lease_has_one_holder_at_a_time(records):
    with Lease(records).take() as first, Lease(records).take() as second:
        assert (first, second) == (True, False)
    with Lease(records).take() as third:
        assert third


def test_a_lease_whose_holder_died_runs_out_whatever_its_clock_said(records):
    records.write(records.layout.of_owner("lease.json"), LeaseRecord("dead", expires=1e12))
    cloud = replace(records.cloud, timing=replace(records.cloud.timing, lease=2))
    lease = Lease(Records(cloud, "records", "dev", "owner"))

    def is_free():
        with lease.take() as taken:
            return taken

    assert not is_free()
    until(is_free, "the lease to run out", limit=30)


def test_a_destroy_holds_the_lease_for_its_write_and_breaks_a_dead_holders(records):
    records.write(records.layout.of_owner("lease.json"), LeaseRecord("dead", expires=1e12))
    cloud = replace(records.cloud, timing=replace(records.cloud.timing, lease=1))
    with Lease(Records(cloud, "records", "dev", "owner")).hold_or_break(), Lease(records).take() as other:
        assert not other
        assert records.read(records.layout.of_owner("lease.json"), LeaseRecord).holder != "dead"
    with Lease(records).take() as after:
        assert after


def test_a_second_pass_of_the_keeper_does_not_overtake_a_message_that_is_still_being_tried(records):
    messages = [Message(event, event, "text") for event in ("succeeded", "released")]
    with ThreadPoolExecutor(1) as pool, WebhookServer(hang=True) as hook:
        send = partial(send_in_order, records, lambda: Webhook(hook.url), messages)
        first = pool.submit(send)
        until(hook.events)
        hook.hang = False
        assert not send()
        assert [event["event"] for event in hook.events()] == ["succeeded"]
        for connection in list(hook.connections):
            connection.shutdown(socket.SHUT_RDWR)
        first.result()
        until(send)
        assert [event["event"] for event in hook.events()] == ["succeeded", "released"]
