"""A job's output folder in the bucket, which a stack of the same name elsewhere may also want."""

from dataclasses import replace

from tpustack.capacity.backend import Backend, Phase, SliceStatus
from tpustack.core.errors import TpustackError
from tpustack.core.labels import OWNER_LABEL
from tpustack.core.threads import Task
from tpustack.store.records import OutputClaim, Records


class OutputInUseError(TpustackError):
    """Another stack's TPU may be writing to the job's output folder."""


def _url(records: Records, job_name: str) -> str:
    return f"{records.cloud.bucket_url(records.bucket.name)}/{records.layout.output(job_name)}"


def refuse_if_in_use(backend: Backend, records: Records, job_name: str, claim: OutputClaim | None) -> None:
    if not claim or claim.owner == records.layout.owner:
        return
    held = backend.list_all(claim.zone)
    theirs = [each.name for each in held if each.labels.get(OWNER_LABEL) == claim.owner and each.bills]
    if theirs:
        raise OutputInUseError(
            f"{_url(records, job_name)} is in use by another stack, whose TPU {theirs[0]} still exists. "
            "Set job.name to use another folder."
        )


def keep_output(backend: Backend, records: Records, job_name: str, status: SliceStatus) -> None:
    """Raise if another stack has taken the job's output folder while this one had no slice, or else claim it."""
    claim = records.claim(job_name)
    refuse_if_in_use(backend, records, job_name, claim)
    # The zone is where the next stack will look for our slice.
    if claim and status.phase is Phase.READY and status.zone:
        ours = replace(claim, owner=records.layout.owner, zone=status.zone)
        if ours != claim:
            records.write(records.layout.claim(job_name), ours)


class Output:
    """The output folder of a job that is being submitted."""

    def __init__(self, backend: Backend, records: Records, job_name: str, settings: str) -> None:
        self._backend = backend
        self._records = records
        self._name = job_name
        self._settings = settings
        self._claim = Task(lambda: records.claim(job_name))
        self._has_output = Task(lambda: records.has_output(job_name))

    def refuse_if_in_use(self) -> None:
        claim, resumed, progress = self._claim.result(), self._has_output.result(), self._records.progress
        refuse_if_in_use(self._backend, self._records, self._name, claim)
        progress.note(f"Output ({'resumed' if resumed else 'fresh'}): {_url(self._records, self._name)}")
        if resumed and claim and claim.settings != self._settings:
            progress.warn(
                "That output was written under another command or other variables. "
                "Another job name, or `tpustack run --fresh`, starts with an empty folder."
            )

    def claim(self, zone: str) -> None:
        before = self._claim.result()
        ours = OutputClaim(self._records.layout.owner, zone, self._settings, before.attempt if before else 0)
        if ours != before:
            self._records.write(self._records.layout.claim(self._name), ours)
