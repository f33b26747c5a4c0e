"""Holds back the tasks whose inputs cannot be read, and runs the producers of lost files again."""

from sitepilot_engine.core.events import AssignmentDeferred
from sitepilot_engine.core.jobs.attempt_results import end_attempt, withdraw_attempt
from sitepilot_engine.core.state.records import Attempt, TaskGroup
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.task_table import BLOCKED, DONE, READY, RETRY_PENDING
from sitepilot_engine.core.tasks.retry_policy import reset_task, update_task_state
from sitepilot_engine.model.reasons import Message, Reason, make_reason


def handle_assignment_deferred(state: CoreState, attempt: Attempt, event: AssignmentDeferred) -> None:
    """Free the slot of `attempt`, which was never sent to its job, and make its task wait for InputsAvailable."""
    task, table = attempt.task, attempt.task.group.table
    producers = [(state.groups[name], number - 1) for name, number in event.lost_producers]
    producers = [(group, index) for group, index in producers if group.table.states[index] == DONE]
    for group, index in producers:
        if group.policy.is_at_most_once:
            reason = make_reason("recomputation_refused", reason=event.reason, task=group.format_task_id(index + 1))
            end_attempt(state, attempt, "input", reason)
            return
    withdraw_attempt(state, attempt)
    for group, index in producers:
        _recompute_task(state, group, index, make_reason("replica_lost", consumer=task.name))
    if producers:
        first_id = producers[0][0].format_task_id(producers[0][1] + 1)
        target = first_id if len(producers) == 1 else make_reason("task_count", count=len(producers))
        state.log(make_reason("recomputing", consumer=task.name, reason=event.reason, target=target), task=first_id)
    elif not state.held_tasks:
        state.log(make_reason("task_waits", task=task.name, reason=event.reason), task=task.name)
    if table.states[task.index] in (READY, RETRY_PENDING):
        table.set_state(task.index, BLOCKED)
        state.held_tasks.setdefault(event.reason, []).append((task.group, task.index))


def release_held_tasks(state: CoreState, reason: str) -> None:
    for group, index in state.held_tasks.pop(reason, ()):
        if group.table.states[index] == BLOCKED:
            update_task_state(state, group.get_task(index))


def describe_held_tasks(state: CoreState) -> Message:
    if not state.held_tasks:
        return ""
    reason, [(group, index), *_] = next((reason, tasks[:1]) for reason, tasks in state.held_tasks.items())
    return make_reason("task_waits", task=group.format_task_id(index + 1), reason=reason)


def _recompute_task(state: CoreState, group: TaskGroup, index: int, reason: Reason) -> None:
    """Run a done task again for its files alone, so the dependents that have read them keep their results."""
    stale_lists = [dependency.table.stale_indexes for dependency in group.table.dependents]
    lengths = list(map(len, stale_lists))
    reset_task(state, group, index, reason)
    for stale_indexes, length in zip(stale_lists, lengths, strict=True):
        del stale_indexes[length:]
