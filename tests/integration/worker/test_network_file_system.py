"""The worker and the login node's functions under deferred quota errors, stale attributes and slow requests."""

import fcntl
import os
import signal
import struct
import termios
import time
from contextlib import closing
from shlex import quote

import pytest

from sitepilot_engine.worker import protocol
from tests.support.servers.caching_file_system import CachingFileSystem
from tests.support.waiting import wait_until
from tests.support.worker import JOB_ID, WAIT_FOR_RELEASE_COMMAND, WorkerFixture

BLOCK_BYTES = 4096
LOG_EXECUTION = 'echo "$SITEPILOT_TASK" >>"$SHARED/executions"'


@pytest.fixture(scope="module")
def file_system():
    with CachingFileSystem() as file_system:
        yield file_system


@pytest.fixture
def nfs_worker(file_system, tmp_path, shell):
    """A worker whose run is on the mount of host `node`, and whose temporary files are local."""
    with closing(WorkerFixture(file_system.mount("node") / tmp_path.name, shell)) as worker:
        worker.temporary_directory, worker.shared_directory = tmp_path / "tmp", tmp_path / "board"
        worker.temporary_directory.mkdir()
        worker.shared_directory.mkdir()
        worker.env |= {"TMPDIR": worker.temporary_directory, "SHARED": worker.shared_directory}
        yield worker


def run_on_login_node(file_system, worker, script):
    root = file_system.mount("login") / worker.root.relative_to(file_system.mount("node"))
    return worker.run_script(f"cd {quote(str(root))} || exit\n{script}")


def fill_last_journal_block(worker):
    worker.append_to_file("journal", "\n" * (-(worker.job_directory / "journal").stat().st_size % BLOCK_BYTES))


def test_claim_lost_at_close_starts_no_command(file_system, nfs_worker):
    nfs_worker.start()
    nfs_worker.run_command(LOG_EXECUTION)
    attempt_id, line = nfs_worker.create_assignment(LOG_EXECUTION)
    with file_system.exceed_quota():
        nfs_worker.append_to_file("assignments", f"{line}\n")
        nfs_worker.wait_for_exit()
    assert nfs_worker.wait_for_words("executions") == ["t.1"]
    assert "quota may be full" in nfs_worker.reports["error"]
    assert nfs_worker.revoke_assignments(attempt_id, has_worker_exited=True) == [attempt_id]


def test_end_record_lost_at_close_is_written_again(file_system, nfs_worker):
    nfs_worker.prepare_job()
    (nfs_worker.job_directory / "log").write_text("\n")  # allocates a block, so that the worker's message is stored
    nfs_worker.launch_process()
    attempt_id = nfs_worker.assign_attempt(f"{LOG_EXECUTION}; {WAIT_FOR_RELEASE_COMMAND}")
    nfs_worker.wait_for_words("executions")
    fill_last_journal_block(nfs_worker)
    with file_system.exceed_quota():
        nfs_worker.release_tasks()
        wait_until(lambda: "waiting for disk space" in (nfs_worker.job_directory / "log").read_text())
        assert not nfs_worker.end_records
    assert nfs_worker.wait_for_end(attempt_id).exit_code == 0


@pytest.mark.parametrize(
    "script",
    [protocol.build_write_command("settings", "a=1\n"), protocol.build_append_command("assignments", ["é", "two"])],
)
def test_login_node_write_lost_at_close_fails(file_system, nfs_worker, script):
    with file_system.exceed_quota():
        assert nfs_worker.run_script(f"{script}; echo $?") == "1\n"
    assert nfs_worker.run_script(f"{script}; echo $?") == "0\n"


def test_stale_size_neither_revokes_a_claim_nor_hides_a_record(file_system, nfs_worker):
    nfs_worker.prepare_job()
    attempt_id, _ = nfs_worker.create_assignment("true")
    nfs_worker.get_attempt_path(attempt_id, ".claim").touch()
    run_on_login_node(file_system, nfs_worker, "ls -lR")  # caches the sizes
    nfs_worker.get_attempt_path(attempt_id, ".claim").write_text("# job 7\n")
    nfs_worker.append_to_file("journal", "record\n")
    stdout = run_on_login_node(
        file_system, nfs_worker, f"sp_revoke_assignments 1 {attempt_id}; sp_poll_journals {JOB_ID}=0 {JOB_ID}=0"
    )
    assert stdout.startswith(f"claimed {attempt_id}\n\x1e{JOB_ID}\nrecord\n")


def test_slot_does_not_repeat_previous_command_when_claim_is_unreadable(worker):
    worker.start(overrides='; sp_verify_claim() { case $sp_claim_path in */2.claim) true >|"$sp_claim_path" ;; esac; }')
    worker.run_command(LOG_EXECUTION)
    assert worker.wait_for_end(worker.assign_attempt(LOG_EXECUTION)).cause == "prepare"
    assert worker.wait_for_words("executions") == ["t.1"]


def test_truncated_settings_start_no_worker(worker):
    worker.allows_log_output = True
    worker.prepare_job()
    settings = worker.job_directory / "settings"
    settings.write_text(settings.read_text().partition("sp_setup")[0])
    worker.launch_process()
    assert worker.process.wait(30) != 0
    assert not worker.start_count


def test_at_most_one_tick_is_queued_for_a_blocked_worker(worker):
    worker.start(overrides="sp_tick_seconds=0.01")
    worker.run_command("true")
    worker.process.send_signal(signal.SIGSTOP)
    time.sleep(0.3)  # 30 intervals; a loaded machine can only make fewer ticks
    with open(
        next(worker.temporary_directory.glob("*/events")), "rb", opener=lambda path, _: os.open(path, os.O_RDWR)
    ) as pipe:
        [queued_bytes] = struct.unpack("i", fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)))
    assert queued_bytes <= len("tick\n")
