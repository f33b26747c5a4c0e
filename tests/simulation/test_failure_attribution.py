"""Each attribution rule, at task durations from seconds to hours."""

from dataclasses import replace

import pytest

from sitepilot_engine.core.run import recovery
from sitepilot_engine.model.actions import Pause, SetRetries
from sitepilot_engine.model.plan import Policy
from sitepilot_engine.simulator.scenario import ClusterSpec, InjectedFault, Scenario, SimulatedTask
from sitepilot_engine.simulator.simulation import Simulation
from tests.support.simulation import (
    TASK_DURATIONS_SECONDS,
    advance_simulation,
    build_simulation,
    find_log_entries,
    get_makespan_ratio,
    get_status,
    make_faulty_cluster,
)

for_each_duration = pytest.mark.parametrize("duration", TASK_DURATIONS_SECONDS)


@for_each_duration
def test_always_failing_sites_cost_no_task_and_few_attempts(duration):
    simulation = build_simulation(
        [SimulatedTask(duration)] * 30,
        {
            "x": make_faulty_cluster(4),
            "y": make_faulty_cluster(4),
            "z": make_faulty_cluster(4),
            "good": ClusterSpec(slot_count=3),
        },
    )
    result = simulation.run()
    assert (result.lost_task_count, result.duplicate_success_count) == (0, 0)
    assert result.wasted_attempt_count <= 3 * (4 + 8 + result.makespan / 3600)  # a probe an hour at least
    assert get_makespan_ratio(simulation) < 1.1
    sites = get_status(simulation).sites
    assert sites["x"].state != "candidate" and sites["x"].score < 0.6 < 0.9 < sites["good"].score


@for_each_duration
def test_recovered_site_is_thawed_and_fully_used(duration):
    simulation = build_simulation(
        [SimulatedTask(duration)] * 300,
        {"small": ClusterSpec(slot_count=4), "big": make_faulty_cluster(24, end_time=3 * duration)},
    )
    assert advance_simulation(simulation, 2 * duration).sites["big"].state != "candidate"
    assert advance_simulation(simulation, 4 * duration).sites["big"].running > 20
    assert simulation.run().lost_task_count == 0
    assert find_log_entries(simulation, "big thawed")


def test_probe_interval_grows():
    simulation = build_simulation(
        [SimulatedTask(60)] * 400, {"good": ClusterSpec(slot_count=2), "broken": make_faulty_cluster(2)}
    )
    simulation.run()
    assert 5 < simulation.get_result().wasted_attempt_count < 40  # in 200 task durations


@for_each_duration
def test_task_failures_use_retries_and_freeze_no_site(duration):
    tasks = [SimulatedTask(duration, always_fails=number % 5 == 0) for number in range(200)]
    simulation = build_simulation(tasks, {"a": ClusterSpec(slot_count=8), "b": ClusterSpec(slot_count=8)})
    simulation.run()
    assert {simulation.environment.start_counts[f"t.{number + 1}"] for number in range(0, 200, 5)} == {3}
    assert not find_log_entries(simulation, "frozen")
    assert min(site.score for site in get_status(simulation).sites.values()) > 0.95
    assert get_makespan_ratio(simulation) < 1.1


def test_group_that_fails_everywhere_ends_quickly_and_is_logged_once():
    simulation = build_simulation(
        [SimulatedTask(1, always_fails=True)] * 200, {"a": ClusterSpec(slot_count=8), "b": ClusterSpec(slot_count=8)}
    )
    assert simulation.run().makespan < 10
    assert get_status(simulation).tasks["failed"] == 200
    assert len(find_log_entries(simulation, "the fault is in the tasks")) == 1


def test_failing_tasks_among_long_tasks_do_not_thaw_broken_site():
    tasks = [SimulatedTask(3600, always_fails=number % 4 == 0) for number in range(200)]
    simulation = build_simulation(tasks, {"broken": make_faulty_cluster(16), "good": ClusterSpec(slot_count=16)})
    assert advance_simulation(simulation, 600).sites["broken"].state == "frozen"
    assert not find_log_entries(simulation, "the fault is in the tasks")


@for_each_duration
def test_outage_of_every_site_loses_no_task(duration):
    outage = {"start_time": 2.5 * duration, "end_time": 2.5 * duration + min(8 * duration, 4 * 3600)}
    simulation = build_simulation(
        [SimulatedTask(duration)] * 100,
        {"a": make_faulty_cluster(5, **outage), "b": make_faulty_cluster(5, **outage)},
        retries=1,
    )
    assert simulation.run().lost_task_count == 0


def test_trailing_failing_tasks_fail_after_outage_timeout():
    simulation = build_simulation(
        [SimulatedTask(60)] * 40 + [SimulatedTask(60, always_fails=True)] * 40, {"a": ClusterSpec(slot_count=10)}
    )
    assert "may be an outage" in advance_simulation(simulation, 600).reason
    simulation.run()
    assert get_status(simulation).tasks["failed"] == 40
    assert simulation.environment.now < (4 + 21) * 60


def test_consecutive_failing_tasks_do_not_delay_later_tasks():
    simulation = build_simulation(
        [SimulatedTask(60)] * 40 + [SimulatedTask(60, always_fails=True)] * 40 + [SimulatedTask(60)] * 80,
        {"a": ClusterSpec(slot_count=10)},
    )
    assert simulation.run().lost_task_count == 0
    assert get_makespan_ratio(simulation) < 1.25


def test_late_task_failure_does_not_explain_early_site_failures():
    simulation = build_simulation(
        [SimulatedTask(60, transient_failure_count=1)] * 60,
        {"good": ClusterSpec(slot_count=10), "b": make_faulty_cluster(10, start_time=100)},
        retries=1,
    )
    result = simulation.run()
    assert result.lost_task_count == 0 and result.wasted_attempt_count < 50


@pytest.mark.parametrize("can_exclude", [True, False])
def test_faulty_node_is_frozen_and_its_site_stays_candidate(can_exclude):
    cluster = ClusterSpec(
        slot_count=12,
        node_count=5,
        slots_per_node=4,
        queue_wait_seconds=5,
        can_exclude=can_exclude,
        faults=(InjectedFault(node=0),),
    )
    simulation = build_simulation([SimulatedTask(900)] * 120, {"a": cluster}, retries=1)
    site = advance_simulation(simulation, 1200).sites["a"]
    assert (site.state, site.running) == ("candidate", 12)
    assert [name for name, node in site.nodes.items() if node.state != "candidate"] == ["n0"]
    assert simulation.run().lost_task_count == 0


def test_site_frozen_for_one_group_runs_other_group():
    simulation = build_simulation(
        {"a": [SimulatedTask(60)] * 50, "b": [SimulatedTask(60)] * 150},
        {"x": make_faulty_cluster(10, group="a"), "y": ClusterSpec(slot_count=10)},
    )
    assert simulation.run().lost_task_count == 0
    assert get_status(simulation).sites["x"].done > 60


def test_flaky_site_costs_no_retry_and_stays_in_use():
    simulation = build_simulation(
        [SimulatedTask(60)] * 400,
        {"flaky": make_faulty_cluster(20, probability=0.5), "good": ClusterSpec(slot_count=10)},
        retries=1,
    )
    assert simulation.run().lost_task_count == 0
    assert find_log_entries(simulation, "is flaky") and get_makespan_ratio(simulation) < 1.25


@pytest.mark.parametrize("kind", ["refuse", "vanish"])
def test_jobs_that_never_run_cost_no_retry_even_with_retries_off(kind):
    faulty = ClusterSpec(slot_count=8, queue_wait_seconds=5, faults=(InjectedFault(kind=kind),))
    simulation = build_simulation(
        [SimulatedTask(60)] * 40, {"faulty": faulty, "good": ClusterSpec(slot_count=4)}, retries=0
    )
    result = simulation.run()
    assert (result.lost_task_count, result.attempt_count) == (0, 40)


def test_retries_off_starts_nothing_twice_and_freezes_broken_site():
    simulation = build_simulation(
        [SimulatedTask(60)] * 200, {"broken": make_faulty_cluster(8), "good": ClusterSpec(slot_count=8)}, retries=0
    )
    assert simulation.run().lost_task_count < 20
    assert set(simulation.environment.start_counts.values()) == {1}


@for_each_duration
def test_retries_off_does_not_delay_group_that_fails_everywhere(duration):
    simulation = build_simulation(
        [SimulatedTask(duration, transient_failure_count=1)] * 100,
        {"a": ClusterSpec(slot_count=5), "b": ClusterSpec(slot_count=5)},
        retries=0,
    )
    assert simulation.run().attempt_count == 100
    assert get_makespan_ratio(simulation) < 1.1


def test_site_that_always_exits_with_no_retry_code_is_frozen():
    simulation = build_simulation(
        [SimulatedTask(60)] * 200,
        {"broken": make_faulty_cluster(8), "good": ClusterSpec(slot_count=8)},
        no_retry_on=(1,),
    )
    assert simulation.run().lost_task_count < 20


def test_leading_failing_tasks_get_few_extra_starts():
    sites = dict.fromkeys("abc", ClusterSpec(slot_count=4))
    simulation = build_simulation(
        [SimulatedTask(5, always_fails=True)] * 10 + [SimulatedTask(5)] * 30, sites, retries=1
    )
    assert simulation.run().lost_task_count == 0
    assert max(simulation.environment.start_counts.values()) <= 4


def test_retries_override_applies_to_restored_failures():
    simulation = build_simulation(
        [SimulatedTask(60, transient_failure_count=4)], {"a": ClusterSpec(slot_count=1)}, retries=1
    )
    simulation.apply_action(SetRetries(5))
    advance_simulation(simulation, 150)
    simulation.apply_action(Pause(True))
    advance_simulation(simulation, 60)
    failures = simulation.state.groups["t"].active_tasks[0].failures
    state = recovery.create_state(simulation.scenario, simulation.environment.now, "sp-", simulation.state.settings, {})
    task = state.groups["t"].get_task(0)
    recovery.adopt_records(state, [], [replace(failure, task=task) for failure in failures])
    recovery.reconcile_task_states(state, simulation.scenario)
    assert (len(failures), state.groups["t"].table.count_by_state()["waiting"]) == (3, 1)


@pytest.mark.parametrize("duration", [0.05, 60])
def test_expected_first_failures_freeze_no_site(duration):
    simulation = build_simulation(
        [SimulatedTask(duration, transient_failure_count=1)] * 400, {"a": ClusterSpec(slot_count=16)}
    )
    assert simulation.run().attempt_count == 800
    assert not find_log_entries(simulation, "frozen")


def test_frozen_group_is_probed_while_another_group_could_fill_every_slot():
    cluster = ClusterSpec(slot_count=4, faults=(InjectedFault(group="b", start_time=300, end_time=420),))
    groups = {"a": [SimulatedTask(60 + index % 7 * 9) for index in range(100)], "b": [SimulatedTask(20)] * 100}
    simulation = Simulation(Scenario(groups, {"site": cluster}, predecessors={"b": "a"}))
    assert simulation.run().lost_task_count == 0
    assert not [attempt for attempt in simulation.attempts.values() if attempt.rule_id == "outage_timeout"]


def test_late_failures_of_older_attempts_do_not_delay_thaw():
    tasks = [SimulatedTask(1000, transient_failure_count=1)] * 3 + [SimulatedTask(100)] * 3 + [SimulatedTask(1000)] * 60
    simulation = build_simulation(tasks, {"a": make_faulty_cluster(6, start_time=50, end_time=990)})
    assert advance_simulation(simulation, 1800).sites["a"].running == 6


@pytest.mark.parametrize("seed", range(6))
def test_flaky_site_costs_no_task_where_other_tasks_fail_by_themselves(seed):
    tasks = [
        SimulatedTask(20 + index % 9 * 15, always_fails=index % 5 == 0, transient_failure_count=index % 3 == 0)
        for index in range(60)
    ]
    clusters = {"flaky": make_faulty_cluster(4, probability=0.6, seconds_to_failure=12), "a": ClusterSpec(slot_count=2)}
    assert Simulation(Scenario({"t": tasks}, clusters, Policy(retries=1), seed)).run().lost_task_count == 0


def test_faulty_node_that_attracts_every_job_is_filled_with_idle_workers():
    cluster = ClusterSpec(
        slot_count=3, node_count=2, slots_per_node=8, queue_wait_seconds=5, faults=(InjectedFault(node=0),)
    )
    simulation = build_simulation([SimulatedTask(300)] * 40, {"a": cluster, "b": ClusterSpec(slot_count=2)})
    result = simulation.run()
    assert (result.lost_task_count, result.orphaned_job_count) == (0, 0)
    assert get_makespan_ratio(simulation) < 1.25


def test_broken_site_with_one_large_node_is_frozen_after_a_bounded_number_of_jobs():
    cluster = ClusterSpec(slot_count=4, queue_wait_seconds=5, faults=(InjectedFault(),))
    simulation = build_simulation([SimulatedTask(300)] * 40, {"x": cluster, "a": ClusterSpec(slot_count=2)})
    assert advance_simulation(simulation, 600).sites["x"].state != "candidate"
    assert len(simulation.sites["x"].jobs) <= 1


def test_site_frozen_while_another_was_queued_is_cleared_when_the_group_fails_there_too():
    clusters = {"a": ClusterSpec(slot_count=8), "queued": ClusterSpec(slot_count=8, queue_wait_seconds=30)}
    simulation = build_simulation([SimulatedTask(1, always_fails=True)] * 100, clusters)
    simulation.run()
    assert find_log_entries(simulation, "a frozen")
    assert {attempt.blame for attempt in simulation.attempts.values() if attempt.outcome} == {"task"}


def test_group_that_fails_on_one_site_waits_for_a_site_that_another_group_fills():
    faults = (InjectedFault(group="b"),)
    faulty = ClusterSpec(slot_count=6, node_count=4, slots_per_node=2, queue_wait_seconds=5, faults=faults)
    simulation = build_simulation(
        {"a": [SimulatedTask(400 + 17 * index) for index in range(8)], "b": [SimulatedTask(400)] * 20},
        {"full": ClusterSpec(slot_count=2, slowdown_factor=1.5, queue_wait_seconds=36), "x": faulty},
        retries=1,
    )
    assert simulation.run().lost_task_count == 0
