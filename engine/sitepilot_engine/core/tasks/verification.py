"""Applies the result of a staleness check: a task keeps its earlier result, or runs again."""

from sitepilot_engine.core.events import TasksVerified
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.task_table import DONE
from sitepilot_engine.core.tasks.retry_policy import close_task, reset_stale_tasks, reset_task
from sitepilot_engine.model.reasons import make_reason
from sitepilot_engine.model.reruns import TaskResets


def handle_tasks_verified(state: CoreState, event: TasksVerified) -> None:
    """Ignore the result for a task that was reset, or whose predecessors changed, after its request."""
    group = state.groups[event.group]
    for request_id, index, change in event.results:
        if group.table.verification_ids.get(index) != request_id:
            continue
        if change:
            reset_task(state, group, index, change)
        else:
            group.table.unverified_indexes.remove(index)
            close_task(state, group.get_task(index), DONE)


def apply_resets(state: CoreState, resets: TaskResets) -> None:
    """Reset the tasks that a plan has found stale, or that an operator has asked to repeat."""
    for (group_name, reason), numbers in resets.items():
        group = state.groups[group_name]
        group.comparison_group.fails_everywhere = False
        for number in numbers:
            reset_task(state, group, number - 1, reason)
    reset_stale_tasks(state)
    if resets:
        state.log(make_reason("tasks_reset", count=sum(map(len, resets.values()))), kind="action")
