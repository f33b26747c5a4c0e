"""Task durations and node faults that were recorded on real clusters."""

import csv
from pathlib import Path
from typing import Literal, Self

import msgspec
from msgspec import Struct

_SECONDS_PER_DAY = 86_400


class _NodeEvent(Struct):
    node_id: str
    event_time: float  # days
    event_type: Literal["fault_start", "fault_end"]


class Traces(Struct, frozen=True):
    durations: tuple[list[float], ...] = ()  # seconds, for each workload in its recorded order
    node_faults: tuple[list[tuple[float, float]], ...] = ()  # the start and end times in seconds, for each node

    @classmethod
    def read_directory(cls, directory: Path) -> Self:
        """Read the `wall_time` column of each CSV file under `directory`, and the node events of each JSON file."""
        durations = tuple(map(_read_durations, sorted(directory.rglob("*.csv"))))
        node_faults = tuple(faults for path in sorted(directory.rglob("*.json")) for faults in _read_node_faults(path))
        return cls(durations, node_faults)


def _read_durations(path: Path) -> list[float]:
    with path.open(newline="") as file:
        return [seconds for row in csv.DictReader(file) if (seconds := float(row["wall_time"])) > 0]


def _read_node_faults(path: Path) -> list[list[tuple[float, float]]]:
    start_times: dict[str, float] = {}
    faults: dict[str, list[tuple[float, float]]] = {}
    for event in msgspec.json.decode(path.read_bytes(), type=list[_NodeEvent]):
        seconds = event.event_time * _SECONDS_PER_DAY
        if event.event_type == "fault_start":
            start_times.setdefault(event.node_id, seconds)
        elif event.node_id in start_times:
            faults.setdefault(event.node_id, []).append((start_times.pop(event.node_id), seconds))
    return list(faults.values())
