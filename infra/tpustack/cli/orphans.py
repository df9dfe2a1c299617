"""tpustack orphans"""

import json
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tpustack.cli.options import StackOption
from tpustack.core.errors import TpustackError

if TYPE_CHECKING:
    from tpustack.gcp.tpu import Resource, TpuApi
    from tpustack.project.workspace import Workspace


def orphans(
    stack: StackOption = None,
    delete: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Delete this orphan. Repeatable.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False,
) -> None:
    """List TPUs and requests that tpustack made in the stack's project and that no stack in this backend tracks."""
    from tpustack import targets
    from tpustack.capacity.sweep import remove
    from tpustack.cli.output import table, terminal
    from tpustack.config.stack_file import read_stack
    from tpustack.gcp.tpu import TpuApi
    from tpustack.project.workspace import open_workspace

    workspace = open_workspace(stack)
    config = read_stack(workspace.root, workspace.name)
    api = TpuApi(targets.connect(config.config.target, config.required_project(), config.impersonate), terminal)
    found = _untracked(api, workspace)
    if unknown := set(delete or []) - {resource.name for resource in found}:
        raise TpustackError(
            f"{', '.join(sorted(unknown))}: not an orphan, so nothing was deleted. See `tpustack orphans`."
        )
    for resource in [resource for resource in found if resource.name in (delete or [])]:
        remove(api, resource)
        found.remove(resource)
        terminal.note(f"Deleted {resource.name} in {resource.zone}.")
    rows = [_facts(resource) for resource in found]
    terminal.clear()
    if as_json:
        print(json.dumps(rows))
    elif rows:
        print(table([[key.upper() for key in rows[0]], *([str(value) for value in row.values()] for row in rows)]))
        terminal.note(
            "A teammate's backend may track these: ask the creator. To delete one: tpustack orphans --delete NAME"
        )
    else:
        print(f"No orphans in project {api.cloud.project}.")


def _untracked(api: "TpuApi", workspace: "Workspace") -> "list[Resource]":
    from concurrent.futures import ThreadPoolExecutor
    from dataclasses import replace
    from functools import partial

    from tpustack.capacity.sweep import everything_in
    from tpustack.config.names import OWNER_LABEL
    from tpustack.project.deployment import outputs_of

    with ThreadPoolExecutor(8) as pool:
        # The cloud first: a stack is in state before its TPU exists, so a new one is never taken for an orphan.
        found = [resource for zone in pool.map(partial(everything_in, api), api.zones()) for resource in zone]
        stacks = [
            replace(workspace, stack=entry["name"])
            for entry in json.loads(workspace.pulumi("stack", "ls", "--all", "--json"))
        ]
        tracked = set(pool.map(lambda each: outputs_of(each.resources(secrets=False), "Sweep").get("owner"), stacks))
    requests = {resource.path.partition("/locations/")[2] for resource in found}
    return [
        resource
        for resource in found
        if resource.labels.get(OWNER_LABEL) not in {None, *tracked}
        and resource.body.get("queuedResource", "").partition("/locations/")[2] not in requests
    ]


def _facts(resource: "Resource") -> dict[str, Any]:
    from tpustack.capacity.billing import hourly_cost
    from tpustack.config import names

    return {
        "name": resource.name,
        "zone": resource.zone,
        "state": resource.state,
        "stack": resource.labels.get(names.STACK_LABEL),
        "creator": resource.labels.get(names.CREATOR_LABEL),
        "age_hours": round((time.time() - resource.created) / 3600, 1),
        "usd_per_hour": hourly_cost(resource) if resource.state in ("ACTIVE", "READY") else 0,
    }
