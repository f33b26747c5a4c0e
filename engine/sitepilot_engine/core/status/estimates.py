"""Estimates of the remaining work."""

from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.site import SiteModel
from sitepilot_engine.core.state.task_table import RUNNING
from sitepilot_engine.core.tasks.job_sizing import get_expected_duration


def estimate_queued_work(state: CoreState, site: SiteModel) -> float:
    """Return the seconds for which the workers of `site` can continue without the engine."""
    groups = {each.comparison_group: each for each in state.groups.values() if site.name in each.config.requirements}
    work_seconds = sum(
        comparison_group.domains[site.name].live_count * get_expected_duration(state, site, group)
        for comparison_group, group in groups.items()
    )
    return work_seconds / max(1, site.used_slots)


def estimate_remaining_time(state: CoreState, tasks_per_second: float) -> float | None:
    """Return the seconds until the run ends. None until each unfinished group has succeeded, or while nothing runs."""
    groups = [(group.table, group.comparison_group.durations) for group in state.iter_unfinished_groups()]
    if not groups:
        return 0
    if state.is_dispatch_blocked or any(durations.median is None for _, durations in groups):
        return None
    if max(durations.mean for _, durations in groups) < 1:  # overhead dominates, so the throughput is the better guide
        return sum(table.unfinished_count for table, _ in groups) / tasks_per_second if tasks_per_second else None
    running_count = sum(table.counts[RUNNING] for table, _ in groups)
    work_seconds = sum(
        (table.unfinished_count - table.counts[RUNNING] / 2) * durations.mean for table, durations in groups
    )
    return work_seconds / running_count if running_count else None
