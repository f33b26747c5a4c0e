"""Matches a filter with what a task's row shows: its id, state and parameters, and its latest attempt."""

import operator
import re
import time
from collections.abc import Callable, Iterator
from functools import partial

from sitepilot_engine.catalog.parameters.parameter_space import ParameterSpace
from sitepilot_engine.formatting import get_last_line
from sitepilot_engine.model.row_filter import FilterTerm, parse_filter
from sitepilot_engine.model.selection import TaskMask
from sitepilot_engine.model.states import TASK_STATES
from sitepilot_engine.store.reader import LIVE_CONDITION, TaskKey
from sitepilot_engine.store.task_filter import (
    LATEST_ATTEMPT_CONDITION,
    build_state_mask,
    build_task_mask,
    combine_masks,
)
from sitepilot_engine.store.task_reader import TaskReader

type TextPredicate = Callable[[str], bool]

_INVERSION_TABLE = bytes([1, 0]).ljust(256, b"\0")
_LIKE = r"LIKE :pattern ESCAPE '\'"
_COLUMN_CONDITIONS = {
    "site": f"site {_LIKE}",
    "node": f"node {_LIKE}",
    "job": f"job_id IN (SELECT id FROM jobs WHERE scheduler_id {_LIKE})",
}
_ERROR_CONDITION = f"outcome != 'done' AND (reason {_LIKE} OR stderr {_LIKE} AND get_last_line(stderr) {_LIKE})"
_ANY_COLUMN_CONDITION = " OR ".join([*_COLUMN_CONDITIONS.values(), _ERROR_CONDITION])


def build_text_mask(reader: TaskReader, text: str) -> TaskMask:
    """Return the mask of the tasks that match every term of `text`."""
    reader.database.create_function("get_last_line", 1, get_last_line)
    mask = build_state_mask(reader, TASK_STATES)
    for term in parse_filter(text):
        term_mask = combine_masks(operator.or_, build_task_mask(reader, ()), *_iter_term_masks(reader, term))
        if term.is_inverted:
            term_mask = {group: flags.translate(_INVERSION_TABLE) for group, flags in term_mask.items()}
        combine_masks(operator.and_, mask, term_mask)
    return mask


def _iter_term_masks(reader: TaskReader, term: FilterTerm) -> Iterator[TaskMask]:
    """Yield the tasks that match `term` in each column or parameter that it applies to."""
    catalog = reader.catalog
    parameters = [(group, name) for group in catalog.plan.groups for name in catalog.get_task_index(group).space.names]
    named_parameters = [(group, name) for group, name in parameters if name.lower() == term.name]
    for group, name in named_parameters:
        yield _match_parameter(reader, group, name, term.matches_value)
    if term.name in _COLUMN_CONDITIONS:
        for value in term.values:
            yield _match_latest_attempts(reader, _COLUMN_CONDITIONS[term.name], _escape_wildcards(value))
    elif term.name == "state":
        yield from _match_states(reader, term.matches_value)
    elif term.name == "group":
        yield {name: _select_group(reader, name) for name in catalog.plan.groups if term.matches_value(name)}
    elif term.name == "task":
        yield {name: _match_ids(reader, name, term.matches_value) for name in catalog.plan.groups}
    elif not named_parameters:
        yield from _match_states(reader, term.matches_text)
        for group, name in parameters:
            yield _match_parameter(reader, group, name, term.matches_text, prefix=f"{name}=")
        for substring in term.substrings:
            yield _match_latest_attempts(reader, _ANY_COLUMN_CONDITION, f"%{_escape_wildcards(substring)}%")
            yield {name: _search_ids(reader, name, substring.casefold()) for name in catalog.plan.groups}


def _escape_wildcards(text: str) -> str:
    return re.sub(r"[\\%_]", r"\\\g<0>", text)


def _match_latest_attempts(reader: TaskReader, condition: str, pattern: str) -> TaskMask:
    query = f"SELECT task_group, task_number FROM attempts WHERE ({condition}) AND {LATEST_ATTEMPT_CONDITION}"
    return build_task_mask(reader, reader.database.execute(query, {"pattern": pattern}))


def _match_states(reader: TaskReader, matches: TextPredicate) -> Iterator[TaskMask]:
    yield build_state_mask(reader, list(filter(matches, TASK_STATES)))
    if matches("overdue"):
        yield build_task_mask(reader, _iter_overdue_tasks(reader))


def _iter_overdue_tasks(reader: TaskReader) -> Iterator[TaskKey]:
    groups, now = status.groups if (status := reader.read_status()) else {}, time.time()
    query = f"SELECT task_group, task_number, started_at FROM attempts WHERE {LIVE_CONDITION} AND started_at"
    for group, task_number, started_at in reader.database.execute(query):
        if group in groups and groups[group].is_overdue(now - started_at):
            yield group, task_number


def _match_parameter(reader: TaskReader, group: str, name: str, matches: TextPredicate, prefix: str = "") -> TaskMask:
    """Test each distinct entry of the parameter `name`, after `prefix`, instead of each task."""

    def iter_flags(space: ParameterSpace) -> Iterator[bool]:
        iter_texts = partial(space.get_axis(name).iter_texts, name)
        return space.broadcast_axis(name, lambda: (matches(prefix + text) for text in iter_texts()))

    return {group: bytearray(reader.catalog.get_task_index(group).iter_by_number(iter_flags, False))}


def _select_group(reader: TaskReader, group: str) -> bytearray:
    return bytearray(b"\1") * reader.catalog.count_tasks(group)


def _match_ids(reader: TaskReader, group: str, matches: TextPredicate) -> bytearray:
    numbers = range(1, reader.catalog.count_tasks(group) + 1)
    return bytearray(map(matches, map(partial(reader.catalog.get_task_index(group).format_task_id, group), numbers)))


def _search_ids(reader: TaskReader, group: str, substring: str) -> bytearray:
    """Format each id of `group` only if the match depends on the task's number."""
    if substring in group.casefold():
        return _select_group(reader, group)
    prefix, task_index = f"{group.casefold()}.", reader.catalog.get_task_index(group)
    if not prefix.endswith(substring.rstrip("0123456789")):
        return bytearray()
    flags = bytearray([substring in f"{prefix}{number}" for number in range(1, task_index.task_count + 1)])
    if task_index.parameterless_number:  # its id is `group`
        flags[task_index.parameterless_number - 1] = 0
    return flags
