"""The effect of each event type, from scripted events."""

import re
from pathlib import Path
from typing import get_args

import pytest

from sitepilot_engine.core import commands, events
from sitepilot_engine.core.health.circuit_breaker import freeze_domain
from sitepilot_engine.core.health.suspension_detection import check_job_was_active
from sitepilot_engine.core.run.shutdown import is_shutdown_complete
from sitepilot_engine.core.state.records import AttemptPhase
from sitepilot_engine.core.state.transitions import transition_attempt, transition_job
from sitepilot_engine.errors import IllegalTransitionError
from sitepilot_engine.model.actions import Cancel, Kill, Pause, SetSlots
from sitepilot_engine.model.batch_jobs import JobReport, SubmitError
from sitepilot_engine.model.reasons import render_message
from sitepilot_engine.model.states import JobPhase
from tests.support.scripted_core import ScriptedCore, filter_commands, get_only_command


def test_every_event_type_has_a_scripted_test():
    paths = [*Path(__file__).parent.glob("test_*.py"), Path(ScriptedCore.__init__.__code__.co_filename)]
    constructed = {name for path in paths for name in re.findall(r"events\.(\w+)\(", path.read_text())}
    assert {event_type.__name__ for event_type in get_args(events.Event.__value__)} <= constructed


def test_tick_assigns_nothing_until_site_is_connected():
    core = ScriptedCore()
    assert core.send_events(events.SiteConnecting("a")) == []
    assert core.site.connection.state == "connecting"
    assert [type(command) for command in core.connect_site()] == [
        commands.SetExcludedNodes,
        commands.AssignAttempt,
        commands.SubmitJobs,
    ]


def test_successful_attempt_passes_through_each_job_phase():
    core = ScriptedCore()
    job, attempt = core.submit_job()
    assert (job.phase, job.scheduler_id, attempt.phase) == (JobPhase.QUEUED, "101", AttemptPhase.ASSIGNED)
    core.send_events(events.WorkerStarted(1, core.now, "n1"), events.AttemptStarted(1, core.now))
    assert (job.phase, attempt.phase, attempt.node) == (JobPhase.RUNNING, AttemptPhase.RUNNING, "n1")
    batch = core.send_events(events.AttemptEnded(1, core.now + 5, 0), after_seconds=5)
    assert (attempt.outcome, attempt.duration, core.count_tasks()) == ("done", 5, {"done": 1})
    assert commands.ControlWorker("a", 1, "drain") in batch
    assert job.phase is JobPhase.TERMINATING
    assert not is_shutdown_complete(core.state)
    core.send_events(events.WorkerReported(1, core.now, "exited"), events.StatusQueryCompleted("a", core.now, []))
    assert job.phase is JobPhase.FINISHED
    assert is_shutdown_complete(core.state)


def test_repeated_and_late_attempt_events_are_dropped():
    core = ScriptedCore()
    job, attempt = core.start_attempt()
    core.send_events(events.AttemptStarted(1, core.now), events.AttemptEnded(1, core.now, 0))
    core.send_events(events.AttemptStarted(1, core.now), events.AttemptEnded(1, core.now, 1))
    assert (attempt.exit_code, job.started_attempt_count, core.count_tasks()) == (0, 1, {"done": 1})


@pytest.mark.parametrize(
    ("exit_code", "cause", "expected_outcome", "expected_blame"),
    [
        (1, "", "exit", "task"),
        (137, "", "exit", "task"),
        (143, "walltime", "walltime", "task"),
        (0, "memory", "memory", "task"),
        (0, "open-output", "output", "task"),
        (1, "prepare", "setup", "site"),
        (0, "full", "setup", "site"),
        (0, "lost", "lost", "site"),
    ],
)
def test_attempt_ended_sets_outcome_and_default_blame(exit_code, cause, expected_outcome, expected_blame):
    core = ScriptedCore()
    _, attempt = core.start_attempt()
    core.send_events(events.AttemptEnded(1, core.now, exit_code, cause))
    assert (attempt.outcome, attempt.blame) == (expected_outcome, expected_blame)
    assert "done" not in core.count_tasks()


def test_journal_read_stores_offset_with_job():
    core = ScriptedCore()
    job, _ = core.start_attempt()
    core.state.changes.jobs.clear()
    core.send_events(events.JournalRead(1, 512))
    assert (job.journal_offset, core.state.changes.jobs) == (512, {1: job})


def start_collection():
    core = ScriptedCore(group={"outputs": ("out.txt",)})
    _, attempt = core.start_attempt()
    batch = core.send_events(events.AttemptEnded(1, core.now, 0))
    assert get_only_command(batch, commands.CollectOutputs).attempt.id == 1
    assert (attempt.phase, core.count_tasks(), core.site.used_slots) == (AttemptPhase.COLLECTING, {"running": 1}, 0)
    return core, attempt


def test_task_is_done_only_after_its_outputs_are_collected():
    core, _ = start_collection()
    assert commands.CleanUpAttempt("a", 1) in core.send_events(events.CollectionCompleted(1))
    assert core.count_tasks() == {"done": 1}


@pytest.mark.parametrize(("error_kind", "expected"), [("output", ("output", "task")), ("site", ("setup", "site"))])
def test_failed_collection_fails_attempt_and_keeps_its_files(error_kind, expected):
    core, attempt = start_collection()
    batch = core.send_events(events.CollectionCompleted(1, error_kind, "out.txt is missing"))
    assert (attempt.outcome, attempt.blame) == expected
    assert not filter_commands(batch, commands.CleanUpAttempt)


def test_blocked_collection_alerts_once_and_completes_later():
    core, _ = start_collection()
    core.send_events(*[events.CollectionBlocked(1, "out.txt: permission denied")] * 2)
    assert core.get_log("alert") == ["t.1: out.txt: permission denied"]
    core.send_events(events.CollectionCompleted(1))
    assert (core.count_tasks(), core.site.blocked_collections) == ({"done": 1}, {})


def test_attempt_that_advanced_its_checkpoint_is_not_counted():
    core = ScriptedCore(group={"checkpoint": ("state",)})
    _, attempt = core.start_attempt()
    batch = core.send_events(events.AttemptEnded(1, core.now, 143, "walltime"))
    assert not get_only_command(batch, commands.CollectCheckpoint).has_crashed
    core.send_events(events.CollectionCompleted(1, has_checkpoint_advanced=True))
    assert (attempt.is_counted, core.count_tasks()) == (False, {"queued": 1})


def test_revoked_attempt_is_deleted_and_its_task_waits():
    core = ScriptedCore()
    _, attempt = core.submit_job()
    core.apply_action(Pause(True))
    assert commands.RevokeAssignment("a", 1, 1, False) in core.send_events()
    core.send_events(events.RevocationCompleted(1, True, False))
    assert (attempt.phase, core.count_tasks()) == (AttemptPhase.REVOKED, {"waiting": 1})
    assert (core.state.changes.attempts, core.state.changes.revoked_attempt_ids) == ({}, [1])


def test_claimed_attempt_is_killed_when_its_start_arrives():
    core = ScriptedCore()
    core.submit_job()
    core.apply_action(Kill(("t.1",)))
    core.send_events(events.RevocationCompleted(1, False, False))
    assert core.count_tasks() == {"queued": 1}
    batch = core.send_events(events.WorkerStarted(1, core.now, "n1"), events.AttemptStarted(1, core.now))
    assert commands.ControlWorker("a", 1, "kill", 1) in batch


def test_missing_input_fails_task_without_retry():
    core = ScriptedCore()
    core.submit_job()
    core.send_events(events.AssignmentFailed(1, "input", "data.csv is missing"))
    assert core.count_tasks() == {"failed": 1}


def test_undelivered_assignment_ends_only_after_its_revocation():
    core = ScriptedCore()
    _, attempt = core.submit_job()
    assert filter_commands(core.send_events(events.AssignmentFailed(1, "site", "disk full")), commands.RevokeAssignment)
    assert attempt.phase is AttemptPhase.ASSIGNED
    core.send_events(events.RevocationCompleted(1, True, False))
    assert (attempt.outcome, attempt.reason) == ("setup", "disk full")


def test_paused_worker_is_resumed_when_it_has_work():
    core = ScriptedCore()
    core.submit_job()
    batch = core.send_events(events.WorkerStarted(1, core.now, "n1"), events.WorkerReported(1, core.now, "paused"))
    assert get_only_command(batch, commands.ControlWorker).message_type == "resume"


def test_worker_error_is_attributed_to_site():
    core = ScriptedCore()
    _, attempt = core.submit_job()
    records = [
        events.WorkerReported(1, core.now, "error", "setup failed"),
        events.WorkerReported(1, core.now, "exited"),
    ]
    core.send_events(events.WorkerStarted(1, core.now, "n1"), *records)
    core.send_events(events.RevocationCompleted(1, True, False))
    assert (attempt.blame, render_message(attempt.reason)) == ("site", "setup failed (on n1)")


def test_full_queue_delays_next_submission_at_no_cost():
    core = ScriptedCore()
    core.connect_site()
    core.send_events(events.SubmissionFailed((1,), SubmitError("full", "limit reached")))
    assert not filter_commands(core.send_events(events.RevocationCompleted(1, True, True)), commands.SubmitJobs)
    assert filter_commands(core.send_events(after_seconds=2), commands.SubmitJobs)
    assert core.site.domain.failed_count == 0


def test_indeterminate_submission_is_found_by_name():
    core = ScriptedCore()
    submission = get_only_command(core.connect_site(), commands.SubmitJobs)
    core.send_events(events.SubmissionFailed((1,), SubmitError("indeterminate", "timed out")))
    report = JobReport(scheduler_id="77", name=submission.name, state="queued")
    batch = core.send_events(events.StatusQueryCompleted("a", core.now, [report]), after_seconds=1)
    assert (core.state.jobs[1].scheduler_id, core.state.jobs[1].phase) == ("77", JobPhase.QUEUED)
    assert not filter_commands(batch, commands.SubmitJobs)


def test_failed_status_queries_end_no_job():
    core = ScriptedCore()
    job, attempt = core.start_attempt()
    for _ in range(5):
        core.send_events(events.StatusQueryFailed("a", "timed out"), after_seconds=600)
    assert (job.phase, attempt.phase) == (JobPhase.RUNNING, AttemptPhase.RUNNING)
    assert sum("timed out" in line for line in core.get_log()) == 1


def test_job_is_lost_only_after_two_empty_replies_and_file_grace():
    core = ScriptedCore()
    _, attempt = core.start_attempt()
    core.send_events(events.StatusQueryCompleted("a", core.now, []))
    core.send_events(after_seconds=2 * core.site.file_grace)
    assert attempt.phase is AttemptPhase.RUNNING
    core.send_events(events.StatusQueryCompleted("a", core.now, []))
    assert attempt.outcome == "lost"


def test_reply_to_query_from_before_submission_is_ignored():
    core = ScriptedCore()
    job, _ = core.submit_job()
    core.send_events(events.StatusQueryCompleted("a", core.now - 1, []))
    assert job.missing_since is None


def test_held_job_alerts_once_and_returns_to_queue():
    core = ScriptedCore()
    job, _ = core.submit_job()
    for _ in range(2):
        core.report_job(job, state="held", reason="by user")
    assert (job.phase, core.get_log("alert")) == (JobPhase.HELD, ["job 101 on a is held: by user"])
    core.report_job(job, state="queued")
    assert job.phase is JobPhase.QUEUED


def test_untracked_job_is_cancelled_only_if_it_has_the_run_prefix():
    core = ScriptedCore()
    job, _ = core.submit_job()
    names = {"101": job.name, "102": "sp-ff", "103": "other"}
    reports = [JobReport(scheduler_id=scheduler_id, name=name, state="queued") for scheduler_id, name in names.items()]
    batch = core.send_events(events.StatusQueryCompleted("a", core.now, reports))
    assert get_only_command(batch, commands.CancelJobs).scheduler_ids == ("102",)


@pytest.mark.parametrize("interruption", ["disconnect", "suspend"])
def test_time_without_polling_does_not_count_towards_file_grace(interruption):
    core = ScriptedCore()
    job, attempt = core.start_attempt()
    core.report_job(job, state="ended")
    if interruption == "disconnect":
        core.send_events(events.SiteDisconnected("a", "connection reset"))
        core.send_events(after_seconds=3 * core.site.file_grace)
        core.connect_site()
    else:
        core.send_events(events.ResumedFromSuspend(), after_seconds=3 * core.site.file_grace)
    assert attempt.phase is AttemptPhase.RUNNING
    core.send_events(after_seconds=core.site.file_grace)
    assert attempt.outcome == "lost"


def test_lost_login_and_failed_transfer_raise_alerts():
    core = ScriptedCore()
    core.connect_site()
    core.send_events(events.TransferFailed("a", "tar failed"), *[events.SiteDisconnected("a", "expired", True)] * 2)
    assert core.get_log("alert") == ["a: file transfer failed: tar failed", "a needs login: expired"]


def test_dispatch_is_blocked_until_every_disk_error_is_cleared():
    core = ScriptedCore()
    core.send_events(events.LocalDiskChanged("disk full"), events.LocalDiskChanged("disk full", "outputs"))
    assert not filter_commands(core.connect_site(), commands.AssignAttempt)
    assert not core.send_events(events.LocalDiskChanged(""))
    assert filter_commands(core.send_events(events.LocalDiskChanged("", "outputs")), commands.AssignAttempt)


def test_illegal_transitions_raise():
    core = ScriptedCore()
    job, attempt = core.start_attempt()
    core.apply_action(Cancel())
    with pytest.raises(IllegalTransitionError, match="from RUNNING to REVOKED"):
        transition_attempt(core.state, attempt, AttemptPhase.REVOKED)
    with pytest.raises(IllegalTransitionError, match="from TERMINATING to QUEUED"):
        transition_job(core.state, job, JobPhase.QUEUED)


@pytest.mark.parametrize(("change", "expected_counts"), [("", {"done": 1}), ("its input changed", {"waiting": 1})])
def test_only_the_latest_verification_decides_whether_a_result_is_kept(change, expected_counts):
    core = ScriptedCore()
    table = core.state.groups["t"].table
    table.unverified_indexes.add(0)
    for _ in range(2):
        table.enqueue_task(0)
    outdated_request, request = core.state.table_index.verification_requests
    core.send_events(events.TasksVerified("t", [(outdated_request.id, 0, "")]))
    assert table.verification_ids == {0: request.id}
    core.send_events(events.TasksVerified("t", [(request.id, 0, change)]))
    assert (core.count_tasks(), table.ready_count) == (expected_counts, int(bool(change)))


def test_usage_sample_marks_an_attempt_idle_until_the_next_activity():
    core = ScriptedCore()
    _, attempt = core.start_attempt()
    core.send_events(events.UsageSampled(attempt.id, core.now + 100, 2.5, 4096, idle_seconds=40), after_seconds=100)
    assert (attempt.cpu_seconds, attempt.max_rss_bytes, attempt.idle_since) == (2.5, 4096, core.now - 40)
    core.send_events(events.UsageSampled(attempt.id, core.now, 3, 4096))
    assert attempt.idle_since is None


def test_idle_worker_leaves_a_node_that_is_due_for_a_probe_to_an_overdue_job():
    core = ScriptedCore(2)
    job, _ = core.start_attempt()
    core.send_events(events.AttemptEnded(1, core.now, 0))
    node, _ = map(core.site.get_node, ("n1", "n2"))
    freeze_domain(core.state, node, "failing", "exit 1")
    core.apply_action(SetSlots("a", 1))
    core.send_events(after_seconds=5)
    assert (node.state, job.is_draining) == ("probing", False)
    core.send_events(after_seconds=60)
    assert job.is_draining


def test_prompt_ping_reply_after_connecting_does_not_exclude_a_suspension():
    core = ScriptedCore()
    job, _ = core.start_attempt()
    core.send_events(events.SiteDisconnected("a", "connection lost"), after_seconds=10)
    core.connect_site()
    results = []
    for _ in range(4):
        results.append(check_job_was_active(core.state, job, min_seconds=1))
        core.send_events(events.WorkerReported(1, core.now, "alive"), after_seconds=1)
    assert results == [False, False, False, True]
