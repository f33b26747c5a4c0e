"""Crashes and disconnections during a submission or a transfer."""

import random
import shutil

import pytest

from tests.support.clusters import WAIT_FOR_RELEASE_COMMAND, make_task_group
from tests.support.fault_tolerance import (
    assert_all_done_on_first_attempt,
    find_worker_processes,
)
from tests.support.waiting import wait_until

WAIT_COMMAND = 'while [ -d "$SITE_DIR" ] && [ ! -e "$SITE_DIR/continue" ]; do sleep 0.1; done'
PAUSE_COMMAND = f'echo >>"$SITE_DIR/paused"; {WAIT_COMMAND}'
IS_FIRST_CALL = 'mkdir "$SITE_DIR/first" 2>/dev/null'


def crash_in_qsub(harness, body):
    site = harness.add_site("pbs")
    site.wrap_command("qsub", f'{IS_FIRST_CALL} || {{ real "$@"; exit; }}; {body}')
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND))
    harness.start_engine()
    harness.wait_until(lambda: site.read_wrapper_log("paused"))
    harness.kill_engine()
    return site


def test_job_with_unreceived_id_is_adopted(harness):
    site = crash_in_qsub(harness, f'id=$(real "$@"); {PAUSE_COMMAND}; echo "$id"')
    harness.wait_for_task_count("queued", 1)
    wait_until(lambda: harness.start_counts)
    harness.start_engine("resume")
    harness.wait_for_task_count("running", 1)
    harness.release_tasks()
    harness.wait_for_exit()
    (site.directory / "continue").touch()
    assert site.server.count_submissions() == 1
    assert_all_done_on_first_attempt(harness, 1)


def test_job_with_unreceived_id_is_cancelled(harness):
    site = crash_in_qsub(harness, f'id=$(real "$@"); {PAUSE_COMMAND}; echo "$id"')
    harness.run("cancel")
    (site.directory / "continue").touch()
    harness.assert_queues_empty()
    assert not find_worker_processes(harness)


def test_late_submission_of_dead_engine_runs_no_task(harness):
    site = crash_in_qsub(harness, f'{PAUSE_COMMAND}; real "$@" >/dev/null; echo >>"$SITE_DIR/submitted"')
    harness.start_engine("resume")
    harness.wait_for_starts(1)
    (site.directory / "continue").touch()
    harness.wait_until(lambda: site.read_wrapper_log("submitted") and len(site.server.list_jobs()) == 1)
    harness.release_tasks()
    harness.wait_for_exit()
    assert site.server.count_submissions() == 2
    assert_all_done_on_first_attempt(harness, 1)


@pytest.mark.parametrize("fault", ["disconnect", "kill"])
def test_interrupted_transfer_is_repeated_without_rerunning_task(harness, fault):
    site = harness.add_site("pbs")
    stall_command = f"head -c 3000000; {PAUSE_COMMAND}"
    site.wrap_command(
        "tar",
        f"""
        case $1 in
            -x*) if mkdir "$SITE_DIR/up" 2>/dev/null; then {{ {stall_command}; }} | real "$@"; exit; fi ;;
            -c*) if mkdir "$SITE_DIR/down" 2>/dev/null; then real "$@" | {{ {stall_command}; }}; exit; fi ;;
        esac
        real "$@"
        """,
    )
    (harness.work_directory / "in").write_bytes(data := random.Random(0).randbytes(6_000_000))
    harness.write_run_file(make_task_group("cp in out", inputs=["in"], outputs=["out"]))
    harness.start_engine()
    for pause_count in (1, 2):
        harness.wait_until(lambda: len(site.read_wrapper_log("paused")) == pause_count)  # noqa: B023
        assert not (harness.work_directory / "out").exists()
        if fault == "disconnect":
            site.sshd.drop_connections()
        else:
            harness.kill_engine()
            harness.start_engine("resume")
    harness.wait_for_exit()
    (site.directory / "continue").touch()
    assert (harness.work_directory / "out").read_bytes() == data
    assert not list(harness.work_directory.glob(".sitepilot*"))
    assert_all_done_on_first_attempt(harness, 1)


def test_purged_work_directory_is_recreated(harness):
    harness.add_local_site(workdir=str(harness.shared_directory / "scratch"), slots=1)
    harness.write_run_file(
        make_task_group(f"[ {{n}} != 1 ] || {WAIT_FOR_RELEASE_COMMAND}; touch out-{{n}}", 3, outputs=["out-{n}"])
    )
    harness.start_engine()
    harness.wait_for_task_count("running", 1)
    scratch_directory = harness.shared_directory / "scratch"
    # The worker may create a file during the removal.
    harness.wait_until(lambda: shutil.rmtree(scratch_directory, ignore_errors=True) or not scratch_directory.exists())
    harness.wait_for_output("does not exist, or cannot be read")
    harness.release_tasks()
    harness.wait_for_exit()
    assert harness.start_counts == {"t.1": 2, "t.2": 1, "t.3": 1}
