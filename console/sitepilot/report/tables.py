"""Selects the tasks and groups that the HTML report lists. Their number is independent of the run's size."""

from collections.abc import Sequence
from typing import NamedTuple

from sitepilot_engine.api.run_handle import RunHandle
from sitepilot_engine.model.history import GroupHistory, RunHistory
from sitepilot_engine.model.status import GroupStatus, Status
from sitepilot_engine.model.usage import GroupUsage
from sitepilot_engine.model.views import FailureView, TaskQuery, TaskView

MAX_CAUSE_COUNT, MAX_GROUP_COUNT, MAX_FAILED_TASK_COUNT, MAX_SLOWEST_TASK_COUNT = 20, 30, 400, 100


class GroupRow(NamedTuple):
    name: str
    status: GroupStatus
    times: GroupHistory | None  # None if no attempt has started
    usage: GroupUsage


def select_groups(run: RunHandle, status: Status, history: RunHistory) -> list[GroupRow]:
    """Return the groups in stage order. Beyond MAX_GROUP_COUNT, prefer those with failures, then the most time."""

    def get_priority(name: str) -> tuple[int, float]:
        times = history.groups.get(name)
        return status.groups[name].tasks.get("failed", 0), times.total_seconds if times else 0

    selected_names = set(sorted(status.groups, key=get_priority, reverse=True)[:MAX_GROUP_COUNT])
    names = [name for name in status.groups if name in selected_names]
    return [
        GroupRow(usage.group, status.groups[usage.group], history.groups.get(usage.group), usage)
        for usage in (run.list_group_usage(names) if names else ())
    ]


def select_failed_tasks(run: RunHandle, failures: Sequence[FailureView]) -> list[TaskView]:
    """Return the first failed tasks, preceded by the causes' examples, so that a frequent cause hides no other."""
    examples = (run.get_task(failure.example_task_id) for failure in failures[:MAX_CAUSE_COUNT])
    first_tasks = run.list_tasks(TaskQuery(states=("failed",)), 0, MAX_FAILED_TASK_COUNT).rows
    tasks = {task.id: task for task in (*examples, *first_tasks) if task.state == "failed"}
    return list(tasks.values())[:MAX_FAILED_TASK_COUNT]


def select_slowest_tasks(run: RunHandle) -> list[TaskView]:
    query = TaskQuery(states=("done",), sort_order="duration", is_reversed=True)
    return run.list_tasks(query, 0, MAX_SLOWEST_TASK_COUNT).rows
