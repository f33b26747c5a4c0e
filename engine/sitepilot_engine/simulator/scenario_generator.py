"""Generates a scenario from a seed: up to a few hundred tasks, on 1 to 4 sites, at least one of them healthy."""

from math import ceil
from random import Random
from statistics import fmean, median

from msgspec.structs import replace

from sitepilot_engine.model.plan import Policy
from sitepilot_engine.simulator.scenario import ClusterSpec, InjectedFault, Scenario
from sitepilot_engine.simulator.traces import Traces
from sitepilot_engine.simulator.workload_generator import (
    DISTRIBUTIONS,
    generate_durations,
    generate_tasks,
    sample_log_uniform,
)

FAULT_TYPES = (
    "broken",
    "outage",
    "breakdown",
    "slow",
    "hangs",
    "queue",
    "bad node",
    "node crashes",
    "flaky",
    "refuses",
    "vanishes",
    "evicts",
    "app",
)
_NO_TRACES = Traces()
_MAX_DOWNTIME_SECONDS = 500  # of a connection or the engine; below the stall timeout for unreachable sites


def generate_scenario(seed: int, traces: Traces = _NO_TRACES) -> Scenario:
    """Without `traces`, every duration and node fault is generated. The first group is named after its distribution."""
    random = Random(seed)
    faulty_fraction = random.choice((0.2, 0.5, 0.8))
    fault_types = [
        random.choice(FAULT_TYPES) if number and random.random() < faulty_fraction else "healthy"
        for number in range(random.randint(1, 4))
    ]
    slot_counts = [int(sample_log_uniform(random, 2, 11)) for _ in fault_types]
    usable_slots = sum(
        count if kind == "healthy" else count / 3 for kind, count in zip(fault_types, slot_counts, strict=True)
    )
    tasks_per_slot = random.uniform(8, 20)
    distribution = random.choice((*DISTRIBUTIONS, "trace") if traces.durations else DISTRIBUTIONS)
    durations = generate_durations(random, distribution, ceil(tasks_per_slot * usable_slots), traces)
    duration = fmean(durations)
    run_seconds = tasks_per_slot * duration
    clusters = {}
    for number, (fault_type, slot_count) in enumerate(zip(fault_types, slot_counts, strict=True)):
        cluster = _generate_healthy_cluster(random, slot_count, duration)
        if fault_type == "node crashes":
            cluster = _add_node_crashes(random, _ensure_batch_cluster(random, cluster, duration), run_seconds, traces)
        elif fault_type != "healthy":
            cluster = _add_fault(random, cluster, fault_type, duration, run_seconds)
        if random.random() < 0.1:
            start, end = _generate_downtime(random, run_seconds)
            cluster = _append_fault(cluster, InjectedFault(kind="disconnect", start_time=start, end_time=end))
        clusters[f"{fault_type} {number}"] = cluster
    if random.random() < 0.1:
        start = random.uniform(2, 5) * duration
        seconds = min(4 * 3600, random.uniform(1, 6) * min(duration, median(durations)))
        global_outage = InjectedFault(start_time=start, end_time=start + seconds)
        clusters = {name: _append_fault(cluster, global_outage) for name, cluster in clusters.items()}
    tasks = generate_tasks(random, durations)
    has_dependency, pair_count = random.random() < 0.2, len(tasks) // 2
    groups = {distribution: tasks}
    if has_dependency or "app" in fault_types:
        groups = {distribution: tasks[::2][:pair_count], "second": tasks[1::2]}
    idle_timeout = duration * random.uniform(0.5, 2) if any(task.hang_count for task in tasks) else None
    return Scenario(
        groups,
        dict(random.sample(list(clusters.items()), len(clusters))),
        Policy(retries=random.choice((1, 2, 2, 2, 3, 5)), idle_timeout=idle_timeout),
        seed,
        predecessors={"second": distribution} if has_dependency else {},
        engine_crashes=(_generate_downtime(random, run_seconds),) if random.random() < 0.2 else (),
    )


def _generate_downtime(random: Random, run_seconds: float) -> tuple[float, float]:
    start = random.uniform(0, run_seconds)
    return start, start + min(_MAX_DOWNTIME_SECONDS, random.uniform(0, run_seconds / 8))


def _append_fault(cluster: ClusterSpec, fault: InjectedFault) -> ClusterSpec:
    return replace(cluster, faults=(*cluster.faults, fault))


def _generate_healthy_cluster(random: Random, slot_count: int, duration: float) -> ClusterSpec:
    cluster = ClusterSpec(slot_count=slot_count)
    if duration >= 10 and random.random() < 0.6:
        cluster = _generate_batch_cluster(random, slot_count, max(1, duration * sample_log_uniform(random, 0.001, 0.1)))
    return replace(cluster, slowdown_factor=random.choice((1, random.uniform(1, 1.5))))


def _ensure_batch_cluster(random: Random, cluster: ClusterSpec, duration: float) -> ClusterSpec:
    return _generate_batch_cluster(random, cluster.slot_count, cluster.queue_wait_seconds or max(1, duration / 100))


def _add_node_crashes(random: Random, cluster: ClusterSpec, run_seconds: float, traces: Traces) -> ClusterSpec:
    """Give each node but the spare one a fault history, and start the run before a fault of the first node."""
    histories = [
        random.choice(traces.node_faults) if traces.node_faults else _generate_fault_history(random, run_seconds)
        for _ in range(cluster.node_count - 1)
    ]
    offset = random.choice(histories[0])[0] - random.uniform(0, run_seconds)
    faults = tuple(
        InjectedFault(kind="crash", node=node, start_time=max(0, start - offset), end_time=end - offset)
        for node, history in enumerate(histories)
        for start, end in history
        if end >= offset
    )
    return replace(cluster, faults=faults)


def _generate_fault_history(random: Random, run_seconds: float) -> list[tuple[float, float]]:
    start = random.uniform(0, 10 * run_seconds)
    return [(start, start + sample_log_uniform(random, 60, 1e6))]


def _generate_batch_cluster(random: Random, slot_count: int, queue_wait: float) -> ClusterSpec:
    node_slots = random.choice((1, 2, 4, 8))
    node_count = ceil(slot_count / node_slots) + 1
    return ClusterSpec(
        slot_count=slot_count,
        node_count=node_count,
        slots_per_node=node_slots,
        queue_wait_seconds=queue_wait,
        can_exclude=random.random() < 0.5,
    )


def _add_fault(
    random: Random, cluster: ClusterSpec, fault_type: str, duration: float, run_seconds: float
) -> ClusterSpec:
    fault = InjectedFault(seconds_to_failure=random.choice((0, 0, duration * random.uniform(0, 0.2))))
    batch = _ensure_batch_cluster(random, cluster, duration)
    match fault_type:
        case "slow":
            return replace(cluster, slowdown_factor=sample_log_uniform(random, 1.5, 50))
        case "queue":
            return replace(batch, queue_wait_seconds=duration * sample_log_uniform(random, 1, 100))
        case "evicts":
            return replace(batch, eviction_age_seconds=max(5, duration * random.uniform(0.2, 0.5)))
        case "outage":
            start = random.choice((0, random.uniform(0, run_seconds / 3)))
            fault = replace(fault, start_time=start, end_time=start + random.uniform(duration, run_seconds / 3))
        case "breakdown":
            fault = replace(fault, start_time=random.uniform(0, run_seconds / 2))
        case "hangs":
            fault = InjectedFault(kind="hang", start_time=random.choice((0, random.uniform(0, run_seconds / 2))))
        case "bad node":
            cluster, fault = batch, replace(fault, node=random.randrange(batch.node_count - 1))
        case "flaky":
            fault = replace(fault, probability=random.uniform(0.3, 0.8))
        case "refuses":
            cluster, fault = batch, InjectedFault(kind="refuse")
        case "vanishes":
            cluster, fault = batch, InjectedFault(kind="vanish")
        case "app":
            fault = replace(fault, group="second")
    return replace(cluster, faults=(fault,))
