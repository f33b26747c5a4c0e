"""Decides when a job that is missing or draining has ended, and what that means for its attempts."""

from math import inf

from sitepilot_engine.core import thresholds
from sitepilot_engine.core.commands import ControlWorker
from sitepilot_engine.core.health.restart_loops import record_eviction
from sitepilot_engine.core.jobs.attempt_results import end_attempt
from sitepilot_engine.core.jobs.memory_kills import apply_memory_kill
from sitepilot_engine.core.jobs.result_classification import (
    classify_interrupted,
    classify_stop,
    classify_unstarted,
    get_job_age,
    has_reached_walltime,
)
from sitepilot_engine.core.jobs.termination import drain_job, expect_job_exit
from sitepilot_engine.core.state.job import Job
from sitepilot_engine.core.state.records import Attempt, AttemptPhase
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.transitions import transition_job, update_job, watch_job
from sitepilot_engine.core.tasks.attempt_control import revoke_job_assignments, start_attempt
from sitepilot_engine.model.batch_jobs import WORKER_PROTOCOL, JobReport
from sitepilot_engine.model.reasons import Message, make_reason
from sitepilot_engine.model.states import JobPhase


def mark_job_missing(state: CoreState, job: Job, report: JobReport | None) -> None:
    """Record that `report` shows `job` as not running or, if it is None, that the scheduler did not list the job."""
    site = state.sites[job.site]
    if job.missing_since is None:
        job.missing_since = state.now
        state.save_job(job)  # its journal is then polled at the full rate
        if job.worker_state == "up":
            state.commands.append(ControlWorker(site.name, job.id, "ping"))
    # A batch scheduler can omit a job from one reply by mistake.
    job.missing_count += 1 if report is None and site.is_batch else thresholds.MISSING_CONFIRMATIONS
    job.is_failed_held = report is not None and report.state == "failed_held"
    job.never_ran = not (job.worker_state or job.reported_start_count) and bool(report or job.never_ran)
    if report:
        job.termination_cause, job.node = report.termination_cause, job.node or report.node
        if job.phase is not JobPhase.STUCK:
            job.reason = report.reason
        if job.is_requeued or report.termination_cause == "preempted":
            site.evictions.scheduler_reason = report.reason or site.evictions.scheduler_reason
    watch_job(state, job)
    check_job_exit(state, job)


def mark_job_found(state: CoreState, job: Job) -> None:
    """Record that the scheduler lists `job` again, or that its worker has replied."""
    if job.missing_since is not None:
        job.missing_since, job.missing_count, job.is_requeued = None, 0, False
        set_running_attempts_reason(state, job, "")
        update_job(state, job)


def restart_grace_period(state: CoreState, job: Job) -> None:
    """A worker that cannot have received its ping is not unresponsive. A terminating job does not wait for the ping."""
    if job.missing_since is not None and job.worker_state == "up" and not job.termination_step:
        job.missing_since = state.now


def mark_submission_failed(state: CoreState, job: Job, error_message: str) -> None:
    """Finish `job`, which the scheduler did not create, and release its attempts."""
    job.missing_since, job.missing_count = -inf, thresholds.MISSING_CONFIRMATIONS  # no grace period applies
    job.reason, job.is_draining, job.never_ran = error_message, True, True
    watch_job(state, job)
    check_job_exit(state, job)


def check_job_exit(state: CoreState, job: Job) -> None:
    """Advance the watched `job` towards FINISHED, as far as the evidence allows."""
    if job.worker_state == "exited" and job.is_draining:
        end_interrupted_attempts(state, job, state.now)
        revoke_job_assignments(state, job, is_job_finished=True)
    if job.missing_since is not None:
        _check_missing_job(state, job, job.missing_since)
    elif job.is_draining and not job.attempts and not job.successor:
        expect_job_exit(state, job)
    elif not (job.is_draining or job.signalled_at or job.indeterminate_since):
        del state.sites[job.site].watched_jobs[job.id]


def end_interrupted_attempts(state: CoreState, job: Job, ended_at: float) -> None:
    """End the attempts that the dead worker of `job` claimed, and recorded no end for."""
    for attempt in list(job.attempts.values()):
        if attempt.phase is AttemptPhase.ASSIGNED and attempt.is_claim_orphaned:
            start_attempt(state, attempt, attempt.assigned_at)
        if attempt.phase is AttemptPhase.RUNNING:
            attempt.ended_at = max(ended_at, attempt.start_time)
            _end_interrupted_attempt(state, job, attempt)


def activate_successor(state: CoreState, job: Job) -> None:
    """If `job` was waiting for a predecessor, let it use slots from now on."""
    if job.predecessor_id is not None:
        state.jobs[job.predecessor_id].successor, job.predecessor_id = None, None
        job.submitted_at = state.now
        update_job(state, job)


def set_running_attempts_reason(state: CoreState, job: Job, reason: Message) -> None:
    """Set what `why` reports for the running attempts of `job`."""
    for attempt in job.attempts.values():
        if attempt.phase is AttemptPhase.RUNNING and attempt.reason != reason and (reason or not attempt.stop_reason):
            attempt.reason = reason
            state.save_attempt(attempt)


def _check_missing_job(state: CoreState, job: Job, missing_since: float) -> None:
    """A missing job has ended once its worker has exited, or has written nothing for the grace period."""
    site = state.sites[job.site]
    is_exit_expected = job.worker_state == "exited" or (job.is_cancel_sent and not job.attempts)
    if job.missing_count < thresholds.MISSING_CONFIRMATIONS and not is_exit_expected:
        return
    grace_seconds = _get_grace_period(state, job)
    if job.worker_state == "up" and not job.termination_step:  # it has been pinged
        grace_seconds = max(grace_seconds, site.get_control_latency(job, missing_since))
    is_worker_dead = job.worker_state == "exited" or site.connection.last_polled_at - missing_since >= grace_seconds
    if job.is_requeued:
        if is_worker_dead:
            _return_to_queue(state, job)
        return
    if is_worker_dead and not job.scheduler_id and not job.worker_state:
        # The scheduler may still commit the submission. With no claims, that job is on hold, except in protocol 1.
        is_repeatable = not any(attempt.task.group.policy.is_at_most_once for attempt in job.attempts.values())
        job.never_ran |= is_repeatable or job.protocol_version == WORKER_PROTOCOL
    if job.attempts and (is_worker_dead or job.termination_cause or not site.is_batch):
        _release_unstarted_attempts(state, job, is_worker_dead=is_worker_dead)
    if is_worker_dead:
        end_interrupted_attempts(state, job, job.signalled_at or max(missing_since, job.submitted_at))
    else:
        set_running_attempts_reason(state, job, make_reason("waiting_for_status_file", seconds=grace_seconds))
    if not job.attempts and (is_worker_dead or job.indeterminate_since is None) and not job.is_failed_held:
        _finish_job(state, job)


def _get_grace_period(state: CoreState, job: Job) -> float:
    if job.is_forced:
        return 0
    site = state.sites[job.site]
    is_shortened = site.config.shared_files if job.indeterminate_since is not None else bool(job.termination_step)
    return min(site.file_grace, thresholds.INDETERMINATE_SUBMIT_SECONDS) if is_shortened else site.file_grace


def _end_interrupted_attempt(state: CoreState, job: Job, attempt: Attempt) -> None:
    site = state.sites[job.site]
    if job.worker_state == "up":  # a worker that is only unreachable must not run it beside its replacement
        state.commands.append(ControlWorker(job.site, job.id, "kill", attempt.id))
    if attempt.stop_reason:
        outcome, reason = classify_stop(attempt)
        is_acknowledged = job.is_cancel_pending or "" in job.cancel_errors.values()
        end_attempt(state, attempt, outcome, reason if is_acknowledged else make_reason("stop_not_acknowledged"))
        return
    outcome, reason = classify_interrupted(site, job, attempt)
    if outcome == "evicted":
        record_eviction(state, job, attempt)
    elif job.walltime_limit is None and has_reached_walltime(job, attempt):
        site.observed_walltime_limit = get_job_age(job, attempt)
    end_attempt(state, attempt, outcome, reason)


def _return_to_queue(state: CoreState, job: Job) -> None:
    end_interrupted_attempts(state, job, job.signalled_at or job.missing_since or state.now)
    job.worker_state, job.started_at, job.signalled_at = "", None, None
    job.started_attempt_count, job.submitted_at = 0, state.now
    if not job.termination_step:
        transition_job(state, job, JobPhase.QUEUED)
    mark_job_found(state, job)


def _release_unstarted_attempts(state: CoreState, job: Job, *, is_worker_dead: bool) -> None:
    site = state.sites[job.site]
    if not job.worker_state and not job.unstarted_result and not job.is_draining:
        job.unstarted_result = classify_unstarted(site, job)
        if job.indeterminate_since is not None and job.array_index:
            site.submission.max_array_size = 1  # the site may be dropping arrays
    drain_job(state, job)
    revoke_job_assignments(state, job, is_job_finished=is_worker_dead)


def _finish_job(state: CoreState, job: Job) -> None:
    if job.successor:
        if job.started_at is None:
            drain_job(state, job.successor)  # it would start at once, beside the predecessor of `job`
        activate_successor(state, job.successor)
    activate_successor(state, job)
    if job.termination_step and state.shutdown_reason:
        state.shutdown_progress_at = state.now
    if job.phase is JobPhase.STUCK:
        state.log(make_reason("stuck_job_finished", job=job.scheduler_id, site=job.site), site=job.site)
    if not job.is_draining:
        state.commands.append(ControlWorker(job.site, job.id, "drain"))
    apply_memory_kill(state, job)
    transition_job(state, job, JobPhase.FINISHED)
