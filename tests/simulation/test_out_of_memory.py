"""A scheduler's out-of-memory report, or a worker's counter, overrides exit 0."""

import pytest
from msgspec.structs import replace

from sitepilot_engine.core import events
from sitepilot_engine.core.jobs.memory_kills import MAX_REPEATED_SUCCESSES
from sitepilot_engine.model.batch_jobs import JobReport
from sitepilot_engine.model.plan import Policy, ResourceRequirements
from sitepilot_engine.model.reasons import render_message
from sitepilot_engine.simulator.scenario import ClusterSpec, Scenario, SimulatedTask
from sitepilot_engine.simulator.simulation import Simulation
from tests.support.simulation import find_log_entries


def create_simulation(groups, *, memory=(100,), retries=2, last_retries=None, **site_keys):
    """Return a simulation in which each group depends on the one before it."""
    scenario = Scenario(groups, {"campus": ClusterSpec(slot_count=4, queue_wait_seconds=1)}, Policy(retries=retries))
    plan, names = scenario.plan, list(groups)
    plan.sites["campus"] = replace(plan.sites["campus"], **{"pack": False} | site_keys)
    for index, name in enumerate(names):
        requirements = {"campus": ResourceRequirements(memory=memory)}
        plan.groups[name] = replace(plan.groups[name], requirements=requirements, after=tuple(names[:index][-1:]))
    if last_retries is not None:
        plan.groups[names[-1]] = replace(plan.groups[names[-1]], policy=Policy(retries=last_retries))
    return Simulation(scenario)


def run_with_memory_report(simulation, is_report_due):
    """List job 1 as exiting until `is_report_due()`, and then as out of memory."""
    while not simulation.is_finished:
        for event in simulation.environment.pending_events:
            job = simulation.state.jobs.get(1)
            if (
                isinstance(event, events.StatusQueryCompleted)
                and job
                and job.worker_state
                and 1 not in simulation.sites["campus"].jobs
            ):
                fields = {"state": "ended", "termination_cause": "memory"} if is_report_due() else {"state": "other"}
                event.reports.append(JobReport(scheduler_id="1", name=job.name, array_index=job.array_index, **fields))
        simulation.run_iteration()
    return {
        name: {state: count for state, count in group.table.count_by_state().items() if count}
        for name, group in simulation.state.groups.items()
    }


def create_chain(last_seconds):
    return {"a": [SimulatedTask(1)], "b": [SimulatedTask(1)], "c": [SimulatedTask(last_seconds)]}


@pytest.mark.parametrize("last_seconds", [1, 500])
def test_memory_report_revokes_success_and_all_dependents(last_seconds):
    simulation = create_simulation(create_chain(last_seconds))
    totals = run_with_memory_report(simulation, lambda: simulation.environment.start_counts["c.1"])
    assert totals == {"a": {"failed": 1}, "b": {"skipped": 1}, "c": {"skipped": 1}}
    assert find_log_entries(simulation, "the success of a.1 is revoked")


def test_revoked_task_takes_next_memory_step_and_dependents_run_again():
    simulation = create_simulation(create_chain(500), memory=(100, 200))
    totals = run_with_memory_report(simulation, lambda: simulation.environment.start_counts["c.1"])
    assert totals == {name: {"done": 1} for name in "abc"}
    assert simulation.environment.start_counts == {"a.1": 2, "b.1": 2, "c.1": 2}


@pytest.mark.parametrize("last_seconds", [1, 500])
def test_dependent_without_retries_does_not_start_twice(last_seconds):
    simulation = create_simulation(create_chain(last_seconds), memory=(100, 200), last_retries=0)
    totals = run_with_memory_report(simulation, lambda: simulation.environment.start_counts["c.1"])
    assert totals == {"a": {"done": 1}, "b": {"done": 1}, "c": {"cancelled": 1}}
    assert simulation.environment.start_counts["c.1"] == 1


def test_memory_report_after_last_task_fails_the_run():
    simulation = create_simulation({"a": [SimulatedTask(1)]}, memory=(100, 200), retries=0)
    assert run_with_memory_report(simulation, lambda: True) == {"a": {"failed": 1}}
    assert simulation.environment.start_counts == {"a.1": 1}


def test_memory_report_of_packed_job_repeats_its_tasks_alone():
    groups = {name: [SimulatedTask(1)] * 3 for name in "ab"}
    simulation = create_simulation(groups, pack=True, slots=1, retries=1)
    assert run_with_memory_report(simulation, lambda: True) == {"a": {"done": 3}, "b": {"done": 3}}
    assert set(simulation.environment.start_counts.values()) == {2}
    assert simulation.state.next_job_id > 4
    assert not find_log_entries(simulation, "killed for memory at an unknown time")


@pytest.mark.parametrize(("task_count", "retries"), [(3, 0), (MAX_REPEATED_SUCCESSES + 1, 2)])
def test_memory_report_of_packed_job_that_cannot_be_repeated_is_reported(task_count, retries):
    simulation = create_simulation({"a": [SimulatedTask(1)] * task_count}, pack=True, slots=1)
    while not simulation.environment.start_counts["a.2"]:
        simulation.run_iteration()
    simulation.state.groups["a"].policy = Policy(retries=retries)
    assert run_with_memory_report(simulation, lambda: True) == {"a": {"done": task_count}}
    assert set(simulation.environment.start_counts.values()) == {1}
    [alert] = find_log_entries(simulation, "killed for memory at an unknown time")
    assert (alert.kind, "a.1, a.2, a.3" in render_message(alert.message)) == ("alert", True)


def test_attempts_that_overlap_a_counted_kill_are_repeated_alone():
    simulation = create_simulation({"a": [SimulatedTask(5)] * 4}, pack=True, node_cores=4, node_memory=400)
    while not simulation.is_finished:
        simulation.environment.pending_events = [
            replace(event, cause="memory")
            if isinstance(event, events.AttemptEnded) and event.attempt_id <= 2
            else event
            for event in simulation.environment.pending_events
        ]
        simulation.run_iteration()
    assert simulation.state.groups["a"].table.count_by_state()["done"] == 4
    assert sorted(simulation.environment.start_counts.values()) == [1, 1, 2, 2]
