"""Detects a restart loop: a site that repeatedly evicts jobs at about the same age."""

from statistics import median

from sitepilot_engine.core import thresholds
from sitepilot_engine.core.health.attribution import Attribution
from sitepilot_engine.core.state.job import Job
from sitepilot_engine.core.state.records import Attempt, Task, TaskGroup
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.site import SiteModel
from sitepilot_engine.model.reasons import Reason, make_reason

_PREEMPTION_SETTINGS = {
    "slurm": make_reason("preemption_settings_slurm"),
    "pbs": make_reason("preemption_settings_pbs"),
    "gridengine": make_reason("preemption_settings_gridengine"),
    "lsf": make_reason("preemption_settings_lsf"),
    "htcondor": make_reason("preemption_settings_htcondor"),
}


def record_eviction(state: CoreState, job: Job, attempt: Attempt) -> None:
    """Add the evicted `attempt` to its site's history, and raise an alert when that first shows a loop."""
    assert attempt.started_at is not None
    assert attempt.ended_at is not None
    site = state.sites[job.site]
    history, job_age = site.evictions, attempt.ended_at - (job.started_at or attempt.started_at)
    history.lost_seconds += attempt.duration
    # One event can evict many jobs of the same age. A loop needs repeated events, so each counts once.
    if history.job_ages and attempt.ended_at - history.last_evicted_at < job_age / 2:
        return
    history.job_ages.append(job_age)
    history.last_evicted_at = attempt.ended_at
    period = median(history.job_ages)
    if sum(period / 2 <= age <= period * 2 for age in history.job_ages) >= thresholds.RESTART_LOOP_EVICTIONS:
        is_new_loop, history.restart_period = history.restart_period is None, period
        if is_new_loop:
            reason = make_reason("labelled", label=site.name, reason=describe_restart_loop(site))
            alert = make_reason("with_advice", reason=reason, advice=get_restart_loop_advice(state, site))
            state.log(alert, site=site.name, kind="alert")


def detect_restart_loop_evictions(site: SiteModel) -> list[Attribution]:
    """Attribute to `site`, which is in a restart loop, the evictions that had no blame and advanced no checkpoint."""
    description = describe_restart_loop(site)
    return [Attribution("restart_loop", each, "site", description) for each in site.evictions.unattributed_attempts]


def get_restart_loop_advice(state: CoreState, site: SiteModel) -> Reason:
    """Name the scheduler's settings if a group has no checkpoint, and no site without a restart loop."""
    if not any(
        site.name in group.config.requirements and not group.config.checkpoint and not _has_stable_site(state, group)
        for group in state.iter_unfinished_groups()
    ):
        return make_reason("add_checkpoint")
    settings = _PREEMPTION_SETTINGS.get(site.config.scheduler, make_reason("preemption_settings"))
    return make_reason("change_preemption", site=site.name, settings=settings)


def discount_checkpointed_work(site: SiteModel, attempt: Attempt) -> None:
    """Subtract the evicted `attempt` from the lost time, since its checkpoint holds its work."""
    site.evictions.lost_seconds = max(0, site.evictions.lost_seconds - attempt.duration)


def clear_restart_loop(site: SiteModel, success: Attempt) -> None:
    """Forget the site's restart loop if `success` ran much longer than its period."""
    history = site.evictions
    if history.restart_period is not None and success.duration > 1.5 * history.restart_period:
        history.restart_period = None
        history.job_ages.clear()


def describe_restart_loop(site: SiteModel) -> Reason:
    history = site.evictions
    return make_reason(
        "restart_loop",
        period_seconds=history.restart_period,
        lost_seconds=history.lost_seconds,
        scheduler_reason=history.scheduler_reason,
    )


def exceeds_restart_period(state: CoreState, site: SiteModel, group: TaskGroup) -> bool:
    """Return whether the tasks of `group` last longer than the restart period of `site`, and another site has none."""
    period, comparison_group = site.evictions.restart_period, group.comparison_group
    if period is None:
        return False
    if comparison_group.durations.median is None:
        is_too_long = comparison_group.domains[site.name].failed_count > 0
    else:
        is_too_long = comparison_group.has_similar_durations and comparison_group.durations.median > 0.9 * period
    return is_too_long and _has_stable_site(state, group)


def would_be_evicted_again(state: CoreState, site: SiteModel, task: Task) -> bool:
    """Return whether `site` is in a restart loop, `task` has outlasted its period, and another site has no loop."""
    period = site.evictions.restart_period
    if period is None or not any(each.outcome == "evicted" or each.duration > period for each in task.failures):
        return False
    others = (state.sites[name] for name in task.group.config.requirements)
    return _has_stable_site(state, task.group) or any(_may_recover(state, other) for other in others)


def _may_recover(state: CoreState, site: SiteModel) -> bool:
    """Return whether `site` has had successes and no restart loop, and was frozen within MAX_WAIT_SECONDS."""
    incident = site.domain.incident
    is_recent = incident is not None and state.now - incident.started_at < thresholds.MAX_WAIT_SECONDS
    return is_recent and site.domain.done_count > 0 and site.evictions.restart_period is None


def _has_stable_site(state: CoreState, group: TaskGroup) -> bool:
    return any(site.evictions.restart_period is None for site in state.get_candidate_sites(group))
