"""Finds a job's attempt in the bucket, for commands whose slice is gone."""

from tpustack import targets
from tpustack.cli.options import parse_workers
from tpustack.cli.output import terminal
from tpustack.config.stack_file import read_stack
from tpustack.control.plan import make_plan
from tpustack.core.errors import TpustackError
from tpustack.project.session import Session
from tpustack.project.workspace import Workspace
from tpustack.store.records import OutputClaim, Records

_MOST_WORKERS = 1 << 16


def archived_workers(selection: str | None) -> list[int] | None:
    return parse_workers(selection, _MOST_WORKERS) if selection else None


def latest_attempt(
    workspace: Workspace, session: Session | None, name: str | None, absence: str
) -> tuple[Records, str, int]:
    """The bucket, the job's name and its attempt. `absence` says why the workers were no help."""
    records = session.records() if session else None
    if records and (current := records.job()):
        name = name or current.name
    else:  # after `destroy`, only the stack file still knows them
        plan = make_plan(workspace.root, read_stack(workspace.root, workspace.name))
        name = name or (plan.job.name if plan.job else None)
        if not (plan.bucket and name):
            raise TpustackError(f"{absence} Logs and artifacts outlive a slice only with a bucket and a workload.")
        cloud = targets.connect(plan.stack.config.target, plan.stack.required_project(), plan.stack.impersonate)
        records = Records(cloud, plan.bucket, workspace.name, "")
    terminal.note(f"Reading from gs://{records.bucket.name}.")
    claim = records.read(records.claim_name(name), OutputClaim)
    return records, name, claim.attempt if claim else 1
