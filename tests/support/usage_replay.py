"""Replays tasks of known memory use against `memory = "auto"`, with the core's estimator and retry rules."""

from collections import deque
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

from sitepilot_engine.core.state.records import Attempt, ComparisonGroup, FailureDomain, TaskGroup
from sitepilot_engine.core.state.site import Connection, SiteModel
from sitepilot_engine.core.state.task_table import TaskTable
from sitepilot_engine.core.tasks.auto_limits import admit_new_task, create_estimators, learn_from_result
from sitepilot_engine.core.tasks.job_sizing import get_task_limit
from sitepilot_engine.core.tasks.retry_policy import get_final_reason
from sitepilot_engine.model.plan import Group, Policy, ResourceRequirements, Site

MIN_SAMPLED_SECONDS = 1  # the worker measures no peak in a shorter attempt


class RecordedTask(NamedTuple):
    group: str
    peak_bytes: int
    duration: float


class ReplayResult(NamedTuple):
    reserved_ratio: float  # memory-time reserved, over memory-time used by the successful attempts
    killed_fraction: float  # of the tasks
    limit_count: int  # distinct requests, summed over the groups


def replay_tasks(recorded_tasks, slot_count, default_bytes):
    """Run `recorded_tasks` in order, `slot_count` at a time, on a site that gives `default_bytes` unless asked.

    This is the worst case for the estimator: it learns nothing from a running attempt, and a task that exceeds its
    limit is killed only at its very end.
    """
    groups = {name: _create_group(name, len(recorded_tasks)) for name in {each.group for each in recorded_tasks}}
    ready_indexes, running, attempt_ids = deque(range(len(recorded_tasks))), [], count()
    now, reserved_byte_seconds, killed_indexes, limits = 0, 0, set(), set()
    while ready_indexes or running:
        while ready_indexes and len(running) < slot_count:
            recorded = recorded_tasks[index := ready_indexes[0]]
            group = groups[recorded.group]
            task = group.get_task(index)
            if not task.failures and not admit_new_task(task, "site", now):
                break
            group.active_tasks[ready_indexes.popleft()] = task
            attempt = Attempt(next(attempt_ids), task, "site", 1, 1, now, started_at=now)
            attempt.memory_limit = get_task_limit(task, "site", "memory")
            heappush(running, (now + recorded.duration, attempt.id, attempt))
        if ready_indexes and len(running) < slot_count and running[0][0] > now + 1:
            now += 1  # the slow start may end before any attempt does
            continue
        now, _, attempt = heappop(running)
        task, limit = attempt.task, attempt.memory_limit or default_bytes
        recorded = recorded_tasks[task.index]
        reserved_byte_seconds += limit * recorded.duration
        limits.add((recorded.group, limit))
        attempt.ended_at, attempt.outcome = now, "done" if recorded.peak_bytes <= limit else "memory"
        attempt.max_rss_bytes = min(limit, recorded.peak_bytes) if recorded.duration >= MIN_SAMPLED_SECONDS else None
        learn_from_result(attempt)
        if attempt.outcome == "done":
            del task.group.active_tasks[task.index]
        else:
            task.failures.append(attempt)
            assert not get_final_reason(task), recorded
            killed_indexes.add(task.index)
            ready_indexes.appendleft(task.index)
    used_byte_seconds = sum(each.peak_bytes * each.duration for each in recorded_tasks)
    return ReplayResult(
        reserved_byte_seconds / used_byte_seconds, len(killed_indexes) / len(recorded_tasks), len(limits)
    )


def _create_group(name, task_count):
    requirements = {"site": ResourceRequirements(is_memory_auto=True)}
    config = Group(name=name, command="", policy=Policy(), requirements=requirements)
    table = TaskTable(name, bytearray(task_count))
    group = TaskGroup(config, config.policy, table, ComparisonGroup(name, has_similar_durations=True), str)
    site = SiteModel(Site(name="site"), FailureDomain("site", "site", "site"), Connection(0), 1, 1, 1)
    create_estimators(group, {"site": site})
    return group
