"""Sums up the figures of several chips, for the table of `status` and for its live view."""

from dataclasses import dataclass

from tpustack.control.status import Json


@dataclass(frozen=True)
class ChipLoad:
    duty: float  # the mean, from 0 to 1
    memory: int  # the most that one chip uses
    total_memory: int


def load_of(chips: list[Json]) -> ChipLoad | None:
    if not chips:
        return None
    duty = sum(chip["duty_cycle_pct"] for chip in chips) / len(chips) / 100
    return ChipLoad(duty, max(chip["memory_usage"] for chip in chips), chips[0]["total_memory"])
