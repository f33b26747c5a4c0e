"""The total time of trivial tasks against their peers, with stdout and stderr kept for each task.

HyperQueue, Parsl and Snakemake run in the interpreter that $PEERS_PYTHON names, by default `python3`.
"""

import os
import shutil
import statistics
import subprocess
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.measurement import (
    build_xargs_command,
    measure_command_cost,
    measure_rounds,
    measure_sweep_cost,
    print_median_row,
    print_skipped_row,
    scale_count,
)
from tests.support.servers.sshd import SSHD_PATH, SshServer

TRIVIAL_COMMAND = "/bin/true {n}"
COPY_COMMAND = "cat shared.txt >out/{n}"
COPY_KEYS = 'inputs = ["shared.txt"]\noutputs = ["out/{n}"]'
PEERS_DIRECTORY = Path(__file__).with_name("peers")
PEERS_PYTHON = shutil.which(os.environ.get("PEERS_PYTHON", "python3"))


class Peer(NamedTuple):
    name: str
    min_speedup: float  # the target for sitepilot's throughput over this peer's
    command: list | None  # None if it is not installed


def build_python_command(module_name, *arguments):
    import_command = [PEERS_PYTHON, "-c", f"import {module_name}"]
    is_installed = PEERS_PYTHON and subprocess.run(import_command, capture_output=True).returncode == 0
    return [PEERS_PYTHON, *map(str, arguments)] if is_installed else None


def build_library_peer(name, task_count, slot_count):
    script_path = PEERS_DIRECTORY / f"with_{name.lower()}.py"
    return Peer(name, 2, build_python_command(name.lower(), script_path, task_count, slot_count))


def measure_peer_cost(peer, runner):
    # Parsl looks up its helper programs in PATH.
    runner.env["PATH"] = f"{Path(PEERS_PYTHON or '').parent}:{runner.env['PATH']}"
    return measure_command_cost(peer.command, runner)


def measure_ssh_cost(task_count, runner):
    with SshServer(runner.work_directory / "sshd", round_trip_seconds=0.05) as sshd:
        return measure_sweep_cost(TRIVIAL_COMMAND, task_count, 2, runner, site_toml=sshd.site_toml)


def measure_with_input_file(measure_cost, runner):
    (runner.work_directory / "shared.txt").write_text("a line of input\n" * 100)
    (runner.work_directory / "out").mkdir()
    return measure_cost(runner)


def format_rate(task_count, costs):
    rate = task_count / statistics.median(cost.wall_seconds for cost in costs)
    cpu_milliseconds = 1000 * statistics.median(cost.cpu_seconds for cost in costs) / task_count
    return f"{rate:,.0f} tasks/s, {cpu_milliseconds:.1f} ms of CPU each"


def list_speedups(costs, baseline_costs):
    return [baseline.wall_seconds / cost.wall_seconds for cost, baseline in zip(costs, baseline_costs, strict=True)]


def report_comparison(label, task_count, measure_sitepilot, peers):
    """Print sitepilot's rate, and its speedup over each peer in the same round."""
    variants = {"sitepilot": measure_sitepilot}
    variants |= {peer.name: partial(measure_peer_cost, peer) for peer in peers if peer.command}
    costs = measure_rounds({name: partial(measure_with_input_file, measure) for name, measure in variants.items()})
    rates = [task_count / cost.wall_seconds for cost in costs["sitepilot"]]
    print_median_row(f"{task_count:,} {label}", rates, "tasks/s", detail=format_rate(task_count, costs["sitepilot"]))
    for peer in peers:
        if peer.command:
            speedups = list_speedups(costs["sitepilot"], costs[peer.name])
            detail = format_rate(task_count, costs[peer.name])
            print_median_row(f"  against {peer.name}", speedups, "times", minimum=peer.min_speedup, detail=detail)
        else:
            print_skipped_row(f"  against {peer.name}", "not installed (see docs/performance.md)")


def report_trivial_tasks(slot_count, other_peers=()):
    task_count = scale_count(5000)
    peers = [
        Peer("xargs -P", 0.8, build_xargs_command(TRIVIAL_COMMAND, task_count, slot_count)),
        build_library_peer("HyperQueue", task_count, slot_count),
        *other_peers,
    ]
    measure_sitepilot = partial(measure_sweep_cost, TRIVIAL_COMMAND, task_count, slot_count)
    report_comparison(f"trivial tasks on {slot_count} slots", task_count, measure_sitepilot, peers)


def report_file_tasks():
    task_count = scale_count(2000)
    snakemake_arguments = [
        *("-m", "snakemake", "-s", PEERS_DIRECTORY / "Snakefile", "--config", f"count={task_count}"),
        *("-c2", "--quiet", "--scheduler", "greedy", "--max-jobs-per-timespan", "1000000/1s"),
    ]
    peers = [
        Peer("xargs -P", 0.6, build_xargs_command(COPY_COMMAND, task_count, 2)),
        Peer("Snakemake", 10, build_python_command("snakemake", *snakemake_arguments)),
    ]
    measure_sitepilot = partial(measure_sweep_cost, COPY_COMMAND, task_count, 2, group_toml=COPY_KEYS)
    report_comparison("tasks with an input and an output", task_count, measure_sitepilot, peers)


def report_ssh_tasks():
    label, task_count = "over SSH at 50 ms, against local", scale_count(5000)
    if not SSHD_PATH:
        print_skipped_row(label, "sshd is not installed")
        return
    measure_local_cost = partial(measure_sweep_cost, TRIVIAL_COMMAND, task_count, 2)
    costs = measure_rounds({"ssh": partial(measure_ssh_cost, task_count), "local": measure_local_cost})
    print_median_row(label, list_speedups(costs["ssh"], costs["local"]), "times", minimum=0.8)


def report_targets(other_peers=()):
    report_trivial_tasks(2, other_peers)
    report_trivial_tasks(64)
    report_file_tasks()


def main():
    task_count = scale_count(5000)
    parallel_script = f"seq {task_count} | parallel -j2 --joblog log --results results /bin/true"
    parallel_peer = Peer("GNU parallel", 2, shutil.which("parallel") and ["sh", "-c", parallel_script])
    report_targets([parallel_peer, build_library_peer("Parsl", task_count, 2)])
    report_ssh_tasks()
