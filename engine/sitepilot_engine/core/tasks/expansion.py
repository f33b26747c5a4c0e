"""Decides when a group with a `from_group` sweep is expanded, and applies the result to its tasks."""

from collections.abc import Mapping
from typing import NamedTuple

from sitepilot_engine.core.state.records import TaskGroup
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.task_table import CANCELLED, DONE, UNSELECTED, UNSUCCESSFUL, Expansion
from sitepilot_engine.core.tasks.retry_policy import update_task_state
from sitepilot_engine.model.reasons import make_reason


class ExpansionResult(NamedTuple):
    expansion: Expansion
    error: str = ""  # empty if the cause of a failure is another task's state


def decide_expansion(
    state: CoreState, group: TaskGroup, results: Mapping[str, ExpansionResult], *, is_expanded: bool
) -> Expansion:
    """Return "current" if `group` can be expanded now. `results` are those of earlier groups, not applied yet.

    A predecessor may have the same sweep, so it is expanded first: otherwise no task would wait for it.
    """
    sources = [state.groups[name].table for name in group.config.sweep_sources]
    predecessor_expansions = {
        results[name].expansion if name in results else state.groups[name].table.expansion
        for name in group.config.after
    }
    if "pending" in predecessor_expansions or any(
        source.unfinished_count or source.counts[UNSELECTED] or source.stale_indexes or source.expansion == "pending"
        for source in sources
    ):
        return "pending"
    has_failed_source = any(
        any(source.counts[each] for each in UNSUCCESSFUL) and not (group.config.allow_failed and source.counts[DONE])
        for source in sources
    )
    is_cancelled = not is_expanded and group.table.counts[CANCELLED]
    return "failed" if has_failed_source or is_cancelled or "failed" in predecessor_expansions else "current"


def apply_expansion(state: CoreState, group: TaskGroup, result: ExpansionResult) -> None:
    """Release or skip the waiting tasks. After an error, a done task is skipped too, and keeps its result."""
    table = group.table
    error = make_reason("expansion_failed", group=group.name, error=result.error) if result.error else ""
    table.set_expansion(result.expansion, error)
    if error:
        state.log(error, kind="alert")
        for index in table.find_indexes(DONE):
            table.unverified_indexes.add(index)
            table.enqueue_task(index)
    for task in list(group.active_tasks.values()):
        update_task_state(state, task)  # which restores the sites that a retry avoids
