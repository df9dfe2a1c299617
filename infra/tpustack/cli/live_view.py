"""Draws the screen of `status --watch`: the report, each worker's load over time, and the latest lines."""

from collections import defaultdict, deque

from tpustack.cli.chip_load import ChipLoad, load_of
from tpustack.cli.layout import shorten, table
from tpustack.cli.output import terminal
from tpustack.cli.report import render
from tpustack.control.status import Json

_BARS = "▁▂▃▄▅▆▇█"
_MOST_SAMPLES = 60
_MOST_WORKERS = 8
_COLUMNS_BESIDE_BARS = 34


class LiveView:
    def __init__(self) -> None:
        self._history: dict[int, deque[ChipLoad | None]] = defaultdict(lambda: deque(maxlen=_MOST_SAMPLES))

    def draw(self, report: Json, columns: int, rows: int) -> list[str]:
        """Take in the newest report, and return lines that fit the screen."""
        self._record(report)
        sections = [
            terminal.for_stack(render(report)).splitlines(),
            self._load(columns),
            _latest_lines(report["workers"]),
        ]
        lines = [line for section in sections if section for line in ["", *section]][1:]
        return [shorten(line, columns - 1) for line in lines[: rows - 1]]

    def _record(self, report: Json) -> None:
        if not report["workers"]:  # the next slice's workers are others
            self._history.clear()
        for worker in report["workers"]:
            self._history[worker["worker"]].append(load_of(worker["chips"]))

    def _load(self, columns: int) -> list[str]:
        """Draw the least busy workers, since a straggler is what one looks for."""
        measured = {worker: list(samples) for worker, samples in self._history.items() if any(samples)}
        if not measured:
            return []
        idlest_first = sorted(measured, key=lambda worker: getattr(measured[worker][-1], "duty", 0))
        width = max(1, (columns - _COLUMNS_BESIDE_BARS) // 2)
        rows = [_load_row(worker, measured[worker][-width:]) for worker in sorted(idlest_first[:_MOST_WORKERS])]
        lines = table([["WORKER", "DUTY", "", "MEMORY", ""], *rows]).splitlines()
        if len(measured) > _MOST_WORKERS:
            lines.append(f"The {_MOST_WORKERS} least busy of {len(measured)} workers.")
        return lines


def _load_row(worker: int, samples: list[ChipLoad | None]) -> list[str]:
    now = samples[-1]
    return [
        str(worker),
        "".join(_bar(each.duty) if each else " " for each in samples),
        f"{now.duty:.0%}" if now else "-",
        "".join(_bar(each.memory / max(each.total_memory, 1)) if each else " " for each in samples),
        f"{now.memory / 2**30:.1f} GiB" if now else "-",
    ]


def _bar(share: float) -> str:
    if not share > 0:  # or not a number
        return _BARS[0]
    return _BARS[-1] if share >= 1 else _BARS[int(share * len(_BARS))]


def _latest_lines(workers: list[Json]) -> list[str]:
    """Return those of a worker that has failed, or else of the first that has printed any."""
    speakers = [worker for worker in workers if worker["last_lines"]]
    if not speakers:
        return []
    chosen = min(speakers, key=lambda worker: worker["state"] != "failed")
    lines = ["".join(filter(str.isprintable, line.expandtabs())) for line in chosen["last_lines"]]
    return [f"LATEST LINES OF WORKER {chosen['worker']}", *lines]
