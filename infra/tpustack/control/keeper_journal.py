"""What one pass of a keeper leaves for the next and for `status`, and the messages that it has yet to send."""

import time
from dataclasses import replace

from tpustack.control.keeper_config import (
    DatedMessage,
    KeeperConfig,
    KeeperRecord,
    read_keeper_record,
    save_keeper_record,
)
from tpustack.control.messages import send_in_order
from tpustack.control.recovery import Recovery
from tpustack.core import events
from tpustack.core.errors import TpustackError
from tpustack.core.webhook import Message
from tpustack.gcp.errors import ApiError
from tpustack.gcp.keeper import KeeperApi
from tpustack.store.records import Records

_MESSAGES_KEPT = 8
_LONGEST_TEXT = 1000


def _is_barred(error: TpustackError | None) -> bool:
    return isinstance(error, ApiError) and error.is_barred


class Journal:
    """Hold the lease from `load` to `save`."""

    def __init__(self, records: Records, api: KeeperApi, config: KeeperConfig, cloud_definition: str | None) -> None:
        """`cloud_definition` is None under `watch`, whose passes must not hide a keeper that has gone quiet."""
        self._records = records
        self._api = api
        self._config = config
        self._timing = records.cloud.timing
        self._definition = cloud_definition
        self._record = KeeperRecord()

    def load(self) -> KeeperRecord:
        self._record = read_keeper_record(self._records)
        return self._record

    def save(self, next_step: str, error: TpustackError | None, awaits_up: bool, recovery: Recovery) -> None:
        now = time.time()
        stuck_since = (self._record.stuck_since or now) if error or awaits_up else 0
        if stuck_since and now - stuck_since > self._timing.retry_grace:
            self.say([events.stuck(stuck_since, next_step)])
        record = replace(
            self._record,
            next_step=next_step,
            has_failed=error is not None,
            awaits_up=awaits_up,
            stuck_since=stuck_since,
            zone=recovery.last_zone or "",
            api=recovery.last_api,
            node_ids=recovery.last_nodes,
        )
        if self._definition:
            record = replace(record, passed=now, interval=self._config.interval)
            if record.proven != self._definition and not _is_barred(error):
                record = replace(record, proven=self._definition, proven_at=now)
        save_keeper_record(self._records, record)

    def in_charge_since(self) -> float:
        """Return when this definition made its first good pass, or the present if it has yet to."""
        return self._record.proven_at if self._definition in (None, self._record.proven) else time.time()

    def may_be_a_new_grant(self, error: TpustackError) -> bool:
        """Whether a refusal may only mean that one of the keeper's grants has yet to spread."""
        return _is_barred(error) and time.time() - self._record.proven_at < self._timing.settle

    def silence(self, sign_of_life: str | None) -> float:
        """Return how long worker 0's sign has been the same. It is timed by our own looks, so by one clock."""
        now = time.time()
        if sign_of_life != self._record.sign_of_life:
            self._record = replace(self._record, sign_of_life=sign_of_life or "", silent_since=now)
        return now - self._record.silent_since

    def say(self, messages: list[Message]) -> None:
        known = {each.message.key for each in self._record.messages}
        fresh = [
            DatedMessage(replace(message, text=message.text[:_LONGEST_TEXT]), time.time())
            for message in messages
            if message.event in self._config.events and message.key not in known
        ]
        self._record = replace(self._record, messages=[*self._record.messages, *fresh][-_MESSAGES_KEPT:])

    def send_messages(self) -> bool:
        """Send what has been said lately, since an old message would mislead. Returns whether none is left."""
        oldest = time.time() - self._timing.retry_grace
        recent = [each.message for each in self._record.messages if each.time > oldest]
        return send_in_order(self._records, self._api.webhook, recent)
