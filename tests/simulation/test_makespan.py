"""The makespan and the wasted attempts under common faults. `test_site_speed.py` has the uneven durations."""

from random import Random

import pytest

from sitepilot_engine.simulator.scenario import ClusterSpec, SimulatedTask
from tests.support.simulation import build_simulation, get_makespan_ratio, make_faulty_cluster

LARGE_SITE = ClusterSpec(slot_count=16)
HEALTHY_PAIR = dict.fromkeys("ab", LARGE_SITE)


def make_tasks(task_count, *, transient_rate=0, permanent_rate=0):
    random = Random(1)
    return [
        SimulatedTask(
            2,
            always_fails=random.random() < permanent_rate,
            transient_failure_count=next(count for count in range(99) if random.random() >= transient_rate),
        )
        for _ in range(task_count)
    ]


# The tasks, the sites and `retries` of each case.
CASES = {
    "no fault": (make_tasks(320), HEALTHY_PAIR, 2),
    "three broken sites": (
        [SimulatedTask(4)] * 10,
        {"a": ClusterSpec(slot_count=2), **dict.fromkeys("xyz", make_faulty_cluster(2))},
        3,
    ),
    "one broken site": (make_tasks(160), {"a": LARGE_SITE, "x": make_faulty_cluster(16)}, 2),
    "outage": (make_tasks(400), {"a": ClusterSpec(slot_count=8), "x": make_faulty_cluster(32, end_time=10)}, 2),
    "slow site": (make_tasks(160), {"a": LARGE_SITE, "x": ClusterSpec(slot_count=8, slowdown_factor=30)}, 2),
    "transient failures": (make_tasks(256, transient_rate=0.2), HEALTHY_PAIR, 5),
    "permanent failures": (make_tasks(400, permanent_rate=0.2), HEALTHY_PAIR, 2),
    "every task fails late": ([SimulatedTask(2, transient_failure_count=9)] * 160, {"a": LARGE_SITE}, 0),
}


@pytest.mark.parametrize("case", CASES)
def test_run_ends_near_the_ideal_and_wastes_attempts_only_on_faulty_sites(case):
    tasks, clusters, retries = CASES[case]
    simulation = build_simulation(tasks, clusters, retries=retries)
    result = simulation.run()
    faulty_clusters = [each for each in clusters.values() if each.faults or each.slowdown_factor > 1]
    assert (result.lost_task_count, result.duplicate_success_count, result.has_stalled) == (0, 0, False)
    assert result.wasted_attempt_count <= sum(2 * each.slot_count + 8 for each in faulty_clusters)
    assert get_makespan_ratio(simulation) <= 1.25


def test_probes_of_broken_sites_do_not_use_up_the_starts_of_a_task():
    tasks = [SimulatedTask(60)] * 8 + [SimulatedTask(150_000)] * 4 + [SimulatedTask(60)] * 2
    clusters = {"a": ClusterSpec(slot_count=2), "x": make_faulty_cluster(4), "y": make_faulty_cluster(4)}
    assert build_simulation(tasks, clusters).run().lost_task_count == 0
