"""The messages of `job.notify` that `watch` and the keeper send, since a slice that is lost cannot."""

from collections.abc import Callable
from dataclasses import replace

from tpustack.capacity.backend import Phase
from tpustack.control.recovery import Situation
from tpustack.core import events
from tpustack.core.errors import CancelledError, TpustackError
from tpustack.core.policy import Action
from tpustack.core.records import Attempt, Status
from tpustack.core.webhook import Message, Webhook
from tpustack.store import archive
from tpustack.store.lease import Lease
from tpustack.store.notifier import deliver_once, is_sent
from tpustack.store.records import Records

_NOT_SENT = "A message of job.notify was not sent."


def messages_of(situation: Situation, gave_up: bool, since: float = 0) -> list[Message]:
    """List what the records show, oldest first. Worker 0 has sent most of it, unless it cannot reach the webhook.

    An attempt that came to its own end before `since` is old news, as when job.notify has only just been added.
    """
    attempt, status, job = situation.attempt, situation.slice, situation.job
    about_job: list[Message | None] = []
    if attempt and not _is_old_news(attempt, since):
        about_job = [events.started(attempt) if attempt.started else None, events.ended(attempt)]
        if attempt.status is Status.FAILED and situation.decision.action is Action.BUY:
            about_job.append(events.preempted(attempt))
    about_slice = [events.granted(status.node_ids, status.zone)] if status.phase is Phase.READY else []
    found = [*about_slice, *about_job] if situation.has_attempt_here else [*about_job, *about_slice]
    others = [each for each in situation.attempts if each.ending and each != attempt and not _is_old_news(each, since)]
    if others and status.lost:  # the queue has gone on from the job that the slice was lost under
        found.insert(0, events.ended(max(others, key=lambda each: each.created)))
    if job and gave_up:
        found.append(events.gave_up(job, situation.decision.reason))
    return [message for message in found if message]


def _is_old_news(attempt: Attempt, since: float) -> bool:
    is_loss = attempt.status in (Status.PREEMPTED, Status.INTERRUPTED)
    return attempt.ending is not None and attempt.ending.time < since and not is_loss


def send_messages(records: Records, read_webhook: Callable[[], Webhook], messages: list[Message]) -> bool:
    """Send those that nobody has. A fault ends the sending with a warning, and then this returns False."""
    try:
        unsent = [message for message in messages if not is_sent(records, message)]
        if unsent:
            webhook = read_webhook()
            for message in unsent:
                deliver_once(webhook, records, _with_log(records, message))
    except CancelledError:
        raise
    except TpustackError as error:
        records.progress.warn(f"{_NOT_SENT} {error}")
        return False
    return True


def send_in_order(records: Records, read_webhook: Callable[[], Webhook], messages: list[Message]) -> bool:
    """As `send_messages`, but return False if another pass of the keeper is sending.

    A message is marked while it is still being tried, so a second sender would overtake it with the next.
    """
    try:
        if all(is_sent(records, message) for message in messages):
            return True
        with Lease(records, "sending.json").take() as held:
            return held and send_messages(records, read_webhook, messages)
    except CancelledError:
        raise
    except TpustackError as error:
        records.progress.warn(f"{_NOT_SENT} {error}")
        return False


def _with_log(records: Records, message: Message) -> Message:
    if message.event != "failed" or not (message.job and message.attempt):
        return message
    return replace(
        message, log=archive.tail(records, message.job, message.attempt, message.worker or 0, events.LOG_BYTES)
    )
