"""Time series of a run: its history for the report, and its throughput and site samples for the console."""

from array import array
from bisect import bisect_left
from collections import defaultdict
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import Literal

from sitepilot_engine.model.history import TIME_STEP_COUNT, NodeHistory, RunHistory, SiteHistory, create_time_series
from sitepilot_engine.model.status import Status
from sitepilot_engine.model.views import SiteSample
from sitepilot_engine.store.reader import FAILED_OUTCOMES, StoreReader

_MIN_DURATION_SECONDS = 0.001


def compute_run_history(reader: StoreReader, status: Status) -> RunHistory:
    """Aggregate, in one pass, the attempts between `status.started` and `status.updated`."""
    run_start, run_end = status.started, max(status.updated, status.started + _MIN_DURATION_SECONDS)
    steps_per_second = TIME_STEP_COUNT * (1 - 1e-9) / (run_end - run_start)  # `run_end` falls in the last step
    sites = defaultdict(SiteHistory, {name: SiteHistory() for name in status.sites})
    # Each node has difference arrays for `running` and `failing`, so an attempt's cost is independent of its duration.
    nodes: dict[tuple[str, str], tuple[SiteHistory, NodeHistory, array[float], array[float]]] = {}
    for site_name, node_name, outcome, assigned_at, started_at, ended_at, core_count in reader.iter_attempt_timings():
        if (entry := nodes.get((site_name, node_name))) is None:
            node = sites[site_name].nodes[node_name] = NodeHistory()
            entry = nodes[site_name, node_name] = (sites[site_name], node, create_time_series(), create_time_series())
        site, node, running_deltas, failing_deltas = entry
        end = run_end if ended_at is None or ended_at > run_end else run_start if ended_at < run_start else ended_at
        last_step = int(end_position := (end - run_start) * steps_per_second)
        if outcome == "done":
            node.done[last_step] += 1
        elif outcome in FAILED_OUTCOMES:
            node.failed[last_step] += 1
        if started_at is None:
            continue
        start = run_start if started_at < run_start else end if started_at > end else started_at
        start_position = (start - run_start) * steps_per_second
        _add_interval(node.running, running_deltas, start_position, end_position)
        if outcome in FAILED_OUTCOMES:
            _add_interval(node.failing, failing_deltas, start_position, end_position)
        site.queue_wait_durations.append(start - assigned_at if start > assigned_at else 0)
        if outcome in ("done", ""):
            site.used_core_seconds += (end - start) * core_count
        else:
            site.wasted_core_seconds += (end - start) * core_count
        if outcome:
            (site.success_durations if outcome == "done" else site.failure_durations).append(end - start)
    for _, node, running_deltas, failing_deltas in nodes.values():
        for series, deltas in ((node.running, running_deltas), (node.failing, failing_deltas)):
            series[:] = array("d", map(sum, zip(series, accumulate(deltas), strict=True)))
    allocated_core_seconds = reader.sum_allocated_core_seconds(run_end)
    for name, site in sites.items():
        busy_core_seconds = site.used_core_seconds + site.wasted_core_seconds
        site.allocated_core_seconds = max(busy_core_seconds, allocated_core_seconds.get(name, 0))
        for durations in (site.success_durations, site.failure_durations, site.queue_wait_durations):
            durations.sort()
    return RunHistory(run_start, run_end - run_start, dict(sites), reader.summarize_group_times(run_end))


def _add_interval(series: array[float], deltas: array[float], start_position: float, end_position: float) -> None:
    """Add an interval's whole steps to the difference array `deltas`, and its partial steps to `series`."""
    first_step, last_step = int(start_position), int(end_position)
    deltas[first_step] += 1
    deltas[last_step] -= 1
    series[first_step] -= start_position - first_step
    series[last_step] += end_position - last_step


def compute_throughput(
    reader: StoreReader, status: Status, interval_count: int, outcome: Literal["done", "failed"]
) -> list[tuple[float, float]]:
    """Divide the run into `interval_count` equal intervals. Return each one's end and rate of `outcome`."""
    interval_seconds = (status.updated - status.started) / max(interval_count, 1)
    if interval_seconds <= 0:
        return []
    timestamps = [status.started + interval_seconds * index for index in range(interval_count + 1)]
    counts, get_count = [0.0] * len(timestamps), attrgetter(outcome)
    for name, site in status.sites.items():
        samples = (sample for sample in reader.list_samples(name) if sample.timestamp < status.updated)
        points = [(status.started, 0), *((sample.timestamp, get_count(sample)) for sample in samples)]
        points.append((status.updated, get_count(site)))
        for index, timestamp in enumerate(timestamps):
            counts[index] += _interpolate_count(points, timestamp)
    rates = (max(after - before, 0) / interval_seconds for before, after in pairwise(counts))
    return list(zip(timestamps[1:], rates, strict=True))


def downsample_evenly(samples: list[SiteSample], max_count: int) -> list[SiteSample]:
    """Return at most `max_count` evenly spaced `samples`, including the last."""
    count = min(max_count, len(samples))
    return [samples[(index + 1) * len(samples) // count - 1] for index in range(count)]


def _interpolate_count(points: list[tuple[float, int]], timestamp: float) -> float:
    """Interpolate linearly between `points`, which are sorted pairs of a time and a count."""
    index = min(max(bisect_left(points, (timestamp,)), 1), len(points) - 1)
    (start, start_count), (end, end_count) = points[index - 1], points[index]
    fraction = min((timestamp - start) / (end - start), 1) if end > start else 0
    return start_count + (end_count - start_count) * fraction
