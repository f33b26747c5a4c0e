"""Submissions that are rejected or have an indeterminate result."""

import pytest

from tests.support.clusters import (
    CALL_REAL_COMMAND,
    STATUS_COMMANDS,
    SUBMIT_COMMANDS,
    WAIT_FOR_RELEASE_COMMAND,
    make_task_group,
    parametrize_schedulers,
)

TIMEOUT_ERROR_COMMAND = "echo 'Socket timed out on send/recv operation' >&2; exit 1"


@parametrize_schedulers("pbs", "slurm", long=["unshared"])
def test_job_created_despite_submit_error_is_adopted(harness, kind):
    site = harness.add_site(kind)
    site.record_calls(SUBMIT_COMMANDS[kind], f"{CALL_REAL_COMMAND} >/dev/null; {TIMEOUT_ERROR_COMMAND}")
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND), retries=0)
    harness.start_engine()
    harness.wait_for_starts(1)
    (job,) = site.server.list_jobs()
    harness.wait_until(lambda: harness.get_attempts()["t"][0]["job"] == job)
    assert "no clear result" not in harness.get_site_status(kind)["reason"]
    harness.release_tasks()
    harness.wait_for_exit()

    harness.assert_each_ran_once(1)
    assert len(site.get_calls(SUBMIT_COMMANDS[kind])) == 1


@parametrize_schedulers("pbs", long=["unshared"])
def test_job_not_created_after_submit_error_is_resubmitted(harness, kind):
    site = harness.add_site(kind)
    site.record_calls(SUBMIT_COMMANDS[kind], TIMEOUT_ERROR_COMMAND, CALL_REAL_COMMAND)
    harness.run_to_completion(make_task_group(":"), retries=0)

    harness.assert_each_ran_once(1)
    assert len(site.get_calls(SUBMIT_COMMANDS[kind])) == 2


@parametrize_schedulers("pbs", "unshared", long=["htcondor"])
def test_duplicate_submission_runs_no_task_twice(harness, kind):
    site = harness.add_site(kind)
    # A submission may arrive on stdin, which both calls need.
    site.wrap_command(
        SUBMIT_COMMANDS[kind],
        f'input=$(cat); for copy in 1 2; do id=$(printf "%s\\n" "$input" | {CALL_REAL_COMMAND}); done; echo "$id"',
    )
    harness.run_to_completion(make_task_group("sleep 2", 3), retries=0)

    harness.assert_each_ran_once(3)


def test_full_queue_uses_no_retry_and_keeps_unrelated_jobs(harness):
    site = harness.add_site("pbs", queue_limit=3)
    unrelated_jobs = [site.submit_unrelated_job() for _ in range(3)]
    harness.write_run_file(make_task_group(":", 8), retries=0, give_up_after="1s")
    harness.start_engine()
    harness.wait_for_output("the scheduler's limit on queued jobs is reached")
    assert "per-user limit" in harness.get_explanation()
    site.server.remove_job(unrelated_jobs.pop())
    harness.wait_for_exit()

    assert harness.start_counts.total() == len(harness.start_counts) == 8
    assert all(len(attempts) == 1 for attempts in harness.get_attempts().values())
    assert harness.get_site_status("pbs")["score"] == 1
    assert site.server.list_jobs() == unrelated_jobs


@pytest.mark.long
@parametrize_schedulers("slurm", "htcondor")
def test_queued_job_limit_is_not_attributed_to_site(harness, kind):
    site = harness.add_site(kind, **({"settings": "MAX_JOBS_PER_OWNER = 2"} if kind == "htcondor" else {}))
    if kind == "slurm":
        reject_command = "echo 'sbatch: error: QOSMaxSubmitJobPerUserLimit' >&2; exit 1"
        site.wrap_command("sbatch", f"[ -e $SITE_DIR/../release ] || {{ {reject_command}; }}; {CALL_REAL_COMMAND}")
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND, 4), retries=0, give_up_after="1s")
    harness.start_engine()
    harness.wait_for_output("the scheduler's limit on queued jobs is reached")
    harness.release_tasks()
    harness.wait_for_exit()

    harness.assert_each_ran_once(4)
    assert all(len(attempts) == 1 for attempts in harness.get_attempts().values())
    assert harness.get_site_status(kind)["score"] == 1


def test_job_ids_are_parsed_or_queried_by_name_and_never_guessed(harness):
    site = harness.add_site("slurm")
    site.config["pack"] = False
    unrelated_job = site.submit_unrelated_job()
    reply_formats = [
        "$id",
        "$id;ci",
        "Submitted batch job $id on cluster ci",
        f"warning: {unrelated_job} of 99 hours left\n$id",
    ]
    reply_formats += [f"{unrelated_job}\n$id", unrelated_job, "ok"]
    site.record_calls(
        "sbatch", *(f'id=$({CALL_REAL_COMMAND}); echo "{reply_format}"' for reply_format in reply_formats)
    )
    groups = [
        make_task_group(WAIT_FOR_RELEASE_COMMAND, name=f"t{number}", walltime=f"{number + 1}m")
        for number in range(len(reply_formats))
    ]
    site.config["slots"] = len(reply_formats)
    harness.write_run_file(*groups, retries=0)
    harness.start_engine()
    harness.wait_for_starts(len(reply_formats))
    run_jobs = set(site.server.list_jobs()) - {unrelated_job}
    harness.wait_until(lambda: {attempts[0]["job"] for attempts in harness.get_attempts().values()} == run_jobs)
    harness.run("cancel")
    harness.wait_for_exit(3)

    assert len(site.get_calls("sbatch")) == len(run_jobs) == len(reply_formats)
    assert site.server.list_jobs() == [unrelated_job]


@parametrize_schedulers("slurm", long=["pbs", "htcondor"])
def test_unschedulable_job_is_cancelled_and_tasks_move(harness, kind):
    harness.add_site(kind)
    harness.add_site("local").config["slots"] = 1
    oversized_request = {"walltime": "2h"} if kind == "slurm" else {"cores": 99}
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND, 3, on={kind: oversized_request}), retries=0)
    harness.start_engine()
    harness.wait_for_output("can never start")
    harness.release_tasks()
    harness.wait_for_exit()

    harness.assert_each_ran_once(3)
    assert {site for _, site in harness.execution_log} == {"local"}


@pytest.mark.long
def test_unschedulable_group_blocks_no_other_group(harness):
    harness.add_site("slurm").config["slots"] = 2
    unschedulable_group = make_task_group(":", 6, "unschedulable", walltime="2h")
    schedulable_group = make_task_group("sleep 0.5", 6, "schedulable", walltime="5m")
    output = harness.run_to_completion(unschedulable_group, schedulable_group, give_up_after="5s", expected_exit_code=3)

    assert "its walltime is above the queue's limit" in output
    assert harness.run_json("status")["groups"]["schedulable"]["tasks"]["done"] == 6
    harness.assert_each_ran_once(6)


@pytest.mark.long
def test_htcondor_job_held_for_missing_file_is_cancelled_with_reason(harness):
    site = harness.add_site("htcondor")
    site.config["directives"] = ["input = /nonexistent/reads.fa", "skip_filechecks = true"]
    output = harness.run_to_completion(make_task_group(":"), give_up_after="1s", expected_exit_code=3)

    assert "/nonexistent/reads.fa" in output
    assert harness.get_task_counts()["waiting"] == 1
    harness.assert_queues_empty()


@pytest.mark.long
@parametrize_schedulers("slurm", "htcondor", "unshared")
def test_engine_does_not_release_running_job_held_by_user(harness, kind):
    site = harness.add_site(kind)
    site.record_calls(STATUS_COMMANDS[kind], CALL_REAL_COMMAND)
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND), retries=1)
    harness.start_engine()
    harness.wait_for_task_count("running", 1)
    (job,) = site.server.list_jobs()
    site.server.run_shell(f"scontrol requeuehold {job}" if kind == "slurm" else f"condor_hold {job}")
    harness.wait_until(lambda: "held" in harness.get_explanation("t"))
    harness.override_status_queries(site, CALL_REAL_COMMAND)

    assert (site.server.list_jobs(), harness.start_counts) == ([job], {"t": 1})
    harness.release_tasks()
    site.server.release_job(job)
    harness.wait_for_exit()
    assert harness.start_counts == {"t": 2}


def test_tasks_leave_misconfigured_sites_without_using_retries(harness):
    slurm = harness.add_site("slurm")
    slurm.record_calls("sbatch", "echo 'sbatch: error: Batch job submission failed: Invalid account' >&2; exit 1")
    for kind in ("pbs", "unshared"):
        harness.add_site(kind).config["setup"] = "echo 'no module named R' >&2; false"
    harness.add_site("local").config["slots"] = 1
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND, 16), retries=0)
    harness.start_engine()
    harness.wait_for_output("slurm frozen: the scheduler refused the job")
    for kind in ("pbs", "unshared"):
        harness.wait_for_output(f"{kind} frozen: setup failed with exit 1: no module named R")
    harness.release_tasks()

    assert "Invalid account" in harness.wait_for_exit()
    harness.assert_each_ran_once(16)
    assert {site for _, site in harness.execution_log} == {"local"}


@pytest.mark.long
def test_unrecognized_submit_error_is_attributed_to_site(harness):
    site = harness.add_site("pbs")
    site.config["file_grace"] = "1s"
    site.record_calls("qsub", "echo 'qsub: bitte Kostenstelle angeben' >&2; exit 1")
    output = harness.run_to_completion(make_task_group(":"), give_up_after="1s", expected_exit_code=3)

    assert "stopped, since no site could run tasks. pbs: " in output.lower()
    assert "bitte Kostenstelle angeben" in harness.get_site_status("pbs")["reason"]
    assert harness.get_task_counts()["waiting"] == 1


@pytest.mark.long
def test_capabilities_are_queried_again_after_initial_scheduler_outage(harness):
    site = harness.add_site("pbs")
    site.config["slots"] = 1
    for program in ("qsub", "qstat"):
        site.record_calls(program, CALL_REAL_COMMAND)
    site.server.stop()
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND, 4))
    harness.start_engine()
    harness.wait_for_output("the scheduler does not respond")
    site.server.start()
    harness.wait_for_starts(1)
    harness.override_status_queries(site, CALL_REAL_COMMAND)
    harness.run("slots", "pbs", "4")
    harness.wait_for_starts(4)
    harness.release_tasks()
    harness.wait_for_exit()

    harness.assert_each_ran_once(4)
    assert "-J 0-2" in site.get_calls("qsub")[-1]


def test_failed_release_is_explained_and_repeated(harness):
    site = harness.add_site("unshared")
    site.wrap_command("condor_release", 'echo "Permission denied" >&2; exit 1')
    harness.write_run_file({"name": "t", "command": "true"})
    harness.start_engine()
    harness.wait_for_output("Run directory")
    harness.wait_until(lambda: "its release from hold failed: Permission denied" in harness.get_explanation("t"))
    site.wrap_command("condor_release", CALL_REAL_COMMAND)
    harness.wait_for_exit()
