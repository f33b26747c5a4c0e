"""Applies the results of straggler detection: freezes slow domains, and relaunches attempts."""

from math import inf

from sitepilot_engine.core import thresholds
from sitepilot_engine.core.health.circuit_breaker import freeze_domain, get_next_probe_time, thaw_domain
from sitepilot_engine.core.health.duration_comparison import update_slowdowns
from sitepilot_engine.core.health.straggler_detection import Stragglers, detect_stragglers
from sitepilot_engine.core.health.suspension_detection import check_job_was_active
from sitepilot_engine.core.state.records import Attempt, ComparisonGroup, FailureDomain
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.site import SiteModel
from sitepilot_engine.core.tasks.attempt_control import stop_attempt
from sitepilot_engine.model.reasons import make_reason


def relaunch_stragglers(state: CoreState, comparison_group: ComparisonGroup) -> None:
    if comparison_group.has_similar_durations and comparison_group.durations.count and not state.is_dispatch_blocked:
        update_slowdowns(state, comparison_group)
        for stragglers in detect_stragglers(state, comparison_group):
            _apply_stragglers(state, stragglers)


def thaw_last_usable_sites(state: CoreState) -> None:
    """Thaw each site that is frozen only as slow, if a ready group that may run there has no other site.

    One in a restart loop does not count.
    """
    for domain in state.suspect_domains:
        if (
            domain.kind == "node"
            or domain.state == "candidate"
            or not domain.incident
            or domain.incident.kind != "slow"
        ):
            continue
        if any(
            domain.site in group.config.requirements
            and (domain.kind == "site" or group.comparison_group.domains[domain.site] is domain)
            and not any(
                group.table.has_ready_task_for(site.name) and site.evictions.restart_period is None
                for site in state.get_candidate_sites(group)
            )
            for group in state.iter_ready_groups()
        ):
            thaw_domain(state, domain, make_reason("last_usable_site"))


def thaw_unprobed_sites(state: CoreState) -> None:
    """Thaw each site that may have recovered, if no task is ready to probe it because the rest hang on another site."""
    if True in state.table_index.ready:
        return
    for domain in state.suspect_domains:
        incident = domain.incident
        is_recoverable = domain.kind != "node" and domain.state == "frozen" and domain.done_count
        if is_recoverable and incident and incident.kind != "slow" and state.now >= get_next_probe_time(state, domain):
            others = (site for site in state.sites.values() if site.name != domain.site)
            if hung_site := next((site for site in others if _has_hung_attempts(state, site)), None):
                thaw_domain(state, domain, make_reason("attempts_hang_elsewhere", site=hung_site.name))


def _has_hung_attempts(state: CoreState, site: SiteModel) -> bool:
    oldest = next(iter(site.domain.running_attempts.values()), None)
    if not oldest or oldest.idle_since is None:
        return False
    return state.now - oldest.idle_since > (oldest.comparison_group.durations.overdue_threshold or inf)


def _apply_stragglers(state: CoreState, stragglers: Stragglers) -> None:
    attempts = [
        attempt
        for attempt in stragglers.attempts
        if check_job_was_active(state, state.jobs.get(attempt.job_id), stragglers.min_active_seconds)
    ]
    evidence = stragglers.evidence
    if attempts and (domain := stragglers.slow_domain):
        site = state.sites[domain.site]
        if domain.kind == "group" and _can_freeze_site(state, site, domain):
            domain = site.domain
        if domain.accepts_work and site.domain.accepts_work:
            freeze_domain(state, domain, "slow", evidence)
        evidence = make_reason("domain_is", domain=domain.name, reason=evidence)
    for attempt in attempts:
        if _can_relaunch(state, attempt):
            task_name = attempt.task.name
            attempt.rule_id, attempt.evidence = stragglers.rule_id, (evidence,)
            state.log(make_reason("relaunching", task=task_name, reason=evidence), site=attempt.site, task=task_name)
            stop_attempt(state, attempt, "relaunch")


def _can_freeze_site(state: CoreState, site: SiteModel, slow_domain: FailureDomain) -> bool:
    """Return whether no other group is running on `site`, and every group that may run there has another site."""
    if not slow_domain.accepts_work or len(site.domain.running_attempts) > len(slow_domain.running_attempts):
        return False
    groups = (group for group in state.iter_unfinished_groups() if site.name in group.config.requirements)
    return all(any(other is not site for other in state.get_candidate_sites(group)) for group in groups)


def _can_relaunch(state: CoreState, attempt: Attempt) -> bool:
    task, policy = attempt.task, attempt.task.group.policy
    is_allowed = policy.relaunch != "never" and policy.restarts and not policy.is_at_most_once
    excluded_sites = task.group.table.get_excluded_sites(task.index)
    if task.count_failures("relaunched") >= thresholds.MAX_RELAUNCHES:
        if attempt.idle_since is None:
            return False
        excluded_sites |= {attempt.site, *(each.site for each in task.failures if each.outcome == "relaunched")}
    has_candidate = any(site.name not in excluded_sites for site in state.get_candidate_sites(task.group))
    return is_allowed and not attempt.stop_reason and has_candidate
