"""The event throughput of the core under a virtual clock, with 20 sites and 50,000 slots."""

from random import Random

from benchmarks.measurement import print_result_row, scale_count
from sitepilot_engine.simulator.scenario import ClusterSpec, InjectedFault, Scenario, SimulatedTask
from sitepilot_engine.simulator.simulation import Simulation

SITE_COUNT = 20
TOTAL_SLOT_COUNT = 50_000
TASKS_PER_SLOT = 4


def build_scenario(task_seconds, has_faults):
    """With `has_faults`, one site and one node of another site fail every attempt, and 1% of the tasks always fail."""
    random, slot_count = Random(1), scale_count(TOTAL_SLOT_COUNT) // SITE_COUNT
    faults_by_site = {0: (InjectedFault(),), 1: (InjectedFault(node=0),)} if has_faults else {}
    clusters = {
        f"site{index}": ClusterSpec(
            slot_count=slot_count,
            node_count=slot_count // 64 + 2,
            slots_per_node=64,
            queue_wait_seconds=30,
            can_exclude=True,
            faults=faults_by_site.get(index, ()),
        )
        for index in range(SITE_COUNT)
    }
    tasks = [
        SimulatedTask(task_seconds * random.lognormvariate(0, 0.3), always_fails=has_faults and random.random() < 0.01)
        for _ in range(TASKS_PER_SLOT * SITE_COUNT * slot_count)
    ]
    return Scenario({"work": tasks}, clusters)


def run_simulation(task_seconds, has_faults):
    simulation = Simulation(build_scenario(task_seconds, has_faults), should_check_invariants=False)
    result = simulation.run()
    assert not (result.lost_task_count or result.duplicate_success_count), result
    return simulation


def main():
    for has_faults in (False, True):
        simulation = run_simulation(60, has_faults)
        label = "events per second, 1-minute tasks" + ", faults" * has_faults
        detail = f"{simulation.event_count:,} events in {simulation.core_seconds:.1f} s of CPU"
        print_result_row(label, simulation.event_count / simulation.core_seconds, minimum=20_000, detail=detail)
    # Longer tasks cause few events, so the cost is dominated by status replies of 2,500 jobs each.
    simulation = run_simulation(600, has_faults=True)
    cpu_fraction = simulation.core_seconds / simulation.environment.now
    print_result_row("CPU use, 10-minute tasks, faults", 100 * cpu_fraction, "%")
