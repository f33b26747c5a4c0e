"""Replay recorded tasks with memory = "auto": python -m benchmarks.auto_memory TRACE_DIRECTORY

Each CSV file in the directory has the columns `category`, `memory` (MiB) and `wall_time` (seconds).
"""

import argparse
import csv
from pathlib import Path

from benchmarks.measurement import print_result_row
from tests.support.usage_replay import RecordedTask, replay_tasks

SLOT_COUNTS = (10, 100, 1000)


def read_trace(path):
    with path.open(newline="") as file:
        rows = csv.DictReader(file)
        return [RecordedTask(row["category"], int(row["memory"]) << 20, float(row["wall_time"])) for row in rows]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.auto_memory")
    parser.add_argument("trace_directory", type=Path)
    parser.add_argument("--default-memory", type=int, default=2048, help="MiB that a job gets if it requests none")
    arguments = parser.parse_args()
    for path in sorted(arguments.trace_directory.glob("*.csv")):
        tasks = read_trace(path)
        for slot_count in SLOT_COUNTS:
            result = replay_tasks(tasks, slot_count, arguments.default_memory << 20)
            label, detail = f"{path.stem}, {slot_count} slots", f"{len(tasks):,} tasks, {result.limit_count} sizes"
            print_result_row(f"{label}: reserved / used", result.reserved_ratio, maximum=1.5, detail=detail)
            print_result_row(f"{label}: killed", 100 * result.killed_fraction, "%", maximum=2)


if __name__ == "__main__":
    main()
