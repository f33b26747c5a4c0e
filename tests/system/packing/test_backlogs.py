"""Attempts that are assigned to a worker but have not started."""

import pytest

from tests.support.clusters import WAIT_FOR_RELEASE_COMMAND, make_task_group


@pytest.fixture
def site_with_backlog(harness, slurm):
    """A site whose one worker runs t.5 and t.6. It has a backlog because t.1 to t.4 succeeded quickly."""
    slurm.config |= {"slots": 2, "node_cores": 2}
    harness.write_run_file(make_task_group(f"[ {{n}} -lt 5 ] || {WAIT_FOR_RELEASE_COMMAND}", 20))
    harness.start_engine()
    harness.wait_for_starts(6)
    harness.wait_until(lambda: harness.get_task_counts()["queued"] >= 2)
    return slurm


def test_worker_crash_restarts_only_started_tasks(harness, site_with_backlog):
    site_with_backlog.server.run_shell(f"scancel --batch --signal=KILL {site_with_backlog.server.list_jobs()[0]}")
    harness.wait_for_starts(8)
    harness.release_tasks()
    harness.wait_for_exit()

    assert {task for task, attempts in harness.get_attempts().items() if len(attempts) > 1} == {"t.5", "t.6"}
    assert harness.start_counts.total() == 22


def test_kill_pause_and_freeze_revoke_assigned_attempts(harness, site_with_backlog):
    harness.run("kill", "t.7")
    harness.run("pause")
    harness.wait_until(lambda: not harness.get_task_counts()["queued"])
    harness.run("unpause")
    harness.wait_until(lambda: harness.get_task_counts()["queued"])
    harness.run("freeze", "slurm")
    harness.wait_until(lambda: not harness.get_task_counts()["queued"])
    harness.release_tasks()
    harness.wait_until(lambda: not site_with_backlog.server.list_jobs())
    assert harness.start_counts.total() == 6
    harness.run("thaw", "slurm")
    harness.wait_for_exit(1)

    harness.assert_each_ran_once(19)
    assert "t.7" not in harness.start_counts


def test_idle_worker_steals_backlog_of_blocked_worker_and_exits(harness, slurm):
    slurm.config |= {"slots": 2}
    harness.write_run_file(make_task_group(f"[ {{n}} != 20 ] || {WAIT_FOR_RELEASE_COMMAND}", 200))
    harness.start_engine()
    harness.wait_for_starts(200)
    harness.wait_until(
        lambda: len(slurm.server.list_jobs()) == 1, timeout_seconds=20
    )  # below the worker's own idle timeout
    harness.release_tasks()
    harness.wait_for_exit()

    harness.assert_each_ran_once(200)
