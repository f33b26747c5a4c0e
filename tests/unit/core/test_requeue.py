"""A scheduler's requeue does not prove that the job's worker is dead."""

import pytest

from sitepilot_engine.core import events
from sitepilot_engine.core.commands import ControlWorker
from tests.support.scripted_core import ScriptedCore

PING = ControlWorker("a", 1, "ping")


def requeue_running_job(retries=2):
    """Return the core, the job and the attempt, after the scheduler has listed the running job as queued."""
    core = ScriptedCore(retries=retries)
    job, attempt = core.start_attempt()
    assert PING in core.report_job(job, state="queued")
    return core, job, attempt


def test_attempt_is_replaced_when_ping_is_unanswered_for_file_grace():
    core, job, attempt = requeue_running_job()
    core.send_events(after_seconds=core.site.file_grace / 2)
    assert not attempt.outcome
    batch = core.send_events(after_seconds=core.site.file_grace)
    assert attempt.outcome == "evicted"
    assert ControlWorker("a", job.id, "kill", attempt.id) in batch


def test_attempt_is_kept_while_its_worker_replies():
    core, job, attempt = requeue_running_job()
    for _ in range(3):
        core.send_events(events.WorkerReported(job.id, core.now, "alive"), after_seconds=core.site.file_grace)
        assert PING in core.report_job(job, state="queued")
    assert not attempt.outcome


def test_grace_period_restarts_while_ping_is_not_stored():
    core, job, attempt = requeue_running_job()
    core.send_events(events.ControlWriteFailed(job.id), after_seconds=2 * core.site.file_grace)
    assert not attempt.outcome
    core.send_events(after_seconds=2 * core.site.file_grace)
    assert attempt.outcome == "evicted"


@pytest.mark.parametrize(("retries", "replacement_count"), [(0, 0), (2, 1)])
def test_acknowledgement_ends_attempt_at_once(retries, replacement_count):
    core, job, attempt = requeue_running_job(retries)
    acknowledgement = [events.WorkerReported(job.id, core.now, record) for record in ("signalled", "exited")]
    core.send_events(*acknowledgement, events.WorkerStarted(job.id, core.now, "n2"), after_seconds=1)
    core.send_events(after_seconds=5)
    assert attempt.outcome == "evicted"
    assert len(core.state.attempts) == replacement_count
