"""Status queries that fail, omit jobs or return unknown states."""

import pytest

from tests.support.clusters import (
    CALL_REAL_COMMAND,
    STATUS_COMMANDS,
    WAIT_FOR_RELEASE_COMMAND,
    make_task_group,
    parametrize_schedulers,
)
from tests.support.waiting import wait_until

# Kills the outermost of a task's ancestors that runs the worker's script.
KILL_WORKER_COMMAND = """{
    pid=$$
    while parent=$(($(ps -o ppid= -p $pid))); grep -q worker-2- /proc/$parent/cmdline; do pid=$parent; done
    kill -KILL $pid; sleep 300
}"""


@parametrize_schedulers("slurm", long=["pbs", "htcondor"])
def test_failed_empty_and_truncated_status_replies_change_no_state(harness, kind):
    site = harness.add_site(kind)
    site.config |= {"status_interval": "0.3s", "file_grace": "1s"}
    site.record_calls(STATUS_COMMANDS[kind], CALL_REAL_COMMAND)
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND, 3), retries=0)
    harness.start_engine()
    harness.wait_for_starts(3)
    for body in ("exit 1", "exit 0", f'text=$({CALL_REAL_COMMAND}); printf %s "$text" | head -c $((${{#text}} / 2))'):
        harness.override_status_queries(site, body, 5)
        assert harness.get_task_counts()["running"] == 3
    site.record_calls(STATUS_COMMANDS[kind], CALL_REAL_COMMAND)
    harness.release_tasks()
    harness.wait_for_exit()

    harness.assert_each_ran_once(3)


@pytest.mark.long
def test_worker_heartbeat_overrides_status_reply_that_omits_its_job(harness):
    site = harness.add_site("slurm")
    site.config |= {"status_interval": "0.3s", "file_grace": "5s"}
    site.record_calls("squeue", CALL_REAL_COMMAND)
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND, 2), retries=0)
    harness.start_engine()
    harness.wait_for_starts(2)
    harness.override_status_queries(site, f"{CALL_REAL_COMMAND} | sed 1q", 18)
    site.record_calls("squeue", CALL_REAL_COMMAND)
    harness.release_tasks()
    harness.wait_for_exit()

    harness.assert_each_ran_once(2)


@parametrize_schedulers("pbs", long=["slurm"])
def test_purged_job_is_resolved_from_journal_without_history(harness, kind):
    site = harness.add_site(kind, **({"history": False} if kind == "pbs" else {}))
    if kind == "slurm":
        site.wrap_command("squeue", f"{CALL_REAL_COMMAND} | grep -v '|\\(COMPLETED\\|FAILED\\)|'")
    site.config["pack"] = False
    kill_worker_once = f"[ $(grep -c ^dies $SHARED_DIR/executions) = 2 ] || {KILL_WORKER_COMMAND}"
    harness.write_run_file(
        make_task_group(":", name="quick"),
        make_task_group(kill_worker_once, name="dies"),
        make_task_group(WAIT_FOR_RELEASE_COMMAND, name="slow"),
        retries=1,
    )
    harness.start_engine()
    harness.wait_for_starts(4)
    harness.release_tasks()
    harness.wait_for_exit()

    assert harness.start_counts == {"quick": 1, "dies": 2, "slow": 1}
    lost_attempt = harness.get_attempts()["dies"][0]
    assert "no status file was found" in lost_attempt["reason"]
    assert "could access the work directory; the scheduler does not say how it ended" in lost_attempt["reason"]
    assert lost_attempt["blame"] in ("site", "node")


def test_cancel_ignores_unrelated_job_with_reused_id(harness):
    site = harness.add_site("slurm")
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND))
    harness.start_engine()
    harness.wait_for_starts(1)
    (job,) = site.server.list_jobs()
    harness.wait_until(lambda: harness.get_attempts()["t"][0]["job"] == job)
    harness.kill_engine()
    site.server.remove_job(job)
    wait_until(lambda: not site.server.list_jobs())
    site.server.stop()
    site.server.start(discard_state=True)
    assert site.submit_unrelated_job() == job
    harness.run("cancel", "--force")

    assert site.server.list_jobs() == [job]
    assert harness.get_task_counts()["waiting"] == 1


def test_unknown_job_states_keep_slot_and_are_reported(harness):
    site = harness.add_site("slurm")
    site.config |= {"slots": 1, "status_interval": "0.3s", "file_grace": "1s"}
    unrelated_job = site.submit_unrelated_job()
    site.record_calls("squeue", CALL_REAL_COMMAND)
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND, 2), retries=0)
    harness.start_engine()
    harness.wait_for_starts(1)
    for state in ("CONFIGURING", "RESV_DEL_HOLD", "DREAMING"):
        harness.override_status_queries(site, f"{CALL_REAL_COMMAND} | sed 's/|RUNNING|/|{state}|/'")
    assert "DREAMING" in harness.get_explanation("t.1")
    site.record_calls("squeue", CALL_REAL_COMMAND)
    (job,) = set(site.server.list_jobs()) - {unrelated_job}
    site.server.run_shell(f"scontrol suspend {job}")
    harness.wait_until(lambda: "SUSPENDED" in harness.get_explanation("t.1"))
    site.server.run_shell(f"scontrol resume {job}")
    assert harness.start_counts == {"t.1": 1}
    harness.release_tasks()
    harness.wait_for_exit()

    assert harness.start_counts == {"t.1": 1, "t.2": 1}
