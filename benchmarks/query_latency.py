"""The latency of queries on a finished run of a million tasks, which a replayed site completes in two minutes."""

from contextlib import chdir

from benchmarks.cli_latency import report_command_latency, report_query_latencies
from benchmarks.measurement import call_in_subprocess, create_cli_runner, scale_count
from benchmarks.replayed_site import SITE_TOML, ReplayedSite, build_sweep_toml


def complete_run(directory, task_count):
    with chdir(directory):  # subcommands select the latest run from their working directory
        run_toml = f"{SITE_TOML}slots = 10000\nnode_cores = 64\n{build_sweep_toml(task_count)}"
        ReplayedSite(task_seconds=1).complete_run(directory, run_toml)


def main():
    with create_cli_runner() as runner:
        call_in_subprocess(runner, complete_run, runner.work_directory, task_count := scale_count(1_000_000))
        report_command_latency(runner, "status", 9, maximum=300)
        report_query_latencies(runner, f"fit.{task_count}", "cluster")
