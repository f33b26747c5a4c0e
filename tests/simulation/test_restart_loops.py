"""A site that evicts every job at the same age."""

import pytest
from msgspec.structs import replace

from sitepilot_engine.model.actions import Thaw
from sitepilot_engine.model.reasons import render_message
from sitepilot_engine.model.scheduler_registry import BATCH_SCHEDULER_NAMES
from sitepilot_engine.simulator.scenario import ClusterSpec, Scenario, SimulatedTask
from sitepilot_engine.simulator.simulation import Simulation
from tests.support.simulation import advance_simulation, build_simulation, find_log_entries, make_faulty_cluster

EVICTING_CLUSTER = ClusterSpec(slot_count=4, queue_wait_seconds=30, eviction_age_seconds=3900)
LONG_TASKS = [SimulatedTask(3 * 3600)] * 16
SETTING_NAMES = {
    "slurm": "PreemptExemptTime",
    "pbs": "preempt_order",
    "gridengine": "subordinate_list",
    "lsf": "NO_PREEMPT_RUN_TIME",
    "htcondor": "MAXJOBRETIREMENTTIME",
}


def test_restart_loop_is_one_cause_that_lowers_the_score_and_costs_no_task():
    simulation = build_simulation(
        LONG_TASKS, {"pool": EVICTING_CLUSTER, "stable": ClusterSpec(slot_count=4)}, retries=1
    )
    site = advance_simulation(simulation, 3.5 * 3900).sites["pool"]
    assert site.score < 0.5 and "administrator" not in site.advice
    assert simulation.run().lost_task_count == 0
    failures = [attempt for attempt in simulation.attempts.values() if attempt.outcome == "evicted"]
    ((reason, blame, rule_id),) = {(render_message(each.reason), each.blame, each.rule_id) for each in failures}
    assert reason.startswith("restart loop") and (blame, rule_id) == ("site", "restart_loop")
    assert [entry.kind for entry in find_log_entries(simulation, "restart loop")] == ["alert"]


@pytest.mark.parametrize("scheduler", BATCH_SCHEDULER_NAMES)
def test_only_site_in_restart_loop_names_the_scheduler_setting(scheduler):
    scenario = Scenario({"t": LONG_TASKS}, {"pool": EVICTING_CLUSTER})
    scenario.plan.sites["pool"] = replace(scenario.plan.sites["pool"], scheduler=scheduler)
    simulation = Simulation(scenario)
    assert SETTING_NAMES[scheduler] in advance_simulation(simulation, 4 * 3900).sites["pool"].advice
    assert find_log_entries(simulation, SETTING_NAMES[scheduler])


def test_restart_loop_survives_a_resume_until_the_site_is_thawed():
    crash_time = 3.5 * 3900
    scenario = Scenario({"t": LONG_TASKS}, {"pool": EVICTING_CLUSTER}, engine_crashes=((crash_time, crash_time + 10),))
    simulation = Simulation(scenario)
    first_state = simulation.state
    assert "restart loop" in advance_simulation(simulation, 3.9 * 3900).sites["pool"].reason
    assert simulation.state is not first_state
    simulation.apply_action(Thaw("pool"))
    assert "restart loop" not in advance_simulation(simulation, 1).sites["pool"].reason


def test_evicted_task_waits_for_a_stable_site_that_has_an_outage():
    pool = replace(EVICTING_CLUSTER, queue_wait_seconds=1, eviction_age_seconds=20)
    clusters = {"pool": pool, "stable": make_faulty_cluster(4, start_time=700, end_time=2500)}
    assert build_simulation([SimulatedTask(300)] * 24, clusters).run().lost_task_count == 0
