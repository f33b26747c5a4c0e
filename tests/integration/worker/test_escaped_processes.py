"""Processes that a scheduler without cgroups cannot find are still killed."""

import os
import signal
from contextlib import suppress

import pytest

from tests.support.waiting import wait_until
from tests.support.worker import INFINITE_LOOP_COMMAND, get_parent_pid, is_process_alive

# The child is reparented, leads its own session, has an empty environment and ignores SIGTERM.
DAEMONIZE = f"""
    (trap '' TERM; env -i "$(command -v setsid)" "$(command -v sleep)" 600 & echo $! >>"$SHARED/pids")
    trap '' TERM; {INFINITE_LOOP_COMMAND}
"""


def start_daemon(worker, count=1):
    attempt_id = worker.assign_attempt(DAEMONIZE)
    pid = worker.wait_for_words("pids", count)[-1]
    wait_until(lambda: os.getsid(int(pid)) == int(pid))
    return attempt_id, pid


def signal_tracked_processes(worker, signal_number):
    """Signal what a scheduler finds by parent or by session."""
    parents = {}
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError):
            parents[int(pid)] = worker.process.pid if os.getsid(int(pid)) == worker.process.pid else get_parent_pid(pid)
    tracked = {worker.process.pid}
    while children := {pid for pid, parent in parents.items() if parent in tracked} - tracked:
        tracked |= children
    for pid in tracked:
        with suppress(ProcessLookupError):
            os.kill(pid, signal_number)


def test_kill_ends_only_the_daemon_of_its_own_attempt(worker):
    worker.start(slot_count=2, overrides="sp_kill_grace=300000")
    attempt_id, pid = start_daemon(worker)
    _, other_pid = start_daemon(worker, 2)
    worker.send_control_message("kill", attempt_id)
    assert worker.wait_for_end(attempt_id).cause == "kill"
    assert not is_process_alive(pid)
    assert is_process_alive(other_pid)
    worker.send_control_message("stop")
    worker.wait_for_exit()


@pytest.mark.parametrize("is_terminated_first", [True, False])
def test_watchdog_kills_processes_that_outlive_the_worker(worker, is_terminated_first):
    worker.allows_log_output = True
    worker.start(overrides="sp_kill_grace=600000000")
    _, pid = start_daemon(worker)
    if is_terminated_first:
        signal_tracked_processes(worker, signal.SIGTERM)
        wait_until(lambda: "signalled" in worker.reports)
    assert is_process_alive(pid)
    signal_tracked_processes(worker, signal.SIGKILL)
    wait_until(lambda: not worker.list_pids())
    assert not is_process_alive(pid)
