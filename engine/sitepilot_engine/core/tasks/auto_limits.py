"""`memory = "auto"` and `walltime = "auto"`: chooses each task's limit, and learns from the attempts."""

from collections.abc import Mapping
from functools import partial
from math import inf

from sitepilot_engine.core.state.limit_estimator import LimitEstimator
from sitepilot_engine.core.state.records import Attempt, Task, TaskGroup
from sitepilot_engine.core.state.site import SiteModel
from sitepilot_engine.model.plan import Resource
from sitepilot_engine.model.request_sizes import fit_memory, fit_walltime

MAX_KILL_COUNT = 5  # of one task, if no explicit step bounds its limit
_MIN_MEASUREMENT_COUNTS = frozendict({"memory": 1, "walltime": 3})  # durations vary more, and their kills cost more
_ASSUMED_DEFAULT_MEMORY_BYTES = 1 << 30  # of a site that kills an attempt that requested none
_FIT_FUNCTIONS = frozendict({"memory": fit_memory, "walltime": fit_walltime})


def create_estimators(group: TaskGroup, sites: Mapping[str, SiteModel]) -> None:
    """Give `group` an estimator for each resource that may be "auto", which a task's parameter can also select."""
    config = group.config
    resource: Resource
    for resource in ("memory", "walltime"):
        if config.has_task_resources or any(each.is_auto(resource) for each in config.requirements.values()):
            get_site_maximum = partial(_get_site_maximum, sites, group, resource)
            min_count = min(_MIN_MEASUREMENT_COUNTS[resource], max(1, len(group.table.states)))
            estimator = LimitEstimator(_FIT_FUNCTIONS[resource], get_site_maximum, min_count)
            group.estimators.setdefault(resource, estimator)  # a reloaded group keeps its measurements


def is_auto_limit(task: Task, site_name: str, resource: Resource) -> bool:
    requirements = task.get_requirements(site_name) if task.group.estimators else None
    return bool(requirements and requirements.is_auto(resource))


def choose_auto_limit(task: Task, site_name: str, resource: Resource) -> float | None:
    """Return the limit of the next attempt of `task`. None leaves it to the site.

    The limit is the group's estimate, multiplied by 2, 4, 8... after the task's successive kills. The next explicit
    step replaces an estimate that is missing, was refused, or is no lower.
    """
    group, steps = task.group, task.get_limit_steps(site_name, resource)
    if group.policy.is_at_most_once:
        return max(steps, default=None)
    estimator = group.estimators[resource]
    estimate = estimator.get_limit(len(group.active_tasks))
    kills = [failure for failure in task.failures if failure.outcome == resource and failure.is_counted]
    exceeded_limit = max((_get_exceeded_limit(kill, resource) for kill in kills), default=0)
    if kills:
        estimate = max(estimate or 0, estimator.fit_request(exceeded_limit * 2 ** len(kills)))
    if estimate:
        limit = min(estimate, estimator.get_site_maximum(site_name))
        if limit < min((estimator.rejected_limits.get(site_name, inf), *steps)):
            return limit
    return next((step for step in steps if step > exceeded_limit), max(steps, default=None))


def admit_new_task(task: Task, site_name: str, now: float) -> bool:
    """Return False while `task` should wait for its group's first peaks, so that few tasks get a guessed request."""
    group = task.group
    if group.policy.is_at_most_once or not is_auto_limit(task, site_name, "memory"):
        return True
    return group.estimators["memory"].admit_task(len(group.active_tasks), now)


def can_raise_auto_limit(kill: Attempt, resource: Resource) -> bool:
    """Return whether another attempt would get more of `resource` than the attempt `kill` had."""
    task, limit = kill.task, kill.get_limit(resource)
    if task.count_failures(resource) >= MAX_KILL_COUNT and not task.get_limit_steps(kill.site, resource):
        return False
    next_limit = choose_auto_limit(task, kill.site, resource)
    if next_limit is None:
        return limit is not None
    # A site's default walltime is slightly longer than the attempt that it interrupted.
    return next_limit > (limit or (1.1 * kill.duration if resource == "walltime" else 0))


def list_estimated_limits(attempt: Attempt) -> list[tuple[LimitEstimator, float]]:
    """Return each limit of `attempt` that was estimated, and not configured, with its estimator."""
    task = attempt.task
    return [
        (estimator, limit)
        for resource, estimator in task.group.estimators.items()
        if is_auto_limit(task, attempt.site, resource) and (limit := attempt.get_limit(resource))
        if limit not in task.get_limit_steps(attempt.site, resource)
    ]


def learn_from_result(attempt: Attempt) -> None:
    """Update the group's estimators with the ended `attempt`, before it is added to its task's failures."""
    task = attempt.task
    if attempt.outcome == "done":
        add_measurements(task.group, attempt.max_rss_bytes, attempt.duration)
    elif attempt.outcome == "refused":
        for estimator, limit in list_estimated_limits(attempt):
            estimator.rejected_limits[attempt.site] = min(limit, estimator.rejected_limits.get(attempt.site, inf))
    for resource, estimator in task.group.estimators.items():
        if attempt.outcome == resource and not task.count_failures(resource):  # one task must not raise it repeatedly
            estimator.add_measurement(_get_exceeded_limit(attempt, resource))


def add_measurements(group: TaskGroup, max_rss_bytes: int | None, duration: float | None) -> None:
    """Add the usage of one success."""
    for resource, estimator in group.estimators.items():
        if (value := max_rss_bytes if resource == "memory" else duration) is not None:
            estimator.add_measurement(value)


def learn_from_running_attempt(attempt: Attempt, now: float) -> None:
    for resource, estimator in attempt.task.group.estimators.items():
        value = attempt.max_rss_bytes if resource == "memory" else (attempt.idle_since or now) - attempt.start_time
        estimator.add_running_measurement(value or 0)


def _get_exceeded_limit(kill: Attempt, resource: Resource) -> float:
    """Return the limit of the attempt `kill` or, if the site's default applied, an estimate of that."""
    if limit := kill.get_limit(resource):
        return limit
    return kill.duration if resource == "walltime" else max(kill.max_rss_bytes or 0, _ASSUMED_DEFAULT_MEMORY_BYTES)


def _get_site_maximum(sites: Mapping[str, SiteModel], group: TaskGroup, resource: Resource, site_name: str) -> float:
    """Return the largest request that the site is known to accept. Its own keys describe only its default queue."""
    site, queue = sites[site_name], group.config.requirements[site_name].queue
    configured = site.config.node_memory if resource == "memory" else site.config.max_walltime
    reported = site.capabilities.max_walltimes.get(queue) if resource == "walltime" else None
    return min((queue == site.config.queue and configured) or inf, reported or inf)
