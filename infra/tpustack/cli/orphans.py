"""tpustack orphans"""

import json
import time
from typing import Annotated, Any

import typer

from tpustack import targets
from tpustack.capacity.backend import Holding, outermost
from tpustack.capacity.backends import open_survey
from tpustack.capacity.billing import hourly_cost
from tpustack.capacity.sweep import remove
from tpustack.cli.options import StackOption
from tpustack.cli.output import print_table, terminal
from tpustack.cli.stacks import find_workspace
from tpustack.config.stack_file import read_stack
from tpustack.core.errors import TpustackError
from tpustack.core.labels import CREATOR_LABEL, STACK_LABEL
from tpustack.project.orphans import find_orphans, work_at_stake


def orphans(
    stack: StackOption = None,
    delete: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Delete this orphan. Repeatable.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Delete it even if a job may be running.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False,
) -> None:
    """List what tpustack made for TPUs in the stack's project and no stack in this backend tracks."""
    workspace = find_workspace(stack)
    config = read_stack(workspace.root, workspace.name)
    cloud = targets.connect(config.config.target, config.required_project(), config.impersonate)
    backend = open_survey(cloud, terminal)
    everything = find_orphans(backend, workspace)
    found = outermost(everything)
    if unknown := set(delete or []) - {holding.name for holding in found}:
        raise TpustackError(
            f"{', '.join(sorted(unknown))}: not an orphan, so nothing was deleted. See `tpustack orphans`."
        )
    doomed, bucket = [holding for holding in found if holding.name in (delete or [])], config.config.bucket
    for holding in [] if force else doomed:
        if at_stake := work_at_stake(cloud, holding, bucket.name if bucket else None):
            raise TpustackError(f"Nothing was deleted. On {holding.name}: {at_stake}. Ask first, and then add --force.")
    for holding in doomed:
        for part in [holding, *(each for each in everything if each.is_child_of(holding))]:
            remove(backend, part)
        found.remove(holding)
        terminal.note(f"Deleted {holding.name} in {holding.zone}.")
    rows = [_facts(holding) for holding in found]
    terminal.clear()
    if as_json:
        print(json.dumps(rows))
    elif rows:
        print_table([[key.upper() for key in rows[0]], *([str(value) for value in row.values()] for row in rows)])
        terminal.note(
            "A teammate's backend may track these: ask the creator. To delete one: tpustack orphans --delete NAME"
        )
    else:
        print(f"No orphans in project {cloud.project}.")


def _facts(holding: Holding) -> dict[str, Any]:
    return {
        "name": holding.name,
        "zone": holding.zone,
        "state": holding.state,
        "stack": holding.labels.get(STACK_LABEL),
        "creator": holding.labels.get(CREATOR_LABEL),
        "age_hours": round((time.time() - holding.created) / 3600, 1),
        "usd_per_hour": hourly_cost(holding.shape, holding.zone) if holding.bills else 0,
    }
