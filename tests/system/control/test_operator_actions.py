"""Operator actions without an engine and across engine restarts."""

import json

from tests.support.clusters import WAIT_FOR_RELEASE_COMMAND, make_task_group
from tests.support.fault_tolerance import (
    find_worker_processes,
    start_and_kill_engine,
)
from tests.support.waiting import wait_until

# Exits 9 if an earlier attempt of the task is still running.
EXCLUSIVE_COMMAND = (
    'exec 9>"$SHARED_DIR/$SITEPILOT_TASK"; flock -n 9 || exit 9; '
    f'touch "$SHARED_DIR/locked-$SITEPILOT_TASK"; {WAIT_FOR_RELEASE_COMMAND}'
)


def test_kill_cancel_and_clean_work_offline(harness):
    site = harness.add_site("pbs")
    unused_site = harness.add_site("local")
    start_and_kill_engine(
        harness, 3, make_task_group(f"echo message >&2; {WAIT_FOR_RELEASE_COMMAND}", 3, sites=["pbs"])
    )
    assert "still has" in harness.run("clean", expected_exit_code=2).stderr

    harness.run("kill", "t.2")
    assert harness.get_task_states() == {"t.1": "running", "t.2": "cancelled", "t.3": "running"}
    assert "All its jobs have ended" in harness.run("cancel").stdout
    harness.assert_queues_empty()
    assert not find_worker_processes(harness)

    harness.run("clean")
    assert not list((site.server.workdir / "runs").iterdir())
    assert harness.run("logs", "t.1").stdout.startswith("message\n")
    assert unused_site.sshd.count_logins() == 0

    harness.release_tasks()
    harness.run("resume", expected_exit_code=1)
    assert harness.get_task_states() == {"t.1": "done", "t.2": "cancelled", "t.3": "done"}


def test_offline_kill_keeps_queued_work_on_site(harness):
    harness.add_local_site(slots=1, ahead="1h")
    start_and_kill_engine(harness, 1, make_task_group(f"[ {{n}} != 1 ] || {WAIT_FOR_RELEASE_COMMAND}", 4))
    queued_tasks = {task for task, state in harness.get_task_states().items() if state == "queued"} - {"t.1"}
    assert queued_tasks
    harness.run("kill", "t.1")
    wait_until(lambda: queued_tasks <= harness.start_counts.keys())


def test_actions_persist_across_engine_restart(harness):
    harness.add_local_site("a", slots=1)
    harness.add_local_site("b", slots=1)
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND, 5))
    harness.start_engine()
    harness.wait_for_starts(2)
    for action in ("pause", "freeze a", "retries 7", "kill t.5"):
        harness.run(*action.split())
    harness.kill_engine()
    assert "next `sitepilot resume`" in harness.run("slots", "b", "2").stdout

    harness.release_tasks()
    harness.start_engine("resume")
    harness.wait_for_task_count("done", 2)
    status = harness.run_json("status")
    assert (status["state"], status["policy"]["retries"], status["tasks"]["waiting"]) == ("paused", 7, 2)
    assert (status["sites"]["a"]["state"], status["sites"]["b"]["slots"]) == ("frozen", 2)
    harness.run("unpause")
    harness.wait_for_exit(1)
    assert sorted(harness.execution_log[2:]) == [("t.3", "b"), ("t.4", "b")]


def test_kill_is_not_a_failure_and_retry_waits_for_old_attempt(harness):
    harness.add_site("pbs")
    harness.write_run_file(make_task_group(f"trap 'sleep 1; exit 1' TERM; {EXCLUSIVE_COMMAND}", 2))
    harness.start_engine()
    harness.wait_until(lambda: len(list(harness.shared_directory.glob("locked-*"))) == 2)
    harness.run("kill", "t.1")
    harness.run("retry", "t.2")
    harness.wait_until(lambda: harness.start_counts["t.2"] == 2)
    harness.release_tasks()
    harness.wait_for_exit(1)
    assert harness.start_counts == {"t.1": 1, "t.2": 2}
    blames = {task: [attempt["blame"] for attempt in attempts] for task, attempts in harness.get_attempts().items()}
    assert blames == {"t.1": ["operator"], "t.2": ["operator", None]}
    assert (harness.get_site_status("pbs")["score"], harness.get_site_status("pbs")["failed"]) == (1, 0)
    harness.assert_queues_empty()


def test_notify_reports_attention_and_finished_events(harness):
    locked = harness.add_site("local", "locked")
    locked.sshd.refuse_key()
    harness.add_local_site()
    notify_command = 'echo "$SITEPILOT_EVENT: $SITEPILOT_MESSAGE" >>events; echo "$SITEPILOT_RUN" >run_directory'
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND), notify=notify_command)
    harness.start_engine()
    harness.wait_until((harness.work_directory / "run_directory").exists)
    harness.release_tasks()
    harness.wait_for_exit()
    attention_event, finished_event = (harness.work_directory / "events").read_text().splitlines()
    assert attention_event.startswith("attention: locked needs login")
    assert finished_event == "finished: every task is done"
    run_directory = (harness.work_directory / "run_directory").read_text().strip()
    assert json.loads(harness.run("status", "--json", "--run", run_directory).stdout)["state"] == "finished"


def test_failed_notify_command_is_reported(harness):
    harness.add_local_site()
    assert "the notify command failed with exit 127" in harness.run_to_completion(
        make_task_group("true"), notify="./missing.sh"
    )


def test_summary_counts_tasks_failed_by_cancel(harness):
    harness.add_local_site()
    start_and_kill_engine(harness, 2, make_task_group(WAIT_FOR_RELEASE_COMMAND, 2), retries=0)
    harness.run("cancel")
    assert "2 tasks failed: interrupted" in harness.run("resume", expected_exit_code=1).stdout


def test_offline_kill_and_cancel_report_unreachable_site(harness):
    site = harness.add_site("local", "remote")
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND, 2))
    harness.start_engine()
    harness.wait_for_task_count("running", 2)
    harness.kill_engine()
    site.sshd.refuse_key()

    assert "remote is unreachable" in harness.run("kill", "t.1").stdout
    assert "because remote is unreachable" in harness.run("cancel", expected_exit_code=1).stdout
