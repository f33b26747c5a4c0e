"""A single attempt that hangs with no `idle_timeout`: it is reported, and not killed."""

from sitepilot_engine.model.actions import Kill
from sitepilot_engine.simulator.scenario import ClusterSpec, SimulatedTask
from tests.support.simulation import advance_simulation, build_simulation, find_log_entries


def build_hanging_simulation(hung_indexes, **policy):
    tasks = [SimulatedTask(60, hang_count=int(index in hung_indexes)) for index in range(60)]
    return build_simulation(tasks, {"a": ClusterSpec(slot_count=12)}, **policy)


def test_hung_attempt_raises_an_alert_and_leads_the_status():
    simulation = build_hanging_simulation({20})
    advance_simulation(simulation, 100)
    [alert] = find_log_entries(simulation, "`sitepilot kill t.21 --requeue")
    assert alert.kind == "alert"
    status = advance_simulation(simulation, 3600)
    assert status.reason.startswith("t.21 on a has used no CPU and written nothing for 59m")
    assert "`sitepilot kill t.21 --requeue" in status.advice and "idle_timeout" in status.advice
    simulation.apply_action(Kill(("t.21",), requeue=True))
    assert simulation.run().lost_task_count == 0


def test_many_hung_attempts_raise_few_alerts():
    simulation = build_hanging_simulation(range(0, 60, 6))
    assert "like 9 other tasks" in advance_simulation(simulation, 3600).reason
    assert len(find_log_entries(simulation, "has used no CPU")) == 4


def test_attempt_with_an_idle_timeout_raises_no_alert():
    simulation = build_hanging_simulation({20}, idle_timeout=120)
    assert simulation.run().lost_task_count == 0
    assert not find_log_entries(simulation, "--requeue")
