"""Draws what `jobs` shows: the table, one job's timeline, and the objects of `--json`."""

import math
import time
from collections import Counter
from collections.abc import Callable

from tpustack.cli.layout import table
from tpustack.config.document import suggestion
from tpustack.control.job_history import Account, Period, Totals
from tpustack.core.durations import format_duration
from tpustack.core.errors import TpustackError

_METRIC_COLUMNS = 6
_VARIABLES_WIDTH = 48
_BAR_WIDTH = 60
_MARKS = {"waiting": ".", "set-up": "-", "running": "#", "lost": "x"}
_SortValue = float | str | None
_COLUMNS: dict[str, Callable[[Account], _SortValue]] = {
    "name": lambda account: account.job.name,
    "status": lambda account: account.status,
    "commit": lambda account: account.job.commit,
    "who": lambda account: account.job.submitter,
    "submitted": lambda account: account.job.submitted,
    "time": lambda account: account.seconds("set-up", "running"),
    "preempted": lambda account: account.preemptions,
    "cost": lambda account: account.usd,
}


def _variables(account: Account) -> dict[str, str]:
    return account.job.env | account.job.each


def sort(accounts: list[Account], key: str) -> list[Account]:
    """Order by a metric, a variable or a column, lowest first unless it starts with `-`. Jobs that lack it are last."""
    name = key.removeprefix("-")
    metrics = {metric for account in accounts for metric in account.metrics}
    variables = {variable for account in accounts for variable in _variables(account)}
    if name in metrics:
        values: list[_SortValue] = [account.metrics.get(name) for account in accounts]
    elif name in variables:
        values = [_as_number(_variables(account).get(name)) for account in accounts]
    elif name.lower() in _COLUMNS:
        values = [_COLUMNS[name.lower()](account) for account in accounts]
    else:
        raise TpustackError(f"--sort: no job has {name}. {suggestion(name, [*sorted(metrics | variables), *_COLUMNS])}")
    pairs = list(zip(values, accounts, strict=True))
    present = [pair for pair in pairs if not _is_missing(pair[0])]
    present.sort(key=lambda pair: (isinstance(pair[0], str), pair[0]), reverse=key.startswith("-"))
    return [account for _, account in present] + [account for value, account in pairs if _is_missing(value)]


def _as_number(text: str | None) -> _SortValue:
    try:
        return None if text is None else float(text)
    except ValueError:
        return text


def _is_missing(value: _SortValue) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def table_rows(accounts: list[Account], first_metric: str | None = None) -> list[list[str]]:
    counted = Counter(metric for account in accounts for metric in account.metrics)
    common = [metric for metric, _ in counted.most_common()]
    metrics = sorted(common, key=lambda metric: metric != first_metric)[:_METRIC_COLUMNS]
    rows = [["NAME", "STATUS", "COMMIT", "WHO", "VARIABLES", "TIME", "PREEMPTED", "COST", *map(_one_line, metrics)]]
    for account in accounts:
        has_run, variables = any(period.attempt for period in account.periods), _describe_variables(account)
        use = [format_duration(account.seconds("set-up", "running")), str(account.preemptions), _dollars(account.usd)]
        rows.append(
            [
                account.job.name,
                account.status,
                _short_commit(account.job.commit),
                account.job.submitter.partition("@")[0] or "-",
                variables if len(variables) <= _VARIABLES_WIDTH else f"{variables[: _VARIABLES_WIDTH - 3]}...",
                *(use if has_run else ["-"] * len(use)),
                *(_number(account.metrics.get(metric)) for metric in metrics),
            ]
        )
    return rows


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _describe_variables(account: Account) -> str:
    ordered = account.job.each | account.job.env
    return _one_line(" ".join(f"{name}={value}" for name, value in ordered.items())) or "-"


def _short_commit(commit: str) -> str:
    """A `+` marks uncommitted changes."""
    return commit[:7] + ("+" if commit.endswith("-dirty") else "") if commit else "-"


def _dollars(usd: float | None) -> str:
    return "?" if usd is None else f"${usd:,.2f}"


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0f}" if float(value).is_integer() and abs(value) < 1e12 else f"{value:.4g}"


def describe_totals(totals: Totals) -> str:
    if not totals.slices:
        return "No slice is on record."
    slices = "1 slice" if totals.slices == 1 else f"{totals.slices} slices"
    cost = "at an unknown price (set tpu.price)" if totals.usd is None else f"about {_dollars(totals.usd)}"
    return f"In all: {slices} for {format_duration(totals.seconds)}, {cost}."


def timeline(account: Account) -> str:
    job, why = account.job, f" ({account.reason})" if account.reason else ""
    facts = [
        ["job", f"{job.name}: {account.status}{why}"],
        ["commit", job.commit or "-"],
        ["who", f"{job.submitter or '-'}, with `{job.launcher}`"],
        ["variables", _describe_variables(account)],
        ["cost", _dollars(account.usd)],
        *([_one_line(metric), _number(value)] for metric, value in account.metrics.items()),
    ]
    if not account.periods:
        return table(facts)
    sums = [f"{mark} {kind} {format_duration(account.seconds(kind))}" for kind, mark in _MARKS.items()]
    rows = [["FROM", "FOR", "WHAT", "ATTEMPT", ""], *map(_period_row, account.periods)]
    return "\n\n".join([table(facts), f"{_bar(account.periods)}\n{'   '.join(sums)}", table(rows)])


def _bar(periods: list[Period]) -> str:
    total = sum(period.end - period.start for period in periods) or 1
    return "".join(_MARKS[each.kind] * max(1, round(_BAR_WIDTH * (each.end - each.start) / total)) for each in periods)


def _period_row(period: Period) -> list[str]:
    attempt, outcome = period.attempt, ""
    is_its_last = attempt is not None and (period.kind == "running" or not attempt.started)
    if attempt and attempt.ending and is_its_last:
        reason = attempt.ending.reason.partition("\n")[0]
        outcome = f"{attempt.status.value}: {reason}" if reason else attempt.status.value
    began = time.strftime("%F %T", time.localtime(period.start))
    return [
        began,
        format_duration(period.end - period.start),
        period.kind,
        str(attempt.number if attempt else ""),
        outcome,
    ]


def as_json(account: Account) -> dict[str, object]:
    job = account.job
    return {
        "name": job.name,
        "status": account.status,
        "reason": account.reason,
        "commit": job.commit or None,
        "who": job.submitter or None,
        "launcher": job.launcher,
        "submitted": job.submitted or None,
        "variables": _variables(account),
        "attempts": account.attempts,
        "seconds": round(account.seconds("set-up", "running"), 1),
        "preemptions": account.preemptions,
        "usd": None if account.usd is None else round(account.usd, 4),
        "metrics": {name: value if math.isfinite(value) else None for name, value in account.metrics.items()},
        "timeline": [{"kind": each.kind, "start": each.start, "end": each.end} for each in account.periods],
    }
