"""The evidence about sites that the attempts in the store do not show. It is stored as JSON, for a `resume`."""

from collections import deque
from itertools import islice
from math import inf

from msgspec import Struct

from sitepilot_engine.core import thresholds
from sitepilot_engine.core.health.circuit_breaker import update_excluded_nodes
from sitepilot_engine.core.health.consecutive_failures import append_failure
from sitepilot_engine.core.state.records import (
    AMBIGUOUS_OUTCOMES,
    Attempt,
    FailureDomain,
    Incident,
    IncidentKind,
    StartOrder,
)
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.site import SiteModel
from sitepilot_engine.core.state.statistics import FailureRates
from sitepilot_engine.core.state.task_table import FAILED
from sitepilot_engine.core.tasks.failure_similarity import get_probe_runtime
from sitepilot_engine.model.reasons import render_message


class DomainSnapshot(Struct):
    done_count: int
    failed_count: int
    rates: FailureRates
    early_failure_count: int
    last_healthy_start: StartOrder
    is_flaky: bool
    reason: str
    freeze: tuple[IncidentKind, float] | None  # the kind of its incident, and the runtime that thaws it


class SiteSnapshot(Struct):
    domain: DomainSnapshot
    groups: dict[str, DomainSnapshot]  # by domain name
    nodes: dict[str, DomainSnapshot]
    eviction_ages: list[float]
    restart_period: float | None
    lost_seconds: float
    scheduler_reason: str


class HealthSnapshot(Struct):
    generation: int  # of the catalog. After a change of the files, the evidence no longer applies.
    sites: dict[str, SiteSnapshot]
    group_rates: dict[str, tuple[FailureRates, FailureRates]]  # `rates` and `early_rates`, by comparison group
    refundable_tasks: set[tuple[str, int]]  # the group and index of failed tasks whose blame may still change


def capture_health(state: CoreState) -> HealthSnapshot:
    """Return the evidence about the sites, and about the groups and nodes that have had a failure."""
    failed_sites = [site for site in state.sites.values() if site.domain.failed_count or site.domain.incident]
    groups = [
        group
        for group in (state.comparison_groups if failed_sites else ())
        if any(map(_has_evidence, group.domains.values()))
    ]
    sites = {
        name: _capture_site(site, [group.domains[name] for group in groups if name in group.domains])
        for name, site in state.sites.items()
    }
    group_rates = {group.name: (group.rates, group.early_rates) for group in groups}
    refundable_tasks = {
        (failure.task.group.name, failure.task.index)
        for domain in state.suspect_domains
        for failure in islice(reversed(domain.consecutive_failures), thresholds.EVALUATED_FAILURES)
        if failure.task.group.table.states[failure.task.index] == FAILED
        and not failure.comparison_group.fails_everywhere
    }
    return HealthSnapshot(state.generation, sites, group_rates, refundable_tasks)


def restore_health(state: CoreState, snapshot: HealthSnapshot) -> None:
    """Apply `snapshot`, which is of the current generation, after the stored attempts have been adopted."""
    for name, stored in snapshot.sites.items():
        _restore_site(state, state.sites[name], stored)
    for comparison_group in state.comparison_groups:
        if rates := snapshot.group_rates.get(comparison_group.name):
            comparison_group.rates, comparison_group.early_rates = rates
    tasks = (task for group in state.groups.values() for task in group.active_tasks.values())
    for failure in sorted((each for task in tasks for each in task.failures), key=lambda each: each.start_order):
        if failure.blame == "task" and failure.outcome in AMBIGUOUS_OUTCOMES and failure.generation == state.generation:
            _restore_failure(state, failure)


def _has_evidence(domain: FailureDomain) -> bool:
    return bool(domain.failed_count or domain.incident)


def _capture_site(site: SiteModel, group_domains: list[FailureDomain]) -> SiteSnapshot:
    history = site.evictions
    return SiteSnapshot(
        _capture_domain(site.domain),
        {domain.name: _capture_domain(domain) for domain in group_domains},
        {name: _capture_domain(node) for name, node in site.nodes.items() if _has_evidence(node)},
        list(history.job_ages),
        history.restart_period,
        history.lost_seconds,
        history.scheduler_reason,
    )


def _capture_domain(domain: FailureDomain) -> DomainSnapshot:
    return DomainSnapshot(
        domain.done_count,
        domain.failed_count,
        domain.rates,
        domain.early_failure_count,
        domain.last_healthy_start,
        domain.is_flaky,
        render_message(domain.reason),
        (domain.incident.kind, get_probe_runtime(domain.incident))
        if domain.incident and domain.state != "candidate"
        else None,
    )


def _restore_site(state: CoreState, site: SiteModel, stored: SiteSnapshot) -> None:
    _restore_domain(state, site.domain, stored.domain)
    for domain in site.group_domains:
        if domain.name in stored.groups:
            _restore_domain(state, domain, stored.groups[domain.name])
    for name, stored_node in stored.nodes.items():
        _restore_domain(state, site.get_node(name), stored_node)
    update_excluded_nodes(state, site)
    history = site.evictions
    history.job_ages = deque(stored.eviction_ages, history.job_ages.maxlen)
    history.restart_period, history.lost_seconds = stored.restart_period, stored.lost_seconds
    history.scheduler_reason = stored.scheduler_reason


def _restore_domain(state: CoreState, domain: FailureDomain, stored: DomainSnapshot) -> None:
    domain.done_count = max(domain.done_count, stored.done_count)
    domain.failed_count = max(domain.failed_count, stored.failed_count)
    domain.rates, domain.early_failure_count = stored.rates, stored.early_failure_count
    domain.last_healthy_start, domain.is_flaky, domain.reason = (
        stored.last_healthy_start,
        stored.is_flaky,
        stored.reason,
    )
    if stored.freeze:
        kind, probe_runtime = stored.freeze
        # The operator may have repaired a site, so its probe is due at once.
        last_failure_at = state.now if domain.kind == "node" else -inf
        domain.state, domain.incident = (
            "frozen",
            Incident(kind, state.now, last_failure_at, restored_probe_runtime=probe_runtime),
        )
        state.suspect_domains[domain] = None


def _restore_failure(state: CoreState, failure: Attempt) -> None:
    """Index `failure` in its domains again, so that later evidence can still refund its retry."""
    site = state.sites[failure.site]
    failure.domains = (site.domain, failure.group_domain, *([site.get_node(failure.node)] if failure.node else ()))
    for domain in failure.domains:
        if failure.start_order >= domain.last_healthy_start:
            append_failure(domain, failure)
            state.suspect_domains[domain] = None
    for domain in () if failure.pending_domain_count else failure.subdomains:
        domain.task_blamed_failures.append(failure)
