"""The worker with a full disk, a faulty node or a deleted job directory."""

import shutil

from tests.support.waiting import wait_until
from tests.support.worker import JOB_ID, WAIT_FOR_RELEASE_COMMAND

LOG_START_AND_WAIT = f'echo started >>"$SHARED/starts"; {WAIT_FOR_RELEASE_COMMAND}'


def test_attempt_does_not_start_when_claim_cannot_be_written(worker):
    worker.prepare_job()
    attempt_id = worker.assign_attempt("true")
    worker.get_attempt_path(attempt_id, ".claim").symlink_to("/dev/full")
    worker.launch_process()
    worker.wait_for_exit()
    assert "the disk or quota may be full" in worker.reports["error"]
    assert not worker.started_attempt_ids


def test_empty_claim_is_revoked_only_after_worker_exits(worker):
    worker.start()
    attempt_id, _ = worker.create_assignment("true")
    worker.get_attempt_path(attempt_id, ".claim").touch()
    assert worker.revoke_assignments(attempt_id) == []
    assert worker.revoke_assignments(attempt_id, has_worker_exited=True) == [attempt_id]


def test_full_journal_blocks_worker_until_end_record_is_stored(worker):
    worker.allows_log_output = True
    worker.start()
    first_id, second_id = worker.assign_attempt(LOG_START_AND_WAIT), worker.assign_attempt("true")
    worker.wait_for_words("starts")
    journal = worker.job_directory / "journal"
    saved_journal = journal.rename(worker.job_directory / "kept")
    journal.symlink_to("/dev/full")
    worker.release_tasks()
    wait_until((worker.job_directory / "log").read_text)
    assert not worker.get_attempt_path(second_id, ".out").exists()
    saved_journal.replace(journal)
    assert worker.wait_for_end(second_id).exit_code == worker.wait_for_end(first_id).exit_code == 0
    assert journal.read_text().count("\nend ") == 2


def test_attempt_does_not_run_when_stdout_cannot_be_created(worker):
    worker.start()
    attempt_id, line = worker.create_assignment('touch "$SHARED/ran"')
    worker.get_attempt_path(attempt_id, ".out").mkdir()
    worker.append_to_file("assignments", f"{line}\n")
    assert worker.wait_for_end(attempt_id).cause == "prepare"
    assert not list(worker.shared_directory.iterdir())


def test_worker_falls_back_to_job_directory_when_tmpdir_is_missing(worker):
    worker.prepare_job()
    worker.launch_process(TMPDIR="/no/such/directory")
    assert worker.run_command("echo fine") == (0, "fine\n")
    worker.drain_and_wait()
    assert not list(worker.job_directory.glob("pipes*"))


def test_worker_exits_when_job_directory_is_removed(worker):
    worker.start()
    worker.assign_attempt(LOG_START_AND_WAIT)
    worker.wait_for_words("starts")
    shutil.rmtree(worker.job_directory)
    worker.release_tasks()
    worker.process.wait(30)
    assert not worker.list_pids()


def test_worker_pauses_after_max_consecutive_failures_until_resumed(worker):
    worker.start(max_consecutive_failures=3)
    for command in ("false", "false", "true", *["false"] * 8):
        worker.assign_attempt(command)
    wait_until(lambda: "paused" in worker.reports)
    worker.wait_for_event_loop()
    assert len(worker.started_attempt_ids) == 6
    worker.send_control_message("resume", 2)
    worker.wait_for_end(8)
    worker.wait_for_event_loop()
    assert len(worker.started_attempt_ids) == 8


def test_worker_pauses_on_excluded_node(worker):
    worker.prepare_job()
    (worker.root / "avoid").write_text("n0\nn1\n")
    attempt_id = worker.assign_attempt("true")
    worker.launch_process()
    worker.wait_for_event_loop()
    assert "paused" in worker.reports
    assert worker.revoke_assignments(attempt_id) == [attempt_id]


def test_poll_prints_only_bytes_after_offset(worker):
    worker.start()
    worker.run_command("true")
    journal_content = (worker.job_directory / "journal").read_text()
    assert worker.run_script(f"sp_poll_journals {JOB_ID}=5 99=0") == f"\x1e{JOB_ID}\n{journal_content[5:]}"
    assert worker.run_script(f"sp_poll_journals {JOB_ID}={len(journal_content)} 99=0") == ""
    assert worker.run_script(f"sp_poll_journals {JOB_ID}=5") == f"\x1e{JOB_ID}\n{journal_content[5:]}"
