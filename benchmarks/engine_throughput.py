"""The tasks that the whole engine finishes in a second of its CPU time, with 10,000 slots of one-second tasks."""

from functools import partial

from benchmarks.measurement import call_in_subprocess, measure_rounds, print_median_row, scale_count
from benchmarks.replayed_site import SITE_TOML, ReplayedSite, build_sweep_toml

TASKS_PER_SLOT = 20


def compute_rate(directory, slot_count, node_cores):
    task_count = TASKS_PER_SLOT * slot_count
    run_toml = f"{SITE_TOML}slots = {slot_count}\nnode_cores = {node_cores}\n{build_sweep_toml(task_count)}"
    run, cpu_seconds = ReplayedSite(task_seconds=1).complete_run(directory, run_toml)
    assert run.get_status().tasks["done"] == task_count
    return task_count / cpu_seconds


def measure_rate(slot_count, node_cores, runner):
    return call_in_subprocess(runner, compute_rate, runner.work_directory, slot_count, node_cores)


def report_rate(node_cores, **targets):
    slot_count = scale_count(10_000)
    [results] = measure_rounds({"engine": partial(measure_rate, slot_count, node_cores)}).values()
    rates, megabytes = zip(*results, strict=True)
    label = f"engine, {slot_count:,} slots, {node_cores} in a job: per CPU second"
    print_median_row(label, rates, "tasks", detail=f"{max(megabytes):.0f} MB", **targets)


def report_targets():
    report_rate(64, minimum=10_000)


def main():
    report_targets()
    report_rate(1)
