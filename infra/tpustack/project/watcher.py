"""The loop behind `watch`. It keeps nothing between passes that matters, so it can be killed at any moment."""

import time
from contextlib import suppress

from tpustack.capacity.health import find_owned
from tpustack.cli.output import terminal
from tpustack.config.stack import JobConfig
from tpustack.control.watching import Decision, Sighting, decide
from tpustack.core.errors import TpustackError
from tpustack.gcp.errors import ApiError, Kind
from tpustack.hooks import verdict
from tpustack.hooks.snapshots import Snapshots
from tpustack.project.session import NotUpError, Session
from tpustack.project.workspace import Workspace
from tpustack.store.records import JobRecord

_MOST_FAILED_RECOVERIES = 5


class Watcher:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._session = Session(workspace, cached=False)
        self._said = ""
        self._failed = 0

    def run(self, once: bool = False) -> int:
        """Returns the exit code."""
        poll = self._session.cloud.timing.poll
        while True:
            try:
                decision = self.look()
                if decision.action == "recover":
                    # Only on fresh state, and after a pause: the stack may be destroyed, or a launch under way.
                    time.sleep(poll * 3)
                    self._session = Session(self._workspace, cached=False)
                    decision = self.look()
                self._say(decision.why)
                if decision.action in ("succeed", "give up"):
                    return int(decision.action == "give up")
                if decision.action == "recover":
                    self.recover(once)
            except ApiError as error:
                if once or error.kind is not Kind.PASSING:
                    raise
                self._say(str(error))
            except NotUpError:
                self._say("The stack was destroyed.")
                return 0
            if once:
                return 0
            time.sleep(poll * 3)

    def _say(self, text: str) -> None:
        if text != self._said:
            terminal.note(f"{time.strftime('%F %T')} {text}")
            self._said = text

    def look(self) -> Decision:
        session, known = self._session, self._session.deployment
        records, timing = session.records(), session.cloud.timing
        if not records:
            raise TpustackError("`watch` recovers from the bucket. Add `tpustack:bucket: {}` and run `pulumi up`.")
        health = find_owned(session.api(), known.owner, known.zones, None if known.queued else known.name)
        snapshot = Snapshots(records).last()
        if not snapshot:
            raise TpustackError("No job has been launched yet. Run `pulumi up`, then `tpustack watch`.")
        # Read after the look at the slice, which writes both before it goes.
        record, release = records.job(), records.release()
        # A node under repair may come back; its job is judged once it has.
        nodes = health.node_ids if health.nodes and not health.lost else None
        if (
            record
            and record.status == "running"
            and nodes == record.nodes
            and not record.seems_alive(timing.stale_record)
        ):
            record = self._ask_workers(record)
        config = JobConfig.model_validate(snapshot.stack["config"].get("job", {}))
        age = time.time() - record.updated if record else 0
        return decide(Sighting(snapshot.job.digest, config, record, release, nodes, age, timing.settle, timing.step))

    def _ask_workers(self, record: JobRecord) -> JobRecord:
        """The record has gone quiet on a slice that is READY: perhaps every worker rebooted."""
        self._session = Session(self._workspace, cached=False)
        with suppress(TpustackError), self._session.reach()[0] as pod:
            replies = pod.attempt("", lambda worker: worker.call("jobs.status", {"tail": 0})).results.values()
            if replies:
                known = verdict.consensus(
                    reply["job"] for reply in replies if reply["job"].get("launch") == record.launch
                )
                record = known or record.model_copy(
                    update={"status": "interrupted", "reason": "the workers lost their disks"}
                )
                verdict.mend_record(self._session.records(), record)
        return record

    def recover(self, once: bool) -> None:
        from tpustack.project.recovery import StackBusyError, recover

        output: list[str] = []

        def show(line: str) -> None:
            terminal.note(line)
            if "warning:" not in line:  # every recovery warns that the TPU was lost
                output[:] = [*output[-50:], line]

        try:
            recover(self._workspace, self._session.deployment, show)
            self._failed = 0
        except TpustackError as error:
            # Waiting for capacity, or losing the slice again, is what watching is for. Other faults will not mend.
            expected = (Kind.CAPACITY.value[0], Kind.PASSING.value[0], "The TPU was lost")
            passing = isinstance(error, StackBusyError) or any(words in line for line in output for words in expected)
            self._failed = 0 if passing else self._failed + 1
            if once or self._failed >= _MOST_FAILED_RECOVERIES:
                raise
            self._say(f"{error} Trying again.")
