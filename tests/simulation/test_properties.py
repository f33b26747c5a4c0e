"""Properties of generated scenarios."""

from itertools import count
from random import Random

import pytest

from sitepilot_engine.core import thresholds
from sitepilot_engine.errors import UsageError
from sitepilot_engine.model.actions import Freeze, Kill, Pause, SetSlots, Thaw
from sitepilot_engine.simulator.scenario_generator import generate_scenario
from sitepilot_engine.simulator.simulation import Simulation
from tests.support.simulation import get_status

SEEDS = range(5000, 5030)


def check_iteration(simulation, iteration):
    for site in simulation.sites.values():
        assert site.running_attempt_count <= site.cluster.slot_count
    if iteration % 20 == 0:
        status = get_status(simulation)
        assert sum(status.tasks.values()) == sum(map(len, simulation.scenario.groups.values()))
        assert status.reason and all(site.reason and 0 <= site.score <= 1 for site in status.sites.values())


def check_result(simulation):
    result, tasks = simulation.get_result(), get_status(simulation).tasks
    assert (result.lost_task_count, result.duplicate_success_count, result.orphaned_job_count) == (0, 0, 0)
    assert tasks["done"] == sum(simulation.environment.success_counts.values())
    assert tasks["waiting"] == tasks["queued"] == tasks["running"] == 0


@pytest.mark.parametrize("seed", SEEDS[:20])
def test_generated_scenario_ends_every_task_once(seed):
    simulation = Simulation(generate_scenario(seed))
    for iteration in count():
        simulation.run_iteration()
        check_iteration(simulation, iteration)
        if simulation.is_finished:
            break
    check_result(simulation)
    assert (
        max(simulation.environment.start_counts.values())
        <= simulation.scenario.policy.retries + thresholds.MAX_EXTRA_STARTS + 1
    )


@pytest.mark.parametrize("seed", SEEDS[20:])
def test_random_reverted_operator_actions_lose_no_tasks(seed):
    random, simulation = Random(seed), Simulation(generate_scenario(seed))
    undo = None
    for iteration in count():
        simulation.run_iteration()
        check_iteration(simulation, iteration)
        if simulation.is_finished:
            break
        if undo and random.random() < 0.1:
            simulation.apply_action(undo)
            undo = None
        elif not undo and iteration < 400 and random.random() < 0.05:
            undo = apply_random_action(random, simulation)
    check_result(simulation)


def apply_random_action(random, simulation):
    name = random.choice(list(simulation.sites))
    slots = simulation.scenario.clusters[name].slot_count
    running = tuple(sorted(simulation.environment.running_task_ids)[:3])
    action, undo = random.choice(
        [
            (Freeze(name), Thaw(name)),
            (Pause(True), Pause(False)),
            (SetSlots(name, slots // 2), SetSlots(name, slots)),
            (Kill(running, requeue=True), None),
        ]
    )
    try:
        simulation.apply_action(action)
    except UsageError:  # the task has just ended
        return None
    return undo
