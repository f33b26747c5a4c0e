"""Builds and inspects simulations."""

from math import inf

from sitepilot_engine.model.plan import Policy
from sitepilot_engine.model.reasons import render_message
from sitepilot_engine.runtime.status_publisher import StatusPublisher
from sitepilot_engine.simulator.oracle import compute_ideal_makespan
from sitepilot_engine.simulator.scenario import ClusterSpec, InjectedFault, Scenario
from sitepilot_engine.simulator.simulation import Simulation

TASK_DURATIONS_SECONDS = [2, 300, 36_000]


def make_faulty_cluster(slot_count, start_time=0, end_time=inf, **fault):
    return ClusterSpec(
        slot_count=slot_count, faults=(InjectedFault(start_time=start_time, end_time=end_time, **fault),)
    )


def build_simulation(tasks, clusters, **policy):
    return Simulation(Scenario(tasks if isinstance(tasks, dict) else {"t": tasks}, clusters, Policy(**policy)))


def get_makespan_ratio(simulation):
    return simulation.get_result().makespan / compute_ideal_makespan(simulation.scenario)


def advance_simulation(simulation, seconds):
    deadline = simulation.environment.now + seconds
    while simulation.environment.now < deadline and not simulation.is_finished:
        simulation.run_iteration()
    return get_status(simulation)


def get_status(simulation):
    return StatusPublisher(simulation.state, 0).build_status(is_final=False)


def find_log_entries(simulation, text):
    return [entry for entry in simulation.log_entries if text in render_message(entry.message)]
