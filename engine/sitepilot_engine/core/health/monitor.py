"""The entry points of failure attribution, and the order in which its rules run."""

from sitepilot_engine.core.health.attribution import Attribution, apply_attribution
from sitepilot_engine.core.health.circuit_breaker import add_incident_failures, freeze_domain, handle_probe_success
from sitepilot_engine.core.health.consecutive_failures import (
    add_failure,
    record_healthy_start,
    update_max_early_failure_seconds,
)
from sitepilot_engine.core.health.domain_evaluation import escalate_node_incidents
from sitepilot_engine.core.health.failure_rates import (
    compare_failure_rates,
    count_early_failures,
    detect_early_failures,
    detect_flaky_site_failure,
)
from sitepilot_engine.core.health.outage_detector import evaluate_comparison_group
from sitepilot_engine.core.health.restart_loops import detect_restart_loop_evictions
from sitepilot_engine.core.health.stragglers import relaunch_stragglers, thaw_last_usable_sites, thaw_unprobed_sites
from sitepilot_engine.core.state.records import (
    SITE_FAULT_OUTCOMES,
    Attempt,
    Incident,
    record_domain_results,
    record_duration,
)
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.tasks.retry_policy import update_task_state
from sitepilot_engine.model.reasons import make_reason
from sitepilot_engine.model.states import Blame


def record_success(state: CoreState, attempt: Attempt) -> None:
    """Update the statistics, thaw the attempt's domains, and confirm the incidents in which its task had failed."""
    comparison_group, start_order = attempt.comparison_group, attempt.start_order
    comparison_group.has_succeeded, comparison_group.fails_everywhere = True, False
    comparison_group.record_result(attempt, has_failed=False)
    record_duration(attempt)
    record_domain_results(attempt, has_failed=False)
    for domain in attempt.domains:
        domain.done_count += 1
        domain.last_success_start = max(domain.last_success_start, start_order)
        if domain.incident and attempt.start_time >= domain.incident.last_failure_at - 1e-3:
            handle_probe_success(state, domain, attempt, make_reason("probe_succeeded", task=attempt.task.name))
        record_healthy_start(state, domain, attempt)
    if attempt.task.failures:
        count_early_failures(attempt)
    for failure in attempt.task.failures:
        if failure.incident and not failure.incident.is_confirmed:
            _confirm_incident(state, failure.incident, attempt)


def record_failure(state: CoreState, failure: Attempt) -> None:
    """Attribute a failure that a domain may have caused: to a frozen domain, a flaky one, or none for now."""
    frozen = next((domain for domain in failure.domains if domain.incident and domain.state != "candidate"), None)
    if frozen and frozen.incident and (frozen.incident.kind != "slow" or failure.outcome in SITE_FAULT_OUTCOMES):
        if frozen.kind == "node" and frozen.state == "probing":
            freeze_domain(state, frozen, frozen.incident.kind, frozen.reason, [failure], "frozen_domain")
        else:
            add_incident_failures(state, frozen, [failure], "frozen_domain")
    else:
        if not failure.task.group.policy.is_at_most_once and (attribution := detect_flaky_site_failure(failure)):
            apply_attribution(state, attribution)
        add_failure(state, failure)
    for attribution in detect_early_failures(state, failure):
        apply_attribution(state, attribution)


def record_evicted_attempt(state: CoreState, attempt: Attempt) -> None:
    """Attribute the evictions of a restart loop to their site, under one reason. Any other eviction has no blame."""
    record_domain_results(attempt, has_failed=False)  # omitting it would inflate the failure rates
    site = state.sites[attempt.site]
    if attempt.is_counted and attempt.started_at is not None:
        site.evictions.unattributed_attempts.append(attempt)
    if site.evictions.restart_period is not None:
        for attribution in detect_restart_loop_evictions(site):
            attribution.failure.reason = make_reason("evicted_in_restart_loop")
            apply_attribution(state, attribution)
        site.evictions.unattributed_attempts.clear()


def run_periodic_checks(state: CoreState) -> None:
    """Run the rules that depend on elapsed time or compare domains: outages, failure rates, then stragglers."""
    for comparison_group in state.comparison_groups:
        evaluate_comparison_group(state, comparison_group)
        compare_failure_rates(state, list(comparison_group.domains.values()))
    for site in state.sites.values():
        compare_failure_rates(state, list(site.nodes.values()))
        escalate_node_incidents(state, site)
        site.update_score()
        update_max_early_failure_seconds(site)
    for comparison_group in state.comparison_groups:
        relaunch_stragglers(state, comparison_group)
    thaw_last_usable_sites(state)
    thaw_unprobed_sites(state)


def _confirm_incident(state: CoreState, incident: Incident, success: Attempt) -> None:
    """A task that failed in `incident` has succeeded, so the domain caused all of the incident's failures."""
    incident.is_confirmed = True
    next(each for each in success.task.failures if each.incident is incident).group_domain.early_failure_count += 1
    blame: Blame = "node" if any(failure.blame == "node" for failure in incident.failures) else "site"
    evidence = make_reason("incident_confirmed", task=success.task.name)
    for failure in incident.failures:
        if failure.blame == "task":
            apply_attribution(state, Attribution("incident_confirmed", failure, blame, evidence))
        else:
            update_task_state(state, failure.task)
