"""Slow and hung sites, and sweeps whose durations only resemble them."""

from random import Random

import pytest

from sitepilot_engine.core.health.circuit_breaker import freeze_domain
from sitepilot_engine.model.actions import Freeze
from sitepilot_engine.simulator.scenario import ClusterSpec, InjectedFault, Scenario, SimulatedTask
from sitepilot_engine.simulator.simulation import Simulation
from tests.support.simulation import (
    advance_simulation,
    build_simulation,
    find_log_entries,
    get_makespan_ratio,
    get_status,
    make_faulty_cluster,
)

EIGHT_SLOTS = ClusterSpec(slot_count=8)
SWEEPS = {
    "long at the end": [1] * 80 + [12] * 16,
    "two sizes": [1] * 64 + [10] * 32,
    "as many long tasks as one site has slots, first": [12] * 8 + [1] * 88,
    "as many long tasks as one site has slots, in the middle": [1] * 48 + [20] * 8 + [1] * 48,
    "a few long tasks at the end": [1] * 80 + [20] * 5,
    "alternating": [1, 9] * 48,
    "cubic growth": [0.3 + 10 * (number / 128) ** 3 for number in range(128)],
    "cubic decline": [0.3 + 10 * (number / 128) ** 3 for number in range(128, 0, -1)],
    "long tail": [16 if number % 40 == 17 else 2 for number in range(240)],
}


def make_tasks(durations):
    return [SimulatedTask(seconds) for seconds in durations]


def get_rule_ids(simulation):
    return {attempt.rule_id for attempt in simulation.attempts.values() if attempt.outcome == "relaunched"}


@pytest.mark.parametrize("scale", [1, 600])
@pytest.mark.parametrize("sweep", SWEEPS)
def test_sweep_on_healthy_sites_freezes_and_relaunches_nothing(sweep, scale):
    simulation = build_simulation(make_tasks(scale * each for each in SWEEPS[sweep]), dict.fromkeys("ab", EIGHT_SLOTS))
    assert simulation.run().attempt_count == len(SWEEPS[sweep])
    assert not find_log_entries(simulation, "frozen")
    assert get_makespan_ratio(simulation) < 1.25


def test_stepped_sweep_on_one_cluster_freezes_no_node():
    cluster = ClusterSpec(slot_count=16, node_count=4, slots_per_node=4, queue_wait_seconds=1)
    simulation = build_simulation(make_tasks(SWEEPS["long at the end"]), {"a": cluster})
    assert simulation.run().attempt_count == 96
    assert not find_log_entries(simulation, "frozen")


def test_heavy_tailed_sweep_freezes_only_the_broken_site():
    random = Random(1)
    tasks = make_tasks(min(12, random.lognormvariate(0, 1.2)) for _ in range(200))
    simulation = build_simulation(tasks, {"a": EIGHT_SLOTS, "b": EIGHT_SLOTS, "x": make_faulty_cluster(8)})
    assert simulation.run().wasted_attempt_count <= 24
    assert {entry.site for entry in find_log_entries(simulation, "frozen")} == {"x"}
    assert get_makespan_ratio(simulation) < 1.25


def test_site_whose_tasks_exit_0_at_once_gets_no_healthy_site_frozen():
    simulation = build_simulation(make_tasks([60] * 200), {"a": EIGHT_SLOTS, "x": make_faulty_cluster(8, kind="noop")})
    assert simulation.run().attempt_count == 200
    assert not find_log_entries(simulation, "frozen")


def test_large_slow_site_stays_in_use():
    clusters = {"fast": ClusterSpec(slot_count=2), "big": ClusterSpec(slot_count=16, slowdown_factor=8)}
    simulation = build_simulation(make_tasks([0.4] * 200), clusters)
    simulation.run()
    assert get_status(simulation).sites["big"].done > 80
    assert get_makespan_ratio(simulation) < 1.25


def test_attempt_on_slow_site_moves_to_an_idle_faster_slot():
    clusters = {"fast": EIGHT_SLOTS, "slow": ClusterSpec(slot_count=4, slowdown_factor=4.5)}
    simulation = build_simulation(make_tasks([60] * 44 + [900] * 3 + [60] * 50), clusters)
    assert simulation.run().lost_task_count == 0
    assert get_makespan_ratio(simulation) < 2  # the ideal knows which tasks are long
    assert "slow_site" in get_rule_ids(simulation)


@pytest.mark.parametrize("hung_names", ["x", "xy"])
@pytest.mark.parametrize("start_time", [0, 5])
def test_attempts_on_hung_sites_are_relaunched(start_time, hung_names):
    hung_clusters = dict.fromkeys(hung_names, make_faulty_cluster(3, start_time, kind="hang"))
    simulation = build_simulation(make_tasks([1] * 200), {"a": EIGHT_SLOTS, **hung_clusters})
    assert advance_simulation(simulation, 100).tasks["done"] == 200
    assert get_rule_ids(simulation) == {"overdue_domain"}
    assert get_makespan_ratio(simulation) < 1.25


def test_attempts_on_hung_node_are_relaunched():
    fault = InjectedFault(kind="hang", node=0)
    cluster = ClusterSpec(slot_count=12, node_count=4, slots_per_node=4, queue_wait_seconds=1, faults=(fault,))
    simulation = build_simulation(make_tasks([60] * 120), {"a": cluster})
    assert advance_simulation(simulation, 2000).tasks["done"] == 120
    assert find_log_entries(simulation, "a/n0 frozen")


def test_site_that_stops_hanging_is_probed_and_thawed():
    clusters = {"a": ClusterSpec(slot_count=2), "x": make_faulty_cluster(4, end_time=600, kind="hang")}
    simulation = build_simulation(make_tasks([60] * 200), clusters)
    simulation.run()
    assert find_log_entries(simulation, "x thawed") and get_status(simulation).sites["x"].done > 50


def test_slow_site_is_thawed_when_it_is_the_last_usable_one():
    clusters = {"a": ClusterSpec(slot_count=2), "slow": ClusterSpec(slot_count=4, slowdown_factor=30)}
    simulation = build_simulation(make_tasks([10] * 50), clusters)
    assert advance_simulation(simulation, 150).sites["slow"].state != "candidate"
    simulation.apply_action(Freeze("a"))
    assert advance_simulation(simulation, 20).sites["slow"].state == "candidate"
    assert simulation.run().lost_task_count == 0


def test_idle_timeout_retries_hung_tasks_and_freezes_nothing():
    tasks = [SimulatedTask(60, hang_count=int(number % 30 == 7)) for number in range(96)]
    simulation = build_simulation(tasks, dict.fromkeys("ab", EIGHT_SLOTS), idle_timeout=120)
    result = simulation.run()
    assert (result.lost_task_count, result.attempt_count) == (0, 99)
    assert not find_log_entries(simulation, "frozen")


def test_range_of_long_dependent_tasks_freezes_nothing():
    groups = {"first": make_tasks([10] * 100), "second": make_tasks([10] * 80 + [150] * 6 + [10] * 14)}
    clusters = {"a": ClusterSpec(slot_count=6), "b": ClusterSpec(slot_count=6, slowdown_factor=1.2)}
    simulation = Simulation(Scenario(groups, clusters, predecessors={"second": "first"}))
    assert simulation.run().attempt_count == 200
    assert not find_log_entries(simulation, "frozen")


def test_hang_before_a_task_failure_is_no_evidence_against_the_site():
    tasks = [SimulatedTask(60, always_fails=number % 5 == 0, hang_count=int(number % 10 == 0)) for number in range(100)]
    simulation = build_simulation(tasks, dict.fromkeys("ab", EIGHT_SLOTS), idle_timeout=120)
    simulation.run()
    assert {attempt.blame for attempt in simulation.attempts.values()} == {None, "task"}


def test_site_that_hangs_among_long_tasks_is_detected_by_its_idle_attempts():
    clusters = {"x": make_faulty_cluster(4, 100, kind="hang"), "a": ClusterSpec(slot_count=7)}
    simulation = build_simulation(make_tasks([30] * 44 + [600] * 7 + [30] * 30), clusters)
    assert simulation.run().lost_task_count == 0
    assert get_makespan_ratio(simulation) < 1.25


@pytest.mark.parametrize("seed", range(4))
def test_very_slow_site_does_not_hold_a_heavy_tailed_sweep(seed):
    random = Random(seed)
    tasks = make_tasks(100 * min(10, random.lognormvariate(0, 1)) for _ in range(150))
    simulation = build_simulation(tasks, {"a": EIGHT_SLOTS, "x": ClusterSpec(slot_count=8, slowdown_factor=20)})
    simulation.run()
    assert get_makespan_ratio(simulation) < 1.4


def test_slow_site_whose_probe_succeeds_does_not_hold_the_last_long_tasks():
    tasks = make_tasks([100] * 150 + [1000] * 30 + [50] * 4)
    simulation = build_simulation(tasks, {"a": EIGHT_SLOTS, "x": ClusterSpec(slot_count=8, slowdown_factor=25)})
    simulation.run()
    assert get_makespan_ratio(simulation) < 1.4


def test_slow_site_is_thawed_when_the_only_other_site_is_in_a_restart_loop():
    evicting = ClusterSpec(slot_count=2, queue_wait_seconds=1, eviction_age_seconds=30)
    clusters = {"a": ClusterSpec(slot_count=2), "x": evicting}
    simulation = build_simulation(make_tasks([100] * 12), clusters)
    advance_simulation(simulation, 250)
    freeze_domain(simulation.state, simulation.state.sites["a"].domain, "slow", "slow")
    assert simulation.run().lost_task_count == 0
    assert find_log_entries(simulation, "no other site is usable")
