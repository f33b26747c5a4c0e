"""No attempt starts twice, or after its assignment was revoked, or from a partly written assignment."""

import signal
from concurrent.futures import ThreadPoolExecutor

from tests.support.waiting import wait_until
from tests.support.worker import INFINITE_LOOP_COMMAND, WAIT_FOR_RELEASE_COMMAND

LOG_EXECUTION = 'echo "${SITEPILOT_TASK#t.}" >>"$SHARED/executions"'


def test_attempt_is_revoked_or_run_once_when_two_workers_race_the_engine(worker):
    # Neither worker waits for the other or notices it, so only the claims prevent duplicate runs.
    worker.start(slot_count=2, overrides="sp_file_grace=0; sp_is_superseded() { false; }")
    wait_until(lambda: worker.start_count)
    worker.launch_process()
    wait_until(lambda: worker.start_count == 2)
    attempt_ids = [worker.assign_attempt(LOG_EXECUTION) for _ in range(120)]
    worker.wait_for_words("executions")
    with ThreadPoolExecutor() as pool:
        results = pool.map(lambda offset: worker.revoke_assignments(*attempt_ids[offset::4]), (0, 1))
    revoked_ids = [attempt_id for result in results for attempt_id in result]
    wait_until(lambda: len(worker.end_records) + len(revoked_ids) >= len(attempt_ids))
    assert sorted([*map(int, worker.wait_for_words("executions")), *revoked_ids]) == attempt_ids


def test_revocation_is_idempotent(worker):
    worker.start()
    running_id, queued_id = (
        worker.assign_attempt(f"{LOG_EXECUTION}; {INFINITE_LOOP_COMMAND}"),
        worker.assign_attempt(LOG_EXECUTION),
    )
    worker.wait_for_words("executions")
    assert (
        worker.revoke_assignments(running_id, queued_id)
        == worker.revoke_assignments(running_id, queued_id, has_worker_exited=True)
        == [queued_id]
    )
    worker.send_control_message("kill", running_id)
    assert worker.run_command("true") == (0, "")
    assert queued_id not in worker.started_attempt_ids


def test_restarted_worker_skips_claimed_attempts_and_runs_the_rest(worker):
    worker.start()
    finished_id, interrupted_id, queued_id = (
        worker.assign_attempt(LOG_EXECUTION),
        worker.assign_attempt(f"{LOG_EXECUTION}; {INFINITE_LOOP_COMMAND}"),
        worker.assign_attempt(LOG_EXECUTION),
    )
    worker.wait_for_words("executions", 2)
    worker.process.send_signal(signal.SIGTERM)
    worker.wait_for_exit()
    worker.launch_process()
    worker.wait_for_end(queued_id)
    assert worker.wait_for_words("executions") == [str(finished_id), str(interrupted_id), str(queued_id)]
    assert interrupted_id not in worker.end_records
    assert "generation 2" in worker.get_attempt_path(queued_id, ".claim").read_text()


def test_duplicate_job_exits_without_affecting_the_original(worker):
    worker.allows_log_output = True
    worker.prepare_job()
    worker.launch_process(scheduler_job_id="1")
    wait_until(lambda: worker.start_count)
    worker.launch_process(scheduler_job_id="2")
    assert worker.process.wait(30) != 0
    assert worker.run_command("true") == (0, "")
    assert worker.start_count == 1


def test_duplicate_assignment_runs_once(worker):
    worker.start(slot_count=2)
    attempt_id, line = worker.create_assignment(LOG_EXECUTION)
    worker.append_to_file("assignments", f"{line}\n{line}\n")
    last_id = worker.assign_attempt("true")
    worker.wait_for_end(last_id)
    assert worker.started_attempt_ids == [attempt_id, last_id]


def test_partial_assignment_is_buffered_until_complete(worker):
    worker.start()
    attempt_id, line = worker.create_assignment("echo 'whole é'")
    for fragment in (line[:20], line[20:-1], line[-1:]):
        worker.append_to_file("assignments", fragment)
        worker.wait_for_event_loop()
        assert not worker.started_attempt_ids
    worker.append_to_file("assignments", "\n")
    worker.wait_for_end(attempt_id)
    assert worker.get_attempt_path(attempt_id, ".out").read_text() == "whole é\n"


def test_assignment_that_is_truncated_or_has_a_hole_never_runs(worker):
    worker.allows_log_output = True
    worker.start()
    _, line = worker.create_assignment('touch "$SHARED/directory/deep"\ntouch \'$(x)\' "$SHARED/other"')
    worker.append_to_file("assignments", "".join(f"{line[:length]}\n" for length in range(len(line))))
    worker.append_to_file("assignments", line.replace("/deep", "\0" * 5) + "\n")
    last_id = worker.assign_attempt("true")
    worker.wait_for_end(last_id)
    assert worker.started_attempt_ids == [last_id]
    assert not list(worker.shared_directory.iterdir())


def test_unshared_job_runs_only_one_attempt(worker):
    worker.prepare_job(is_shared=False)
    first_id, second_id = worker.assign_attempt("true"), worker.assign_attempt("true")
    worker.launch_process()
    worker.wait_for_exit()
    assert list(worker.end_records) == [first_id]
    assert worker.revoke_assignments(second_id) == [second_id]


def test_worker_exits_when_next_attempt_exceeds_remaining_walltime(worker):
    worker.start(walltime_limit=3600)
    first_id, fitting_id, too_long_id = (
        worker.assign_attempt("true", min_remaining_walltime=min_remaining_walltime)
        for min_remaining_walltime in (7200, 1800, 3600)
    )
    worker.wait_for_exit()
    assert list(worker.end_records) == [first_id, fitting_id]
    assert worker.revoke_assignments(too_long_id) == [too_long_id]


def test_walltime_message_sets_the_job_limit(worker):
    worker.start()
    worker.run_command("true")
    worker.send_control_message("walltime", 60)
    worker.wait_for_event_loop()
    too_long_id = worker.assign_attempt("true", min_remaining_walltime=120)
    worker.wait_for_exit()
    assert too_long_id not in worker.started_attempt_ids


def test_worker_exits_after_idle_timeout(worker):
    worker.start(overrides="sp_idle_timeout=200000")
    worker.wait_for_exit()


def test_drain_message_finishes_running_attempts_and_starts_no_more(worker):
    worker.start()
    running_id = worker.assign_attempt(f"{LOG_EXECUTION}; {WAIT_FOR_RELEASE_COMMAND}")
    worker.assign_attempt(LOG_EXECUTION)
    worker.wait_for_words("executions")
    worker.send_control_message("drain")
    worker.wait_for_event_loop()
    worker.release_tasks()
    worker.wait_for_exit()
    assert worker.started_attempt_ids == [running_id]
    assert worker.end_records[running_id].exit_code == 0


def test_keep_alive_message_overrides_idle_timeout(worker):
    worker.prepare_job(overrides="sp_idle_timeout=0")
    worker.send_control_message("keep_alive", 600)
    worker.launch_process()
    for _ in range(2):
        worker.wait_for_event_loop()
        assert worker.run_command("true") == (0, "")
    worker.send_control_message("keep_alive", 0)
    worker.wait_for_exit()
