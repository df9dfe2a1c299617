"""Measures whole processes, and keeps the medians and the verdicts."""

import json
import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Sample:
    seconds: float
    peak_mb: float


def measure(*command, env=None, cwd=None) -> Sample:
    stopwatch = [sys.executable, "-IS", Path(__file__).with_name("stopwatch.py")]
    done = subprocess.run(
        [*stopwatch, *command], env=env, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr[-4000:]}")
    return Sample(*map(float, done.stdout.split()))


class Results:
    def __init__(self, rounds: int | None) -> None:
        self.rows = []
        self.verdicts = []
        self._rounds = rounds

    def race(self, case: str, workers: int, tools: dict[str, tuple[int, Callable[[], Sample]]]) -> dict[str, Sample]:
        """Each tool has a number of rounds and a way to run once. They take turns; returns their medians."""
        samples = {tool: [] for tool in tools}
        while due := [tool for tool in tools if len(samples[tool]) < (self._rounds or tools[tool][0])]:
            for tool in due:
                samples[tool].append(tools[tool][1]())
        return {tool: self.record(case, workers, tool, taken) for tool, taken in samples.items()}

    def record(self, case: str, workers: int, tool: str, samples: list[Sample], **more: float) -> Sample:
        median = Sample(statistics.median(s.seconds for s in samples), max(s.peak_mb for s in samples))
        row = {"case": case, "workers": workers, "tool": tool, "seconds": round(median.seconds, 3)}
        self.rows.append(row | {"rounds": len(samples), "peak_mb": round(median.peak_mb)} | more)
        print(f"{case:24}{workers:4}  {tool:15}{median.seconds:7.2f} s", file=sys.stderr)
        return median

    def judge(self, case: str, workers: object, measured: str, result: str, target: str, met: bool) -> None:
        self.verdicts.append([case, str(workers), measured, result, target, "met" if met else "missed"])

    def table(self) -> str:
        head = ["Case", "Workers", "Measured", "Result", "Target", "Verdict"]
        rows = [head, ["---"] * len(head), *sorted(self.verdicts, key=lambda row: row[0])]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(self.rows, indent=1) + "\n")


def times(medians: dict[str, Sample]) -> str:
    return ", ".join(f"{tool} {sample.seconds:.2f} s" for tool, sample in medians.items())
