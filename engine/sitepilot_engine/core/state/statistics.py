"""Running estimates of task durations and failure rates."""

from collections import deque
from dataclasses import dataclass, field
from math import ceil, log

from sitepilot_engine.core import thresholds


class DurationStatistics:
    """A summary of the latest `window_size` durations, in seconds. It is recomputed after each quarter window."""

    def __init__(self, window_size: int = 200) -> None:
        self.count = 0
        self.median: float | None = None
        self.mean = 0.0
        self.maximum = 0.0
        self.overdue_threshold: float | None = None
        self._window: deque[float] = deque(maxlen=window_size)
        self._next_update_count = 1

    def add_duration(self, seconds: float) -> None:
        self._window.append(seconds)
        self.count += 1
        self.maximum = max(self.maximum, seconds)
        if self.count >= self._next_update_count:
            durations = sorted(self._window)
            self._next_update_count = self.count + 1 + len(durations) // 4
            self.median = durations[len(durations) // 2]
            self.mean = sum(durations) / len(durations)
            self.overdue_threshold = get_overdue_threshold(durations[len(durations) * 9 // 10])


@dataclass(slots=True)
class FailureCounter:
    """Exponentially decaying counts of attempts and failures."""

    attempts: float = 0
    failures: float = 0

    @property
    def failure_fraction(self) -> float:
        return self.failures / max(1, self.attempts)

    def __add__(self, other: FailureCounter) -> FailureCounter:
        return FailureCounter(self.attempts + other.attempts, self.failures + other.failures)

    def __sub__(self, other: FailureCounter) -> FailureCounter:
        return FailureCounter(self.attempts - other.attempts, max(0, self.failures - other.failures))

    def record_result(self, *, has_failed: bool) -> None:
        self.failures = self.failures * thresholds.FAILURE_RATE_DECAY + has_failed
        self.attempts = self.attempts * thresholds.FAILURE_RATE_DECAY + 1


@dataclass(slots=True)
class FailureRates:
    """First attempts are also counted separately, because a retry is more likely to fail on any site."""

    first_attempts: FailureCounter = field(default_factory=FailureCounter)
    all_attempts: FailureCounter = field(default_factory=FailureCounter)

    @property
    def failure_rate(self) -> float:
        return self.get_rate(is_first_attempt=False)

    def __sub__(self, subset: FailureRates) -> FailureRates:
        """Return the rates of the failures that are not in `subset`, which counts the same attempts."""
        first, overall = self.first_attempts, self.all_attempts
        return FailureRates(
            FailureCounter(first.attempts, max(0, first.failures - subset.first_attempts.failures)),
            FailureCounter(overall.attempts, max(0, overall.failures - subset.all_attempts.failures)),
        )

    def get_rate(self, *, is_first_attempt: bool) -> float:
        """Return a smoothed rate. It is never below that of first attempts, which some tasks always fail."""
        first = self.first_attempts
        counts = first if is_first_attempt else self.all_attempts
        return max((counts.failures + 1) / (counts.attempts + 8), first.failures / (first.attempts + 3))

    def record_result(self, *, has_failed: bool, is_first_attempt: bool) -> None:
        self.all_attempts.record_result(has_failed=has_failed)
        if is_first_attempt:
            self.first_attempts.record_result(has_failed=has_failed)


def get_overdue_threshold(expected_seconds: float) -> float:
    return thresholds.OVERDUE_FACTOR * expected_seconds + thresholds.OVERDUE_MARGIN_SECONDS


def get_significant_failure_count(failure_rate: float) -> int:
    """Return the number of consecutive failures whose probability at `failure_rate` is below SIGNIFICANCE_LEVEL."""
    count = ceil(log(thresholds.SIGNIFICANCE_LEVEL) / log(max(failure_rate, thresholds.SIGNIFICANCE_LEVEL)))
    return max(thresholds.MIN_CONSECUTIVE_FAILURES, count)
