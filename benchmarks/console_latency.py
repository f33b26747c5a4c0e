"""The latency of `sitepilot attach` in a real pseudo-terminal, from a key press to its result."""

import os
import pty
import select
import subprocess
import tempfile
import termios
import time
from pathlib import Path

from benchmarks.measurement import POLL_INTERVAL_SECONDS, print_median_row, print_result_row, scale_count
from sitepilot_engine.formatting import sanitize_text
from tests.support.cli_runner import SITEPILOT_COMMAND
from tests.support.tui_runs import RunFixture
from tests.support.waiting import wait_until

ROW_COUNT, COLUMN_COUNT = 48, 160
IDLE_SAMPLE_SECONDS = 15
KEY_DELAY_SECONDS = 0.23  # not a divisor of the console's refresh interval, so keys arrive in every phase of it
MAX_KEY_MILLISECONDS = 50
MAX_ACTION_MILLISECONDS = 200
ESCAPE_KEY = "\x1b[27u"  # the console would buffer a bare escape byte as the start of a sequence


def build_run_toml(task_count, slot_count):
    return f"""
        [sites.here]
        slots = {slot_count}
        [[tasks]]
        name = "sim"
        command = "sleep 900 # {{n}}"
        sweep = {{ n = {{ from = 1, to = {task_count} }} }}
    """


class ConsoleProcess:
    def __init__(self, run):
        self._master_fd, slave_fd = pty.openpty()
        termios.tcsetwinsize(slave_fd, (ROW_COUNT, COLUMN_COUNT))
        command = [*SITEPILOT_COMMAND, "attach", "--run", run.path]
        environment = os.environ | {"TERM": "xterm-256color", "LINES": str(ROW_COUNT), "COLUMNS": str(COLUMN_COUNT)}
        started_at = time.perf_counter()
        self._process = subprocess.Popen(command, preexec_fn=lambda: os.login_tty(slave_fd), env=environment)
        os.close(slave_fd)
        self._wait_for_text("sim.")
        self.startup_seconds = time.perf_counter() - started_at

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        os.close(self._master_fd)

    def measure_key(self, key, expected_text):
        """Return the seconds from sending `key` until `expected_text` is drawn."""
        sent_at = self._send_key(key)
        self._wait_for_text(expected_text)
        return time.perf_counter() - sent_at

    def measure_action(self, key, predicate):
        """Return the seconds from sending `key` until `predicate` is true."""
        sent_at = self._send_key(key)
        self.wait_until(predicate)
        return time.perf_counter() - sent_at

    def measure_idle_cpu_fraction(self):
        self._discard_output(2)
        initial_cpu_seconds = self._get_cpu_seconds()
        self._discard_output(IDLE_SAMPLE_SECONDS)
        return (self._get_cpu_seconds() - initial_cpu_seconds) / IDLE_SAMPLE_SECONDS

    def wait_until(self, predicate):
        """Read the console's output while waiting, so that its writes never block."""
        wait_until(lambda: predicate() or self._discard_output(POLL_INTERVAL_SECONDS), interval_seconds=0)

    def _send_key(self, key):
        self._discard_output(KEY_DELAY_SECONDS)
        sent_at = time.perf_counter()
        os.write(self._master_fd, key.encode())
        return sent_at

    def _get_cpu_seconds(self):
        fields = Path(f"/proc/{self._process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def _read_output(self, timeout_seconds):
        is_readable = select.select([self._master_fd], [], [], timeout_seconds)[0]
        return os.read(self._master_fd, 1 << 16) if is_readable else b""

    def _wait_for_text(self, text):
        output, deadline = b"", time.monotonic() + 30
        while text not in sanitize_text(output.decode(errors="replace").replace("\r", "")):
            assert time.monotonic() < deadline, f"the console did not draw {text!r} within 30 s"
            output += self._read_output(1)

    def _discard_output(self, duration_seconds):
        deadline = time.monotonic() + duration_seconds
        while (remaining_seconds := deadline - time.monotonic()) > 0:
            self._read_output(remaining_seconds)


def report_latencies(label, durations, max_milliseconds=None):
    print_median_row(label, [1000 * seconds for seconds in durations], "ms", maximum=max_milliseconds)


def report_startup(label, run):
    durations = []
    for _ in range(3):
        with ConsoleProcess(run) as console:
            durations.append(console.startup_seconds)
    report_latencies(label, durations)


def report_keys(console):
    console.measure_key("2", "1 of 100,000")
    steps_by_label = {
        "next row": [("j", f" {row} of 100,000") for row in range(2, 22)],
        "other end of the list": [("G", "sim.99999"), ("g", "sim.2 ")] * 5,
        "another view": [("3", "by cause"), ("4", "NAME"), ("5", "running (max"), ("1", "HISTORY"), ("2", "sim.2 ")]
        * 3,
        "the Events and Diagnosis views": [("6", "Events ━"), ("w", "Diagnosis ━"), ("2", "sim.2 ")] * 3,
        "the Resources view": [("7", "Usage by task"), ("2", "of 100,000")] * 3,
        "the Stages view": [("8", "Stages ━"), ("2", "sim.2 ")] * 3,
        "the list of runs": [("0", "large.toml"), ("2", "sim.2 ")] * 3,
        "the Task view": [("\r", "Attempts"), (ESCAPE_KEY, "sim.2 ")] * 3,
        "filter": [("/", "must match"), ("7", "/7"), (ESCAPE_KEY, "100,000")] * 3,
        "open or close a dialog": [("x", "Kill 1 task?"), (ESCAPE_KEY, "sim.")] * 5,
    }
    for label, steps in steps_by_label.items():
        report_latencies(f"key: {label}", [console.measure_key(*step) for step in steps], MAX_KEY_MILLISECONDS)
    report_latencies("mark all rows, until they are read", [console.measure_key("*", "100,000 marked")])
    durations = [console.measure_key("j", f" {row} of 100,000") for row in range(2, 22)]
    durations += [console.measure_key("g", " 1 of 100,000"), console.measure_key(ESCAPE_KEY, "Tasks ━")]
    report_latencies("key: with all rows marked", durations, MAX_KEY_MILLISECONDS)


def report_pause_and_freeze(console, run):
    durations = [
        console.measure_action("p", lambda state=state: run.get_status().state == state)
        for state in ("paused", "running") * 4
    ]
    report_latencies("action: pause or unpause", durations, MAX_ACTION_MILLISECONDS)
    console.measure_key("1", "HISTORY")
    durations = []
    for _ in range(4):
        console.measure_key("f", "Freeze here")
        console.measure_key("10h", "10h")
        durations.append(console.measure_action("\r", lambda: run.get_status().sites["here"].state == "frozen"))
        durations.append(console.measure_action("t", lambda: run.get_status().sites["here"].state != "frozen"))
    report_latencies("action: freeze or thaw", durations, MAX_ACTION_MILLISECONDS)


def report_kills(console, run):
    console.measure_key("2", "sim.2 ")
    commit_durations, exit_durations = [], []
    for task_number in range(2, 6):
        console.measure_key("j", f" {task_number} of ")
        console.measure_key("x", "Kill 1 task?")
        events = run.list_events(limit=1)
        sent_at = time.perf_counter() + KEY_DELAY_SECONDS
        commit_durations.append(console.measure_action("y", lambda events=events: run.list_events(limit=1) != events))
        console.wait_until(lambda task_id=f"sim.{task_number}": run.get_task(task_id).state == "cancelled")
        exit_durations.append(time.perf_counter() - sent_at)
    report_latencies("action: kill, until the request is stored", commit_durations, MAX_ACTION_MILLISECONDS)
    report_latencies("action: kill, until the exit is verified", exit_durations, MAX_ACTION_MILLISECONDS)


def main():
    with tempfile.TemporaryDirectory() as directory, RunFixture(directory) as runs:
        run = runs.start_run(build_run_toml(10, 8), "small")
        report_startup("console start, 10 tasks", run)
        with ConsoleProcess(run) as console:
            report_kills(console, run)
        run = runs.start_run(build_run_toml(100_000, slot_count := scale_count(1000)), "large")
        wait_until(lambda: run.get_status().tasks["running"] == slot_count, timeout_seconds=180)
        report_startup("console start, 100,000 tasks", run)
        print(f"  With 100,000 tasks, {slot_count:,} of them running, at {COLUMN_COUNT}x{ROW_COUNT}:")
        with ConsoleProcess(run) as console:
            print_result_row("CPU, idle on the dashboard", 100 * console.measure_idle_cpu_fraction(), "%", maximum=5)
            report_keys(console)
            report_pause_and_freeze(console, run)
            report_kills(console, run)
