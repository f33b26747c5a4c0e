from msgspec.structs import replace

from sitepilot_engine.core import commands, events
from sitepilot_engine.core.run.recovery import create_state, reconcile_task_states
from sitepilot_engine.model.actions import OperatorSettings
from sitepilot_engine.model.plan import Policy
from sitepilot_engine.simulator.scenario import ClusterSpec, Scenario, SimulatedTask
from tests.support.scripted_core import ScriptedCore, filter_commands, get_only_command


def create_core(task_count):
    """Return a core with the sites "a" and "b", of which only "a" has been connected."""
    core = ScriptedCore()
    clusters = {name: ClusterSpec(slot_count=10, queue_wait_seconds=1) for name in "ab"}
    scenario = Scenario({"t": [SimulatedTask(1)] * task_count}, clusters, Policy(give_up_after=60))
    scenario.plan.groups["t"] = replace(scenario.plan.groups["t"], site_inputs=("/data/{n}",))
    core.state = create_state(scenario, 1, "sp-", OperatorSettings(), {})
    reconcile_task_states(core.state, scenario)
    batch = core.connect_site()
    assert get_only_command(batch, commands.CheckSiteInputs).task_numbers == list(range(1, task_count + 1))
    assert not filter_commands(batch, commands.AssignAttempt)
    return core


def connect_second_site(core, missing_task_numbers):
    connected = events.SiteConnected("b", "/work", events.SchedulerCapabilities())
    return core.send_events(connected, events.SiteInputsChecked("b", "t", missing_task_numbers, "/data/x"))


def list_assignments(batch):
    return [(each.site, each.attempt.task_number) for each in filter_commands(batch, commands.AssignAttempt)]


def test_task_waits_for_the_site_that_has_its_input():
    core = create_core(2)
    assert list_assignments(core.send_events(events.SiteInputsChecked("a", "t", [1], "/data/1"))) == [("a", 2)]
    assert "a lacks the site inputs of 1 task of t, such as /data/1" in core.get_log()
    assert list_assignments(connect_second_site(core, [2])) == [("b", 1)]


def test_run_stalls_if_the_only_site_with_an_input_is_unreachable():
    core = create_core(1)
    core.send_events(events.SiteInputsChecked("a", "t", [1], "/data/1"), events.SiteDisconnected("b", "down", False))
    for _ in range(3):
        core.send_events(after_seconds=60)
    assert core.state.shutdown_reason == "stalled"


def test_input_that_disappears_moves_its_task_and_then_fails_it():
    core = create_core(1)
    core.send_events(events.SiteInputsChecked("a", "t", [], ""))
    connect_second_site(core, [])
    assert list_assignments(core.send_events(events.SiteInputMissing(1, "/data/1"))) == [("b", 1)]
    core.send_events(events.SiteInputMissing(2, "/data/1"))
    assert core.count_tasks() == {"failed": 1}
