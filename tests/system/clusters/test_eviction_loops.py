"""Jobs that the scheduler restarts, mainly on an HTCondor pool that evicts every job after a few seconds."""

import re
from pathlib import Path

import pytest

from tests.support.clusters import TIMEOUT_SECONDS, WAIT_FOR_RELEASE_COMMAND, make_task_group, parametrize_schedulers
from tests.support.waiting import wait_until

EVICTION_PERIOD_SECONDS = 3
RESTART_LOOP_PATTERN = (
    r"restart loop: jobs are restarted after about \S+s, .+ of work lost; the scheduler says: HTCondor evicted it"
)


@parametrize_schedulers("htcondor", long=["unshared"])
def test_restart_loop_moves_long_tasks_and_keeps_short_tasks(harness, kind):
    harness.add_site(kind, eviction_seconds=EVICTION_PERIOD_SECONDS).config["slots"] = 1
    harness.add_site("local").config["slots"] = 1
    hang_on_pool_command = f'[ "$SITEPILOT_SITE" = local ] || sleep 300; {WAIT_FOR_RELEASE_COMMAND}'
    harness.write_run_file(
        make_task_group(hang_on_pool_command, 8, "long"), make_task_group(":", 4, "short"), retries=1
    )
    harness.start_engine()
    harness.wait_for_output("restart loop")
    harness.wait_until(lambda: sum(task.startswith("short") for task in harness.start_counts) == 4)
    assert re.search(RESTART_LOOP_PATTERN, harness.get_explanation(kind))
    harness.release_tasks()
    harness.wait_for_exit()

    for task, attempts in harness.get_attempts().items():
        assert attempts[-1]["site"] == ("local" if task.startswith("long") else kind)
    assert sum(task.startswith("long") and site == kind for task, site in harness.execution_log) < 8
    harness.assert_queues_empty()


@pytest.mark.long
@parametrize_schedulers("pbs", "slurm")
def test_repeated_requeues_are_detected_as_restart_loop(harness, kind):
    site = harness.add_site(kind)
    harness.write_run_file(
        make_task_group(f'sleep {EVICTION_PERIOD_SECONDS}; : >"$SHARED_DIR/due"; {WAIT_FOR_RELEASE_COMMAND}'), retries=1
    )
    harness.start_engine()
    while "restart loop" not in harness.engine_output:
        harness.wait_until((harness.shared_directory / "due").exists)
        (harness.shared_directory / "due").unlink()
        start_count = harness.start_counts.total()
        site.server.requeue_job(*site.server.list_jobs())
        harness.wait_for_starts(start_count + 1)
    harness.release_tasks()
    harness.wait_for_exit()

    assert harness.start_counts["t"] > 3
    assert harness.get_site_status(kind)["score"] < 1


@parametrize_schedulers("pbs", long=["htcondor"])
def test_job_restart_without_engine_starts_no_command(harness, kind):
    site = harness.add_site(kind)
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND), retries=1)
    harness.start_engine()
    harness.wait_for_starts(1)
    harness.kill_engine()
    site.server.requeue_job(*site.server.list_jobs())
    (journal,) = Path(site.config["workdir"]).glob("**/journal")
    wait_until(lambda: journal.read_text().count("\nup ") == 2, TIMEOUT_SECONDS)
    assert harness.start_counts == {"t": 1}
    harness.release_tasks()
    harness.start_engine("resume")
    harness.wait_for_exit()

    first_attempt, _ = harness.get_attempts()["t"]
    assert (first_attempt["blame"], first_attempt["exit_code"]) == (None, None)
    assert "restarted" in first_attempt["reason"]


@parametrize_schedulers("htcondor", long=["unshared"])
def test_checkpointed_task_completes_in_restart_loop(harness, kind):
    harness.add_site(kind, eviction_seconds=EVICTION_PERIOD_SECONDS)
    one_step_per_start = "echo step >>state; [ $(wc -l <state) = 4 ] || sleep 300; cp state out"
    output = harness.run_to_completion(
        make_task_group(one_step_per_start, checkpoint=["state"], outputs=["out"]), retries=1
    )

    assert (harness.work_directory / "out").read_text() == "step\n" * 4
    assert re.search(RESTART_LOOP_PATTERN, output)
    harness.assert_queues_empty()


@parametrize_schedulers("htcondor", long=["unshared"])
def test_evicted_task_is_not_restarted_with_retries_off(harness, kind):
    harness.add_site(kind, eviction_seconds=EVICTION_PERIOD_SECONDS)
    harness.run_to_completion(make_task_group("sleep 300"), retries=0, expected_exit_code=1)

    harness.assert_each_ran_once(1)
    assert "preempted" in harness.get_attempts()["t"][0]["reason"]


@parametrize_schedulers("pbs", "slurm", long=["htcondor"])
def test_restarts_false_is_passed_to_scheduler(harness, kind):
    site = harness.add_site(kind)
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND), restarts=False)
    harness.start_engine()
    harness.wait_for_starts(1)
    (job,) = site.server.list_jobs()
    if kind == "htcondor":
        site.server.requeue_job(job)
        harness.wait_for_starts(2)
    else:
        query, expected_text = {"pbs": ("qstat -f", "Rerunable = False"), "slurm": ("scontrol show job", "Requeue=0")}[
            kind
        ]
        assert expected_text in site.server.run_shell(f"{query} {job}").text
    harness.release_tasks()
    harness.wait_for_exit()

    job_ids = [attempt["job"] for attempt in harness.get_attempts()["t"]]
    assert len(set(job_ids)) == len(job_ids) == harness.start_counts["t"]
    harness.assert_queues_empty()
