"""Timing and result formatting for the benchmarks. Requires Linux."""

import contextlib
import ctypes
import multiprocessing
import os
import re
import resource
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tests.support.cli_runner import SITEPILOT_COMMAND, CliRunner

PR_SET_CHILD_SUBREAPER = 36
POLL_INTERVAL_SECONDS = 0.005  # for a condition whose latency is measured
LABEL_WIDTH = 56

# Set from the command line.
scale_factor = 1
round_count = 3

result_counts = Counter()  # the printed rows, by "met" and "MISSED"


class Cost(NamedTuple):
    wall_seconds: float
    cpu_seconds: float

    def format_cpu_per_task(self, task_count):
        return f"{self.cpu_seconds / task_count * 1000:.2f} ms of CPU per task"


def scale_count(count):
    return max(20, round(count * scale_factor))


def measure_seconds(function, *arguments, **options):
    started_at = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - started_at


def measure_median_seconds(call_count, function, *arguments):
    return statistics.median(measure_seconds(function, *arguments) for _ in range(call_count))


def measure_command_cost(command, runner):
    """Return the Cost of `command`, including the CPU time of the processes that it detaches."""

    def get_child_cpu_seconds():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    os.sync()
    initial_cpu_seconds = get_child_cpu_seconds()
    with _adopt_orphans(), tempfile.TemporaryFile() as output_file:
        options = {"stdin": subprocess.DEVNULL, "stdout": output_file, "stderr": output_file, "env": runner.env}
        try:
            wall_seconds = measure_seconds(subprocess.check_call, command, cwd=runner.work_directory, **options)
        except subprocess.CalledProcessError as error:
            output_file.seek(0)
            error.add_note(output_file.read().decode(errors="replace")[-2000:])
            raise
    return Cost(wall_seconds, get_child_cpu_seconds() - initial_cpu_seconds)


def measure_process(runner, command, expected_exit_code=0):
    """Return the wall seconds, CPU seconds and peak megabytes of `command`, through GNU time."""
    report_path = runner.home_directory / "usage"
    result = subprocess.run(
        ["/usr/bin/time", "-qo", report_path, "-f", "%e %U %S %M", *command],
        cwd=runner.work_directory,
        env=runner.env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    assert result.returncode == expected_exit_code, result
    wall_seconds, user_seconds, system_seconds, kilobytes = map(float, report_path.read_text().split())
    return wall_seconds, user_seconds + system_seconds, kilobytes / 1000


def call_in_subprocess(runner, function, *arguments):
    """Return the result of `function`, called in a fork with the environment of `runner`, and its peak megabytes."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _set_environment, (runner.env,)) as pool:
        result = pool.submit(function, *arguments).result()
        return result, pool.submit(resource.getrusage, resource.RUSAGE_SELF).result().ru_maxrss / 1000


def measure_sweep_cost(command, task_count, slot_count, runner, *, site_toml="", group_toml=""):
    """Return the Cost of a run of `command`, with {n} from 1 to `task_count`."""
    (runner.work_directory / "run.toml").write_text(f"""
        [sites.here]
        slots = {slot_count}
        {site_toml}
        [[tasks]]
        name = "t"
        command = "{command}"
        sweep = {{ n = {{ from = 1, to = {task_count} }} }}
        {group_toml}
    """)
    return measure_command_cost([*SITEPILOT_COMMAND, "run", "run.toml", "--headless"], runner)


def build_xargs_command(command, task_count, slot_count):
    """Return the baseline for a sweep: no durable state, but a shell and two log files for each task."""
    task_script = f"{{ {command.format(n='@')}; }} >@.out 2>@.err"
    return ["sh", "-c", f"seq {task_count} | xargs -P{slot_count} -I@ sh -c '{task_script}'"]


def measure_rounds(variants):
    """Return the results of each function in `variants`, which is called with a new CliRunner in each round.

    Interleaving spreads changes of the machine's speed evenly over the variants.
    """
    results = {name: [] for name in variants}
    # Files are deleted only at the end, because deletion slows the file system.
    with tempfile.TemporaryDirectory(prefix="benchmark-") as scratch_directory:
        for _ in range(round_count):
            for name, measure_variant in variants.items():
                results[name].append(measure_variant(CliRunner(Path(tempfile.mkdtemp(dir=scratch_directory)))))
    return results


def measure_interleaved(variants):
    """Return the median Cost of each function in `variants`, over the rounds of `measure_rounds`."""
    costs = measure_rounds(variants)
    return {name: Cost(*map(statistics.median, zip(*samples, strict=True))) for name, samples in costs.items()}


def get_peak_memory_megabytes(process):
    """Return the peak resident set size of `process`, or None if it is exiting."""
    match = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return match and int(match[1]) / 1000


@contextlib.contextmanager
def create_cli_runner():
    with (
        tempfile.TemporaryDirectory(prefix="benchmark-") as directory,
        contextlib.closing(CliRunner(Path(directory))) as runner,
    ):
        yield runner


def format_number(value):
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.3g}"


def print_header_row():
    _print_columns("work", "measured", "", "target", "result", "")


def print_result_row(label, value, unit="", *, minimum=None, maximum=None, detail=""):
    """Print `value`, and whether it meets the target `minimum` or `maximum`."""
    target = f"at least {minimum:,g}" if minimum else f"at most {maximum:,g}" if maximum else ""
    result = target and ("met" if (minimum or 0) <= value <= (maximum or value) else "MISSED")
    result_counts[result] += 1
    _print_columns(label, format_number(value), unit, target, result, detail)


def print_median_row(label, values, unit="", *, detail="", **targets):
    """Print the median of `values`, which has one value for each round, and their range."""
    value_range = f"{format_number(min(values))} to {format_number(max(values))}" if len(values) > 1 else ""
    detail = "; ".join(filter(None, (value_range, detail)))
    print_result_row(label, statistics.median(values), unit, detail=detail, **targets)


def print_skipped_row(label, reason):
    print(f"  {label:<{LABEL_WIDTH}}not measured: {reason}", flush=True)


def _set_environment(variables):
    os.environ.clear()
    os.environ.update(variables)


def _print_columns(label, value, unit, target, result, detail):
    print(f"  {label:<{LABEL_WIDTH}}{value:>8} {unit:<8}{target:<16}{result:<8}{detail}".rstrip(), flush=True)


@contextlib.contextmanager
def _adopt_orphans():
    prctl = ctypes.CDLL(None).prctl
    prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
