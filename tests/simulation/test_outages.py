"""Outages of every site, which must cost no task however few attempts they meet."""

import pytest

from sitepilot_engine.model.plan import Policy
from sitepilot_engine.simulator.scenario import ClusterSpec, InjectedFault, Scenario, SimulatedTask
from sitepilot_engine.simulator.simulation import Simulation
from tests.support.simulation import advance_simulation, build_simulation, get_makespan_ratio, make_faulty_cluster


def make_uneven_tasks(task_count):
    return [SimulatedTask(100 + index * 37 % 200) for index in range(task_count)]


@pytest.mark.parametrize("start_time", [450, 600, 750, 900])
def test_outage_costs_no_task_of_a_dependent_group(start_time):
    groups = {"first": make_uneven_tasks(40), "second": make_uneven_tasks(40)}
    clusters = {"a": make_faulty_cluster(6, start_time, start_time + 400)}
    simulation = Simulation(Scenario(groups, clusters, Policy(retries=1), predecessors={"second": "first"}))
    assert simulation.run().lost_task_count == 0


def test_outage_at_the_end_of_one_group_costs_no_task_of_the_next():
    groups = {"first": [SimulatedTask(100)] * 42, "second": [SimulatedTask(100)] * 20}
    simulation = build_simulation(groups, dict.fromkeys("ab", make_faulty_cluster(4, 450, 700)))
    assert simulation.run().lost_task_count == 0


def test_site_is_used_soon_after_an_outage():
    simulation = build_simulation([SimulatedTask(1000)] * 24, {"a": make_faulty_cluster(6, 1500, 2100)})
    assert simulation.run().lost_task_count == 0
    assert get_makespan_ratio(simulation) < 1.1


def test_frozen_site_is_thawed_when_the_remaining_tasks_hang_elsewhere():
    faults = (InjectedFault(start_time=250, end_time=350), InjectedFault(kind="hang", start_time=350))
    clusters = {"a": make_faulty_cluster(3, 250, 900), "x": ClusterSpec(slot_count=8, faults=faults)}
    simulation = build_simulation([SimulatedTask(100)] * 40, clusters)
    while not simulation.is_finished and simulation.environment.now < 5000:
        simulation.run_iteration()
    assert simulation.get_result().lost_task_count == 0


@pytest.mark.parametrize("can_exclude", [True, False])
def test_site_with_a_faulty_node_is_probed_on_another_after_an_outage(can_exclude):
    faults = (InjectedFault(node=0), InjectedFault(start_time=400, end_time=700))
    cluster = ClusterSpec(
        slot_count=4, node_count=3, slots_per_node=2, queue_wait_seconds=1, can_exclude=can_exclude, faults=faults
    )
    simulation = build_simulation([SimulatedTask(100)] * 80, {"a": cluster, "b": ClusterSpec(slot_count=2)})
    assert simulation.run().lost_task_count == 0
    assert get_makespan_ratio(simulation) < 1.25


@pytest.mark.parametrize("retries", [1, 2, 5])
@pytest.mark.parametrize("last_task_count", [1, 2])
def test_outage_that_meets_only_the_last_tasks_costs_none(retries, last_task_count):
    tasks = [SimulatedTask(2000)] + [SimulatedTask(100)] * (12 + last_task_count)
    simulation = build_simulation(tasks, {"a": make_faulty_cluster(4, 350, 900)}, retries=retries)
    assert simulation.run().lost_task_count == 0
    assert get_makespan_ratio(simulation) < 1.1


def test_failing_last_task_says_why_it_waits_and_does_not_delay_the_end():
    tasks = [SimulatedTask(1000)] + [SimulatedTask(100)] * 4 + [SimulatedTask(100, always_fails=True)]
    simulation = build_simulation(tasks, {"a": ClusterSpec(slot_count=2)}, retries=2)
    assert "may be an outage, so their retries wait" in advance_simulation(simulation, 600).reason
    assert simulation.run().attempt_count == 5 + 3
    assert get_makespan_ratio(simulation) < 1.02


@pytest.mark.parametrize("retries", [1, 2])
def test_outage_that_meets_the_first_tasks_of_a_group_costs_none(retries):
    groups = {"first": [SimulatedTask(1500)] + [SimulatedTask(100)] * 9, "second": [SimulatedTask(100)] * 40}
    simulation = build_simulation(groups, {"a": make_faulty_cluster(4, 250, 700)}, retries=retries)
    assert "has never succeeded and fails here" in advance_simulation(simulation, 500).reason
    assert simulation.run().lost_task_count == 0


def test_mistyped_second_group_does_not_delay_the_end():
    groups = {"first": make_uneven_tasks(10), "second": [SimulatedTask(100, always_fails=True)] * 40}
    simulation = build_simulation(groups, {"a": ClusterSpec(slot_count=4)}, retries=2)
    assert simulation.run().attempt_count == 10 + 3 * 40
    assert get_makespan_ratio(simulation) < 1.15


def test_site_is_probed_when_every_task_is_at_its_last_attempt():
    simulation = build_simulation([SimulatedTask(100)] * 12, {"a": make_faulty_cluster(4, 150, 400)}, retries=1)
    assert simulation.run().lost_task_count == 0
    assert get_makespan_ratio(simulation) < 1.25


def test_outage_timeout_is_not_set_by_the_shortest_tasks():
    tasks = [SimulatedTask(100 if index % 3 == 2 else 4) for index in range(150)]
    simulation = build_simulation(tasks, {"a": make_faulty_cluster(4, 400, 750)})
    assert simulation.run().lost_task_count == 0
