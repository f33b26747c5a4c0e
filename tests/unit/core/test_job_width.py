from msgspec.structs import replace

from sitepilot_engine.core import commands, events
from sitepilot_engine.core.run.recovery import create_state, reconcile_task_states
from sitepilot_engine.core.state_machine import handle_event, take_commands
from sitepilot_engine.model.actions import OperatorSettings
from sitepilot_engine.model.plan import Policy, ResourceRequirements
from sitepilot_engine.simulator.scenario import ClusterSpec, Scenario, SimulatedTask
from tests.support.scripted_core import filter_commands


def test_groups_of_one_task_fill_a_node_if_their_requests_are_equal():
    tasks = {f"g{index}": [SimulatedTask(1)] for index in range(6)}
    scenario = Scenario(tasks, {"a": ClusterSpec(slot_count=16, queue_wait_seconds=1)}, Policy())
    plan = scenario.plan
    plan.sites["a"] = replace(plan.sites["a"], node_cores=8)
    plan.groups["g3"] = replace(plan.groups["g3"], requirements={"a": ResourceRequirements(walltime=(60,))})
    state = create_state(scenario, 1, "sp-", OperatorSettings(), {})
    reconcile_task_states(state, scenario)
    for event in (events.SiteConnected("a", "/work", events.SchedulerCapabilities()), events.Tick()):
        handle_event(state, event, state.now)
    assert [each.slot_count for each in filter_commands(take_commands(state), commands.SubmitJobs)] == [5]
