"""The total time of several local workloads, against `xargs -P` on the same commands."""

from functools import partial

from benchmarks.measurement import (
    build_xargs_command,
    measure_command_cost,
    measure_interleaved,
    measure_sweep_cost,
    print_result_row,
    scale_count,
)
from tests.support.cli_runner import SITEPILOT_COMMAND

SWEEPS = [  # label, command, task count, slot count
    ("20 ms", "sleep 0.02; : {n}", 1000, 2),
    ("200 ms", "sleep 0.2; : {n}", 400, 8),
    ("1 s", "sleep 1; : {n}", 640, 64),
]


def measure_command_list_cost(task_count, runner):
    (runner.work_directory / "sites.toml").write_text("[sites.here]\nslots = 2")
    (runner.work_directory / "list").write_text("".join(f"/bin/true {number}\n" for number in range(task_count)))
    return measure_command_cost([*SITEPILOT_COMMAND, "run", "list", "sites.toml", "--headless"], runner)


def measure_xargs_cost(command, task_count, slot_count, runner):
    return measure_command_cost(build_xargs_command(command, task_count, slot_count), runner)


def report_comparison(label, task_count, measure_sitepilot, measure_xargs):
    cost, xargs_cost = measure_interleaved({"sitepilot": measure_sitepilot, "xargs": measure_xargs}).values()
    detail = (
        f"{cost.wall_seconds:.1f} s against {xargs_cost.wall_seconds:.1f} s, {cost.format_cpu_per_task(task_count)}"
    )
    print_result_row(f"{task_count:,} {label}", xargs_cost.wall_seconds / cost.wall_seconds, "times", detail=detail)


def main():
    for label, command, unscaled_count, slot_count in SWEEPS:
        sweep = (command, task_count := scale_count(unscaled_count), slot_count)
        report_comparison(
            f"tasks, {label}, on {slot_count} slots",
            task_count,
            partial(measure_sweep_cost, *sweep),
            partial(measure_xargs_cost, *sweep),
        )
    task_count = scale_count(5000)
    report_comparison(
        "lines of a command list",
        task_count,
        partial(measure_command_list_cost, task_count),
        partial(measure_xargs_cost, "/bin/true {n}", task_count, 2),
    )
