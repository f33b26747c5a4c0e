"""Compares an attempt's duration with those of adjacent tasks that ran elsewhere during the same period.

Durations in a sweep depend on the parameters, so only tasks with nearby indexes are comparable. The first tasks to
finish are the shortest, so an attempt that is still running counts as infinitely long.
"""

from bisect import bisect
from collections.abc import Callable, Iterable
from itertools import islice, pairwise
from math import inf, log, sqrt
from statistics import median, median_high

from sitepilot_engine.core import thresholds
from sitepilot_engine.core.state.records import Attempt, ComparisonGroup, FailureDomain
from sitepilot_engine.core.state.run import CoreState


class PeerSample:
    """The recent successes and the oldest running attempts of `peers`, which are group domains."""

    def __init__(self, domain: FailureDomain, peers: Iterable[FailureDomain]) -> None:
        # A broken site can exit 0 at once. Such durations are comparable only if `domain` has them too.
        min_seconds = 0 if has_trivial_durations(domain) else thresholds.MIN_COMPARABLE_SECONDS
        attempts: list[Attempt] = []
        for peer in peers:
            attempts += (success for success in peer.recent_successes if success.duration >= min_seconds)
            attempts += islice(peer.running_attempts.values(), thresholds.RECENT_SUCCESS_COUNT)
        self._attempts = sorted((each for each in attempts if not each.is_in_domain(domain)), key=_get_task_index)

    @property
    def max_duration(self) -> float:
        return max((attempt.duration for attempt in self._attempts), default=0)

    def get_reference_duration(self, attempt: Attempt) -> float:
        """Return the seconds that the task of `attempt` would take on the peers, or inf if that is unknown.

        It is the higher of the medians before and after the task, so that a step in the durations has no effect.
        """
        earlier, later = self._find_adjacent_attempts(attempt)
        seconds = max((median_high(map(_get_final_duration, side)) for side in (earlier, later) if side), default=inf)
        if later:
            return seconds
        return inf if attempt.idle_since is None else seconds * thresholds.MAX_DURATION_STEP_FACTOR

    def get_typical_duration(self, attempt: Attempt) -> float:
        """Return the median duration of the adjacent tasks on both sides, or inf if that is unknown."""
        earlier, later = self._find_adjacent_attempts(attempt)
        return median(map(_get_final_duration, earlier + later)) if later else inf

    def count_ranges(self, attempts: list[Attempt]) -> int:
        """Return the number of task ranges that `attempts` form, where a task of the sample separates two."""
        return len({bisect(self._attempts, attempt.task.index, key=_get_task_index) for attempt in attempts})

    def estimate_spread(self) -> float:
        """Return the mean absolute logarithm of the duration ratio of two adjacent tasks."""
        durations = [attempt.duration for attempt in self._attempts if attempt.duration > 0]
        return sum(abs(log(first / second)) for first, second in pairwise(durations)) / max(1, len(durations) - 1)

    def estimate_probability(self, min_seconds: float, now: float) -> float:
        """Return the probability that an attempt on the peers runs for longer than `min_seconds`."""
        long_count = sum((each.ended_at or now) - each.start_time > min_seconds for each in self._attempts)
        ended_count = sum(each.ended_at is not None for each in self._attempts)
        return min(1, (long_count + 1) / (ended_count + 2))

    def _find_adjacent_attempts(self, attempt: Attempt) -> tuple[list[Attempt], list[Attempt]]:
        position = bisect(self._attempts, attempt.task.index, key=_get_task_index)
        start, end = max(0, position - thresholds.ADJACENT_TASK_COUNT), position + thresholds.ADJACENT_TASK_COUNT
        return self._attempts[start:position], self._attempts[position:end]


def has_trivial_durations(domain: FailureDomain) -> bool:
    seconds = domain.durations.median
    return seconds is not None and seconds < thresholds.MIN_COMPARABLE_SECONDS


def is_comparable_peer(state: CoreState, domain: FailureDomain) -> bool:
    """On a site in a restart loop only the short tasks succeed, so its durations are biased."""
    return domain.durations.count > 0 and state.sites[domain.site].evictions.restart_period is None


def update_slowdowns(state: CoreState, comparison_group: ComparisonGroup) -> None:
    """Set `slowdown` in each domain of `comparison_group` that has new evidence."""
    domains = [each for each in comparison_group.domains.values() if each.durations.count]
    comparable = [
        each
        for each in domains
        if each.accepts_work and is_comparable_peer(state, each) and not has_trivial_durations(each)
    ]
    fastest = min(comparable, key=lambda each: (each.slowdown, each.durations.mean), default=None)
    if not fastest:
        return
    for domain in domains:
        # A slow site has few successes, so those of the fastest site also count: its running attempts have aged.
        success_count = domain.durations.count + fastest.durations.count
        if domain.measured_success_count != success_count:
            domain.measured_success_count = success_count
            if domain is fastest:
                domain.slowdown = 1
            elif domain.slowdown > 1 or domain.durations.mean > thresholds.MIN_SLOWDOWN * fastest.durations.mean:
                peers = [each for each in comparable if each is fastest or (each.slowdown == 1 and each is not domain)]
                domain.slowdown = _measure_slowdown(state, domain, PeerSample(domain, peers))


def _measure_slowdown(state: CoreState, domain: FailureDomain, sample: PeerSample) -> float:
    """Return the median duration ratio of `domain` to `sample`, or 1 unless it is significantly above MIN_SLOWDOWN."""
    if domain.slowdown == 1:
        ratios = _list_ratios(state, domain, sample.get_reference_duration)
        if not ratios or ratios[len(ratios) // 4] <= thresholds.MIN_SLOWDOWN:
            return 1
        if log(median(ratios)) <= thresholds.SLOWDOWN_Z_SCORE * sample.estimate_spread() / sqrt(len(ratios)):
            return 1
    # The reference durations are high, which makes the test above safe but would understate the slowdown.
    slowdown = median(_list_ratios(state, domain, sample.get_typical_duration) or [domain.slowdown])
    return slowdown if slowdown > thresholds.MIN_SLOWDOWN else 1


def _list_ratios(state: CoreState, domain: FailureDomain, get_duration: Callable[[Attempt], float]) -> list[float]:
    """Return, in order, the durations of the newest attempts of `domain` over their `get_duration`."""
    count, polled_at = thresholds.SLOWDOWN_SAMPLE_COUNT, state.sites[domain.site].connection.last_polled_at

    def compute_ratios(attempts: Iterable[Attempt]) -> list[float]:
        pairs = (((each.ended_at or polled_at) - each.start_time, get_duration(each)) for each in attempts)
        return sorted(seconds / reference for seconds, reference in pairs if 0 < reference < inf)

    if not (ratios := compute_ratios(sorted(domain.recent_successes, key=lambda each: each.start_order)[-count:])):
        return []
    # The successes are the shorter attempts. A running attempt counts once it is known to be above their median.
    active = (each for each in islice(domain.running_attempts.values(), count) if each.idle_since is None)
    return sorted(ratios + [ratio for ratio in compute_ratios(active) if ratio > median(ratios)][: len(ratios)])


def _get_task_index(attempt: Attempt) -> int:
    return attempt.task.index


def _get_final_duration(attempt: Attempt) -> float:
    return inf if attempt.ended_at is None else attempt.duration
