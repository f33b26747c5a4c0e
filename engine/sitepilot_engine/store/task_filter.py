"""Selects and sorts the tasks of a TaskQuery.

A set of tasks is a mask with one byte per task, so an operation on a million tasks is one `bytes` operation.
"""

import operator
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import compress, islice

from sitepilot_engine.model.selection import TaskMask
from sitepilot_engine.model.states import TASK_STATES, TaskState
from sitepilot_engine.model.usage import MIN_CPU_MEASUREMENT_SECONDS
from sitepilot_engine.model.views import TaskQuery
from sitepilot_engine.store.reader import NOT_DONE_CONDITION, TaskKey
from sitepilot_engine.store.task_reader import TaskReader

_STATE_ORDER: tuple[TaskState, ...] = ("failed", "running", "queued", "waiting", "skipped", "cancelled", "done")
_CHUNK_SIZE = 4096  # tasks that an offset skips with one `count`
_START_TIME = "coalesce(started_at, assigned_at)"
_MEASURED_SECONDS = "(coalesce(sampled_at, ended_at) - started_at)"
_SORT_KEYS = {  # ascending, over each task's latest attempt
    "age": (f"-{_START_TIME}", "-id"),
    "duration": (f"coalesce(ended_at, :now) - {_START_TIME}", "id"),
    "running_first": ("started_at IS NULL", _START_TIME, "id"),
    "cores": (
        f"iif({_MEASURED_SECONDS} >= {MIN_CPU_MEASUREMENT_SECONDS}, cpu_seconds / {_MEASURED_SECONDS}, NULL)",
        "id",
    ),
    "memory": ("max_rss_bytes", "id"),
}
LATEST_ATTEMPT_CONDITION = """NOT EXISTS (
    SELECT 1 FROM attempts later
    WHERE later.task_group = attempts.task_group AND later.task_number = attempts.task_number AND later.id > attempts.id
)"""


def build_task_mask(reader: TaskReader, keys: Iterable[TaskKey]) -> TaskMask:
    """Return the mask of `keys`, ignoring any key that is not in the catalog."""
    mask = {group: bytearray(reader.catalog.count_tasks(group)) for group in reader.catalog.plan.groups}
    for group, task_number in keys:
        if task_number <= len(mask.get(group, b"")):
            mask[group][task_number - 1] = 1
    return mask


def build_state_mask(reader: TaskReader, states: Collection[TaskState]) -> TaskMask:
    translation_table = bytes(state in states for state in TASK_STATES).ljust(256, b"\0")
    return {group: reader.get_task_states(group).translate(translation_table) for group in reader.catalog.plan.groups}


def combine_masks(combine_bits: Callable[[int, int], int], mask: TaskMask, *other_masks: TaskMask) -> TaskMask:
    """Combine each group of `other_masks` into `mask`, and return `mask`."""
    for other_mask in other_masks:
        for group in other_mask.keys() & mask.keys():
            bits = combine_bits(int.from_bytes(mask[group], "little"), int.from_bytes(other_mask[group], "little"))
            mask[group][:] = bits.to_bytes(len(mask[group]), "little")
    return mask


def select_tasks(
    reader: TaskReader, query: TaskQuery, filters: list[TaskMask], offset: int
) -> tuple[Iterator[TaskKey], int]:
    """Return the sorted tasks that are in `query.states` and in all `filters`, from `offset`, and their total count."""
    states = query.states or TASK_STATES
    state_sets = [(state,) for state in _STATE_ORDER if state in states] if query.sort_order == "state" else [states]
    masks = [combine_masks(operator.and_, build_state_mask(reader, each), *filters) for each in state_sets]
    segments = [segment for mask in masks for segment in mask.items()]
    total_count = sum(flags.count(1) for _, flags in segments)
    if query.sort_order not in ("id", "state"):
        return islice(_iter_by_latest_attempt(reader, query, masks[0], total_count), offset, None), total_count
    return _iter_by_number(segments, offset, is_reversed=query.is_reversed), total_count


def _iter_by_number(segments: list[tuple[str, bytearray]], offset: int, *, is_reversed: bool) -> Iterator[TaskKey]:
    step = -1 if is_reversed else 1
    for group, flags in segments[::step]:
        for start in range(0, len(flags), _CHUNK_SIZE)[::step]:
            chunk = flags[start : start + _CHUNK_SIZE]
            if (selected_count := chunk.count(1)) <= offset:
                offset -= selected_count
                continue
            task_numbers = list(compress(range(start + 1, start + _CHUNK_SIZE + 1), chunk))
            yield from ((group, task_number) for task_number in task_numbers[::step][offset:])
            offset = 0


def _iter_by_latest_attempt(
    reader: TaskReader, query: TaskQuery, mask: TaskMask, remaining_count: int
) -> Iterator[TaskKey]:
    """Yield the tasks of `mask` in the order of their latest attempt, then those with none. Modifies `mask`."""
    if not remaining_count:
        return
    is_indexed = query.states and "done" not in query.states
    source = f"attempts INDEXED BY attempts_not_done WHERE {NOT_DONE_CONDITION} AND" if is_indexed else "attempts WHERE"
    if query.sort_order == "site" or (query.sort_order == "age" and not is_indexed):
        order = "id ASC" if query.is_reversed else "id DESC"  # approximates the age, and needs no sort
    else:
        order = ", ".join(f"{key} {'DESC' if query.is_reversed else 'ASC'}" for key in _SORT_KEYS[query.sort_order])
    statement = f"""
        SELECT task_group, task_number FROM {source} :site IN ('', site) AND {LATEST_ATTEMPT_CONDITION} ORDER BY {order}
    """
    for site in sorted(reader.catalog.plan.sites, reverse=query.is_reversed) if query.sort_order == "site" else [""]:
        for group, task_number in reader.database.execute(statement, {"site": site, "now": time.time()}):
            if not remaining_count:
                return
            if task_number <= len(mask.get(group, b"")) and mask[group][task_number - 1]:
                mask[group][task_number - 1] = 0
                remaining_count -= 1
                yield group, task_number
    yield from _iter_by_number(list(mask.items()), 0, is_reversed=False)
