"""Termination escalation, from a request to the worker up to the forced deletion of a stuck job."""

import os
import shlex
import signal
from pathlib import Path

import pytest

from sitepilot_engine.site_io.scheduler_client import COMMAND_TIMEOUT_SECONDS
from tests.support.clusters import CALL_REAL_COMMAND, WAIT_FOR_RELEASE_COMMAND, make_task_group
from tests.support.worker import get_parent_pid, is_process_alive


def hang_node(site):
    """Suspend the only job of `site`, make it ignore qdel, and return its id."""
    (job,) = site.server.list_jobs()
    site.server.run_as_manager(f"qsig -s STOP {shlex.quote(job)}")
    site.server.ignore_qdel(job)
    return job


def test_kill_does_not_escalate_when_worker_acknowledges(harness):
    site = harness.add_site("pbs")
    site.record_calls("qsig", CALL_REAL_COMMAND)
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND, 2))
    harness.start_engine()
    harness.wait_for_starts(2)
    harness.run("kill", "t.1")
    harness.wait_until(lambda: harness.get_task_counts()["cancelled"])
    harness.release_tasks()
    harness.wait_for_exit(1)

    harness.assert_each_ran_once(2)
    assert not site.get_calls("qsig")


@pytest.mark.long
def test_cancel_on_slurm_kills_tasks_that_ignore_sigterm_under_a_stopped_worker(harness, tmp_path):
    harness.add_site("slurm")
    pid_file = tmp_path / "pid"
    harness.write_run_file(
        make_task_group(f"trap '' TERM; echo $$ $PPID >{shlex.quote(str(pid_file))}; while :; do sleep 1 || :; done")
    )
    harness.start_engine()
    harness.wait_until(lambda: pid_file.exists() and pid_file.read_text())
    task_pid, slot_pid = map(int, pid_file.read_text().split())
    worker_pid = get_parent_pid(get_parent_pid(slot_pid))
    assert b"/settings" in Path(f"/proc/{worker_pid}/cmdline").read_bytes()
    os.kill(worker_pid, signal.SIGSTOP)
    harness.run("cancel")

    assert not is_process_alive(task_pid)
    harness.wait_for_exit(3)


@pytest.mark.long
def test_hanging_cancel_command_blocks_no_submission(harness):
    site = harness.add_site("pbs")
    site.record_calls("qsub", 'real -h "$@"', CALL_REAL_COMMAND)
    site.wrap_command("qdel", f"{WAIT_FOR_RELEASE_COMMAND.replace('$SHARED_DIR', '$SITE_DIR/..')}; {CALL_REAL_COMMAND}")
    harness.write_run_file(
        make_task_group(":", name="held"), make_task_group(":", name="next", after=["held"], cores=2)
    )
    harness.start_engine()
    harness.wait_for_output("is held")
    harness.run("kill", *site.server.list_jobs(), "--requeue")
    harness.wait_until(lambda: harness.start_counts["next"], COMMAND_TIMEOUT_SECONDS - 5)
    harness.release_tasks()
    harness.wait_for_exit()

    harness.assert_each_ran_once(2)


def test_why_reports_node_that_is_down(harness):
    site = harness.add_site("pbs", real=False)
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND))
    harness.start_engine()
    harness.wait_for_starts(1)
    site.server.mark_node_down("n1")
    harness.wait_until(lambda: "the scheduler reports 1 node down (n1)" in harness.get_explanation())

    assert "in state R (node n1 is down)" in harness.get_explanation("t")
    harness.kill_engine()


def test_job_on_hung_node_is_stuck_until_forced(harness):
    site = harness.add_site("pbs", real=False, nodes=("n1", "n2"))
    site.config["slots"] = 1
    for program in ("qdel", "qsig"):
        site.record_calls(program, CALL_REAL_COMMAND)
    harness.write_run_file(make_task_group(f"[ {{n}} = 2 ] || {WAIT_FOR_RELEASE_COMMAND}", 2))
    harness.start_engine()
    harness.wait_for_starts(1)
    job = hang_node(site)
    harness.run("kill", job, "--requeue")
    harness.wait_for_output("A job is stuck. For the administrator")

    assert (site.get_calls("qdel"), site.get_calls("qsig")) == ([job], [f"-s SIGKILL {job}"])
    assert f"Job {job} " in harness.get_explanation("pbs")
    assert "is still in state R on node n1" in harness.get_explanation("pbs")
    harness.wait_until(lambda: harness.get_task_counts()["done"] == 1)
    assert harness.start_counts == {"t.1": 1, "t.2": 1}
    assert "state unknown" in harness.get_explanation("t.1")

    site.server.mark_node_down("n1")
    harness.release_tasks()
    harness.run("kill", f"pbs/{job}", "--force")
    harness.wait_for_exit()
    assert f"-W force {job}" in site.get_calls("qdel")
    assert harness.start_counts == {"t.1": 2, "t.2": 1}
    harness.assert_queues_empty()


@pytest.mark.long
def test_cancel_reports_remaining_job_and_can_be_repeated(harness):
    site = harness.add_site("slurm")
    site.config["directives"] = ["--hold"]
    site.wrap_command("scancel", "exit 1")
    harness.write_run_file(make_task_group(":"))
    harness.start_engine()
    harness.wait_for_output("is held")
    (job,) = site.server.list_jobs()
    harness.engine.send_signal(signal.SIGINT)

    assert f"1 job could not be cancelled or verified: slurm/{job}" in harness.wait_for_exit(3)
    site.wrap_command("scancel", CALL_REAL_COMMAND)
    harness.run("cancel")
    harness.assert_queues_empty()
    assert not harness.start_counts


@pytest.mark.long
def test_ineffective_cancel_request_is_resent(harness):
    site = harness.add_site("pbs")
    site.config["directives"] = ["-h"]
    site.record_calls("qdel", "exit 0", CALL_REAL_COMMAND)
    harness.write_run_file(make_task_group(":"))
    harness.start_engine()
    harness.wait_for_output("is held")
    harness.run("cancel")

    assert "could not be cancelled" not in harness.wait_for_exit(3)
    harness.assert_queues_empty()


@pytest.mark.long
def test_purging_stuck_job_releases_its_task(harness):
    site = harness.add_site("pbs", real=False)
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND))
    harness.start_engine()
    harness.wait_for_starts(1)
    job = hang_node(site)
    harness.run("kill", job, "--requeue")
    harness.wait_for_output("A job is stuck")
    site.server.remove_job(job)
    harness.wait_for_output("which was stuck, is no longer in the queue")
    harness.release_tasks()
    harness.wait_for_exit()

    assert harness.start_counts == {"t": 2}
