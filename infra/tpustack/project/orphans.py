"""Finds what tpustack made in a Google project and no stack in this Pulumi backend tracks."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from tpustack.capacity.backend import Backend, Holding
from tpustack.core.labels import OWNER_LABEL
from tpustack.project.deployment import outputs_of
from tpustack.project.workspace import Workspace


def find_orphans(backend: Backend, workspace: Workspace) -> list[Holding]:
    with ThreadPoolExecutor(8) as pool:
        # The cloud first: a stack is in state before its TPU exists, so a new one is never taken for an orphan.
        found = [holding for zone in pool.map(backend.list_all, backend.zones()) for holding in zone]
        listed = json.loads(workspace.pulumi("stack", "ls", "--all", "--json"))
        stacks = [replace(workspace, stack=entry["name"]) for entry in listed]
        tracked = set(pool.map(lambda each: outputs_of(each.resources(secrets=False), "Sweep").get("owner"), stacks))
    parents = {(holding.zone, holding.name) for holding in found if not holding.parent}
    return [
        holding
        for holding in found
        if holding.labels.get(OWNER_LABEL) not in {None, *tracked} and (holding.zone, holding.parent) not in parents
    ]
