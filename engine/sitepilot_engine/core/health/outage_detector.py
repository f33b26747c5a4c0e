"""Tells an outage of every site from a group whose tasks fail by themselves."""

from sitepilot_engine.core import thresholds
from sitepilot_engine.core.health.circuit_breaker import reattribute_failures_to_tasks
from sitepilot_engine.core.health.consecutive_failures import get_unexplained_failures, has_long_running_attempt
from sitepilot_engine.core.state.records import AMBIGUOUS_OUTCOMES, ComparisonGroup, FailureDomain
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.task_table import READY
from sitepilot_engine.model.reasons import make_reason


def get_outage_deadline(state: CoreState, comparison_group: ComparisonGroup) -> float | None:
    """Return when the failures become the tasks' own, if `comparison_group` has succeeded but now fails everywhere."""
    if not comparison_group.has_succeeded or comparison_group.fails_everywhere:
        return None
    incidents = [domain.incident for domain in _get_failing_domains(state, comparison_group) if domain.incident]
    if not incidents:
        return None
    groups = [group for group in state.iter_unfinished_groups() if group.comparison_group is comparison_group]
    if not groups or any(map(state.get_candidate_sites, groups)):
        return None
    min_seconds = thresholds.OUTAGE_TASK_DURATIONS * thresholds.MIN_PROBE_INTERVAL_SECONDS
    timeout_seconds = get_outage_timeout(state, comparison_group, _get_timeout_factor(state, comparison_group))
    return max(incident.started_at for incident in incidents) + max(min_seconds, timeout_seconds)


def get_outage_timeout(
    state: CoreState, comparison_group: ComparisonGroup, factor: int = thresholds.OUTAGE_TASK_DURATIONS
) -> float:
    """Return `factor` task durations. The mean also counts, because the first tasks to finish are the shortest."""
    task_duration = max(state.estimate_task_duration(comparison_group), comparison_group.durations.mean)
    return min(thresholds.MAX_WAIT_SECONDS, factor * task_duration)


def evaluate_comparison_group(state: CoreState, comparison_group: ComparisonGroup) -> None:
    """Set or clear `comparison_group.fails_everywhere`."""
    domains = comparison_group.domains.values()
    if not comparison_group.has_succeeded and any(
        has_long_running_attempt(state, domain, thresholds.MIN_HEALTHY_RUNTIME_SECONDS) for domain in domains
    ):
        comparison_group.fails_everywhere = False
        return
    if comparison_group.fails_everywhere:
        return
    deadline = get_outage_deadline(state, comparison_group)
    if deadline is not None and state.now >= deadline and not _is_probe_running(state, comparison_group, deadline):
        _end_outage(state, comparison_group)
    elif (
        not comparison_group.has_succeeded
        and domains
        and all(_fails_in_domain(state, comparison_group, domain) for domain in domains)
    ):
        comparison_group.fails_everywhere = True
        state.log(make_reason("group_never_succeeded", group=comparison_group.name))


def _get_timeout_factor(state: CoreState, comparison_group: ComparisonGroup) -> int:
    """The last tasks of a group that has had bad rows are more likely to be bad rows too."""
    has_new_tasks = any(
        group.table.counts[READY] for group in state.iter_ready_groups() if group.comparison_group is comparison_group
    )
    has_bad_rows = comparison_group.early_rates.first_attempts.failures > 1
    return thresholds.BAD_ROW_TASK_DURATIONS if has_bad_rows and not has_new_tasks else thresholds.OUTAGE_TASK_DURATIONS


def _end_outage(state: CoreState, comparison_group: ComparisonGroup) -> None:
    comparison_group.fails_everywhere = True
    reason = make_reason("outage_timeout", factor=_get_timeout_factor(state, comparison_group))
    state.log(make_reason("group_fails_everywhere", group=comparison_group.name, reason=reason), kind="alert")
    last_success_start = max(domain.last_success_start[0] for domain in comparison_group.domains.values())
    for domain in _get_failing_domains(state, comparison_group):
        # A domain that was already failing while the tasks succeeded elsewhere keeps its blame.
        if not (domain.incident and domain.incident.is_confirmed and last_success_start > domain.incident.started_at):
            reattribute_failures_to_tasks(state, domain, "outage_timeout", reason)


def _get_failing_domains(state: CoreState, comparison_group: ComparisonGroup) -> list[FailureDomain]:
    domains = [*comparison_group.domains.values(), *(state.sites[name].domain for name in comparison_group.domains)]
    return [each for each in domains if each.state != "candidate" and each.incident and each.incident.kind == "failing"]


def _is_probe_running(state: CoreState, comparison_group: ComparisonGroup, deadline: float) -> bool:
    probes = (domain.probe for domain in _get_failing_domains(state, comparison_group))
    return any(probe and probe.started_at is not None and probe.started_at < deadline for probe in probes)


def _fails_in_domain(state: CoreState, comparison_group: ComparisonGroup, domain: FailureDomain) -> bool:
    nodes = state.sites[domain.site].nodes.values()
    if has_long_running_attempt(state, domain) or any(
        each.running_attempts and not each.failed_count for each in nodes
    ):
        return False
    return len(domain.consecutive_failures) >= comparison_group.significant_failure_count and all(
        failure.outcome in AMBIGUOUS_OUTCOMES for failure in get_unexplained_failures(domain)
    )
