"""Pure detectors of attempts that would end sooner elsewhere. An attempt that is only long runs to its end."""

from collections.abc import Iterator
from itertools import islice, takewhile
from math import ceil, inf
from statistics import median_high
from typing import NamedTuple

from sitepilot_engine.core import thresholds
from sitepilot_engine.core.health.duration_comparison import PeerSample, has_trivial_durations, is_comparable_peer
from sitepilot_engine.core.health.idle_attempts import count_active_successes
from sitepilot_engine.core.state.records import AMBIGUOUS_OUTCOMES, Attempt, ComparisonGroup, FailureDomain, TaskGroup
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.statistics import get_overdue_threshold
from sitepilot_engine.core.state.task_table import QUEUED, READY
from sitepilot_engine.model.reasons import Reason, make_reason
from sitepilot_engine.model.states import AttributionRule


class Stragglers(NamedTuple):
    rule_id: AttributionRule
    attempts: list[Attempt]  # of one site
    evidence: Reason
    min_active_seconds: float  # for which an attempt's job must have run unsuspended
    slow_domain: FailureDomain | None = None  # to be frozen


def detect_stragglers(state: CoreState, comparison_group: ComparisonGroup) -> Iterator[Stragglers]:
    """Run the rules `overdue_domain`, `slow_site` and `overdue_attempt`, in that order, on each site."""
    domains = comparison_group.domains.values()
    baseline = min((each.durations.median for each in domains if each.durations.median is not None), default=inf)
    overdue = {domain: _find_overdue_attempts(state, domain, get_overdue_threshold(baseline)) for domain in domains}
    suspects = {
        domain: attempts if _is_frozen_as_slow(state, domain) else _find_suspects(domain, attempts)
        for domain, attempts in overdue.items()
    }
    for domain in domains:
        if not domain.running_attempts or not (overdue[domain] or domain.slowdown > 1):
            continue
        group = next(iter(domain.running_attempts.values())).task.group
        peers = [
            each for each in domains if each is not domain and not suspects[each] and _is_usable(state, group, each)
        ]
        if suspects[domain] and (found := _detect_overdue_domain(state, domain, suspects[domain], peers)):
            yield found
        for node, attempts in _iter_node_suspects(state, overdue[domain]):
            if found := _detect_overdue_domain(state, node, attempts, [domain]):
                yield found
        if found := _detect_slow_site(state, group, domain, peers):
            yield found
        if group.policy.relaunch == "overdue" and (found := _detect_overdue_attempts(state, comparison_group, domain)):
            yield found


def _detect_overdue_domain(
    state: CoreState, domain: FailureDomain, suspects: list[Attempt], peers: list[FailureDomain]
) -> Stragglers | None:
    """Detect that `suspects` are overdue against adjacent tasks on `peers`, too many for chance, and worth moving."""
    if not peers:
        return None
    sample = PeerSample(domain, peers)
    compared = suspects[:: ceil(len(suspects) / thresholds.SLOWDOWN_SAMPLE_COUNT)]
    reference = median_high(map(sample.get_reference_duration, compared))
    related_domains = suspects[0].domains
    if is_idle := suspects[0].idle_since is not None:  # a hang affects every group, and may affect every node
        related_domains += (*state.sites[domain.site].group_domains, *state.sites[domain.site].nodes.values())
    incident = next((each.incident for each in related_domains if each.incident and each.incident.kind == "slow"), None)
    if incident:  # a probe may have no adjacent tasks
        mean_duration = max(peer.durations.mean for peer in peers)
        reference = min(reference, mean_duration if is_idle else max(sample.max_duration, mean_duration))
    median_suspect = suspects[len(suspects) // 2]
    if _is_abnormally_idle(median_suspect):  # no long task explains that
        reference = min(reference, state.estimate_task_duration(median_suspect.comparison_group))
    runtime, expected_seconds = _get_runtime(state, median_suspect), reference * domain.slowdown
    threshold = get_overdue_threshold(expected_seconds)
    if runtime <= threshold:
        return None
    if not incident and not _is_significant(state, domain, suspects, sample, threshold):
        return None
    # Until the peers run out of work, a move gains nothing and the attempts may still end.
    group = median_suspect.task.group
    is_due = _estimate_backlog_seconds(state, group, peers) <= max(2 * reference, sample.max_duration)
    has_gain = is_due and runtime > _estimate_backlog_seconds(state, group, peers, len(suspects)) + reference
    hang_timeout = thresholds.HANG_FACTOR * threshold * (1 + incident.probe_count if incident else 1)
    if not has_gain and (runtime <= hang_timeout or median_suspect.is_known_active):
        return None
    evidence = make_reason("domain_slow", count=len(suspects), seconds=runtime, expected_seconds=reference)
    attempts = [attempt for attempt in suspects if _get_runtime(state, attempt) > threshold]
    return Stragglers("overdue_domain", attempts, evidence, threshold, domain)


def _is_significant(
    state: CoreState, domain: FailureDomain, suspects: list[Attempt], sample: PeerSample, threshold: float
) -> bool:
    """Return whether `suspects`, which have passed `threshold`, are too many to be long tasks."""
    site, median_suspect = state.sites[domain.site], suspects[len(suspects) // 2]
    seconds, is_idle = _get_runtime(state, median_suspect) / domain.slowdown, median_suspect.idle_since is not None
    parent = domain if domain.kind == "node" else site.domain
    all_suspects = _find_suspects(parent, _find_overdue_attempts(state, parent, threshold))  # of every group
    # A range of consecutive tasks may be long for one reason, so it is one observation. So is each other group.
    count = sample.count_ranges(suspects) + len(
        {each.task.group for each in all_suspects} - {median_suspect.task.group}
    )
    level = thresholds.DEGRADED_DOMAIN_SIGNIFICANCE if domain.done_count else thresholds.SLOW_DOMAIN_SIGNIFICANCE
    if is_idle and len(all_suspects) >= max(2, site.slot_limit):  # placement never fills a site with one range of tasks
        count, level = max(count, len(all_suspects)), thresholds.SLOW_DOMAIN_SIGNIFICANCE
    probability = sample.estimate_probability(seconds, state.now)
    if _is_abnormally_idle(median_suspect):  # a range of long tasks does not explain that
        count = max(count, len(suspects))
        probability = min(probability, 1 / (2 + count_active_successes(median_suspect.comparison_group)))
    if is_idle and max(len(suspects), len(all_suspects)) >= min(2, site.slot_limit):
        probability *= threshold / (seconds * domain.slowdown)  # so that a small sample cannot hide a hang for ever
    return probability**count < level


def _is_abnormally_idle(attempt: Attempt) -> bool:
    """Return whether `attempt` has been idle for most of its runtime, although the successes of its group were not."""
    if attempt.idle_since is None or attempt.sampled_at is None:
        return False
    is_mostly_idle = attempt.sampled_at - attempt.idle_since > attempt.idle_since - attempt.start_time
    return is_mostly_idle and count_active_successes(attempt.comparison_group) >= thresholds.MIN_RATE_SAMPLES


def _detect_slow_site(
    state: CoreState, group: TaskGroup, domain: FailureDomain, peers: list[FailureDomain]
) -> Stragglers | None:
    """Detect attempts on a site with a measured slowdown that an idle slot of a faster one would finish sooner."""
    slowdown = domain.slowdown
    if slowdown < thresholds.MIN_RELAUNCH_SLOWDOWN or group.table.counts[READY]:
        return None
    peers = [peer for peer in peers if peer.slowdown == 1 and not has_trivial_durations(peer)]
    free_slots = sum(state.sites[peer.site].free_slots for peer in peers)
    if free_slots <= 0 or any(
        each.comparison_group is group.comparison_group for each in state.stopping_attempts.values()
    ):
        return None
    queue_wait = min(site.expected_queue_wait for peer in peers if (site := state.sites[peer.site]).free_slots > 0)
    sample, delay_seconds = PeerSample(domain, peers), max(queue_wait, _estimate_backlog_seconds(state, group, peers))

    def has_gain(attempt: Attempt) -> bool:
        runtime, reference = _get_runtime(state, attempt), sample.get_reference_duration(attempt)
        seconds = domain.durations.mean if reference == inf else reference * slowdown
        if runtime > thresholds.RELAUNCH_MARGIN * seconds:  # a long task, which is assumed to be half done
            seconds = 2 * runtime
        seconds = max(seconds, (1 + thresholds.MIN_REMAINING_FRACTION) * runtime)
        return seconds - runtime > thresholds.RELAUNCH_MARGIN * (delay_seconds + seconds / slowdown)

    attempts = list(islice(filter(has_gain, reversed(domain.running_attempts.values())), free_slots))
    evidence = make_reason("site_slower", site=domain.site, factor=slowdown)
    return Stragglers("slow_site", attempts, evidence, 0) if attempts else None


def _detect_overdue_attempts(
    state: CoreState, comparison_group: ComparisonGroup, domain: FailureDomain
) -> Stragglers | None:
    threshold = comparison_group.durations.overdue_threshold or inf
    attempts = [
        each for each in _find_overdue_attempts(state, domain, threshold) if not each.task.count_failures("relaunched")
    ]
    evidence = make_reason("attempt_overdue", seconds=state.estimate_task_duration(comparison_group))
    return Stragglers("overdue_attempt", attempts, evidence, threshold) if attempts else None


def _find_overdue_attempts(state: CoreState, domain: FailureDomain, threshold: float) -> list[Attempt]:
    oldest = takewhile(lambda attempt: _get_runtime(state, attempt) > threshold, domain.running_attempts.values())
    return [each for each in oldest if not each.stop_reason and not _has_run_long_elsewhere(state, each)]


def _find_suspects(domain: FailureDomain, overdue: list[Attempt]) -> list[Attempt]:
    """Return the `overdue` attempts that started after every success in `domain`, if they are most of its attempts."""
    suspects = [attempt for attempt in overdue if attempt.start_order > domain.last_success_start]
    return suspects if 2 * len(suspects) > len(domain.running_attempts) else []


def _is_frozen_as_slow(state: CoreState, domain: FailureDomain) -> bool:
    domains = (domain, state.sites[domain.site].domain)
    return any(each.state != "candidate" and each.incident and each.incident.kind == "slow" for each in domains)


def _iter_node_suspects(state: CoreState, overdue: list[Attempt]) -> Iterator[tuple[FailureDomain, list[Attempt]]]:
    attempts_by_node: dict[FailureDomain, list[Attempt]] = {}
    for attempt in overdue:
        if attempt.node and len(nodes := state.sites[attempt.site].nodes) > 1:
            attempts_by_node.setdefault(nodes[attempt.node], []).append(attempt)
    for node, attempts in attempts_by_node.items():
        if len(suspects := _find_suspects(node, attempts)) > (0 if node.incident else 1):
            yield node, suspects


def _is_usable(state: CoreState, group: TaskGroup, domain: FailureDomain) -> bool:
    return is_comparable_peer(state, domain) and state.is_candidate_site(state.sites[domain.site], group)


def _estimate_backlog_seconds(
    state: CoreState, group: TaskGroup, peers: list[FailureDomain], added_count: int = 0
) -> float:
    """Return the seconds in which `peers` would start the waiting tasks of `group`, and `added_count` more."""
    sites = [(state.sites[peer.site], max(peer.durations.mean, 1e-3)) for peer in peers]
    throughput = sum(site.slot_limit / seconds for site, seconds in sites)
    task_count = group.table.ready_count + group.table.counts[QUEUED] + added_count
    return task_count / max(throughput, 1e-9) + min(
        0 if site.used_slots else site.expected_queue_wait for site, _ in sites
    )


def _get_runtime(state: CoreState, attempt: Attempt) -> float:
    return state.sites[attempt.site].connection.last_polled_at - attempt.start_time


def _has_run_long_elsewhere(state: CoreState, attempt: Attempt) -> bool:
    """Return whether another site has already shown that the task is about as long as `attempt` has run."""
    return any(
        failure.site != attempt.site
        and (failure.outcome in AMBIGUOUS_OUTCOMES or (failure.outcome == "relaunched" and attempt.idle_since is None))
        and get_overdue_threshold(failure.duration) > _get_runtime(state, attempt)
        for failure in attempt.task.failures
    )
