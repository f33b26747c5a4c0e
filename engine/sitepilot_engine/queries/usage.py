"""Compares what attempts and groups use with what they request."""

from collections.abc import Callable, Iterable
from statistics import median_high

from sitepilot_engine.formatting import format_duration, format_size
from sitepilot_engine.model.request_sizes import fit_cores, fit_memory, fit_walltime
from sitepilot_engine.model.usage import AttemptUsage, Distribution, GroupUsage, ResourceUsage, compute_busy_cores
from sitepilot_engine.model.views import AttemptView

HISTOGRAM_BIN_COUNT = 20
# A request is oversized if it exceeds the one that fits both by this factor and by the resource's minimum excess.
_OVERSIZE_FACTOR = 2
_MIN_EXCESS_BYTES = 512 << 20
_MIN_EXCESS_CORES = 2
_MIN_EXCESS_SECONDS = 3600


def summarize_group_usage(group: str, attempts: list[AttemptUsage]) -> GroupUsage:
    """Summarize `attempts`. Only successes show a task's time and cores; any attempt shows memory that it needs."""
    successes = [attempt for attempt in attempts if attempt.outcome == "done"]
    busy_cores = (compute_busy_cores(each.cpu_seconds, each.duration) for each in successes)
    peaks, durations = (each.max_rss_bytes for each in attempts), (each.duration for each in successes)
    return GroupUsage(
        group=group,
        sampled_attempt_count=len(attempts),
        memory=_compare_usage((each.requested_memory_bytes for each in attempts), peaks, fit_memory, _MIN_EXCESS_BYTES),
        cores=_compare_usage((each.requested_cores for each in attempts), busy_cores, fit_cores, _MIN_EXCESS_CORES),
        walltime=_compare_usage(
            (each.requested_walltime_seconds for each in attempts), durations, fit_walltime, _MIN_EXCESS_SECONDS
        ),
    )


def describe_attempt_usage(attempt: AttemptView) -> str:
    """Return text such as "3m of CPU time, and 1.2G of memory at its peak (4G requested)", or "" if it is unknown."""
    parts = []
    if attempt.cpu_seconds is not None:
        parts.append(f"{format_duration(attempt.cpu_seconds)} of CPU time")
    if attempt.max_rss_bytes is not None:
        request = f" ({format_size(limit)} requested)" if (limit := attempt.requested_memory_bytes) else ""
        parts.append(f"{format_size(attempt.max_rss_bytes)} of memory at its peak{request}")
    return ", and ".join(parts)


def _compare_usage(
    requests: Iterable[float | None],
    measurements: Iterable[float | None],
    fit_request: Callable[[float], float],
    min_excess: float,
) -> ResourceUsage:
    known_requests = [request for request in requests if request is not None]
    requested = median_high(known_requests) if known_requests else None
    used = _compute_distribution(sorted(value for value in measurements if value is not None))
    suggested = fit_request(used.maximum) if used else None
    is_oversized = bool(
        requested and suggested and requested >= max(_OVERSIZE_FACTOR * suggested, suggested + min_excess)
    )
    return ResourceUsage(requested=requested, used=used, suggested=suggested, is_oversized=is_oversized)


def _compute_distribution(sorted_values: list[float]) -> Distribution | None:
    if not sorted_values:
        return None
    count, maximum = len(sorted_values), sorted_values[-1]
    histogram = [0] * HISTOGRAM_BIN_COUNT
    for value in sorted_values:
        histogram[min(HISTOGRAM_BIN_COUNT - 1, int(HISTOGRAM_BIN_COUNT * value / (maximum or 1)))] += 1
    return Distribution(
        median=sorted_values[count // 2], p95=sorted_values[count * 95 // 100], maximum=maximum, histogram=histogram
    )
