"""One-second tasks on 16 slots of a real Slurm behind sshd, against a plain job array."""

import tempfile
from pathlib import Path

import pytest

from benchmarks.measurement import (
    create_cli_runner,
    measure_seconds,
    measure_sweep_cost,
    print_result_row,
    print_skipped_row,
    scale_count,
)
from tests.support.servers.slurm import SlurmServer
from tests.support.servers.sshd import SshServer
from tests.support.waiting import wait_until

SLOT_COUNT = 16
# SlurmServer is tuned to start jobs immediately. This restores Slurm's default scheduling intervals.
DEFAULT_SCHEDULING = "SchedulerParameters=sched_interval=60,batch_sched_delay=3,sched_min_interval=2,bf_interval=30"


def measure_sitepilot(server, task_count):
    """Return the command's wall seconds, and the slot utilization from the first start to the last end."""
    with create_cli_runner() as runner, SshServer(runner.work_directory / "sshd", env=server.env) as sshd:
        site_toml = f'scheduler = "slurm"\n{sshd.site_toml}'
        cost = measure_sweep_cost("sleep 1 # {n}", task_count, SLOT_COUNT, runner, site_toml=site_toml)
        attempts = [attempt for task in runner.run_json("tasks") for attempt in task["attempts"]]
    makespan = max(attempt["ended"] for attempt in attempts) - min(attempt["started"] for attempt in attempts)
    return cost.wall_seconds, task_count / SLOT_COUNT / makespan


def run_job_array(server, task_count):
    log_options = f"-o {server.workdir}/%a.out -e {server.workdir}/%a.err"
    result = server.run_shell(f"sbatch --array=1-{task_count} {log_options} --wrap 'sleep 1'")
    assert result.exit_code == 0, result.error_output
    wait_until((server.workdir / f"{task_count}.out").exists, 3600)
    wait_until(lambda: not server.list_jobs(), 600)


def main():
    task_count = scale_count(2000)
    with tempfile.TemporaryDirectory(prefix="benchmark-") as directory:
        try:
            server = SlurmServer(Path(directory), settings=f"{DEFAULT_SCHEDULING}\nMaxArraySize={task_count + 1}")
        except pytest.skip.Exception as skip:
            print_skipped_row("on Slurm", skip.msg)
            return
        with server:
            wall_seconds, utilization = measure_sitepilot(server, task_count)
            label = f"{task_count:,} tasks: slot utilization"
            print_result_row(label, 100 * utilization, "%", minimum=90, detail=f"{wall_seconds:.0f} s in total")
            print_result_row("submissions", server.count_submissions(), maximum=20)
            array_seconds = measure_seconds(run_job_array, server, task_count)
            speedup = array_seconds / wall_seconds
            print_result_row("against a plain job array", speedup, "times", minimum=2, detail=f"{array_seconds:.0f} s")
