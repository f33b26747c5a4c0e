"""The latency of each subcommand on a small run, from process start to exit: locally, and over SSH at 50 ms."""

import statistics
import subprocess
import sys

from benchmarks.measurement import (
    create_cli_runner,
    measure_command_cost,
    measure_median_seconds,
    print_median_row,
    print_skipped_row,
)
from tests.support.cli_runner import SITEPILOT_COMMAND
from tests.support.servers.sshd import SSHD_PATH, SshServer

RUN_TOML = """
[sites.here]
slots = 4
{site_toml}
[[tasks]]
name = "fit"
command = "echo {{n}} | tee out/{{n}} >&2; {last_command}"
sweep = {{ n = {{ from = 1, to = 20 }} }}
site_outputs = ["out/{{n}}"]
"""
FINISHED_RUN_COMMANDS = ("check run.toml", "run run.toml --headless", "logs fit.1", "logs --all", "fetch", "resume")
LIVE_RUN_COMMANDS = ("logs fit.1", "pause", "unpause", "freeze here", "thaw here", "kill fit.1", "reload", "cancel")


def report_command_latency(runner, subcommand, call_count, label=None, **targets):
    """Print the median latency of `sitepilot SUBCOMMAND` over `call_count` calls."""
    costs = [measure_command_cost([*SITEPILOT_COMMAND, *subcommand.split()], runner) for _ in range(call_count)]
    detail = f"{1000 * statistics.median(cost.cpu_seconds for cost in costs):,.0f} ms of CPU"
    print_median_row(label or subcommand, [1000 * cost.wall_seconds for cost in costs], "ms", detail=detail, **targets)


def report_query_latencies(runner, task_id, site="here"):
    for subcommand in ("tasks --state failed", "why", f"why {task_id}", f"why {site}", "usage", "runs"):
        report_command_latency(runner, subcommand, 3)
    for subcommand in ("tasks", "tasks --json", "report -o report.html", "report -o report.csv"):
        report_command_latency(runner, subcommand, 1)


def report_site_commands(runner, label, site_toml):
    """Print the latencies of the subcommands that reach a site."""
    run_file = runner.work_directory / "run.toml"
    run_file.write_text(RUN_TOML.format(site_toml=site_toml, last_command="true"))
    for subcommand in (*FINISHED_RUN_COMMANDS, "clean"):
        report_command_latency(runner, subcommand, 1, f"{label}: {subcommand}")
    run_file.write_text(RUN_TOML.format(site_toml=site_toml, last_command="sleep 600"))
    runner.run("run", "run.toml", "--detach")
    runner.wait_for_task_count("running", 4)
    for subcommand in LIVE_RUN_COMMANDS:
        report_command_latency(runner, subcommand, 1, f"{label}, live: {subcommand}")


def main():
    with create_cli_runner() as runner:
        runner.write_config("true {n}", task_count=20)
        runner.run("run", "run.toml")
        startup_seconds = measure_median_seconds(9, subprocess.check_call, [sys.executable, "-c", ""])
        print(f"  Python's startup takes {1000 * startup_seconds:.0f} ms.")
        report_command_latency(runner, "--help", 9, maximum=150)
        report_command_latency(runner, "status", 9, maximum=150)
        report_query_latencies(runner, "fit.1")
    with create_cli_runner() as runner:
        report_site_commands(runner, "local", "")
    if not SSHD_PATH:
        print_skipped_row("SSH", "sshd is not installed")
        return
    with create_cli_runner() as runner, SshServer(runner.work_directory / "sshd", round_trip_seconds=0.05) as sshd:
        report_site_commands(runner, "SSH", sshd.site_toml)
