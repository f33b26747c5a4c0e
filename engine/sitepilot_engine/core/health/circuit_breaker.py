"""Freezes a failure domain, schedules its probes, and thaws it."""

from collections.abc import Sequence

from sitepilot_engine.core import thresholds
from sitepilot_engine.core.commands import SetExcludedNodes
from sitepilot_engine.core.health.attribution import Attribution, apply_attribution, attribute_to_domain
from sitepilot_engine.core.health.consecutive_failures import append_failure, remove_failures
from sitepilot_engine.core.state.records import (
    AMBIGUOUS_OUTCOMES,
    Attempt,
    ComparisonGroup,
    FailureDomain,
    Incident,
    IncidentKind,
)
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.site import SiteModel
from sitepilot_engine.core.state.statistics import get_overdue_threshold
from sitepilot_engine.core.tasks.attempt_control import revoke_domain_assignments
from sitepilot_engine.core.tasks.failure_similarity import get_probe_runtime, has_recurred_after_probe
from sitepilot_engine.core.tasks.retry_policy import has_no_retry_code
from sitepilot_engine.model.reasons import Message, Reason, make_reason
from sitepilot_engine.model.states import AttributionRule


def freeze_domain(
    state: CoreState,
    domain: FailureDomain,
    kind: IncidentKind,
    reason: Message,
    failures: Sequence[Attempt] = (),
    rule_id: AttributionRule = "consecutive_failures",
) -> None:
    """Stop assigning to `domain`, open or extend its incident, and attribute `failures` to it under `rule_id`."""
    if domain.state == "candidate":
        state.log(make_reason("domain_frozen", domain=domain.name, reason=reason), site=domain.site)
    if domain.incident is None:
        domain.incident = Incident(kind, state.now, state.now)
    domain.incident.kind, domain.incident.last_failure_at = kind, state.now
    domain.state, domain.reason, domain.is_throttled, domain.probe = "frozen", reason, False, None
    state.suspect_domains[domain] = None
    add_incident_failures(state, domain, failures, rule_id)
    revoke_domain_assignments(state, domain)
    update_excluded_nodes(state, state.sites[domain.site])


def add_incident_failures(
    state: CoreState, domain: FailureDomain, failures: Sequence[Attempt], rule_id: AttributionRule
) -> None:
    """Add `failures` to the incident of `domain`, and attribute them to it, which refunds their retries."""
    incident = domain.incident
    assert incident
    # When a site freezes, a group or a single node keeps its list: if a probe beside it succeeds, it was the cause.
    sample = [*incident.failures[: thresholds.INCIDENT_NODE_SAMPLE_FAILURES], *failures]
    is_single_node = len({failure.node for failure in sample}) == 1
    for other in {other for failure in failures for other in failure.domains}:
        if domain.kind != "site" or other is domain or (other.kind == "node" and not is_single_node):
            remove_failures(other, set(failures))
    for failure in failures:
        failure.incident = incident
        incident.failures.append(failure)
        incident.comparison_groups.add(failure.comparison_group)
        if failure.outcome in AMBIGUOUS_OUTCOMES or domain.kind == "node":
            apply_attribution(state, attribute_to_domain(rule_id, failure, domain))
    state.sites[domain.site].update_score()


def thaw_domain(state: CoreState, domain: FailureDomain, reason: Reason) -> None:
    """Let `domain` accept work. Its incident stays open until a success, so that it freezes again sooner."""
    if domain.state != "candidate":
        state.log(make_reason("domain_thawed", domain=domain.name, reason=reason), site=domain.site)
    domain.state, domain.reason, domain.is_throttled, domain.probe = "candidate", "", False, None
    update_excluded_nodes(state, state.sites[domain.site])


def handle_probe_success(state: CoreState, domain: FailureDomain, attempt: Attempt, reason: Reason) -> None:
    """Thaw `domain`, in which `attempt` has succeeded or reached the healthy runtime."""
    incident = domain.incident
    assert incident
    if incident.kind == "failing" and domain.probe is attempt and incident.were_all_sites_frozen:
        _reject_incident(state, incident, attempt)
    # A slow site also succeeds in the end. It is still capacity, and its open incident lets it freeze again sooner.
    is_still_slow = incident.kind == "slow" and _is_overdue(attempt)
    if incident.rejected_at <= state.now or (attempt.outcome == "done" and not is_still_slow):
        domain.incident = None
    domain.last_successful_probe = attempt.start_order
    thaw_domain(state, domain, reason)


def handle_probe_end(state: CoreState, attempt: Attempt) -> None:
    """Freeze again each domain that `attempt` was probing, and that it has not thawed."""
    for domain in attempt.domains:
        if domain.probe is attempt:
            assert domain.incident
            domain.state, domain.probe, domain.incident.last_failure_at = "frozen", None, state.now


def reattribute_failures_to_tasks(
    state: CoreState, domain: FailureDomain, rule_id: AttributionRule, reason: Reason
) -> None:
    """Thaw `domain`, and set blame="task" on the ambiguous failures in `domain.incident`."""
    assert domain.incident
    failures = [failure for failure in domain.incident.failures if failure.outcome in AMBIGUOUS_OUTCOMES]
    domain.incident = None
    thaw_domain(state, domain, reason)
    for failure in failures:
        failure.incident = None
        if failure not in domain.consecutive_failures:
            append_failure(domain, failure)
        apply_attribution(state, Attribution(rule_id, failure, "task", reason))
    state.sites[domain.site].update_score()


def get_active_comparison_groups(state: CoreState, domain: FailureDomain) -> list[ComparisonGroup]:
    """Return the comparison groups with unfinished tasks that may run in `domain`."""
    groups = (group for group in state.iter_unfinished_groups() if domain.site in group.config.requirements)
    active = dict.fromkeys(group.comparison_group for group in groups)
    return [each for each in active if domain.kind != "group" or each.domains[domain.site] is domain]


def get_next_probe_time(state: CoreState, domain: FailureDomain) -> float:
    """Return when `domain` is probed. The interval grows with the time frozen, and faster if much work remains."""
    incident = domain.incident
    assert incident
    task_duration = min(map(state.estimate_task_duration, get_active_comparison_groups(state, domain)), default=0)
    frozen_seconds = incident.last_failure_at - incident.started_at
    groups = [group for group in state.iter_ready_groups() if domain.site in group.config.requirements]
    min_interval, has_other_site = task_duration, any(map(state.get_candidate_sites, groups))
    if incident.kind == "failing":
        has_final_code = incident.failures and has_no_retry_code(incident.failures[-1])
        if has_final_code or any(group.policy.is_at_most_once for group in groups):
            # A failed probe then fails its task permanently, so probe seldom while another site can do the work.
            if has_other_site:
                interval = max(10 * task_duration, thresholds.MIN_COSTLY_PROBE_INTERVAL_SECONDS, 2 * frozen_seconds)
                return incident.last_failure_at + min(thresholds.MAX_WAIT_SECONDS, interval)
        elif not incident.probe_count and domain.kind != "node" and _are_all_sites_frozen(state, domain):
            return incident.last_failure_at  # nothing else runs, and consecutive bad tasks may have been the cause
        elif domain.done_count:  # it is likely to recover, and a probe that fails early costs little
            min_interval = max(thresholds.RECOVERY_PROBE_FRACTION * task_duration, get_probe_runtime(incident))
            min_interval = min(min_interval, task_duration)
    work_seconds = sum(
        group.table.ready_count * state.estimate_task_duration(group.comparison_group) for group in groups
    )
    remaining_seconds = work_seconds / max(1, sum(site.slot_limit for site in state.sites.values()))
    interval = max(min_interval, frozen_seconds / 4)
    if has_other_site or not domain.done_count:
        interval = max(interval, min(frozen_seconds, remaining_seconds / 8))
    interval = min(max(interval, thresholds.MIN_PROBE_INTERVAL_SECONDS), thresholds.MAX_PROBE_INTERVAL_SECONDS)
    return incident.last_failure_at + interval


def update_excluded_nodes(state: CoreState, site: SiteModel) -> None:
    """Send the names of the frozen nodes to `site`, if they have changed."""
    frozen_nodes = tuple(sorted(name for name, node in site.nodes.items() if not node.accepts_work))
    if frozen_nodes != site.excluded_nodes:
        site.excluded_nodes = frozen_nodes
        if site.connection.is_up:  # otherwise they are sent when it connects
            state.commands.append(SetExcludedNodes(site.name, frozen_nodes))


def _is_overdue(success: Attempt) -> bool:
    peers = (domain for domain in success.comparison_group.domains.values() if domain is not success.group_domain)
    peer_seconds = max((peer.durations.mean for peer in peers), default=0)
    return success.duration > get_overdue_threshold(peer_seconds or success.comparison_group.durations.mean)


def _reject_incident(state: CoreState, incident: Incident, probe: Attempt) -> None:
    """Blame the tasks that have twice frozen every site although a comparable `probe` then succeeded."""
    failures = [failure for failure in incident.failures if failure.comparison_group is probe.comparison_group]
    evidence = make_reason("recurred_after_probe", probe=probe.task.name)
    for failure in [failure for failure in failures if has_recurred_after_probe(failure)]:
        failure.incident = None
        apply_attribution(state, Attribution("recurred_after_probe", failure, "task", evidence))
    if failures:
        incident.rejected_at = state.now


def _are_all_sites_frozen(state: CoreState, domain: FailureDomain) -> bool:
    comparison_groups = get_active_comparison_groups(state, domain)
    groups = (group for group in state.groups.values() if group.comparison_group in comparison_groups)
    return not any(map(state.get_candidate_sites, groups))
