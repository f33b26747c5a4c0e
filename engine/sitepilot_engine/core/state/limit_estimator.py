"""Estimates the memory or walltime that the tasks of one group need."""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from math import ceil, inf

_WINDOW_SIZE = 2000
_COVERED_FRACTION = 0.985  # rarer outliers are cheaper to retry than to reserve for
_MIN_REPRESENTATIVE_COUNT = 100
_SMALL_SAMPLE_COUNT = 20
_SMALL_SAMPLE_MARGIN = 1.1  # the largest of a few values is often exceeded
_SLOW_START_TASK_COUNT = 32  # in progress, before the first measurement
_SLOW_START_TASKS_PER_MEASUREMENT = 8
_SLOW_START_SECONDS = 30  # after that, a delay costs more than a wrong request
_HYSTERESIS_FACTOR = 1.03  # a new limit needs new jobs, so it must not alternate between two sizes


@dataclass(slots=True, eq=False)
class LimitEstimator:
    fit_request: Callable[[float], int]  # from a measurement to a request
    get_site_maximum: Callable[[str], float]  # from a site's name
    min_count: int  # of measurements, for an estimate
    rejected_limits: dict[str, float] = field(default_factory=dict)  # by site: the lowest estimate that it refused
    _window: deque[float] = field(default_factory=deque)
    _sorted_window: list[float] = field(default_factory=list)
    _slow_start_deadline: float = inf
    _limit: int = 0
    _running_limit: int = 0  # fits the largest measurement of any running attempt

    def add_measurement(self, value: float) -> None:
        if len(self._window) == _WINDOW_SIZE:
            del self._sorted_window[bisect_left(self._sorted_window, self._window.popleft())]
        self._window.append(value)
        insort(self._sorted_window, value)
        covered_value = self._sorted_window[ceil(len(self._window) * _COVERED_FRACTION) - 1]
        if len(self._window) < _SMALL_SAMPLE_COUNT:
            covered_value *= _SMALL_SAMPLE_MARGIN
        highest_limit = self.fit_request(covered_value * _HYSTERESIS_FACTOR)
        self._limit = max(self.fit_request(covered_value), min(self._limit, highest_limit))

    def add_running_measurement(self, value: float) -> None:
        self._running_limit = max(self._running_limit, self.fit_request(value))

    def admit_task(self, active_count: int, now: float) -> bool:
        """Return whether a task may join the `active_count` in progress. The first refusal starts the timeout."""
        max_count = _SLOW_START_TASK_COUNT + _SLOW_START_TASKS_PER_MEASUREMENT * len(self._window)
        if active_count < max_count:
            return True
        self._slow_start_deadline = min(self._slow_start_deadline, now + _SLOW_START_SECONDS)
        return now >= self._slow_start_deadline

    def get_limit(self, active_count: int) -> int | None:
        """Return the request for a new task, while `active_count` tasks are in progress. None: too few measurements.

        The first tasks to end are the smallest, so running attempts count until those that ended outnumber them.
        """
        count = len(self._window)
        if count < self.min_count:
            return None
        is_representative = count >= min(_WINDOW_SIZE, _MIN_REPRESENTATIVE_COUNT + 2 * active_count)
        return self._limit if is_representative else max(self._limit, self._running_limit)
