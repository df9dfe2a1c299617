"""What `status` shows: gathered as the value that `--json` prints, then drawn."""

import re
import shutil
import time
from contextlib import suppress
from typing import Any

from tpustack.capacity.billing import hourly_cost
from tpustack.capacity.health import Health, find_owned
from tpustack.cli.output import table
from tpustack.config.fields import format_duration
from tpustack.core.errors import SliceLostError
from tpustack.core.pod import worker_ranges
from tpustack.hooks.pod import Pod
from tpustack.hooks.verdict import consensus
from tpustack.project.deployment import cached_deployment
from tpustack.project.session import NotUpError, Session
from tpustack.project.workspace import Workspace, way_up

Json = dict[str, Any]
_ROWS = 12
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_JOB_KEYS = {"name", "attempt", "status", "launcher", "worker", "code", "reason"}


class Reporter:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._session: Session | None = None
        self._pod: Pod | None = None

    def gather(self) -> Json:
        report: Json = {"stack": self._workspace.name, "slice": None, "job": None, "workers": []}
        try:
            session, health = self._locate()
        except NotUpError:
            return report
        records = session.records()
        release = records and health.lost and records.release()
        report["slice"] = _slice(health) | ({"state": "released", "detail": release.reason} if release else {})
        replies = self._ask_workers(session, health, report["workers"])
        record = consensus(reply["job"] for reply in replies) or (records and records.job())
        if record:
            gone = record.status == "running" and record.nodes != health.node_ids
            report["job"] = record.model_dump(include=_JOB_KEYS) | ({"status": "interrupted"} if gone else {})
        return report

    def _locate(self) -> tuple[Session, Health]:
        """Exporting state is slow, so it is done only when the API does not show the nodes that we know."""
        exported = not (self._session or cached_deployment(self._workspace))
        session = self._session or Session(self._workspace)
        health = _health(session)
        if not _is_known(session, health):
            if self._pod:
                self._pod.close()
            self._session = self._pod = None
            if not exported:
                session = Session(self._workspace, cached=False)
                health = _health(session)
        self._session = session
        return session, health

    def _ask_workers(self, session: Session, health: Health, rows: list[Json]) -> list[Json]:
        if not _is_known(session, health):
            return []
        with suppress(SliceLostError):
            self._pod = self._pod or session.reach()[0]
        if not self._pod:
            return []
        outcomes = self._pod.attempt(
            "asking", lambda worker: worker.call("jobs.status", {"tail": 1000, "with_usage": True})
        )
        for worker in self._pod.workers:
            row = {"worker": worker.index, "slice": worker.info.slice, "address": self._pod.info.address(worker.info)}
            reply = outcomes.results.get(worker.index)
            rows.append(row | (_worker(reply) if reply else _unreachable(str(outcomes.errors[worker.index]))))
        return list(outcomes.results.values())


def _health(session: Session) -> Health:
    known = session.deployment
    return find_owned(session.api(), known.owner, known.zones, None if known.queued else known.name)


def _is_known(session: Session, health: Health) -> bool:
    return health.phase == "ready" and health.node_ids == session.deployment.pod.get("node_ids")


def _slice(health: Health) -> Json:
    first = health.request or next(iter(health.nodes), None)
    hourly = first and hourly_cost(first)
    up = time.time() - health.nodes[0].created if health.nodes else None
    return {
        "name": first and first.name,
        "zone": first and first.zone,
        "accelerator": first and next(iter(health.nodes), first).node_body.get("acceleratorType"),
        "state": "lost" if health.lost else health.phase,
        "detail": health.detail,
        "request": health.request and health.request.state,
        "nodes": [node.state for node in health.nodes],
        "up_seconds": None if up is None else max(0, round(up)),
        "usd_per_hour": hourly,
        "usd_so_far": round(hourly * up / 3600, 2) if hourly and up else None,
    }


def _worker(reply: Json) -> Json:
    job, lines = reply["job"], _COLOUR.sub("", reply["tail"]).strip().splitlines()
    blamed_elsewhere = job.get("status") == "failed" and job.get("worker") not in (None, job["worker_index"])
    state = "halted" if blamed_elsewhere else job.get("status", "idle")
    return {
        "state": state,
        "last_line": "".join(lines[-1:]),
        "free_bytes": reply["free_bytes"],
        "chips": reply["chips"],
    }


def _unreachable(why: str) -> Json:
    return {"state": "unreachable", "last_line": why, "free_bytes": None, "chips": []}


def render(report: Json) -> str:
    tpu, job = report["slice"], report["job"]
    if not tpu:
        return f"Stack {report['stack']} is not up. Run `{way_up(report['stack'])}`."
    where = f"{tpu['name']}, {tpu['accelerator'] or 'custom topology'} in {tpu['zone']}: " if tpu["name"] else ""
    rows = [["slice", f"{where}{tpu['state']} ({tpu['detail']})"]]
    if tpu["up_seconds"] is not None:
        rows.append(["up", format_duration(tpu["up_seconds"])])
    if tpu["usd_so_far"] is not None:
        rows.append(["cost", f"${tpu['usd_so_far']:,.2f} so far, at an estimated ${tpu['usd_per_hour']:,.2f} per hour"])
    if job:
        why = f" ({job['reason']})" if job["reason"] else ""
        rows.append(["job", f"{job['name']}, attempt {job['attempt']}: {job['status']}{why}"])
    width = shutil.get_terminal_size((160, 24)).columns
    workers = table(_worker_rows(report["workers"])).splitlines() if report["workers"] else []
    return "\n".join([table(rows), *[""] * bool(workers), *(line[:width] for line in workers)])


def _worker_rows(workers: list[Json]) -> list[list[str]]:
    """Workers with the same state and last line share a row; if that leaves too many, those with the same state."""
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
    chips = [chip for worker in group for chip in worker["chips"]]
    return [
        ranges if len(ranges) <= 24 else f"{ranges[:16].rpartition(',')[0]},... ({len(group)})",
        group[0]["state"],
        f"{min(free) / 2**30:.1f} GiB" if free else "-",
        f"{max(c['memory_usage'] for c in chips) / 2**30:.1f}/{chips[0]['total_memory'] / 2**30:.0f} GiB"
        if chips
        else "-",
        f"{sum(chip['duty_cycle_pct'] for chip in chips) / len(chips):.0f}%" if chips else "-",
        "".join(filter(str.isprintable, max((worker["last_line"] for worker in group), key=len))),
    ]
