"""The worker's measurements of CPU time, peak memory and idleness."""

import sys

import pytest

from sitepilot_engine.core.events import UsageSampled
from tests.support.waiting import wait_until
from tests.support.worker import WAIT_FOR_RELEASE_COMMAND

QUICK_SAMPLING = (
    "sp_first_sample_age=100000 sp_min_sample_interval=100000 sp_idle_report_threshold=300000 "
    "sp_max_report_interval=0 sp_min_record_interval=0"
)
MEBIBYTE = 1 << 20
HOLD_MEMORY_SCRIPT = """
import os, sys, time
block = b"x" * (int(sys.argv[1]) << 20)
for _ in range(int(sys.argv[2])):
    if not os.fork():
        break
print(file=open(os.environ["SHARED"] + "/allocated", "a"), end="yes ", flush=True)
while not os.path.exists(os.environ["SHARED"] + "/release"):
    time.sleep(0.05)
"""


def build_memory_command(worker, mebibytes, fork_count=0):
    script_path = worker.shared_directory / "hold.py"
    script_path.write_text(HOLD_MEMORY_SCRIPT)
    return f"{sys.executable} -S {script_path} {mebibytes} {fork_count}"


def measure_peak(worker, command, process_count):
    """Return the peak of `command`, which is sampled after `process_count` processes have allocated their memory."""
    worker.start(overrides=QUICK_SAMPLING)
    attempt_id = worker.assign_attempt(command)
    worker.wait_for_words("allocated", process_count)
    sample_count = len(worker.read_records(UsageSampled))
    wait_until(lambda: len(worker.read_records(UsageSampled)) > sample_count + 1)
    worker.release_tasks()
    return worker.wait_for_end(attempt_id).max_rss_bytes


def test_unsampled_attempt_has_its_own_cpu_time_and_no_peak(worker):
    worker.start(overrides="sp_first_sample_age=999000000")
    busy_end, _ = worker.run_attempt(f"{sys.executable} -Sc 'import time\nwhile time.process_time() < 0.3: pass'")
    trivial_end, _ = worker.run_attempt(":")
    assert 0.28 <= busy_end.cpu_seconds < 0.5
    assert trivial_end.cpu_seconds < 0.1
    assert busy_end.max_rss_bytes is None
    assert not worker.read_records(UsageSampled)


def test_peak_is_the_sum_of_concurrent_processes_including_escaped_ones(worker):
    command = build_memory_command(worker, 60)
    peak = measure_peak(worker, f'(env -i SHARED="$SHARED" setsid {command} &); {command}', 2)
    assert 120 * MEBIBYTE < peak < 150 * MEBIBYTE


@pytest.mark.parametrize("shell", ["bash"])
def test_memory_that_forked_processes_share_is_counted_once(worker):
    peak = measure_peak(worker, build_memory_command(worker, 100, fork_count=3), 4)
    assert 100 * MEBIBYTE < peak < 125 * MEBIBYTE


def test_idle_timeout_kills_only_the_attempt_without_activity(worker):
    worker.start(slot_count=3, overrides=QUICK_SAMPLING)
    writing_command = WAIT_FOR_RELEASE_COMMAND.replace("do sleep", "do echo; sleep")
    writing_id = worker.assign_attempt(writing_command, idle_timeout=2)
    unlimited_id = worker.assign_attempt("sleep 600")
    hung_id = worker.assign_attempt("sleep 600", idle_timeout=2)
    end = worker.wait_for_end(hung_id)
    assert end.cause == "idle"
    assert end.max_rss_bytes > 0
    assert list(worker.end_records) == [hung_id]
    wait_until(
        lambda: any(each.attempt_id == unlimited_id and each.idle_seconds for each in worker.read_records(UsageSampled))
    )
    worker.release_tasks()
    assert worker.wait_for_end(writing_id).cause == ""


@pytest.mark.parametrize("shell", ["dash"])
def test_busy_job_writes_no_second_usage_record_within_its_interval(worker):
    worker.start(slot_count=2, overrides=f"{QUICK_SAMPLING} sp_new_attempt_age=0 sp_busy_record_interval=999000000")
    first_id = worker.assign_attempt("sleep 600")
    wait_until(lambda: worker.read_records(UsageSampled))
    worker.run_attempt("sleep 600", idle_timeout=0.5)
    assert [each.attempt_id for each in worker.read_records(UsageSampled)] == [first_id]


@pytest.mark.parametrize("shell", ["dash"])
def test_quiet_worker_keeps_reporting_usage(worker):
    worker.start(overrides=f"{QUICK_SAMPLING} sp_is_batch=1 sp_quiet_after=0 sp_quiet_interval=100000")
    worker.assign_attempt("sleep 600")
    assert wait_until(lambda: len(worker.read_records(UsageSampled)) >= 3)
