"""Each domain's list of consecutive failures: those that nothing has explained yet.

The list follows start order. A failure stays in it until an attempt that started later in the domain succeeds, or
runs much longer than the failure did. That shows that the domain was healthy, so the task caused the failure.
"""

from collections import deque
from collections.abc import Container
from itertools import islice

from sitepilot_engine.core import thresholds
from sitepilot_engine.core.health.attribution import Attribution, apply_attribution
from sitepilot_engine.core.state.records import (
    AMBIGUOUS_OUTCOMES,
    SITE_FAULT_OUTCOMES,
    Attempt,
    ComparisonGroup,
    FailureDomain,
    record_domain_results,
)
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.site import SiteModel
from sitepilot_engine.core.tasks.failure_similarity import get_healthy_runtime, has_same_signature, is_explained_by_task
from sitepilot_engine.model.reasons import make_reason


def add_failure(state: CoreState, failure: Attempt) -> None:
    """Add `failure` to each of its domains that no later attempt has shown healthy. Its own runtime does not count."""
    for domain in failure.domains:
        if failure.start_order >= domain.last_healthy_start or failure.outcome in SITE_FAULT_OUTCOMES:
            append_failure(domain, failure)
            state.suspect_domains[domain] = None
    if not failure.pending_domain_count:
        _confirm_task_failure(state, failure)


def append_failure(domain: FailureDomain, failure: Attempt) -> None:
    if len(domain.consecutive_failures) >= thresholds.MAX_RETAINED_FAILURES:
        domain.consecutive_failures.popleft().pending_domain_count -= 1
    domain.consecutive_failures.append(failure)
    failure.pending_domain_count += 1


def remove_failures(domain: FailureDomain, failures: Container[Attempt]) -> None:
    """Remove `failures` from the list of `domain` without blaming their tasks, because they have another cause."""
    for failure in domain.consecutive_failures:
        failure.pending_domain_count -= failure in failures
    domain.consecutive_failures = deque(failure for failure in domain.consecutive_failures if failure not in failures)


def record_healthy_start(state: CoreState, domain: FailureDomain, attempt: Attempt) -> None:
    """Record that `domain` was healthy when `attempt` started, which clears the failures that started before it."""
    domain.last_healthy_start = max(domain.last_healthy_start, attempt.start_order)
    cleared = [failure for failure in domain.consecutive_failures if failure.start_order < domain.last_healthy_start]
    if cleared:
        remove_failures(domain, set(cleared))
        for failure in cleared:
            if not failure.pending_domain_count:
                _confirm_task_failure(state, failure)


def update_max_early_failure_seconds(site: SiteModel) -> None:
    """A site can have two faults: an attempt that outlasts the newest failures may fail as earlier ones did."""
    failures = (each for each in site.recent_attempts if each.blame in ("site", "node") and each.outcome == "exit")
    durations = (
        each.duration
        for each in failures
        if each.comparison_group.has_succeeded and each.comparison_group.is_early(each)
    )
    site.domain.max_early_failure_seconds = max(durations, default=0)


def get_min_healthy_runtime(site: SiteModel) -> float:
    """Without shared files, an attempt counts as running from the start of its job, so also during `setup`."""
    if not site.config.shared_files and any(attempt.outcome == "setup" for attempt in site.recent_attempts):
        return thresholds.MAX_SETUP_SECONDS
    return thresholds.EARLY_FAILURE_MARGIN * site.domain.max_early_failure_seconds


def evaluate_running_attempts(state: CoreState, domain: FailureDomain) -> int:
    """Record the newest attempt that has reached the healthy runtime, and return the number that are too new."""
    if not domain.consecutive_failures:
        return 0
    healthy_runtime = max(
        get_healthy_runtime(_get_newest_failures(domain)), get_min_healthy_runtime(state.sites[domain.site])
    )
    earliest_start = domain.consecutive_failures[0].start_time - healthy_runtime
    polled_at = state.sites[domain.site].connection.last_polled_at
    undecided_count = 0
    for attempt in reversed(domain.running_attempts.values()):
        if attempt.start_time < earliest_start:
            break
        if polled_at - attempt.start_time > healthy_runtime:
            record_healthy_start(state, domain, attempt)
            break
        undecided_count += 1
    return undecided_count


def get_unexplained_failures(domain: FailureDomain) -> list[Attempt]:
    """Return the consecutive failures, newest first, except a task's repeats and those that its history explains."""
    by_task = {
        failure.task if failure.blame == "task" else failure: failure
        for failure in _get_newest_failures(domain)
        if failure.outcome in SITE_FAULT_OUTCOMES or not is_explained_by_task(failure)
    }
    return list(by_task.values())


def can_succeed_elsewhere(state: CoreState, comparison_group: ComparisonGroup, site_name: str) -> bool:
    """Return whether `comparison_group` has succeeded, or may be about to in another domain than the failing one."""
    if comparison_group.fails_everywhere:
        return False
    if comparison_group.has_succeeded or has_healthy_node(state, site_name, thresholds.MIN_HEALTHY_RUNTIME_SECONDS):
        return True
    return any(
        (domain.live_count or _awaits_first_attempt(state.sites[name], domain))
        and state.sites[name].domain.accepts_work
        and domain.accepts_work
        and (
            len(domain.consecutive_failures) < comparison_group.significant_failure_count
            or has_long_running_attempt(state, domain)
        )
        for name, domain in comparison_group.domains.items()
        if name != site_name
    )


def has_long_running_attempt(state: CoreState, domain: FailureDomain, min_seconds: float = 0) -> bool:
    """Return whether an attempt in `domain` has run for `min_seconds`, and much longer than the site's failures."""
    site, oldest = state.sites[domain.site], next(iter(domain.running_attempts.values()), None)
    durations = [attempt.duration for attempt in site.recent_attempts if attempt.outcome in AMBIGUOUS_OUTCOMES]
    if not oldest or not durations:
        return False
    runtime = site.connection.last_polled_at - oldest.start_time
    return runtime > max(min_seconds, thresholds.HEALTHY_RUNTIME_FACTOR * max(durations))


def has_healthy_node(state: CoreState, site_name: str, min_seconds: float) -> bool:
    """Return whether a node with no failures has a long-running attempt."""
    nodes = (node for node in state.sites[site_name].nodes.values() if node.running_attempts and not node.failed_count)
    return any(has_long_running_attempt(state, node, min_seconds) for node in nodes)


def _awaits_first_attempt(site: SiteModel, domain: FailureDomain) -> bool:
    """Return whether `site` is still connecting, or other groups fill it and that of `domain` has not failed there."""
    is_full = site.connection.is_up and 0 < site.slot_limit <= site.used_slots
    return site.connection.state == "connecting" or (is_full and not domain.failed_count)


def _get_newest_failures(domain: FailureDomain) -> list[Attempt]:
    return list(islice(reversed(domain.consecutive_failures), thresholds.EVALUATED_FAILURES))


def _confirm_task_failure(state: CoreState, failure: Attempt) -> None:
    """Count `failure`, which every one of its domains has cleared, as the task's own."""
    if failure.outcome not in AMBIGUOUS_OUTCOMES or failure.incident:
        return
    record_domain_results(failure, has_failed=True)
    if failure.blame != "task":
        return
    failure.comparison_group.record_result(failure, has_failed=True)
    failure.evidence = (make_reason("other_tasks_succeeded"), *failure.evidence)
    state.save_attempt(failure)
    for domain in failure.subdomains:
        domain.task_blamed_failures.append(failure)
    for attribution in _detect_repeats_on_healthy_site(failure):
        apply_attribution(state, attribution)


def _detect_repeats_on_healthy_site(failure: Attempt) -> list[Attribution]:
    """Attribute to the task its failures in unconfirmed incidents that have the signature of `failure`."""
    evidence = make_reason("same_failure_on_healthy_site", site=failure.site)
    return [
        Attribution("repeated_on_healthy_site", other, "task", evidence)
        for other in failure.task.failures
        if other.incident and not other.incident.is_confirmed and not other.group_domain.is_flaky
        if has_same_signature(other, failure)
    ]
