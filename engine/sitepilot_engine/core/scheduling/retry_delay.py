"""Delays attempts after failures that may be an outage, which would use up their tasks' retries within seconds.

A delay ends once a later attempt has worked, or the run has no other work left.
"""

from itertools import chain, islice
from math import inf

from sitepilot_engine.core import thresholds
from sitepilot_engine.core.health.outage_detector import get_outage_timeout
from sitepilot_engine.core.state.records import Attempt, ComparisonGroup, Task, TaskGroup
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.site import SiteModel
from sitepilot_engine.core.state.task_table import READY
from sitepilot_engine.core.tasks.failure_similarity import matches_task_failure
from sitepilot_engine.core.tasks.retry_policy import get_charged_failures

_SCANNED_RECORD_COUNT = 50  # of the oldest attempts of each site, and of the ready groups


def is_retry_delayed(state: CoreState, task: Task) -> bool:
    """Return whether `task` lets new tasks go first or, if none is left, spreads out its retries."""
    group, comparison_group = task.group, task.group.comparison_group
    if not (task.failures and group.policy.keep_going and _may_be_outage(state, task.failures[-1])):
        return False
    charged_failures = get_charged_failures(task)
    failures = [failure for failure in charged_failures if _may_be_outage(state, failure)]
    if task.failures[-1] not in failures:
        return False
    is_last_attempt = len(charged_failures) >= group.policy.retries
    if group.table.counts[READY]:
        return is_last_attempt or len(failures) > 1
    has_other_work = any(site.domain.running_attempts for site in state.sites.values())
    if not (has_other_work and comparison_group.has_succeeded) or matches_task_failure(task.failures[-1]):
        return False
    interval = thresholds.RETRY_DELAY_FRACTION * state.estimate_task_duration(comparison_group)
    delay_seconds = inf if is_last_attempt else interval * (2 ** min(len(failures) - 1, 20) - 1)
    return state.now < failures[0].start_time + min(delay_seconds, get_outage_timeout(state, comparison_group))


def is_new_group_delayed(state: CoreState, group: TaskGroup, site: SiteModel) -> bool:
    """Return whether `group` has never succeeded, and nothing has worked on `site` since it began to fail there.

    An outage that meets a group's first tasks looks like a mistyped command, until another group has been tried.
    """
    comparison_group = group.comparison_group
    failures = comparison_group.domains[site.name].consecutive_failures
    if comparison_group.has_succeeded or len(failures) < comparison_group.significant_failure_count:
        return False
    if (
        not (site.domain.done_count and group.policy.keep_going)
        or failures[0].start_order < site.domain.last_healthy_start
    ):
        return False
    other_group = _find_working_group(state)
    return other_group is not None and state.now < failures[0].start_time + get_outage_timeout(state, other_group)


def _find_working_group(state: CoreState) -> ComparisonGroup | None:
    """Return a group that has succeeded, and is running or has ready tasks that no operator holds back."""
    sites, count = state.sites.values(), _SCANNED_RECORD_COUNT
    attempts = (attempt for site in sites for attempt in islice(site.domain.running_attempts.values(), count))
    ready_groups = (
        group
        for group in islice(state.iter_ready_groups(), count)
        if any(
            state.sites[name].slot_limit and state.sites[name].domain.frozen_until is None
            for name in group.config.requirements
        )
    )
    groups = chain((each.comparison_group for each in attempts), (each.comparison_group for each in ready_groups))
    return next((group for group in groups if group.has_succeeded), None)


def _may_be_outage(state: CoreState, failure: Attempt) -> bool:
    """Return whether `failure` was early, after some success, and no later attempt of its group has worked."""
    comparison_group = failure.comparison_group
    return (
        (comparison_group.has_succeeded or any(site.domain.done_count for site in state.sites.values()))
        and not comparison_group.fails_everywhere
        and comparison_group.is_early(failure)
        and all(domain.last_healthy_start < failure.start_order for domain in comparison_group.domains.values())
    )
