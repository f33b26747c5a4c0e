"""Latencies and memory near the start of a run of a million tasks."""

import time

from benchmarks.cli_latency import report_command_latency, report_query_latencies
from benchmarks.measurement import (
    POLL_INTERVAL_SECONDS,
    create_cli_runner,
    get_peak_memory_megabytes,
    measure_seconds,
    print_result_row,
    scale_count,
)
from tests.support.waiting import wait_until

WARMUP_TASK_COUNT = 5000


def main():
    task_count = scale_count(1_000_000)
    with create_cli_runner() as runner, (runner.work_directory / "engine.log").open("w") as log:
        execution_log = runner.work_directory / "executions"
        execution_log.touch()
        runner.write_config(f"echo >>{execution_log} # {{n}}", task_count, slot_count=2, policy="")

        def count_starts():
            return execution_log.stat().st_size

        def start_engine(*arguments):
            """Return the engine's process and the seconds until its first task has run."""
            start_count = count_starts()
            engine = runner.start(*arguments, "--headless", stdout=log, stderr=log)
            return engine, measure_seconds(wait_until, lambda: count_starts() > start_count, 120, POLL_INTERVAL_SECONDS)

        def are_workers_idle():
            start_count = count_starts()
            time.sleep(1)
            return count_starts() == start_count

        engine, latency_seconds = start_engine("run", "run.toml")
        print_result_row(f"{task_count:,} tasks: first task", latency_seconds, "s", maximum=2)
        wait_until(lambda: count_starts() >= min(WARMUP_TASK_COUNT, task_count / 4), 300)
        report_command_latency(runner, "status", 5, "status, with both slots busy", maximum=300)
        print_result_row("engine's memory", get_peak_memory_megabytes(engine), "MB", maximum=200)
        engine.kill()
        engine.wait()
        wait_until(are_workers_idle)
        print_result_row("resume, to its first task", start_engine("resume")[1], "s", maximum=5)
        for action in ("pause", "freeze here", "thaw here", "slots here 3", "retries 1", f"kill fit.{task_count}"):
            report_command_latency(runner, action, 1)
        report_query_latencies(runner, "fit.1")
        report_command_latency(runner, "cancel", 1)
