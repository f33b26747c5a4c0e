"""The effect of each kind of engine termination on its jobs and on the run lock."""

import signal

import pytest

from tests.support.clusters import WAIT_FOR_RELEASE_COMMAND, make_task_group
from tests.support.fault_tolerance import (
    assert_all_done_on_first_attempt,
    find_worker_processes,
    kill_workers,
    start_and_kill_engine,
)
from tests.support.waiting import wait_until


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP])
def test_sigterm_and_sighup_keep_jobs_and_exit_3(harness, signal_number):
    harness.add_local_site()
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND, 6))
    harness.start_engine()
    harness.wait_for_starts(4)
    harness.engine.send_signal(signal_number)
    assert "sitepilot resume" in harness.wait_for_exit(3)
    assert find_worker_processes(harness)
    harness.release_tasks()
    harness.run("resume")
    assert_all_done_on_first_attempt(harness, 6)


def test_sigint_cancels_and_verifies_jobs(harness):
    harness.add_site("pbs")
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND, 6))
    harness.start_engine()
    harness.wait_for_starts(4)
    harness.engine.send_signal(signal.SIGINT)
    harness.wait_for_exit(3)
    harness.assert_queues_empty()
    assert not find_worker_processes(harness)
    assert set(harness.get_task_states().values()) == {"waiting"}
    harness.release_tasks()
    harness.run("resume")
    assert sorted(harness.start_counts.values()) == [1, 1, 2, 2, 2, 2]


def test_retries_off_starts_no_task_twice_after_workers_die(harness):
    harness.add_local_site(slots=2)
    start_and_kill_engine(harness, 2, make_task_group(WAIT_FOR_RELEASE_COMMAND, 4), retries=0)
    kill_workers(harness)
    harness.release_tasks()
    harness.run("resume", expected_exit_code=1)
    harness.assert_each_ran_once(4)
    assert list(harness.get_task_states().values()) == ["failed", "failed", "done", "done"]


def test_retries_off_starts_no_task_twice_after_cancel(harness):
    harness.add_local_site(slots=2)
    start_and_kill_engine(harness, 2, make_task_group(WAIT_FOR_RELEASE_COMMAND, 4), retries=0)
    harness.run("cancel")
    harness.release_tasks()
    harness.run("resume", expected_exit_code=1)
    harness.assert_each_ran_once(4)


def test_run_lock_excludes_second_engine_until_holder_dies(harness):
    harness.add_local_site()
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND, 4))
    harness.start_engine("run", "run.toml", "--run", "run")
    harness.wait_for_starts(4)
    for arguments in (["resume"], ["run", "run.toml", "--run", "run"], ["clean"]):
        assert f"process {harness.engine.pid} on" in harness.run(*arguments, expected_exit_code=2).stderr
    harness.kill_engine()

    engines = [harness.start("resume") for _ in range(2)]
    harness.engine = engines[0]
    harness.wait_until(lambda: any(engine.poll() is not None for engine in engines))
    harness.release_tasks()
    assert sorted(engine.wait(60) for engine in engines) == [0, 2]
    assert_all_done_on_first_attempt(harness, 4)


def test_engine_stops_when_its_foreground_process_is_killed(harness):
    harness.add_local_site()
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND, 2))
    terminal = harness.start_in_terminal("run", "run.toml", "--headless")
    terminal.wait_for_text("2 running")
    terminal._process.kill()
    wait_until(lambda: harness.run_json("status")["state"] == "stopped")
    harness.release_tasks()
    harness.run("resume")
    assert_all_done_on_first_attempt(harness, 2)


def test_run_is_rejected_while_same_run_is_resumable(harness):
    harness.add_local_site()
    start_and_kill_engine(harness, 2, make_task_group(WAIT_FOR_RELEASE_COMMAND, 2))
    assert "`sitepilot resume`" in harness.run("run", "run.toml", expected_exit_code=2).stderr
