"""The makespan of 2,000 generated scenarios, each against an oracle scheduler.

With recorded durations and node faults: python -m benchmarks.simulated_scenarios --traces DIRECTORY
"""

import argparse
import statistics
from math import inf
from pathlib import Path

from benchmarks.measurement import print_result_row, scale_count
from sitepilot_engine.simulator.oracle import compute_ideal_makespan
from sitepilot_engine.simulator.scenario_generator import generate_scenario
from sitepilot_engine.simulator.simulation import Simulation
from sitepilot_engine.simulator.traces import Traces

SCENARIO_COUNT = 2000
FIRST_SEED = 800_000  # the thresholds were tuned on lower seeds
TARGET_RATIO = 1.25
MAX_RATIO = 2


def run_scenario(scenario):
    """The ratio is infinite for a run that does not end, such as one with a single hung task and no `idle_timeout`."""
    simulation, ideal = Simulation(scenario, should_check_invariants=False), compute_ideal_makespan(scenario)
    while not simulation.is_finished and simulation.environment.now < 30 * ideal + 1000:
        simulation.run_iteration()
    result = simulation.get_result()
    return result.makespan / ideal if simulation.is_finished else inf, scenario, result


def count_tasks(scenario):
    return sum(map(len, scenario.groups.values()))


def describe_scenario(scenario):
    slots = ", ".join(f"{name.rpartition(' ')[0]} {cluster.slot_count}" for name, cluster in scenario.clusters.items())
    tasks = f"{count_tasks(scenario)} {next(iter(scenario.groups))} tasks of {scenario.median_task_duration:.0f} s"
    return f"{tasks}, retries = {scenario.policy.retries}; slots: {slots}"


def print_results(seeds, traces):
    outcomes = sorted((run_scenario(generate_scenario(seed, traces)) for seed in seeds), key=lambda each: -each[0])
    ratios = [ratio for ratio, _, _ in outcomes]
    print_result_row("tasks run", sum(count_tasks(scenario) for _, scenario, _ in outcomes))
    for field_name in ("lost_task_count", "duplicate_success_count", "orphaned_job_count", "has_stalled"):
        failing_seeds = [str(scenario.seed) for _, scenario, result in outcomes if getattr(result, field_name)]
        print_result_row(f"scenarios with {field_name}", len(failing_seeds), detail=" ".join(failing_seeds))
    print_result_row("median makespan over the ideal", statistics.median(ratios), maximum=TARGET_RATIO)
    for percent in (95, 99):
        ratio = ratios[len(ratios) * (100 - percent) // 100]
        print_result_row(f"{percent}th percentile", ratio, maximum=TARGET_RATIO)
    for limit in (TARGET_RATIO, MAX_RATIO):
        print_result_row(f"scenarios over {limit}", sum(ratio > limit for ratio in ratios))
    for ratio, scenario, _ in outcomes[:8]:
        print_result_row(f"seed {scenario.seed}", ratio, detail=describe_scenario(scenario))


def main():
    print_results(range(FIRST_SEED, FIRST_SEED + scale_count(SCENARIO_COUNT)), Traces())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.simulated_scenarios")
    parser.add_argument("--traces", type=Path, help="a directory with CSV files of durations, and JSON files of faults")
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--count", type=int, default=SCENARIO_COUNT)
    arguments = parser.parse_args()
    recorded = Traces.read_directory(arguments.traces) if arguments.traces else Traces()
    print_results(range(arguments.first_seed, arguments.first_seed + arguments.count), recorded)
