"""Termination steps and indeterminate submissions, from scripted events."""

import pytest

from sitepilot_engine.core import commands, events
from sitepilot_engine.core.run.shutdown import is_shutdown_complete
from sitepilot_engine.model.actions import Cancel, Kill
from sitepilot_engine.model.batch_jobs import JobReport, SubmitError
from sitepilot_engine.model.reasons import render_message
from sitepilot_engine.model.states import JobPhase
from tests.support.scripted_core import ScriptedCore

INDETERMINATE_ERROR = SubmitError("indeterminate", "condor_submit timed out")


class ScriptedScheduler(ScriptedCore):
    """Answers submissions and status queries. Its jobs stay listed, and the test answers the cancel commands."""

    def __init__(self, task_count=1, shared_files=True, submit_error=None, **policy):
        super().__init__(task_count, site={"shared_files": shared_files}, **policy)
        self.submit_error = submit_error
        self.reports, self.cancel_commands, self.submission_times, self.released_ids = {}, [], [], []
        self._execute_commands(self.connect_site())
        self.advance_clock(2)

    def advance_clock(self, seconds):
        for _ in range(seconds):
            self._execute_commands(self.send_events(after_seconds=1))

    def complete_cancel(self, error=""):
        """Wait for the next cancel command, reply with `error`, and return the command."""
        while not self.cancel_commands:
            self.advance_clock(1)
            assert self.now < 1000
        command = self.cancel_commands.pop(0)
        self._execute_commands(self.send_events(events.CancelCompleted("a", command.job_ids, command.method, error)))
        return command

    def get_stuck_reason(self):
        self.advance_clock(30)
        [job] = self.state.jobs.values()
        assert job.phase is JobPhase.STUCK
        return render_message(job.reason)

    def _execute_commands(self, batch):
        if replies := list(filter(None, map(self._execute_command, batch))):
            self._execute_commands(self.send_events(*replies))

    def _execute_command(self, command):
        match command:
            case commands.SubmitJobs(job_ids=[job_id]):
                self.submission_times.append(self.now)
                if self.submit_error:
                    return events.SubmissionFailed((job_id,), self.submit_error)
                self.reports[job_id] = JobReport(
                    scheduler_id=str(job_id), name=command.name, state="running", raw_state="R"
                )
                return events.JobsSubmitted((job_id,), (str(job_id),))
            case commands.QueryJobStatus():
                return events.StatusQueryCompleted("a", self.now, list(self.reports.values()))
            case commands.RevokeAssignment():
                return events.RevocationCompleted(command.attempt_id, True, command.is_job_finished)
            case commands.ReleaseJobs():
                self.released_ids += command.scheduler_ids
            case commands.CancelJobs():
                self.cancel_commands.append(command)
        return None


def test_stuck_message_names_only_acknowledged_steps():
    core = ScriptedScheduler()
    core.apply_action(Cancel())
    core.complete_cancel("exit 1: permission denied")
    core.complete_cancel()
    reason = core.get_stuck_reason()
    assert "cancel request was not acknowledged (exit 1: permission denied)" in reason
    assert "SIGKILL request was acknowledged" in reason
    assert any("permission denied" in line for line in core.get_log("decision"))


def test_stuck_message_omits_steps_that_force_skipped():
    core = ScriptedScheduler()
    core.apply_action(Cancel(force=True))
    assert core.complete_cancel().method == "force"
    reason = core.get_stuck_reason()
    assert "forced deletion was acknowledged" in reason
    assert "request" not in reason


def test_step_timeout_starts_at_acknowledgement():
    core = ScriptedScheduler()
    core.apply_action(Cancel())
    core.advance_clock(50)
    assert core.complete_cancel().method == "cancel"
    core.advance_clock(12)
    assert not core.cancel_commands
    assert not is_shutdown_complete(core.state)


def test_jobs_of_failed_batch_are_retried_individually():
    core = ScriptedScheduler()
    core.apply_action(Cancel())
    assert core.complete_cancel("timed out").is_batched
    assert not core.complete_cancel().is_batched


def test_cancel_waits_while_jobs_keep_leaving_the_queue():
    core = ScriptedScheduler(20, shared_files=False)
    core.advance_clock(30)
    assert len(core.reports) == 20
    core.apply_action(Cancel())
    while core.reports:
        core.advance_clock(10)
        assert not is_shutdown_complete(core.state)
        core.reports.popitem()
    core.advance_clock(40)
    assert not core.state.jobs


@pytest.mark.parametrize("action", [Cancel(), Kill(("t.1",)), Kill(("a/1",))])
def test_response_and_event_log_say_that_site_is_unreachable(action):
    core = ScriptedScheduler()
    core.send_events(events.SiteDisconnected("a", "connection refused"))
    for text in (core.apply_action(action), core.get_log()[-1]):
        assert "a is unreachable, so the request has not been sent" in text
        assert "killed" not in text.lower()


@pytest.mark.parametrize(("error", "expected"), [("", "killed by the operator"), ("exit 1", "without acknowledging")])
def test_attempt_is_reported_killed_only_after_an_acknowledgement(error, expected):
    core = ScriptedScheduler(shared_files=False)
    core.advance_clock(10)
    [attempt] = core.state.attempts.values()
    core.apply_action(Kill(("t.1",)))
    core.complete_cancel(error)
    core.reports.clear()
    core.advance_clock(40)
    assert expected in render_message(attempt.reason)


def test_indeterminate_submission_without_claims_is_repeated_only_after_file_grace():
    core = ScriptedScheduler(shared_files=False, submit_error=INDETERMINATE_ERROR)
    core.advance_clock(100)
    assert core.submission_times[1] - core.submission_times[0] >= core.site.file_grace


def test_late_job_of_repeated_submission_is_cancelled_and_never_released():
    core = ScriptedScheduler(shared_files=False, submit_error=INDETERMINATE_ERROR, retries=0)
    [late_job], core.submit_error = core.state.jobs.values(), None
    core.advance_clock(100)
    core.reports[1] = JobReport(scheduler_id="1", name=late_job.name, state="queued", awaits_release=True)
    assert core.complete_cancel().scheduler_ids == ("1",)
    assert (core.released_ids, core.count_tasks()) == (["2"], {"running": 1})


def test_only_one_copy_of_a_job_is_released():
    core = ScriptedScheduler(shared_files=False, submit_error=INDETERMINATE_ERROR)
    [job], core.submit_error = core.state.jobs.values(), None
    for copy in (7, 8):
        core.reports[copy] = JobReport(scheduler_id=str(copy), name=job.name, state="queued", awaits_release=True)
    assert core.complete_cancel().scheduler_ids == ("8",)
    assert core.released_ids == ["7", "7"]  # repeated while the job is listed as held
    del core.reports[7]
    core.advance_clock(200)
    assert "8" not in core.released_ids


def test_failed_submission_without_claims_or_retries_is_repeated():
    core = ScriptedScheduler(shared_files=False, submit_error=SubmitError("down", "no schedd"), retries=0)
    core.advance_clock(20)
    assert len(core.submission_times) > 1
