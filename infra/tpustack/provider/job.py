"""Job: the running command. The truth about it is on the workers and in the bucket, since `run` starts no engine."""

from contextlib import suppress
from dataclasses import replace

from tpustack.core.errors import CancelledError, TpustackError
from tpustack.core.files import digest_of
from tpustack.core.pod import PodInfo
from tpustack.core.progress import Progress
from tpustack.environment.job import JobSpec
from tpustack.provider.lifecycle import Change, Place, Properties, UnfinishedError, has_unknowns
from tpustack.provider.training import OnWorkers, TrainingInputs
from tpustack.store.records import JobRecord

_BRIEFLY = 3


class JobInputs(TrainingInputs):
    job: JobSpec
    wait: bool = False
    stall_limit: float | None = None
    launcher: str = "up"
    declared: Properties  # the stack, for the snapshot

    def wanted(self) -> dict[str, str]:
        return {
            "pod": digest_of(self.nodes),
            "job": digest_of(self.job.digest, self.image),
            "declared": digest_of(self.declared),
        }


class JobState(Place):
    done: dict[str, str] = {}  # empty unless the last attempt finished
    name: str
    attempt: int = 0
    status: str = "not started"


class Job(OnWorkers):
    def diff(self, state: Properties, inputs: Properties) -> Change:
        if has_unknowns(inputs):
            return Change([key for key, value in inputs.items() if has_unknowns(value)])
        old, new = JobState.load(state, "Job's state"), JobInputs.load(inputs, "Job's inputs")
        if not new.pod:
            return Change()
        changed = [key for key, digest in new.wanted().items() if old.done.get(key) != digest]
        records = self.records(new)
        if not records:
            return Change(changed or ["wait"] * (new.wait and old.status == "running"))
        record = records.job()
        alive = bool(record and record.nodes == new.nodes and record.seems_alive(records.cloud.timing.stale_record))
        if record and record.digest == new.job.digest:
            settled = record.status == "succeeded" or (alive and not new.wait)
            return Change(changed or ["status"] * (not settled))
        if record and alive:
            self.progress.warn(
                f"This stops job {record.name} (attempt {record.attempt}, started by `{record.launcher}`)."
            )
        return Change(changed or ["job"])

    def apply(self, state: Properties | None, inputs: Properties) -> Properties:
        new = JobInputs.load(inputs, "Job's inputs")
        current = JobState(**new.place(), name=new.job.name)
        if not new.pod:
            return self.read("", current.model_dump())
        try:
            self._run(new, current)
        except TpustackError as error:
            detached = isinstance(error, CancelledError) and current.status == "running"
            words = (
                "Stopped waiting; the job goes on. See `tpustack logs` and `tpustack stop`." if detached else str(error)
            )
            raise UnfinishedError(words, current) from None
        current.done = new.wanted()
        return current.model_dump()

    def _run(self, new: JobInputs, current: JobState) -> None:
        from tpustack.hooks import launch, verdict

        options = launch.LaunchOptions(new.launcher, new.stall_limit, new.declared)
        with self.connected(new) as pod:
            context = self.context(new, pod)
            if context.records and new.launcher == "up":
                context.records.declare_job(new.job.digest)
            if record := launch.attach(context, options):
                verdict.mend_record(context.records, record)
                self.progress.note(f"{record.describe()} It was not started again.")
            else:
                record = launch.launch(context, options)
            current.attempt, current.status = record.attempt, record.status
            if new.wait and record.status == "running":
                ended, tail = verdict.wait(pod, context.records, record)
                current.status = ended.status
                if ended.status != "succeeded":
                    raise TpustackError(f"{ended.describe()}\n{tail}".strip())
                self.progress.note(f"{tail}\n{ended.describe()}".strip())

    def read(self, identity: str, state: Properties) -> Properties:
        old = JobState.load(state, "Job's state")
        records = self.records(old)
        record: JobRecord | None = records.job() if records else None
        if record:
            old.name, old.attempt, old.status = record.name, record.attempt, record.status
        return old.model_dump()

    def delete(self, state: Properties, inputs: Properties) -> None:
        from tpustack.hooks import verdict
        from tpustack.hooks.pod import Pod

        if not inputs.get("pod"):
            return
        cloud = self.cloud(Place.load(state, "Job's state"))
        timing = replace(cloud.timing, connect=_BRIEFLY, silence=_BRIEFLY)
        pod = Pod(
            PodInfo.load(inputs["pod"]), inputs["private_key"], cloud.route, timing, Progress(self.progress.cancelled)
        )
        with suppress(TpustackError), pod:
            verdict.stop(pod, grace=_BRIEFLY, retire=True)
