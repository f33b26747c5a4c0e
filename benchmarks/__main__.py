"""Print the measurements of docs/performance.md: python -m benchmarks [BENCHMARK...]

A benchmark is a module whose `main` prints all its rows. One that defines `report_targets` contributes the rows of that
function to the table that `python -m benchmarks targets` prints.
"""

import argparse
import importlib
import os
import platform

from benchmarks import measurement

DEFAULT_BENCHMARKS = ("short_tasks", "slurm_throughput", "large_run_startup", "cli_latency", "core_throughput")
ALL_BENCHMARKS = (
    *DEFAULT_BENCHMARKS,
    "local_workloads",
    "engine_throughput",
    "many_groups",
    "linear_growth",
    "shared_file_system",
    "million_tasks",
    "whole_nodes",
    "site_faults",
    "simulated_scenarios",
    "console_latency",
    "staging_throughput",
    "large_tables",
    "query_latency",
    "function_calls",
    "noop_resume",
)


def import_benchmark(name):
    return importlib.import_module(f"benchmarks.{name}")


def report_targets(names):
    measurement.print_header_row()
    for module in map(import_benchmark, names):
        if hasattr(module, "report_targets"):
            module.report_targets()
    print(f"\n{measurement.result_counts['met']} met, {measurement.result_counts['MISSED']} missed")


def report_benchmarks(names):
    for name in names:
        module = import_benchmark(name)
        print(f"\n{name}: {module.__doc__.splitlines()[0]}", flush=True)
        module.main()


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument(
        "benchmarks",
        nargs="*",
        choices=(*ALL_BENCHMARKS, "all", "targets"),
        help=f"default: {' '.join(DEFAULT_BENCHMARKS)}. `targets` prints the speed targets of the others, or of all",
    )
    parser.add_argument("--scale", type=float, default=1, help="the factor that is applied to every task count")
    parser.add_argument("--rounds", type=int, default=measurement.round_count, help="repetitions for each median")
    arguments = parser.parse_args()
    measurement.scale_factor, measurement.round_count = arguments.scale, arguments.rounds
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is compiled once, not at every start
    os.environ.pop("PYTHONUNBUFFERED", None)
    print(f"{platform.platform(terse=True)}, {os.process_cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    names = ALL_BENCHMARKS if "all" in arguments.benchmarks else [n for n in arguments.benchmarks if n != "targets"]
    if "targets" in arguments.benchmarks:
        report_targets(names or ALL_BENCHMARKS)
    else:
        report_benchmarks(names or DEFAULT_BENCHMARKS)


main()
