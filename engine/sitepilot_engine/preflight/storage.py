"""Compares the bytes and inodes that a run is estimated to keep on a site with those that are free."""

import glob
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.formatting import format_size
from sitepilot_engine.model.plan import Input
from sitepilot_engine.preflight.results import CheckStep

_SAMPLED_TASK_COUNT = 100  # of each group
_BLOCK_BYTES = 4096
_LOG_COUNT = 2  # they stay on the site if the task has no outputs and prints something


class StorageAmount(NamedTuple):
    byte_count: float
    inode_count: float


def estimate_storage(catalog: Catalog, site_name: str) -> StorageAmount:
    """Return the total of the local inputs, claims and logs if the site ran every task. Outputs are unknown."""
    byte_count = inode_count = 0.0
    counted_inputs: set[Input] = set()
    for name, group in catalog.plan.groups.items():
        if site_name not in group.requirements or not (task_count := catalog.count_tasks(name)):
            continue
        attempt_file_count = task_count * (1 if group.outputs else 1 + _LOG_COUNT)
        byte_count, inode_count = byte_count + attempt_file_count * _BLOCK_BYTES, inode_count + attempt_file_count
        numbers = range(1, task_count + 1, -(-task_count // _SAMPLED_TASK_COUNT))
        use_counts = Counter(each for number in numbers for each in catalog.get_inputs(name, number) if not each.group)
        for task_input in use_counts.keys() - counted_inputs:
            # An input of only one sampled task stands for those of the tasks that were not sampled.
            weight = task_count / len(numbers) if use_counts[task_input] == 1 else 1
            for size in _iter_file_sizes(task_input):
                byte_count, inode_count = byte_count + weight * size, inode_count + weight
        counted_inputs.update(use_counts)
    return StorageAmount(byte_count, inode_count)


def _iter_file_sizes(task_input: Input) -> Iterator[int]:
    path, base_directory = os.path.expanduser(task_input.path), task_input.base_directory
    for match in glob.iglob(path, root_dir=base_directory, recursive=True) if task_input.is_glob else [path]:
        top_path = os.path.join(base_directory, match)
        paths = [f"{directory}/{name}" for directory, _, names in os.walk(top_path) for name in names]
        for file_path in paths or [top_path]:
            with suppress(OSError):  # a predecessor will write it
                yield os.path.getsize(file_path)


def check_storage(needed: StorageAmount, free_bytes: int | None, free_inodes: int | None) -> CheckStep:
    """A free amount is None if the file system does not report it."""
    size = format_size(int(needed.byte_count))
    message = f"the run needs about {size} and {needed.inode_count:,.0f} inodes, plus its outputs"
    if free_inodes is not None:
        message += f"; {free_inodes:,} inodes are free"
    limits = ((needed.byte_count, free_bytes, "bytes"), (needed.inode_count, free_inodes, "inodes"))
    if units := [unit for amount, free_amount, unit in limits if free_amount is not None and amount > free_amount]:
        fix_hint = f"Too few {' and '.join(units)} are free. `sitepilot delete` old runs, or set another `workdir`."
        return CheckStep("storage", "warning", message, fix_hint)
    return CheckStep("storage", "ok", message)
