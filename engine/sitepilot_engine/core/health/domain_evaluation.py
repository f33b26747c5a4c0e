"""Decides when consecutive failures freeze a domain, which domain that is, and when a frozen one has recovered."""

from collections import Counter
from collections.abc import Collection

from sitepilot_engine.core import thresholds
from sitepilot_engine.core.health.circuit_breaker import (
    freeze_domain,
    get_next_probe_time,
    handle_probe_success,
    reattribute_failures_to_tasks,
    update_excluded_nodes,
)
from sitepilot_engine.core.health.consecutive_failures import (
    can_succeed_elsewhere,
    evaluate_running_attempts,
    get_min_healthy_runtime,
    get_unexplained_failures,
    record_healthy_start,
)
from sitepilot_engine.core.state.records import (
    AMBIGUOUS_OUTCOMES,
    SITE_FAULT_OUTCOMES,
    Attempt,
    FailureDomain,
    Incident,
)
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.site import SiteModel
from sitepilot_engine.core.state.statistics import get_significant_failure_count
from sitepilot_engine.core.state.task_table import READY
from sitepilot_engine.core.tasks.failure_similarity import get_probe_runtime, has_same_signature, matches_task_failure
from sitepilot_engine.formatting import get_last_line
from sitepilot_engine.model.reasons import Reason, make_reason


def evaluate_domains(state: CoreState) -> None:
    """Evaluate each domain that is frozen or has consecutive failures."""
    for domain in list(state.suspect_domains):
        if domain.state != "candidate":
            _evaluate_frozen_domain(state, domain)
        elif domain.consecutive_failures:
            _evaluate_consecutive_failures(state, domain)
        else:
            domain.is_throttled = False
            del state.suspect_domains[domain]


def escalate_node_incidents(state: CoreState, site: SiteModel) -> None:
    """Freeze `site` instead of its nodes if every known node is frozen, and its queue has supplied no other."""
    incidents = [node.incident for node in site.nodes.values() if node.incident and node.state != "candidate"]
    if not incidents or len(incidents) < len(site.nodes) or site.domain.state != "candidate":
        return
    if _may_supply_another_node(state, site, max(incidents, key=lambda incident: incident.started_at)):
        return
    reason = next(iter(site.nodes.values())).reason
    # A node that has never worked, although others have, has a fault of its own.
    has_worked = any(node.done_count for node in site.nodes.values())
    nodes = [node for node in site.nodes.values() if node.done_count or not has_worked]
    failures = [failure for node in nodes if node.incident for failure in node.incident.failures]
    for node in nodes:
        node.incident, node.state, node.reason, node.probe = None, "candidate", "", None
    freeze_domain(state, site.domain, incidents[0].kind, reason, failures, "all_nodes_frozen")


def _may_supply_another_node(state: CoreState, site: SiteModel, incident: Incident) -> bool:
    """Return whether a job may yet start outside the frozen nodes of `site`, the last of which froze in `incident`.

    If they cannot be excluded, the scheduler uses another node only once idle workers have filled them. A worker whose
    `setup` fails exits instead.
    """
    frozen_at, timeout_seconds = incident.started_at, 2 * site.expected_queue_wait
    can_fill = site.is_batch and len(site.nodes) == 1 and all(each.outcome != "setup" for each in incident.failures)
    if not can_fill or len(site.jobs) > thresholds.MAX_FROZEN_NODE_JOBS:
        return state.now < frozen_at + timeout_seconds and _has_queued_jobs(site)
    last_started_at = max(frozen_at, max((job.started_at or 0 for job in site.jobs.values()), default=0))
    timeout_seconds += thresholds.DEFAULT_QUEUE_WAIT_SECONDS
    # Idle workers that exit and are replaced would otherwise extend the wait indefinitely.
    last_started_at = min(last_started_at, frozen_at + thresholds.MAX_FROZEN_NODE_JOBS * timeout_seconds)
    return state.now < last_started_at + timeout_seconds


def _evaluate_consecutive_failures(state: CoreState, domain: FailureDomain) -> None:
    site = state.sites[domain.site]
    domain.is_throttled = False
    if domain.kind != "site" and site.domain.state != "candidate":
        return
    undecided_count = evaluate_running_attempts(state, domain)
    unexplained_failures = get_unexplained_failures(domain)
    comparison_groups = {failure.comparison_group for failure in unexplained_failures}
    viable_groups = {each for each in comparison_groups if can_succeed_elsewhere(state, each, domain.site)}
    if len(viable_groups) < len(comparison_groups) and _has_common_fault(unexplained_failures):
        viable_groups = comparison_groups

    def is_evidence(failure: Attempt) -> bool:
        return failure.outcome in SITE_FAULT_OUTCOMES or failure.comparison_group in viable_groups

    evidence = list(filter(is_evidence, unexplained_failures))
    if not evidence or not (_is_significant(domain, evidence) or _is_in_common_outage(state, evidence)):
        return
    if undecided_count:
        rate = max(each.get_expected_rate(evidence) for each in comparison_groups)
        failure_count = len(evidence) * max(1, len(domain.consecutive_failures) // thresholds.EVALUATED_FAILURES)
        expected_count = undecided_count * rate / (1 - rate)
        domain.is_throttled = failure_count > 2 * expected_count and _has_healthy_peer(site, domain)
        return
    for faulty_domain in _find_faulty_domains(site, domain, evidence):
        if failures := list(filter(is_evidence, faulty_domain.consecutive_failures)):
            site_faults = [failure for failure in failures if failure.outcome in SITE_FAULT_OUTCOMES]
            reason = site_faults[-1].reason if site_faults else _summarize_failures(failures)
            freeze_domain(state, faulty_domain, "faulty" if site_faults else "failing", reason, failures)


def _has_common_fault(failures: list[Attempt]) -> bool:
    """Return whether a group that has succeeded has more of `failures` than its own failure rate explains.

    The failures of a group that has never succeeded then do not show that its tasks are at fault.
    """
    counts = Counter(failure.comparison_group for failure in failures)
    return any(
        group.has_succeeded
        and not group.fails_everywhere
        and group.early_rates.failure_rate**count < thresholds.COMMON_FAULT_SIGNIFICANCE
        for group, count in counts.items()
    )


def _is_significant(domain: FailureDomain, evidence: list[Attempt]) -> bool:
    """Return whether the failures in `evidence` are too many to be the tasks' own."""
    comparison_group, group_domain = evidence[0].comparison_group, evidence[0].group_domain
    site_fault_count = sum(failure.outcome in SITE_FAULT_OUTCOMES for failure in evidence)
    if site_fault_count >= 2:
        return True
    if group_domain.is_flaky:
        flaky_rate = min(group_domain.first_attempts.failure_fraction, thresholds.MAX_FLAKY_FAILURE_RATE)
        return len(domain.consecutive_failures) >= 2 * get_significant_failure_count(flaky_rate)
    if len(evidence) >= get_significant_failure_count(comparison_group.get_expected_rate(evidence)):
        return True
    if domain.incident and domain.last_healthy_start <= domain.last_successful_probe:
        return site_fault_count > 0 or len(evidence) >= 2
    # The site has failed every attempt that it got, while comparable tasks succeed elsewhere.
    return domain.kind == "site" and not domain.done_count and not domain.live_count and comparison_group.has_succeeded


def _is_in_common_outage(state: CoreState, evidence: list[Attempt]) -> bool:
    """Return whether another site has broken down, and no task that started since then has succeeded on any site.

    A small site may then fail too few tasks to be significant by itself, while it uses up their retries.
    """
    domains = evidence[0].comparison_group.domains.values()
    last_healthy_start = max(max(domain.last_healthy_start, domain.last_success_start) for domain in domains)
    site_domains = (state.sites[domain.site].domain for domain in domains)
    return len(evidence) >= 2 and any(
        (incident := domain.incident)
        and domain.done_count
        and incident.kind == "failing"
        and incident.failures
        and incident.failures[0].start_order > last_healthy_start
        and all(has_same_signature(incident.failures[-1], failure) for failure in evidence)
        for domain in site_domains
    )


def _find_faulty_domains(site: SiteModel, domain: FailureDomain, evidence: list[Attempt]) -> list[FailureDomain]:
    """Return the narrowest domains that explain the failures in `evidence`."""
    # A group that runs on no node of the site shows nothing about a node on which other groups do.
    is_group_fault = not any(each.group_domain.done_count or each.group_domain.running_attempts for each in evidence)
    if domain.kind == "node" and is_group_fault and domain.done_count:
        return []
    if domain.kind != "site":
        # If the site has no consecutive failures, a peer has been healthy since these.
        has_successful_peer = any(peer.done_count for peer in _get_siblings(site, domain) if peer is not domain)
        is_isolated = _has_healthy_peer(site, domain) or (not site.domain.consecutive_failures and has_successful_peer)
        return [domain] if is_isolated else []
    nodes = {site.nodes[failure.node] for failure in evidence if failure.node}
    is_concentrated = nodes and all(failure.node for failure in evidence) and len(nodes) <= len(evidence) / 2
    if (
        is_concentrated
        and not (is_group_fault and site.domain.done_count)
        and (
            all(_has_healthy_peer(site, node) for node in nodes)
            or (len(nodes) == 1 and _expects_other_nodes(site, evidence))
        )
    ):
        return sorted(nodes, key=lambda node: node.name)
    group_domains = {failure.group_domain for failure in evidence}
    other_domains = (other for other in site.group_domains if other not in group_domains)
    # Attempts that started before the failures do not show that the site still starts others. A group that has
    # succeeded there is therefore frozen alone only once a later attempt has cleared the site's failures.
    is_new_group = len(group_domains) == 1 and not evidence[0].group_domain.done_count
    if is_new_group and any(other.running_attempts for other in other_domains):
        return list(group_domains)
    return [domain]


def _get_siblings(site: SiteModel, domain: FailureDomain) -> Collection[FailureDomain]:
    return site.nodes.values() if domain.kind == "node" else site.group_domains


def _has_healthy_peer(site: SiteModel, domain: FailureDomain) -> bool:
    """Return whether another node or group domain of `site` works. A site domain needs no peer."""
    return domain.kind == "site" or any(
        peer.accepts_work and not peer.consecutive_failures and (peer.running_attempts or peer.done_count)
        for peer in _get_siblings(site, domain)
        if peer is not domain
    )


def _expects_other_nodes(site: SiteModel, evidence: list[Attempt]) -> bool:
    """Return whether jobs should try other nodes before `site` is frozen for `evidence`, which is of one node."""
    if not site.is_batch:
        return False
    has_crashed = all(failure.outcome == "lost" and failure.started_at is not None for failure in evidence)
    # Without exclusion, each probe of a frozen site would run on the same node.
    needs_filling = not site.capabilities.can_exclude and all(each.outcome in AMBIGUOUS_OUTCOMES for each in evidence)
    return has_crashed or needs_filling or _has_queued_jobs(site)


def _has_queued_jobs(site: SiteModel) -> bool:
    return site.is_batch and any(job.attempts and not job.worker_state for job in site.jobs.values())


def _summarize_failures(failures: list[Attempt]) -> Reason:
    """Return a reason with the count, the longest duration and the commonest cause of `failures`."""
    causes = Counter((failure.reason, get_last_line(failure.stderr)) for failure in failures)
    (cause, stderr_line), _ = causes.most_common(1)[0]
    return make_reason(
        "consecutive_failures",
        count=len(failures),
        seconds=max(failure.duration for failure in failures),
        cause=cause,
        stderr_line=stderr_line,
        comparison=make_reason("group_has_succeeded")
        if failures[-1].comparison_group.has_succeeded
        else make_reason("group_runs_elsewhere"),
    )


def _evaluate_frozen_domain(state: CoreState, domain: FailureDomain) -> None:
    incident = domain.incident
    assert incident
    if domain.kind == "node" and domain.state == "frozen":
        # A slow node's probe must not be a task that was just relaunched from it.
        has_probe_task = incident.kind != "slow" or any(each.table.counts[READY] for each in state.iter_ready_groups())
        is_due = has_probe_task and not _would_fail_site_probe(state.sites[domain.site], domain)
        if is_due and state.now >= get_next_probe_time(state, domain):
            domain.state = "probing"
            incident.probe_count += 1
            update_excluded_nodes(state, state.sites[domain.site])
    elif domain.kind == "node" and not domain.live_count and _would_fail_site_probe(state.sites[domain.site], domain):
        domain.state, domain.probe = "frozen", None
        update_excluded_nodes(state, state.sites[domain.site])
    elif not _evaluate_running_probe(state, domain, incident):
        _evaluate_incident(state, domain, incident)


def _would_fail_site_probe(site: SiteModel, node: FailureDomain) -> bool:
    """Return whether `node`, which has never worked, stays frozen so that its site is probed on another node.

    Two probes in six may use it, in case the other nodes are gone.
    """
    incident = site.domain.incident
    if not incident or site.domain.state == "candidate" or node.done_count or incident.probe_count % 6 >= 4:
        return False
    return any(other.state == "candidate" for other in site.nodes.values())


def _evaluate_running_probe(state: CoreState, domain: FailureDomain, incident: Incident) -> bool:
    """Thaw `domain` and return True if its probe has reached the healthy runtime."""
    probe = domain.probe
    if domain.kind == "node":
        if probe and probe.id not in state.attempts:
            domain.probe = None
        probe = domain.probe or next(iter(domain.running_attempts.values()), None)
    if not probe or probe.started_at is None or probe.started_at < incident.last_failure_at or incident.kind == "slow":
        return False
    runtime = state.sites[domain.site].connection.last_polled_at - probe.started_at
    if probe.ended_at is not None or runtime <= max(
        get_probe_runtime(incident), get_min_healthy_runtime(state.sites[domain.site])
    ):
        return False
    handle_probe_success(state, domain, probe, make_reason("probe_running", task=probe.task.name, seconds=runtime))
    record_healthy_start(state, domain, probe)
    return True


def _evaluate_incident(state: CoreState, domain: FailureDomain, incident: Incident) -> None:
    """Attribute an unconfirmed incident's failures to their tasks if those fail in other domains too."""
    if incident.kind != "failing" or incident.is_confirmed or not incident.failures:
        return
    sample = incident.failures[: thresholds.INCIDENT_SAMPLE_FAILURES]
    if all(map(matches_task_failure, sample)):
        reattribute_failures_to_tasks(state, domain, "repeated_on_healthy_site", make_reason("fail_on_healthy_sites"))
    elif not any(can_succeed_elsewhere(state, each, domain.site) for each in incident.comparison_groups):
        reattribute_failures_to_tasks(state, domain, "fails_everywhere", make_reason("fail_on_every_site"))
