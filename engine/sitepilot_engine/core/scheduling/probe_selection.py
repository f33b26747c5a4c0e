"""Selects the task that probes a frozen domain."""

from itertools import islice

from sitepilot_engine.core import thresholds
from sitepilot_engine.core.state.records import AMBIGUOUS_OUTCOMES, Incident, Task, TaskGroup
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.task_table import READY


def select_probe_task(state: CoreState, group: TaskGroup, site_name: str, incident: Incident) -> Task | None:
    """Rotate through the last ready task, the first and a retry, in case one kind of task caused `incident`."""
    is_last_site = not any(group.table.has_ready_task_for(site.name) for site in state.get_candidate_sites(group))
    rotation = incident.probe_count % (3 if is_last_site else 2)
    # The last task has no later ones to compare its duration with, so it cannot show that a site is still slow.
    ready_task = group.find_ready_task(from_end=rotation == 0 and incident.kind != "slow")
    if ready_task and not is_last_site and _is_near_start_limit(ready_task):
        ready_task = None
    if ready_task and rotation < 2:
        return ready_task
    return _select_retry(group, site_name, incident, is_last_site=is_last_site) or ready_task


def _select_retry(group: TaskGroup, site_name: str, incident: Incident, *, is_last_site: bool) -> Task | None:
    retries = max(1, group.policy.retries)

    def is_eligible(task: Task) -> bool:
        """A task's last attempt is reserved for a healthy site. A task that is past its limit has none to lose."""
        failure_count = _count_unconfirmed_failures(task)
        if is_last_site and (incident.is_confirmed or not incident.failures):
            return True  # no outage timeout would release the task
        if not is_last_site and _is_near_start_limit(task):
            return False
        can_fail = failure_count < retries or (is_last_site and failure_count > retries)
        if incident.kind == "slow":
            return is_last_site or not task.count_failures("relaunched")
        return incident.kind != "failing" or can_fail

    queues = group.table.retry_queues.values()
    sampled_indexes = (index for indexes in queues for index in islice(indexes, thresholds.SAMPLED_RETRIES))
    tasks = [group.get_task(each) for each in sampled_indexes if site_name not in group.table.get_excluded_sites(each)]
    # If every task is at its last attempt, one goes past it. Nothing else could show that an outage is over.
    fallback = tasks[0] if tasks and is_last_site and not group.table.counts[READY] else None
    return min(filter(is_eligible, tasks), key=_count_unconfirmed_failures, default=fallback)


def _is_near_start_limit(task: Task) -> bool:
    """A failed probe costs no retry, but counts towards MAX_EXTRA_STARTS."""
    return len(task.failures) >= thresholds.MAX_EXTRA_STARTS / 2


def _count_unconfirmed_failures(task: Task) -> int:
    return sum(
        failure.outcome in AMBIGUOUS_OUTCOMES and not (failure.incident and failure.incident.is_confirmed)
        for failure in task.failures
    )
