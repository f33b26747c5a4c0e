"""Evaluates a TaskSelection to a mask of tasks."""

from collections.abc import Container, Iterator
from functools import partial
from itertools import compress, count, islice
from operator import not_

from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.catalog.groups import format_unknown_name_error
from sitepilot_engine.catalog.parameters.parameter_space import ParameterSpace
from sitepilot_engine.errors import NotFoundError
from sitepilot_engine.model.selection import TaskMask, TaskSelection


def validate_selection(catalog: Catalog, selection: TaskSelection) -> None:
    """Raise NotFoundError if `selection` names an unknown group or parameter, or matches no task."""
    for group in selection.groups:
        if group not in catalog.plan.groups:
            raise NotFoundError(f"--only: {format_unknown_name_error('group', group, catalog.plan.groups)}")
    if not selection.parameters:
        return
    groups = selection.groups or catalog.plan.groups
    names = dict.fromkeys(name for group in groups for name in catalog.get_task_index(group).space.names)
    if not names:
        raise NotFoundError(f"--where: the tasks of {', '.join(groups)} have no parameters.")
    for name, _ in selection.parameters:
        if name not in names:
            raise NotFoundError(f"--where: {format_unknown_name_error('parameter', name, names)}")
    if not any(1 in flags for flags in match_tasks(catalog, selection).values()):
        conditions = ", ".join(f'{name} = "{value}"' for name, value in selection.parameters)
        raise NotFoundError(f"--where: no task has {conditions}. Values are compared as text.")


def match_tasks(catalog: Catalog, selection: TaskSelection) -> TaskMask:
    """Return the current tasks that match the groups and parameters of `selection`."""
    values_by_name: dict[str, set[str]] = {}
    for name, value in selection.parameters:
        values_by_name.setdefault(name, set()).add(value)
    mask = {}
    for group in catalog.plan.groups:
        task_index = catalog.get_task_index(group)
        flags = mask[group] = bytearray(task_index.task_count)
        if group in (selection.groups or [group]) and values_by_name.keys() <= set(task_index.space.names):
            flags[:] = task_index.active_mask or b"\1" * len(flags)
            for name, values in values_by_name.items():
                flags[:] = map(
                    min, flags, task_index.iter_by_number(partial(_match_values, name, values), False), strict=True
                )
    return mask


def select_tasks_to_run(catalog: Catalog, selection: TaskSelection) -> TaskMask | None:
    """Return the tasks of `selection` and their transitive predecessors, or None if it selects every task."""
    if not selection.is_subset:
        return None
    mask = match_tasks(catalog, selection)
    if selection.limit is not None:
        _apply_limit(catalog, mask, selection.limit, can_exceed_limit=bool(selection.groups))
    awaited_groups: set[str] = set()  # a selected group is expanded only after these
    for group in reversed(catalog.plan.groups):
        for predecessor in catalog.plan.groups[group].after:
            keys, predecessor_keys = catalog.get_dependency_keys(group, predecessor)
            needed_keys = set(compress(keys, mask[group]))
            mask[predecessor][:] = map(
                max, mask[predecessor], map(needed_keys.__contains__, predecessor_keys), strict=True
            )
        if (config := catalog.plan.groups[group]).sweep_sources and (1 in mask[group] or group in awaited_groups):
            awaited_groups.update(config.after)
            for source in config.sweep_sources:
                mask[source][:] = catalog.get_task_index(source).active_mask or b"\1" * len(mask[source])
    return mask


def _match_values(name: str, values: Container[str], space: ParameterSpace) -> Iterator[bool]:
    return map(values.__contains__, space.iter_texts(name))


def _apply_limit(catalog: Catalog, mask: TaskMask, limit: int, *, can_exceed_limit: bool) -> None:
    """Keep the first `limit` tasks of each group in `mask`.

    Unless `can_exceed_limit`, omit a task that waits for an omitted one: a final merge would select the whole run.
    """
    omitted: TaskMask = {}
    for group, matched in mask.items():
        eligible = bytearray(matched)
        for predecessor in () if can_exceed_limit else catalog.plan.groups[group].after:
            keys, predecessor_keys = catalog.get_dependency_keys(group, predecessor)
            omitted_keys = set(compress(predecessor_keys, omitted[predecessor]))
            eligible[:] = map(min, eligible, map(not_, map(omitted_keys.__contains__, keys)), strict=True)
        mask[group], omitted[group] = bytearray(len(matched)), matched
        for index in islice(compress(count(), eligible), limit):
            mask[group][index], omitted[group][index] = 1, 0
