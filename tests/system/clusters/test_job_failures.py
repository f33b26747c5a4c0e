"""Jobs that end without a status file, on a broken node, by preemption or at their memory limit."""

from pathlib import Path

import pytest

from tests.support.clusters import (
    CALL_REAL_COMMAND,
    SUBMIT_COMMANDS,
    WAIT_FOR_RELEASE_COMMAND,
    make_task_group,
    parametrize_schedulers,
)
from tests.support.waiting import wait_until

NODES = ("n1", "n2", "n3", "n4")


def test_missing_status_file_is_explained_and_uses_no_retry(harness):
    site = harness.add_site("slurm")
    site.record_calls("sbatch", f"{CALL_REAL_COMMAND} --output=/nonexistent/log", CALL_REAL_COMMAND)
    output = harness.run_to_completion(make_task_group(":"), retries=0)

    harness.assert_each_ran_once(1)
    lost_attempt, _ = harness.get_attempts()["t"]
    assert (lost_attempt["blame"], lost_attempt["node"], lost_attempt["started"]) == ("site", "n1", None)
    for expected_text in (
        f"no status file was found: {site.config['workdir']}/",
        f"Job {lost_attempt['job']} wrote nothing to the work directory from n1, so check that it is mounted there",
        "the scheduler says: the job could not be launched",
    ):
        assert expected_text in lost_attempt["reason"]
    assert "no status file was found" in output


def test_engine_waits_for_delayed_and_partial_exit_record(harness):
    site = harness.add_site("slurm")
    site.config |= {"file_grace": "5m", "pack": False}
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND), retries=1)
    harness.start_engine()
    harness.wait_for_task_count("running", 1)
    harness.kill_engine()
    harness.release_tasks()
    wait_until(lambda: not site.server.list_jobs())
    (journal,) = Path(site.config["workdir"]).glob("**/journal")
    journal_text = journal.read_text()
    journal.write_text("")
    harness.start_engine("resume")
    harness.wait_until(lambda: "state unknown" in harness.get_explanation("t"))
    journal.write_text(journal_text[: journal_text.index("\nend ") + 9])
    assert "state unknown" in harness.get_explanation("t")
    journal.write_text(journal_text)
    harness.wait_for_exit()

    harness.assert_each_ran_once(1)


def test_engine_waits_for_delayed_output_and_reports_missing_output(harness):
    harness.add_site("pbs").config["file_grace"] = "5s"
    harness.write_run_file(
        make_task_group('pwd >"$SHARED_DIR/task_directory"', name="late", outputs=["late.txt"]),
        make_task_group(":", name="never", outputs=["never.txt"]),
        retries=0,
    )
    harness.start_engine()
    work_directory = Path(harness.sites[0].config["workdir"])
    harness.wait_until(lambda: sum(path.read_text().count("\nend ") for path in work_directory.glob("**/journal")) == 2)
    Path((harness.shared_directory / "task_directory").read_text().strip(), "late.txt").write_text("delayed")
    harness.wait_for_exit(1)

    harness.assert_each_ran_once(2)
    assert (harness.work_directory / "late.txt").read_text() == "delayed"
    assert "never.txt" in harness.get_attempts()["never"][0]["reason"]


@pytest.mark.parametrize(
    ("kind", "fails_before_worker"),
    [("slurm", False), *(pytest.param(*case, marks=pytest.mark.long) for case in [("slurm", True), ("pbs", False)])],
)
def test_broken_node_is_frozen_and_retries_are_refunded(harness, kind, fails_before_worker):
    site = harness.add_site(kind, nodes=NODES)
    site.config |= {"slots": 16, "file_grace": "1s"}
    fail_on_n1 = '[ "${SLURMD_NODENAME:-$(cat "$PBS_NODEFILE")}" = n1 ] && exit 1'
    if fails_before_worker:
        site.wrap_command("sbatch", f"sed '$i {fail_on_n1}' | {CALL_REAL_COMMAND}")
    harness.write_run_file(make_task_group(f"{fail_on_n1}; sleep 1; {WAIT_FOR_RELEASE_COMMAND}", 40), retries=1)
    harness.start_engine()
    harness.wait_for_output(f"{kind}/n1 frozen")
    harness.release_tasks()
    harness.wait_for_exit()

    failures = [
        attempt for attempts in harness.get_attempts().values() for attempt in attempts if attempt["exit_code"] != 0
    ]
    assert {(attempt["node"], attempt["blame"]) for attempt in failures} == {("n1", "node")}
    harness.assert_queues_empty()


@pytest.mark.long
def test_probe_runs_when_slurm_cannot_exclude_its_only_node(harness):
    site = harness.add_site("slurm")
    site.config["setup"] = '[ -e "$SHARED_DIR/release" ]'
    site.record_calls("sbatch", CALL_REAL_COMMAND)
    harness.write_run_file(make_task_group(":", 4), retries=0)
    harness.start_engine()
    harness.wait_until(lambda: any("--exclude=n1" in call for call in site.get_calls("sbatch")))
    harness.release_tasks()
    harness.wait_for_exit()

    harness.assert_each_ran_once(4)
    assert not any(
        "refused" in attempt["reason"] for attempts in harness.get_attempts().values() for attempt in attempts
    )


def test_preemption_uses_no_retry_and_keeps_site_score(harness):
    preemption_settings = """
        PreemptType=preempt/partition_prio
        PreemptMode=CANCEL
        PartitionName=urgent Nodes=ALL PriorityTier=9 State=UP
    """
    site = harness.add_site("slurm", settings=preemption_settings)
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND, 2), retries=1)
    harness.start_engine()
    for round_number in (1, 2):
        harness.wait_for_starts(2 * round_number)
        urgent_job = site.submit_unrelated_job(options="-p urgent -c 16")
        harness.wait_until(
            lambda round_number=round_number: all(
                len(attempts) > round_number for attempts in harness.get_attempts().values()
            )
        )
        site.server.remove_job(urgent_job)
    harness.release_tasks()
    harness.wait_for_exit()

    for *preempted, _ in harness.get_attempts().values():
        assert [(attempt["blame"], attempt["reason"][:21]) for attempt in preempted] == [
            (None, "its job was preempted")
        ] * 2
    assert harness.get_site_status("slurm")["score"] == 1


@parametrize_schedulers("pbs", long=["slurm", "htcondor", "unshared"])
def test_job_removed_externally_before_start_is_not_attributed(harness, kind):
    site = harness.add_site(kind)
    submit_held = {"pbs": 'real -h "$@"', "slurm": 'real --hold "$@"'}.get(kind, 'real "$@" -append "hold = true"')
    site.record_calls(SUBMIT_COMMANDS[kind], submit_held, submit_held, CALL_REAL_COMMAND)
    harness.write_run_file(make_task_group(":"), retries=0)
    harness.start_engine()
    for _ in range(2):
        (job,) = harness.wait_until(site.server.list_jobs)
        site.server.remove_job(job)
        wait_until(lambda job=job: job not in site.server.list_jobs())
    harness.wait_for_exit()

    harness.assert_each_ran_once(1)
    assert [attempt["blame"] for attempt in harness.get_attempts()["t"]] == [None] * 3
    assert harness.get_site_status(kind)["score"] == 1


@parametrize_schedulers("htcondor", long=["unshared"])
def test_memory_kill_is_reported_and_escalates_memory(harness, kind):
    memory_limit_settings = """
        STARTER_INITIAL_UPDATE_INTERVAL = 1
        STARTER_UPDATE_INTERVAL = 1
        PROCD_MAX_SNAPSHOT_INTERVAL = 1
        use POLICY : HOLD_IF_MEMORY_EXCEEDED
    """
    harness.add_site(kind, settings=memory_limit_settings)
    allocate_100_mb = """perl -e '$x = "x" x 1e8; sleep 1 until -e $ARGV[0]' "$SHARED_DIR/release" """
    harness.write_run_file(
        make_task_group(allocate_100_mb, name="steps", memory=["128M", "1G"]),
        make_task_group(allocate_100_mb, name="fixed", memory="128M"),
    )
    harness.start_engine()
    harness.wait_until(lambda: harness.start_counts["steps"] == 2 and harness.get_task_counts()["failed"])
    harness.release_tasks()
    harness.wait_for_exit(1)

    assert harness.start_counts == {"steps": 2, "fixed": 1}
    for first_attempt, *_ in harness.get_attempts().values():
        assert (first_attempt["blame"], first_attempt["reason"][:33]) == ("task", "killed at its memory limit of 128")
    harness.assert_queues_empty()
