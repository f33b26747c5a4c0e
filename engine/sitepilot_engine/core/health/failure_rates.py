"""Detects a flaky domain, whose failures are too frequent but not consecutive, by comparing it with its peers."""

from collections.abc import Iterable
from math import inf, sqrt

from sitepilot_engine.core import thresholds
from sitepilot_engine.core.health.attribution import (
    Attribution,
    apply_attribution,
    attribute_to_domain,
    get_domain_blame,
)
from sitepilot_engine.core.health.circuit_breaker import freeze_domain
from sitepilot_engine.core.state.records import AMBIGUOUS_OUTCOMES, Attempt, FailureDomain
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.statistics import FailureCounter
from sitepilot_engine.core.tasks.failure_similarity import get_healthy_runtime
from sitepilot_engine.model.reasons import Reason, make_reason


def compare_failure_rates(state: CoreState, domains: list[FailureDomain]) -> None:
    """Mark as flaky each of `domains` whose first attempts fail significantly more often than the others'."""
    candidate_domains = [domain for domain in domains if domain.is_flaky or _has_enough_failures(domain)]
    if not candidate_domains:
        return
    healthy_total = sum((domain.first_attempts for domain in domains if _is_healthy(domain)), FailureCounter())
    for domain in candidate_domains:
        if domain.kind == "group" and (reason := _detect_frequent_early_failures(domain, domains)):
            _mark_flaky(state, domain, reason)
            continue
        counts = domain.first_attempts
        peer_counts = healthy_total - counts if _is_healthy(domain) else healthy_total
        if peer_counts.attempts - peer_counts.failures < thresholds.MIN_RATE_SAMPLES or not counts.attempts:
            continue
        rate, peer_rate = counts.failure_fraction, peer_counts.failure_fraction
        pooled_rate = (counts + peer_counts).failure_fraction
        standard_error = sqrt(pooled_rate * (1 - pooled_rate) * (1 / counts.attempts + 1 / peer_counts.attempts))
        if rate > 2 * peer_rate and rate - peer_rate >= thresholds.Z_SCORE_THRESHOLD * standard_error:
            _mark_flaky(state, domain, make_reason("high_failure_rate", rate=rate, peer_rate=peer_rate))
        elif domain.is_flaky and rate - peer_rate <= standard_error:
            domain.is_flaky = False
            if not domain.incident:
                domain.reason = ""


def appears_less_reliable(domain: FailureDomain, peer: FailureDomain) -> bool:
    """Compare two rates with no significance test. The retries of `peer` count: a small site may get little else."""
    peer_counts = peer.rates.all_attempts
    peer_rate = (peer_counts.failures + 1) / (peer_counts.attempts + len(peer.running_attempts) + 2)
    return domain.first_attempts.failure_fraction > 2 * peer_rate


def detect_flaky_site_failure(failure: Attempt) -> Attribution | None:
    """Attribute an ambiguous failure on a flaky site to that site, so that it costs no retry."""
    is_refunded = failure.group_domain.is_flaky and failure.outcome in AMBIGUOUS_OUTCOMES
    return attribute_to_domain("flaky_domain", failure, failure.group_domain) if is_refunded else None


def count_early_failures(success: Attempt) -> None:
    """Count, in their domains, the task's failures that `success` shows to have been early."""
    for failure in _find_early_failures([*success.task.failures, success]):
        for domain in failure.domains:
            domain.early_failure_count += 1


def detect_early_failures(state: CoreState, attempt: Attempt) -> list[Attribution]:
    """Attribute the early failures of the attempt's task to domains where those are twice as common as in peers."""
    attributions = []
    for failure in _find_early_failures(attempt.task.failures):
        domain = next((each for each in failure.subdomains if _has_more_early_failures(state, failure, each)), None)
        if domain and failure.blame == "task":
            seconds = max(other.duration for other in attempt.task.failures)
            evidence = make_reason("ran_longer_elsewhere", seconds=seconds)
            attributions.append(Attribution("early_failure", failure, get_domain_blame(domain), evidence))
    return attributions


def _has_enough_failures(domain: FailureDomain) -> bool:
    if domain.early_failure_count >= thresholds.MIN_FLAKY_EARLY_FAILURES:
        return True
    has_samples = domain.rates.first_attempts.failures >= thresholds.MIN_RATE_SAMPLES
    return domain.accepts_work and bool(domain.task_blamed_failures) and has_samples


def _detect_frequent_early_failures(domain: FailureDomain, domains: list[FailureDomain]) -> Reason | None:
    """An early failure is seldom the task's own, so far fewer of them show a flaky domain than of other failures."""
    peers = [peer for peer in domains if peer is not domain and not peer.is_flaky and peer.done_count]
    if domain.early_failure_count < thresholds.MIN_FLAKY_EARLY_FAILURES or not peers or not domain.done_count:
        return None
    rate, peer_rate = _get_early_failure_rate([domain]), _get_early_failure_rate(peers)
    if rate < max(thresholds.MIN_FLAKY_EARLY_FAILURE_RATE, thresholds.FLAKY_EARLY_FAILURE_FACTOR * peer_rate):
        return None
    return make_reason("high_early_failure_rate", rate=rate, peer_rate=peer_rate)


def _is_healthy(domain: FailureDomain) -> bool:
    return domain.accepts_work and not domain.is_flaky


def _mark_flaky(state: CoreState, domain: FailureDomain, reason: Reason) -> None:
    """Refund the retries that `domain` cost. A node, or a site whose failures cannot be retried, is frozen instead."""
    failures = [failure for failure in domain.task_blamed_failures if failure.blame == "task"]
    domain.task_blamed_failures.clear()
    must_freeze = domain.kind == "node" or any(failure.task.group.policy.is_at_most_once for failure in failures)
    if failures and domain.accepts_work and must_freeze:
        freeze_domain(state, domain, "failing", reason, failures, "flaky_domain")
    elif domain.kind != "node":
        if not domain.is_flaky:
            state.log(make_reason("site_flaky", site=domain.site, reason=reason), site=domain.site)
        domain.reason, domain.is_flaky = reason, True
        for failure in failures:
            apply_attribution(state, attribute_to_domain("flaky_domain", failure, domain))


def _find_early_failures(attempts: list[Attempt]) -> list[Attempt]:
    """Return the ambiguous failures among one task's `attempts` that were much shorter than its longest attempt."""
    # An attempt that hung, or that a domain failed, does not show how far its task gets.
    progressing = (each for each in attempts if each.outcome != "idle" and each.blame not in ("site", "node"))
    longest = max(progressing, key=lambda attempt: attempt.duration, default=None)
    if not longest:
        return []
    if longest.comparison_group.is_early(longest) and longest.duration < thresholds.MAX_STARTUP_SECONDS:
        return []
    domain = longest.comparison_group.domains.get(longest.site)  # a `resume` may have removed the site
    longest_seconds = longest.duration / (domain.slowdown if domain else 1)
    unexplained = (attempt for attempt in attempts if attempt.outcome in AMBIGUOUS_OUTCOMES and not attempt.incident)
    return [
        failure
        for failure in unexplained
        if longest_seconds > get_healthy_runtime([failure])
        and failure.duration < (failure.comparison_group.durations.mean or inf) / 2  # `longest` may be on a slow site
    ]


def _has_more_early_failures(state: CoreState, failure: Attempt, domain: FailureDomain) -> bool:
    siblings = state.sites[failure.site].nodes if domain.kind == "node" else failure.comparison_group.domains
    peers = [peer for peer in siblings.values() if peer is not domain and _is_healthy(peer)]
    return bool(peers) and _get_early_failure_rate([domain]) > 2 * _get_early_failure_rate(peers)


def _get_early_failure_rate(domains: Iterable[FailureDomain]) -> float:
    early_count = ended_count = 0
    for domain in domains:
        early_count += domain.early_failure_count
        ended_count += domain.done_count + domain.failed_count
    return early_count / max(1, ended_count)
