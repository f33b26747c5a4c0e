"""An end is recorded only once every process of the attempt has exited, and no other process is signalled."""

import os
import signal
import time
from contextlib import suppress

import pytest

from sitepilot_engine.core.events import AttemptStarted
from tests.support.waiting import wait_until
from tests.support.worker import INFINITE_LOOP_COMMAND, get_parent_pid, is_process_alive

SHORT_KILL_GRACE = "sp_kill_grace=300000"
APPEND_TO_PID_FILE = '>>"$SHARED/pids"'
# Each descendant can be traced to its task by only one of parent, process group and environment.
SPAWN_DESCENDANTS = f"""
    (setsid sh -c 'trap "" TERM; echo $$ {APPEND_TO_PID_FILE}; {INFINITE_LOOP_COMMAND}' &)
    env -i "$(command -v setsid)" "$(command -v sleep)" 600 & echo $! {APPEND_TO_PID_FILE}
    (env -i "$(command -v sleep)" 600 & echo $! {APPEND_TO_PID_FILE})
    ({INFINITE_LOOP_COMMAND} & echo $! {APPEND_TO_PID_FILE})
    wait
""".replace("$$", "$''$")
IGNORE_SIGTERM = f"trap '' TERM; echo started >>\"$SHARED/starts\"; {INFINITE_LOOP_COMMAND}"


def test_kill_finds_descendants_with_new_parent_session_or_environment(worker):
    worker.start(slot_count=2, overrides=SHORT_KILL_GRACE)
    attempt_ids = [worker.assign_attempt("true") for _ in range(9)]
    worker.wait_for_end(attempt_ids[-1])
    other_attempt_id, attempt_id = (
        worker.assign_attempt(INFINITE_LOOP_COMMAND),
        worker.assign_attempt(SPAWN_DESCENDANTS),
    )
    pids = worker.wait_for_words("pids", 4)
    assert all(map(is_process_alive, pids))
    worker.send_control_message("kill", attempt_ids[0])  # has ended; its id is a prefix of the running ones
    worker.send_control_message("kill", attempt_id)
    assert worker.wait_for_end(attempt_id).cause == "kill"
    assert not any(map(is_process_alive, pids))
    assert worker.run_command("echo next") == (0, "next\n")
    assert other_attempt_id not in worker.end_records


def test_task_that_exits_0_at_walltime_has_cause_walltime(worker):
    worker.start()
    attempt_id = worker.assign_attempt(f"trap 'echo saved >&2; exit 0' TERM; {INFINITE_LOOP_COMMAND}", walltime=1)
    end = worker.wait_for_end(attempt_id)
    assert end.cause == "walltime"
    assert "saved" in end.stderr
    assert end.at - worker.read_records(AttemptStarted)[0].at >= 1


def test_walltime_does_not_apply_to_next_attempt_in_slot(worker):
    worker.start()
    worker.run_command("true", walltime=0.2)
    assert worker.run_command("sleep 0.5; echo whole") == (0, "whole\n")


def test_walltime_excludes_suspended_time(worker):
    worker.start(overrides="sp_suspension_threshold=1000000")
    attempt_id = worker.assign_attempt(INFINITE_LOOP_COMMAND, walltime=2)
    wait_until(lambda: worker.started_attempt_ids)
    pids = worker.list_pids()
    for signal_number, delay_seconds in ((signal.SIGSTOP, 2.5), (signal.SIGCONT, 0)):
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal_number)
        time.sleep(delay_seconds)
    end, [start] = worker.wait_for_end(attempt_id), worker.read_records(AttemptStarted)
    assert end.cause == "walltime"
    assert end.at - start.at > 4


def test_task_that_ignores_sigterm_delays_no_other_kill(worker):
    worker.start(slot_count=2, overrides="sp_kill_grace=600000000")
    ignoring_id = worker.assign_attempt(IGNORE_SIGTERM)
    worker.wait_for_words("starts")
    worker.send_control_message("kill", ignoring_id)
    worker.wait_for_event_loop()
    assert worker.wait_for_end(worker.assign_attempt(INFINITE_LOOP_COMMAND, walltime=0.1)).cause == "walltime"
    assert ignoring_id not in worker.end_records


def test_kill_that_races_start_or_end_gives_one_record_and_leaves_no_process(worker):
    worker.start(slot_count=4)
    attempt_ids = [worker.assign_attempt(INFINITE_LOOP_COMMAND if index % 2 else "sleep 0.05") for index in range(12)]
    for attempt_id in attempt_ids:
        wait_until(lambda attempt_id=attempt_id: attempt_id in worker.started_attempt_ids)
        worker.send_control_message("kill", attempt_id)
    wait_until(lambda: len(worker.end_records) == len(attempt_ids))
    assert not [
        pid
        for pid in worker.list_pids()
        if "attempts" in os.path.realpath(f"/proc/{pid}/cwd") and pid == os.getpgid(pid)
    ]
    worker.drain_and_wait()
    assert (worker.job_directory / "journal").read_text().count("\nend ") == len(attempt_ids)


def test_stop_message_kills_running_attempts_and_starts_no_more(worker):
    worker.start(slot_count=2, overrides=SHORT_KILL_GRACE)
    *running_ids, queued_id = (worker.assign_attempt(IGNORE_SIGTERM) for _ in range(3))
    worker.wait_for_words("starts", 2)
    worker.send_control_message("stop")
    worker.wait_for_exit()
    assert {attempt_id: end.cause for attempt_id, end in worker.end_records.items()} == dict.fromkeys(
        running_ids, "kill"
    )
    assert queued_id not in worker.started_attempt_ids


def test_signalled_worker_kills_tasks_without_end_records(worker):
    worker.start(slot_count=2, overrides=SHORT_KILL_GRACE)
    worker.assign_attempt(SPAWN_DESCENDANTS)
    worker.assign_attempt(f"trap 'exit 0' TERM; echo 1 {APPEND_TO_PID_FILE}; {INFINITE_LOOP_COMMAND}")
    worker.wait_for_words("pids", 5)
    worker.process.terminate()
    worker.wait_for_exit()
    assert list(worker.reports) == ["signalled", "exited"]
    assert not worker.end_records


def test_tasks_are_killed_when_worker_receives_sigkill(worker):
    worker.start(overrides=SHORT_KILL_GRACE)
    worker.assign_attempt(SPAWN_DESCENDANTS)
    queued_id = worker.assign_attempt("true")
    worker.wait_for_words("pids", 4)
    worker.process.kill()
    wait_until(lambda: not worker.list_pids())
    assert not worker.end_records
    wait_until(lambda: not list(worker.temporary_directory.iterdir()))
    assert worker.revoke_assignments(queued_id, has_worker_exited=True) == [queued_id]


@pytest.mark.parametrize("program", ["sleep 600", INFINITE_LOOP_COMMAND])
def test_task_of_killed_slot_is_terminated_before_it_is_recorded_as_lost(worker, program):
    worker.start()
    attempt_id = worker.assign_attempt(f"read -r pid _ </proc/self/stat; echo $pid {APPEND_TO_PID_FILE}; {program}")
    [pid] = worker.wait_for_words("pids")
    worker.wait_for_event_loop()
    os.kill(get_parent_pid(pid), signal.SIGKILL)
    assert worker.wait_for_end(attempt_id).cause == "lost"
    assert not is_process_alive(pid)
    assert worker.run_command("echo next") == (0, "next\n")
