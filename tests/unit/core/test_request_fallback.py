import pytest

from sitepilot_engine.core import commands, events
from sitepilot_engine.model.batch_jobs import SubmitError
from sitepilot_engine.model.plan import ResourceRequirements
from tests.support.scripted_core import ScriptedCore, filter_commands, get_only_command

TASK_WALLTIME = 1200


def create_core():
    """Return a core whose first job has 8 slots and an extended walltime, and that job's submission."""
    group = {"requirements": {"a": ResourceRequirements(walltime=(TASK_WALLTIME,))}}
    core = ScriptedCore(8, site={"node_cores": 8, "max_walltime": 7200}, group=group)
    core.state.groups["t"].comparison_group.durations.add_duration(100)
    submission = get_only_command(core.connect_site(), commands.SubmitJobs)
    assert submission.slot_count == 8
    assert submission.request.walltime > TASK_WALLTIME
    return core, submission


def confirm_revocations(core, batch):
    revocations = filter_commands(batch, commands.RevokeAssignment)
    return batch + core.send_events(
        *(events.RevocationCompleted(each.attempt_id, True, each.is_job_finished) for each in revocations)
    )


def refuse_submission(core, submission, reason):
    batch = core.send_events(events.SubmissionFailed(submission.job_ids, SubmitError("refused", reason)))
    return filter_commands(confirm_revocations(core, batch), commands.SubmitJobs)[0]


def test_refused_extension_falls_back_to_task_walltime_without_failure():
    core, submission = create_core()
    submission = refuse_submission(core, submission, "QOSMaxWallDurationPerJobLimit")
    assert (submission.slot_count, submission.request.walltime) == (8, TASK_WALLTIME)
    assert core.site.domain.failed_count == 0
    assert "jobs on a are no longer extended beyond 20m: QOSMaxWallDurationPerJobLimit" in core.get_log()


def test_refused_size_halves_slots_and_keeps_extension():
    core, submission = create_core()
    submission = refuse_submission(core, submission, "QOSMaxCpuPerUserLimit")
    assert submission.slot_count == 4
    assert submission.request.walltime > TASK_WALLTIME


def test_refusal_of_task_request_is_failure_and_discards_limits():
    core, submission = create_core()
    for _ in range(4):
        submission = refuse_submission(core, submission, "rejected by a filter")
    assert (submission.slot_count, submission.request.walltime) == (1, TASK_WALLTIME)
    assert core.site.domain.failed_count == 0
    refuse_submission(core, submission, "rejected by a filter")
    assert core.site.domain.failed_count == 1
    assert not core.site.request_limits


def test_refusal_for_invalid_account_reduces_nothing():
    core, submission = create_core()
    core.send_events(events.SubmissionFailed(submission.job_ids, SubmitError("refused", "Invalid account")))
    assert not core.site.request_limits
    assert core.state.jobs[1].unstarted_result


@pytest.mark.parametrize(
    ("report", "is_temporary"),
    [({"state": "unschedulable"}, False), ({"state": "queued", "overlaps_downtime": True}, True)],
)
def test_blocked_extended_job_is_replaced(report, is_temporary):
    core, submission = create_core()
    core.send_events(events.JobsSubmitted(submission.job_ids, ("101",)), after_seconds=1)
    batch = confirm_revocations(core, core.report_job(core.state.jobs[1], **report))
    submission = get_only_command(batch, commands.SubmitJobs)
    assert submission.request.walltime == TASK_WALLTIME
    assert core.site.domain.failed_count == 0
    [limit] = core.site.request_limits.values()
    assert limit.is_active_at(core.now + 86400) != is_temporary

    # A directive that sets the walltime makes the replacement look extended too.
    core.send_events(events.JobsSubmitted(submission.job_ids, ("102",)))
    replacement = core.state.jobs[submission.job_ids[0]]
    core.report_job(replacement, state="queued", overlaps_downtime=True, walltime=7200)
    assert not replacement.is_draining


def test_full_queue_without_own_jobs_raises_alert():
    core, submission = create_core()
    core.send_events(events.SubmissionFailed(submission.job_ids, SubmitError("full", "MaxSubmitJobs")))
    assert core.get_log("alert") == [
        "a accepts no more jobs, although none of this run's is queued there: MaxSubmitJobs"
    ]


def test_disk_hold_is_not_attributed_to_node():
    core = ScriptedCore(site={"file_grace": 1})
    job, attempt = core.start_attempt()
    core.report_job(job, state="failed_held", termination_cause="disk", reason="raise request_disk")
    core.send_events(after_seconds=2)
    assert (attempt.blame, attempt.reason) == ("task", "raise request_disk")
