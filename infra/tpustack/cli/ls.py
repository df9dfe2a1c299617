"""tpustack ls"""

import json
from typing import Annotated

import typer

from tpustack.capacity.backends import open_survey
from tpustack.cli.options import ProjectOption, StackOption
from tpustack.cli.output import print_result, print_table, terminal
from tpustack.cli.sources import open_project
from tpustack.control import lab
from tpustack.core.durations import format_duration


def ls(
    stack: StackOption = None,
    project: ProjectOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object, with `slices` and `buckets`.")] = False,
) -> None:
    """List every tpustack slice in the Google project, whoever made it, and the buckets that have none."""
    cloud, buckets = open_project(stack, project)
    terminal.status(f"looking in every zone and bucket of {cloud.project}")
    found = lab.gather(open_survey(cloud, terminal), buckets)
    terminal.clear()
    if as_json:
        print(json.dumps(found))
        return
    head = ["NAME", "OWNER", "TYPE", "ZONE", "STATE", "JOB", "WAITING", "IDLE", "UP", "PER HOUR", "COST"]
    if found["slices"]:
        print_table([head, *map(_slice_row, found["slices"])])
    else:
        print_result(f"No tpustack slice is in project {cloud.project}.")
    if found["buckets"]:
        print()
        print_table([["BUCKET", "STACKS", "STATE"], *map(_bucket_row, found["buckets"])])
    if any(bucket["kept"] for bucket in found["buckets"]):
        terminal.note("`tpustack jobs --of NAME` reads one. `tpustack prune --bucket NAME` deletes a kept bucket.")


def _slice_row(row: lab.Json) -> list[str]:
    return [
        row["name"],
        row["owner"] or "?",
        (row["accelerator"] or "custom") + (" spot" if row["spot"] else ""),
        row["zone"],
        row["state"],
        "?" if row["waiting"] is None else row["job"] or "-",
        "?" if row["waiting"] is None else str(row["waiting"]),
        *("-" if row[key] is None else format_duration(row[key]) for key in ("idle_seconds", "up_seconds")),
        *("-" if row[key] is None else f"${row[key]:,.2f}" for key in ("usd_per_hour", "usd_so_far")),
    ]


def _bucket_row(row: lab.Json) -> list[str]:
    return [row["name"], ", ".join(row["stacks"]), "kept after destroy" if row["kept"] else "no slice"]
