"""The makespan of an all-knowing scheduler: it knows every fault in advance, and pays each queue's wait only once."""

import heapq
from math import inf

from sitepilot_engine.simulator.scenario import ClusterSpec, Scenario, SimulatedTask


def compute_ideal_makespan(scenario: Scenario) -> float:
    """Place each task, in order, in the slot where it ends first, and return the last end."""
    slots = [
        (cluster, [cluster.queue_wait_seconds or 0] * _count_healthy_slots(cluster))
        for cluster in scenario.clusters.values()
    ]
    end_times: dict[tuple[str | None, int], float] = {}
    for group, tasks in scenario.groups.items():
        for index, task in enumerate(tasks):
            if task.always_fails or not scenario.can_start(group, index):
                continue
            ready_at = end_times.get((scenario.predecessors.get(group), index), 0)
            ends = [
                (_compute_end_time(scenario, cluster, group, task, max(ready_at, free_times[0])), free_times)
                for cluster, free_times in slots
                if free_times
            ]
            end_times[group, index], free_times = min(ends, key=lambda pair: pair[0])
            heapq.heapreplace(free_times, end_times[group, index])
    return max(end_times.values(), default=0)


def _count_healthy_slots(cluster: ClusterSpec) -> int:
    faulty_nodes = {fault.node for fault in cluster.faults if fault.node is not None and fault.kind != "crash"}
    return min(cluster.slot_count, (cluster.node_count - len(faulty_nodes)) * cluster.slots_per_node)


def _compute_end_time(
    scenario: Scenario, cluster: ClusterSpec, group: str, task: SimulatedTask, start_time: float
) -> float:
    seconds = task.duration_seconds * cluster.slowdown_factor
    if seconds > cluster.eviction_age_seconds:
        return inf
    for crashed_at, resumed_at in scenario.engine_crashes:
        if crashed_at <= start_time < resumed_at:
            start_time = resumed_at
    for fault in cluster.faults:
        if fault.applies_to(start_time, None, group):
            # Where only some attempts fail, the best that anyone can do is to try again.
            start_time = (
                fault.end_time
                if fault.probability == 1
                else start_time + fault.seconds_to_failure * fault.probability / (1 - fault.probability)
            )
    attempt_count = min(task.transient_failure_count, scenario.policy.retries - task.hang_count) + 1
    return start_time + task.hang_count * (scenario.policy.idle_timeout or 0) + seconds * attempt_count
