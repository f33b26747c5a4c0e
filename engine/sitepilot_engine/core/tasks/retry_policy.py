"""Derives a task's state from its failures and their current blame."""

from collections.abc import Iterator

from sitepilot_engine.core import thresholds
from sitepilot_engine.core.state.records import AMBIGUOUS_OUTCOMES, Attempt, Task, TaskGroup
from sitepilot_engine.core.state.run import CoreState, TaskReset
from sitepilot_engine.core.state.task_table import CANCELLED, DONE, FAILED, QUEUED, RUNNING
from sitepilot_engine.core.tasks.attempt_control import revoke_all_assignments, revoke_assignment, stop_attempt
from sitepilot_engine.core.tasks.auto_limits import can_raise_auto_limit, is_auto_limit, list_estimated_limits
from sitepilot_engine.core.tasks.failure_similarity import has_same_signature
from sitepilot_engine.model.plan import Resource
from sitepilot_engine.model.reasons import Message, Reason, make_reason
from sitepilot_engine.model.states import REMOVED

_SITE_INDEPENDENT_OUTCOMES = frozenset({"killed", "shared_limit_exceeded", "walltime", "memory"})


def update_task_state(state: CoreState, task: Task) -> None:
    """Queue `task` for another attempt, or fail it. A failed task is queued again if its blame has changed."""
    group = task.group
    if task.is_closed or group.table.states[task.index] in (DONE, CANCELLED, REMOVED):
        return
    if group.active_tasks.setdefault(task.index, task) is not task:
        return  # it has been reset, and a new Task has replaced it
    final_reason = get_final_reason(task)
    if task.attempt:
        if final_reason:
            revoke_assignment(state, task.attempt)
    elif final_reason:
        _fail_task(state, task, final_reason)
    else:
        state.blocking_tasks.pop(task, None)
        if target_site := group.target_sites.get(task.index):
            avoided_sites = frozenset(group.config.requirements.keys() - {target_site})
        else:
            avoided_sites = get_avoided_sites(task)
        group.table.enqueue_task(task.index, avoided_sites)
        if not task.failures and not avoided_sites:
            del group.active_tasks[task.index]


def get_avoided_sites(task: Task) -> frozenset[str]:
    """Return the sites on which `task` has failed in a way that another site might avoid."""
    return frozenset(
        failure.site
        for failure in task.failures
        if failure.blame != "node" and failure.outcome not in _SITE_INDEPENDENT_OUTCOMES
        if not (failure.incident and failure.incident.is_confirmed)  # the site is frozen, or has recovered
    )


def get_final_reason(task: Task) -> Reason | None:
    """Return why `task` gets no further attempt, or None if it does."""
    if not task.failures:
        return None
    policy, last = task.group.policy, task.failures[-1]
    started = [each for each in task.failures if each.started_at is not None and each.stop_reason != "requeue"]
    if (
        is_rejected_limit_step(last)
        and task.count_failures("refused") >= len(task.group.config.requirements)
        and not list_estimated_limits(last)
    ):
        return make_reason("next_step_rejected")
    if last.outcome == "input":
        return make_reason("input_still_missing")
    if started and policy.is_at_most_once:
        return make_reason("retries_off")
    if has_no_retry_code(last):
        return make_reason("no_retry_code", exit_code=last.exit_code)
    if last.outcome in ("walltime", "memory") and last.is_counted and not _can_raise_limit(last, last.outcome):
        return make_reason("no_higher_limit", resource=last.outcome)
    if len(get_charged_failures(task)) > policy.retries:
        return make_reason("retry_limit_reached", count=policy.retries + 1)
    if task.count_failures("evicted") > thresholds.MAX_EVICTIONS:
        return make_reason("eviction_limit_reached", count=thresholds.MAX_EVICTIONS + 1)
    if sum(failure.is_counted for failure in started) > policy.retries + thresholds.MAX_EXTRA_STARTS:
        return make_reason("start_limit_reached", count=len(started))
    return None


def is_rejected_limit_step(failure: Attempt) -> bool:
    """Return whether the scheduler rejected a raised or estimated limit, which is no fault of the site."""
    task = failure.task
    return failure.outcome == "refused" and bool(
        task.count_failures("memory") or task.count_failures("walltime") or list_estimated_limits(failure)
    )


def get_charged_failures(task: Task) -> list[Attempt]:
    """Return the failures that cost a retry: the task's own, and similar ones in unconfirmed incidents."""
    failures = [each for each in task.failures if each.outcome in AMBIGUOUS_OUTCOMES and each.stop_reason != "requeue"]
    own_failures = [failure for failure in failures if failure.blame == "task"]
    return own_failures + [
        failure
        for failure in failures
        if failure.blame != "task" and failure.incident and not failure.incident.is_confirmed
        if not failure.group_domain.is_flaky and any(has_same_signature(failure, other) for other in own_failures)
    ]


def has_no_retry_code(failure: Attempt) -> bool:
    return failure.outcome == "exit" and failure.exit_code in failure.task.group.policy.no_retry_on


def close_task(state: CoreState, task: Task, final_state: int) -> None:
    """Give `task` a state that no later change of blame affects."""
    task.is_closed = True
    task.group.active_tasks.pop(task.index, None)
    state.blocking_tasks.pop(task, None)
    if task.group.table.states[task.index] != REMOVED:
        task.group.table.set_state(task.index, final_state)


def reset_task(state: CoreState, group: TaskGroup, index: int, reason: Message) -> None:
    """Discount the task's earlier attempts and queue it. A live attempt is stopped first, so that only one runs."""
    task = group.active_tasks.get(index) or group.failed_tasks.pop(index, None) or group.get_task(index)
    group.revocable_successes.pop(index, None)
    group.table.unverified_indexes.discard(index)
    state.changes.task_resets.append(TaskReset(group.name, index + 1, state.next_attempt_id))
    state.changes.rerun_reasons[group.name, index + 1] = reason
    for failure in task.failures:
        failure.is_counted = False
    if task.attempt and group.table.states[index] in (QUEUED, RUNNING):
        task.failures.clear()
        task.attempt.is_counted = False  # which also discards its checkpoint
        stop_attempt(state, task.attempt, "requeue")
        return
    task.is_closed = True
    group.active_tasks.pop(index, None)
    state.blocking_tasks = {each: None for each in state.blocking_tasks if (each.group, each.index) != (group, index)}
    group.table.enqueue_task(index)


def reset_stale_tasks(state: CoreState) -> None:
    """Reset, transitively, each task that started before a predecessor's rerun. A done task is verified after it."""
    for group, index in take_stale_tasks(state):
        table = group.table
        if table.states[index] == DONE and state.verifies_results:
            table.unverified_indexes.add(index)
            table.enqueue_task(index)
        elif index not in table.unverified_indexes:
            reset_task(state, group, index, make_reason("predecessor_reruns"))


def take_stale_tasks(state: CoreState) -> Iterator[tuple[TaskGroup, int]]:
    """Yield and remove the stale tasks, including those that become stale during the iteration."""
    while group := next(state.iter_groups(state.table_index.stale), None):
        for index in group.table.take_stale_indexes():
            yield group, index


def _can_raise_limit(kill: Attempt, resource: Resource) -> bool:
    if is_auto_limit(kill.task, kill.site, resource):
        return can_raise_auto_limit(kill, resource)
    return kill.task.count_failures(resource) < len(kill.task.get_limit_steps(kill.site, resource))


def _fail_task(state: CoreState, task: Task, reason: Reason) -> None:
    group, last = task.group, task.failures[-1]
    group.failed_tasks[task.index] = group.active_tasks.pop(task.index)
    if group.table.states[task.index] == FAILED:
        return
    group.table.set_state(task.index, FAILED)
    if reason not in last.evidence:
        last.evidence += (reason,)
        state.save_attempt(last)
    if not group.policy.keep_going:
        if not state.blocking_tasks:
            state.log(make_reason("stopping_on_failure", task=task.name), task=task.name)
            revoke_all_assignments(state)
        state.blocking_tasks[task] = None
