"""A complete run of a million trivial tasks with one output each. It takes an hour and four million inodes."""

from contextlib import closing, contextmanager

from benchmarks.cli_latency import report_command_latency, report_query_latencies
from benchmarks.measurement import create_cli_runner, get_peak_memory_megabytes, print_result_row, scale_count
from sitepilot_engine.store.run_directory import RunDirectory
from tests.support.waiting import wait_until

RUN_TOML = """
[sites.here]
slots = 2
[[tasks]]
name = "fit"
command = "echo {{n}} >out/{{n}}"
sweep = {{ n = {{ from = 1, to = {task_count} }} }}
outputs = ["out/{{n}}"]
"""


def report_throughput_decay(label, run_directory, task_count):
    with closing(run_directory.open_database()) as database:
        end_times = [ended_at for (ended_at,) in database.execute("SELECT ended_at FROM attempts ORDER BY ended_at")]
    sample_size = task_count // 10
    first_rate = sample_size / (end_times[sample_size] - end_times[0])
    last_rate = sample_size / (end_times[-1] - end_times[-1 - sample_size])
    detail = f"{first_rate:,.0f} then {last_rate:,.0f} tasks/s"
    print_result_row(f"{label}: last tenth against first", last_rate / first_rate, "times", minimum=0.9, detail=detail)


@contextmanager
def complete_run(task_count):
    """Run `task_count` tasks, print the rows that have targets, and yield the CliRunner of the finished run."""
    with create_cli_runner() as runner, (log_path := runner.work_directory / "engine.log").open("w") as log:
        (runner.work_directory / "run.toml").write_text(RUN_TOML.format(task_count=task_count))
        engine = runner.start("run", "run.toml", "--headless", "--run", "run", stdout=log, stderr=log)
        peak_megabytes = 0

        def sample_memory_and_check_exit():
            nonlocal peak_megabytes
            peak_megabytes = get_peak_memory_megabytes(engine) or peak_megabytes
            return engine.poll() is not None

        wait_until(sample_memory_and_check_exit, 4 * 3600)
        assert engine.returncode == 0, log_path.read_text()[-2000:]
        label = f"{task_count:,} tasks with outputs"
        report_throughput_decay(label, RunDirectory(runner.work_directory / "run"), task_count)
        print_result_row(f"{label}: engine's memory", peak_megabytes, "MB", maximum=200)
        report_command_latency(runner, "status", 9, f"{label}: status", maximum=300)
        yield runner


def report_targets():
    with complete_run(scale_count(1_000_000)):
        pass


def main():
    with complete_run(task_count := scale_count(1_000_000)) as runner:
        report_query_latencies(runner, f"fit.{task_count}")
        report_command_latency(runner, f"logs fit.{task_count}", 3)
        report_command_latency(runner, "resume", 1, "resume of the finished run")
