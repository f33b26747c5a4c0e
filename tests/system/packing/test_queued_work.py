"""Work that `ahead` queues on a site, and that runs without an engine."""

import os
import signal

import pytest

from sitepilot_engine.store.run_directory import RunDirectory
from tests.support.clusters import WAIT_FOR_RELEASE_COMMAND, make_task_group
from tests.support.packing import list_allocations
from tests.support.waiting import wait_until

# Takes one of two locks, so a third concurrent task exits 7.
ACQUIRE_SLOT_COMMAND = 'exec 8>"$SHARED_DIR/a" 9>"$SHARED_DIR/b"; flock -n 8 || flock -n 9 || exit 7'


def test_detach_reports_queued_work_which_runs_without_engine(harness, slurm):
    slurm.config |= {"slots": 2, "ahead": "1h"}
    harness.write_run_file(
        make_task_group(f"{ACQUIRE_SLOT_COMMAND}; {WAIT_FOR_RELEASE_COMMAND}", 30, walltime="2m"), no_retry_on=[7]
    )
    terminal = harness.start_in_terminal("run", "run.toml", "--headless", "--run", "run")
    wait_until(lambda: harness.start_counts.total() == 2 and not harness.get_task_counts()["waiting"], 60)
    terminal.send_keys("\x03")
    terminal.wait_for_text("[d]etach")
    terminal.send_keys("d\n")
    assert terminal.wait() == 3
    os.kill(RunDirectory(harness.work_directory / "run").read_last_lock_owner().pid, signal.SIGKILL)
    # Ctrl-C flushes the terminal's output queue, which can truncate a UTF-8 sequence.
    assert b"slurm has queued work for about" in b" ".join(terminal.output.split())

    harness.release_tasks()
    wait_until(lambda: harness.start_counts.total() == 30, 60)
    harness.start_engine("resume")
    harness.wait_for_exit()

    harness.assert_each_ran_once(30)
    assert [job.minutes for job in list_allocations(slurm).values()] == [32, 32]


@pytest.mark.long
def test_queued_work_beyond_max_walltime_runs_in_successor_jobs(harness, slurm):
    slurm.config |= {"slots": 2, "ahead": "3m", "max_walltime": "1m"}
    harness.write_run_file(make_task_group(f"{ACQUIRE_SLOT_COMMAND}; sleep 10", 16, walltime="15s"), no_retry_on=[7])
    harness.start_engine()
    harness.wait_until(
        lambda: harness.start_counts and not harness.get_task_counts()["waiting"] and len(slurm.server.list_jobs()) > 2
    )
    harness.kill_engine()
    wait_until(lambda: harness.start_counts.total() == 16, 240)
    harness.start_engine("resume")
    harness.wait_for_exit()

    harness.assert_each_ran_once(16)
