"""Behaviour that must be identical on every scheduler, tested through the command line and real sshd."""

import fcntl
import re

from tests.support.clusters import (
    LOG_EXECUTION_COMMAND,
    WAIT_FOR_RELEASE_COMMAND,
    make_task_group,
    parametrize_schedulers,
)
from tests.support.servers.registry import TESTED_SCHEDULER_NAMES
from tests.support.waiting import wait_until

BATCH_KINDS = (*TESTED_SCHEDULER_NAMES, "unshared")
ALL_KINDS = (*BATCH_KINDS, "local")
HOLD_DIRECTIVES = {"pbs": "-h", "slurm": "--hold", "htcondor": "hold = true", "gridengine": "-h", "lsf": "-H"}
UNKNOWN_QUEUE_ERRORS = {
    "pbs": "Unknown queue",
    "slurm": "Invalid partition",
    "htcondor": "HTCondor has no queues",
    "gridengine": "unknown queue",
    "lsf": "No such queue",
}


@parametrize_schedulers(*ALL_KINDS)
def test_run_reports_outputs_exit_code_and_stderr(harness, kind):
    harness.add_site(kind)
    (harness.work_directory / "in.txt").write_text("local input\n")
    succeeding_group = make_task_group(
        "cat in.txt >out{n}; echo {n} >>out{n}", 3, "good", inputs=["in.txt"], outputs=["out{n}"]
    )
    failing_group = make_task_group("echo result; echo 'no such sample' >&2; exit 3", name="bad")
    output = harness.run_to_completion(succeeding_group, failing_group, retries=0, expected_exit_code=1)

    harness.assert_each_ran_once(4)
    assert [(harness.work_directory / f"out{number}").read_text() for number in "123"] == [
        f"local input\n{number}\n" for number in "123"
    ]
    (failure,) = harness.get_attempts()["bad"]
    assert (failure["exit_code"], failure["blame"]) == (3, "task")
    assert failure["job"]
    assert failure["node"]
    assert "no such sample" in output
    assert harness.run("logs", "bad").stdout == "no such sample\n"


@parametrize_schedulers(*TESTED_SCHEDULER_NAMES, long=["unshared"])
def test_rejected_submission_is_quoted_and_fixed_run_resumes(harness, kind):
    site = harness.add_site(kind)
    site.config["queue"] = "nowhere"
    output = harness.run_to_completion(make_task_group(":", 2), retries=0, give_up_after="1s", expected_exit_code=3)

    assert UNKNOWN_QUEUE_ERRORS[site.server.scheduler] in output
    del site.config["queue"]
    harness.write_run_file(make_task_group(":", 2), retries=0)
    harness.start_engine("resume", "run.toml")
    harness.wait_for_exit()
    harness.assert_each_ran_once(2)


@parametrize_schedulers(*TESTED_SCHEDULER_NAMES, long=["unshared"])
def test_held_job_is_reported_and_not_released_by_engine(harness, kind):
    site = harness.add_site(kind)
    site.config["directives"] = [HOLD_DIRECTIVES[site.server.scheduler]]
    harness.write_run_file(make_task_group(":"), give_up_after="1s")
    harness.start_engine()
    harness.wait_for_output("is held")

    assert "1 job held for" in harness.get_explanation(kind)
    assert not harness.start_counts
    (job,) = site.server.list_jobs()
    site.server.release_job(job)
    harness.wait_for_exit()
    harness.assert_each_ran_once(1)
    assert harness.get_attempts()["t"][0]["job"] == job


@parametrize_schedulers(*TESTED_SCHEDULER_NAMES, "local", long=["unshared"])
def test_walltime_kill_with_exit_0_escalates_walltime_or_fails(harness, kind):
    harness.add_site(kind)
    exit_0_on_sigterm = "echo part >out; trap 'exit 0' TERM; sleep 300 & wait"
    succeed_on_second_start = f'[ "$(grep -c ^steps "$SHARED_DIR/executions")" = 2 ] || {{ {exit_0_on_sigterm}; }}'
    output = harness.run_to_completion(
        make_task_group(exit_0_on_sigterm, name="over", walltime="3s", outputs=["out"]),
        make_task_group(":", name="next", after=["over"]),
        make_task_group(succeed_on_second_start, name="steps", walltime=["3s", "5m"]),
        expected_exit_code=1,
    )

    attempts = harness.get_attempts()
    assert harness.start_counts == {"over": 1, "steps": 2}
    for task in ("over", "steps"):
        assert attempts[task][0]["blame"] == "task"
        assert attempts[task][0]["reason"].startswith("killed at its walltime limit of")
    assert "walltime" in output
    assert not (harness.work_directory / "out").exists()
    status = harness.run_json("status")
    assert [status["tasks"][state] for state in ("done", "failed", "skipped")] == [1, 1, 1]
    assert status["sites"][kind]["score"] == 1
    harness.assert_queues_empty()


@parametrize_schedulers("pbs", "htcondor", "gridengine", long=sorted({"slurm", "lsf"}.intersection(BATCH_KINDS)))
def test_scheduler_walltime_kill_is_reported_as_walltime(harness, kind):
    walltime_directives = {
        "pbs": "-l walltime=00:00:04",
        "slurm": "--time=1",
        "htcondor": "allowed_job_duration = 4",
        "gridengine": "-l h_rt=4",
        "lsf": "-W 1",
    }
    harness.add_site(kind).config["directives"] = [walltime_directives[kind]]
    harness.write_run_file(make_task_group("trap 'exit 0' TERM; sleep 300 & wait"))
    harness.start_engine()
    harness.wait_for_exit(1, timeout_seconds=150)  # Slurm's minimum limit is 60 s, checked every 30 s

    harness.assert_each_ran_once(1)
    assert harness.get_attempts()["t"][0]["reason"] == "killed at the queue's default walltime limit"


@parametrize_schedulers(*BATCH_KINDS)
def test_scheduler_requeue_uses_no_retry_and_runs_no_concurrent_copy(harness, kind):
    site = harness.add_site(kind)
    exclusive_command = (
        f'exec 9>"$SHARED_DIR/lock"; flock -n 9 || exit 7; {LOG_EXECUTION_COMMAND}; {WAIT_FOR_RELEASE_COMMAND}'
    )
    harness.write_run_file({"name": "t", "command": exclusive_command}, retries=1, no_retry_on=[7, 143])
    harness.start_engine()
    harness.wait_for_starts(1)
    site.server.requeue_job(*site.server.list_jobs())
    harness.wait_for_starts(2)
    harness.release_tasks()
    harness.wait_for_exit()

    first, second = harness.get_attempts()["t"]
    assert (first["blame"], first["exit_code"], second["exit_code"]) == (None, None, 0)
    assert re.search("restarted|preempted", first["reason"])
    assert harness.start_counts == {"t": 2}
    harness.assert_queues_empty()


@parametrize_schedulers(*ALL_KINDS)
def test_cancel_terminates_running_jobs_queued_jobs_and_detached_processes(harness, kind):
    site = harness.add_site(kind)
    detaching_command = (
        f'exec 9>"$SHARED_DIR/lock"; flock 9; (setsid sleep 300 &); {LOG_EXECUTION_COMMAND}; {WAIT_FOR_RELEASE_COMMAND}'
    )
    harness.write_run_file({"name": "t", "command": detaching_command, "cores": 9, "sweep": {"n": [1, 2]}})
    harness.start_engine()
    harness.wait_for_starts(1)
    harness.run("cancel")
    harness.wait_for_exit(3)

    assert not (site.server and site.server.list_jobs())
    assert harness.get_task_counts()["waiting"] == 2
    with (harness.shared_directory / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)


@parametrize_schedulers(*TESTED_SCHEDULER_NAMES, long=["unshared"])
def test_jobs_survive_scheduler_outage(harness, kind):
    site = harness.add_site(kind)
    site.config |= {"slots": 2, "pack": False}
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND, 3), retries=0)
    harness.start_engine()
    harness.wait_for_starts(2)
    site.server.stop()
    harness.wait_for_output("the status query failed")
    harness.release_tasks()
    if kind != "unshared":
        harness.wait_for_output("the scheduler does not respond")
    site.server.start()
    harness.wait_for_exit()

    harness.assert_each_ran_once(3)
    assert harness.get_site_status(kind)["failed"] == 0


@parametrize_schedulers(*ALL_KINDS)
def test_resume_adopts_running_jobs_and_collects_finished_jobs(harness, kind):
    harness.add_site(kind)
    early_command = 'until [ -e "$SHARED_DIR/early" ]; do sleep 0.2; done; echo 1 >early; : >"$SHARED_DIR/ended"'
    harness.write_run_file(
        make_task_group(early_command, name="early", outputs=["early"]),
        make_task_group(WAIT_FOR_RELEASE_COMMAND, 2),
        retries=0,
    )
    harness.start_engine()
    harness.wait_for_starts(3)
    harness.kill_engine()
    (harness.shared_directory / "early").touch()
    wait_until((harness.shared_directory / "ended").exists)
    harness.start_engine("resume")
    harness.wait_until((harness.work_directory / "early").exists)
    harness.release_tasks()
    harness.wait_for_exit()

    harness.assert_each_ran_once(3)
    assert [len(attempts) for attempts in harness.get_attempts().values()] == [1, 1, 1]
