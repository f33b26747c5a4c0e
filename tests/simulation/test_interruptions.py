"""Engine crashes, disconnects and node crashes."""

from sitepilot_engine.model.plan import Policy
from sitepilot_engine.simulator.scenario import ClusterSpec, InjectedFault, Scenario, SimulatedTask
from sitepilot_engine.simulator.simulation import Simulation
from tests.support.simulation import advance_simulation, build_simulation, find_log_entries, make_faulty_cluster


def build_crashing_simulation(faulty_cluster, crash_time):
    clusters = {"x": faulty_cluster, "good": ClusterSpec(slot_count=8)}
    crashes = ((crash_time, crash_time + 10),)
    return Simulation(Scenario({"t": [SimulatedTask(60)] * 200}, clusters, Policy(retries=1), engine_crashes=crashes))


def test_frozen_site_gets_one_probe_after_a_resume():
    simulation = build_crashing_simulation(make_faulty_cluster(16), crash_time=300)
    advance_simulation(simulation, 280)
    first_state, wasted_count = simulation.state, simulation.environment.wasted_attempt_count
    assert advance_simulation(simulation, 60).sites["x"].state == "frozen"
    assert simulation.state is not first_state
    assert 1 <= simulation.environment.wasted_attempt_count - wasted_count <= 2
    assert simulation.run().lost_task_count == 0


def test_flaky_site_is_not_detected_again_after_a_resume():
    simulation = build_crashing_simulation(make_faulty_cluster(8, probability=0.5), crash_time=400)
    assert simulation.run().lost_task_count == 0
    assert [entry.at < 400 for entry in find_log_entries(simulation, "is flaky")] == [True]


def test_disconnected_site_is_not_taken_for_a_slow_one():
    clusters = {"a": ClusterSpec(slot_count=8), "b": make_faulty_cluster(8, 25, 400, kind="disconnect")}
    simulation = build_simulation([SimulatedTask(10)] * 200, clusters)
    result = simulation.run()
    assert (result.lost_task_count, result.attempt_count) == (0, 200)
    assert not find_log_entries(simulation, "frozen")


def test_node_crash_costs_only_its_running_attempts():
    fault = InjectedFault(kind="crash", node=0, start_time=1000)
    cluster = ClusterSpec(slot_count=8, node_count=3, slots_per_node=4, queue_wait_seconds=5, faults=(fault,))
    result = build_simulation([SimulatedTask(900)] * 40, {"a": cluster}, retries=1).run()
    assert (result.lost_task_count, result.attempt_count) == (0, 44)
