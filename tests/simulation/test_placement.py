"""Placement, work stealing, relaunches and the resulting run status."""

import pytest
from msgspec.structs import replace

from sitepilot_engine.core.health.attribution import Attribution, apply_attribution
from sitepilot_engine.model.actions import Freeze, Pause, Retry, SetSlots
from sitepilot_engine.model.plan import ResourceRequirements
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


def test_healthy_site_is_filled_immediately():
    simulation = build_simulation([SimulatedTask(3600)] * 500, {"a": ClusterSpec(slot_count=200)})
    assert advance_simulation(simulation, 5).tasks["running"] == 200


def test_retry_goes_to_another_site():
    simulation = build_simulation(
        [SimulatedTask(60, transient_failure_count=1)], {"a": ClusterSpec(slot_count=1), "b": ClusterSpec(slot_count=1)}
    )
    simulation.run()
    assert sorted((site.failed, site.done) for site in get_status(simulation).sites.values()) == [(0, 1), (1, 0)]


def test_retry_does_not_wait_for_a_frozen_site():
    simulation = build_simulation(
        [SimulatedTask(60, transient_failure_count=1)], {"a": ClusterSpec(slot_count=1), "b": ClusterSpec(slot_count=1)}
    )
    simulation.apply_action(Freeze("b"))
    assert simulation.run().lost_task_count == 0
    assert get_makespan_ratio(simulation) < 1.1


@for_each_duration
def test_tasks_on_a_slow_site_are_relaunched_once(duration):
    simulation = build_simulation(
        [SimulatedTask(duration)] * 80,
        {"slow": ClusterSpec(slot_count=4, slowdown_factor=40), "good": ClusterSpec(slot_count=8)},
    )
    result = simulation.run()
    assert (result.lost_task_count, result.duplicate_success_count, result.wasted_attempt_count) == (0, 0, 4)
    assert get_makespan_ratio(simulation) < 1.15


@pytest.mark.parametrize("policy", [{"relaunch": "never"}, {"restarts": False}, {"retries": 0}])
def test_policy_can_forbid_a_relaunch(policy):
    simulation = build_simulation(
        [SimulatedTask(60)] * 80,
        {"slow": ClusterSpec(slot_count=4, slowdown_factor=40), "good": ClusterSpec(slot_count=8)},
        **policy,
    )
    assert simulation.run().attempt_count == 80


@pytest.mark.parametrize(("relaunch", "attempts"), [("slow-site", 120), ("overdue", 124)])
def test_long_task_is_relaunched_only_with_overdue_policy(relaunch, attempts):
    tasks = [SimulatedTask(600 if number % 30 == 20 else 60) for number in range(120)]
    simulation = build_simulation(
        tasks, {"a": ClusterSpec(slot_count=8), "b": ClusterSpec(slot_count=8)}, relaunch=relaunch
    )
    assert simulation.run().attempt_count == attempts


def test_queued_tasks_move_to_site_with_free_slots():
    simulation = build_simulation(
        [SimulatedTask(60)] * 40,
        {"busy": ClusterSpec(slot_count=10, queue_wait_seconds=86_400), "free": ClusterSpec(slot_count=4)},
    )
    result = simulation.run()
    assert (result.attempt_count, result.orphaned_job_count) == (40, 0)
    assert get_makespan_ratio(simulation) < 1.1 and find_log_entries(simulation, "in busy's queue")


@pytest.mark.parametrize(
    ("clusters", "action", "expected_reason"),
    [
        ({"a": ClusterSpec(slot_count=2), "b": ClusterSpec(slot_count=3)}, None, "all 5 slots are in use on a, b"),
        (
            {"a": ClusterSpec(slot_count=2), "x": make_faulty_cluster(3)},
            None,
            "waiting: all 2 slots are in use on a",
        ),
        ({"a": ClusterSpec(slot_count=2, queue_wait_seconds=9999)}, None, "2 jobs in the queue for"),
        ({"a": ClusterSpec(slot_count=2)}, Pause(True), "paused"),
        ({"a": ClusterSpec(slot_count=2)}, Freeze("a"), "frozen by the operator"),
        ({"a": ClusterSpec(slot_count=2)}, SetSlots("a", 0), "slots are set to 0"),
    ],
)
def test_run_status_names_limiting_cause(clusters, action, expected_reason):
    simulation = build_simulation([SimulatedTask(600)] * 50, clusters)
    if action:
        simulation.apply_action(action)
    assert expected_reason in advance_simulation(simulation, 100).reason


UNREACHABLE_CLUSTER = ClusterSpec(slot_count=4, queue_wait_seconds=1, faults=(InjectedFault(kind="down"),))


def test_retry_does_not_wait_for_a_scheduler_that_is_down():
    simulation = build_simulation(
        [SimulatedTask(60, transient_failure_count=1)] * 2,
        {"a": ClusterSpec(slot_count=2), "down": UNREACHABLE_CLUSTER},
    )
    assert advance_simulation(simulation, 200).tasks["done"] == 2


def test_queued_jobs_are_not_moved_while_another_scheduler_is_down():
    simulation = build_simulation(
        [SimulatedTask(60)] * 4,
        {"busy": ClusterSpec(slot_count=4, queue_wait_seconds=600), "down": UNREACHABLE_CLUSTER},
    )
    assert advance_simulation(simulation, 800).tasks["done"] == 4


def test_reset_discounts_earlier_failures():
    simulation = build_simulation(
        [SimulatedTask(60, transient_failure_count=1)] * 2 + [SimulatedTask(60)] * 30,
        {"a": ClusterSpec(slot_count=2)},
        retries=0,
    )
    assert advance_simulation(simulation, 70).tasks["failed"] == 2
    earlier_failures = [attempt for attempt in simulation.state.sites["a"].recent_attempts if attempt.outcome == "exit"]
    simulation.apply_action(Retry(failed=True))
    for failure in earlier_failures:
        apply_attribution(simulation.state, Attribution("flaky_domain", failure, "site", "new evidence"))
    assert not any(failure.is_counted for failure in earlier_failures)
    simulation.run()
    assert get_status(simulation).tasks["done"] == 32


def test_keep_going_false_starts_few_tasks_after_failure():
    simulation = build_simulation(
        [SimulatedTask(0.1)] * 20 + [SimulatedTask(0.1, always_fails=True)] + [SimulatedTask(0.1)] * 200,
        {"a": ClusterSpec(slot_count=2)},
        keep_going=False,
    )
    assert simulation.run().attempt_count < 30


def test_first_tasks_do_not_wait_in_a_long_queue_until_the_end():
    simulation = build_simulation(
        [SimulatedTask(1000)] * 8 + [SimulatedTask(60)] * 150,
        {"busy": ClusterSpec(slot_count=4, queue_wait_seconds=86_400), "free": ClusterSpec(slot_count=4)},
    )
    assert simulation.run().attempt_count == 158
    assert max(each.started_at or 0 for each in simulation.attempts.values() if each.task.index < 8) < 2500


def test_retry_uses_an_idle_slot_of_its_own_site_at_the_end():
    tasks = [SimulatedTask(5000), SimulatedTask(100, transient_failure_count=1), SimulatedTask(50)]
    simulation = build_simulation(tasks, {"small": ClusterSpec(slot_count=1), "big": ClusterSpec(slot_count=8)})
    assert advance_simulation(simulation, 250).tasks["done"] == 2


def test_last_tasks_of_a_stage_start_before_its_dependents():
    groups = {"first": [SimulatedTask(100)] * 39 + [SimulatedTask(400)], "second": [SimulatedTask(100)] * 40}
    simulation = Simulation(Scenario(groups, {"a": ClusterSpec(slot_count=8)}, predecessors={"second": "first"}))
    simulation.run()
    first_results = [each.ended_at for each in simulation.attempts.values() if each.task.group.name == "second"]
    assert min(first_results) < 250
    assert get_makespan_ratio(simulation) < 1.1


@pytest.mark.parametrize("seed", range(3))
def test_flaky_site_runs_the_last_retries_beside_a_small_healthy_one(seed):
    clusters = {"a": ClusterSpec(slot_count=3), "x": make_faulty_cluster(12, start_time=150, probability=0.5)}
    simulation = Simulation(Scenario({"t": [SimulatedTask(100)] * 90}, clusters, seed=seed))
    assert simulation.run().lost_task_count == 0
    assert get_makespan_ratio(simulation) < 1.25


def test_last_attempt_avoids_the_site_of_an_unexplained_failure():
    tasks = [SimulatedTask(50, hang_count=1)] + [SimulatedTask(100)] * 3 + [SimulatedTask(1000)] * 6
    clusters = {"a": ClusterSpec(slot_count=2), "x": make_faulty_cluster(6, start_time=210)}
    assert build_simulation(tasks, clusters, retries=3, idle_timeout=300).run().lost_task_count == 0


@pytest.mark.parametrize("always_fails", [False, True])
def test_group_that_may_use_only_one_site_runs_beside_an_idle_one(always_fails):
    groups = {"first": [SimulatedTask(100)] * 8, "second": [SimulatedTask(100, always_fails)] * 8}
    clusters = {"a": ClusterSpec(slot_count=4, queue_wait_seconds=50), "b": ClusterSpec(slot_count=4)}
    scenario = Scenario(groups, clusters)
    scenario.plan.groups["second"] = replace(scenario.plan.groups["second"], requirements={"a": ResourceRequirements()})
    simulation = Simulation(scenario)
    assert simulation.run().lost_task_count == 0
    assert {each.site for each in simulation.attempts.values() if each.task.group.name == "second"} == {"a"}


def test_retry_tolerates_earlier_failures_on_a_site_that_was_removed():
    simulation = build_simulation([SimulatedTask(100, transient_failure_count=2)], {"a": ClusterSpec(slot_count=1)})
    advance_simulation(simulation, 150)
    [failure] = simulation.state.groups["t"].get_task(0).failures
    failure.site, failure.domains, failure.started_at = "removed", (), -100
    assert simulation.run().lost_task_count == 0
