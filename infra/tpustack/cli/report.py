"""Draws the report that `status` shows."""

import shutil

from tpustack.cli.chip_load import load_of
from tpustack.cli.layout import shorten, table
from tpustack.control.status import Json
from tpustack.core.durations import format_duration
from tpustack.core.workers import worker_ranges
from tpustack.project.workspace import up_command

_ROWS = 12


def render(report: Json) -> str:
    tpu, job = report["slice"], report["job"]
    if not tpu:
        return f"Stack {report['stack']} is not up. Run `{up_command(report['stack'])}`."
    where = f"{tpu['name']}, {tpu['accelerator'] or 'custom topology'} in {tpu['zone']}: " if tpu["name"] else ""
    rows = [["slice", f"{where}{tpu['state']} ({tpu['detail']})"]]
    if tpu["up_seconds"] is not None:
        rows.append(["up", format_duration(tpu["up_seconds"])])
    if tpu["usd_so_far"] is not None:
        rows.append(["cost", f"${tpu['usd_so_far']:,.2f} so far, at an estimated ${tpu['usd_per_hour']:,.2f} per hour"])
    if job:
        why = f" ({job['reason']})" if job["reason"] else ""
        rows.append(["job", f"{job['name']}, attempt {job['attempt']}: {job['status']}{why}"])
    if queue := report.get("queue"):
        held = "; held until `tpustack resume`" if queue["held"] else ""
        rows.append(["queue", f"{queue['waiting']:,} waiting, {queue['next']} first{held}"])
    if tpu.get("idle_seconds_left") is not None:
        rows.append(["idle", f"job.idle frees the slice in {format_duration(tpu['idle_seconds_left'])}"])
    if report.get("keeper"):
        rows += _keeper_rows(report["keeper"])
    width = shutil.get_terminal_size((160, 24)).columns
    workers = ["", *table(_worker_rows(report["workers"])).splitlines()] if report["workers"] else []
    return "\n".join([table(rows), *(shorten(line, width) for line in workers)])


def _keeper_rows(keeper: Json) -> list[list[str]]:
    ago = keeper["last_pass_seconds"]
    last = "no pass yet" if ago is None else f"last pass {format_duration(ago)} ago"
    rows = [["keeper", f"schedule {keeper['schedule']}, {last}"]]
    if keeper["next_step"]:
        rows.append(["error" if keeper["has_failed"] else "it said", " ".join(keeper["next_step"].split())])
    if keeper["warning"]:
        rows.append(["warning", keeper["warning"]])
    return rows


def _worker_rows(workers: list[Json]) -> list[list[str]]:
    """Give a row to workers with the same state and last line; if that leaves too many, to each state."""
    for keys in (("state", "last_line"), ("state",)):
        groups: dict[tuple[str, ...], list[Json]] = {}
        for worker in workers:
            groups.setdefault(tuple(worker[key] for key in keys), []).append(worker)
        if len(groups) <= _ROWS:
            break
    return [["WORKERS", "STATE", "DISK FREE", "CHIP MEMORY", "DUTY", "LAST LINE"], *map(_group_row, groups.values())]


def _group_row(group: list[Json]) -> list[str]:
    ranges = worker_ranges([worker["worker"] for worker in group])
    free = [worker["free_bytes"] for worker in group if worker["free_bytes"] is not None]
    load = load_of([chip for worker in group for chip in worker["chips"]])
    return [
        ranges if len(ranges) <= 24 else f"{ranges[:16].rpartition(',')[0]},... ({len(group)})",
        group[0]["state"],
        f"{min(free) / 2**30:.1f} GiB" if free else "-",
        f"{load.memory / 2**30:.1f}/{load.total_memory / 2**30:.0f} GiB" if load else "-",
        f"{load.duty:.0%}" if load else "-",
        "".join(filter(str.isprintable, max((worker["last_line"] for worker in group), key=len))),
    ]
