"""Terminates a job in steps: notify its worker, cancel, signal and, if forced, purge. A status query verifies each."""

from sitepilot_engine.core import thresholds
from sitepilot_engine.core.commands import ControlWorker
from sitepilot_engine.core.events import CancelCompleted
from sitepilot_engine.core.jobs.attempt_results import end_attempt
from sitepilot_engine.core.state.job import Job, TerminationStep
from sitepilot_engine.core.state.records import AttemptPhase
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.transitions import transition_job, watch_job
from sitepilot_engine.core.tasks.attempt_control import revoke_job_assignments
from sitepilot_engine.model.batch_jobs import CancelMethod, JobReport
from sitepilot_engine.model.reasons import Reason, make_reason
from sitepilot_engine.model.states import JobPhase

_METHOD_NAMES = {
    "cancel": make_reason("cancel_request"),
    "signal": make_reason("sigkill_request"),
    "force": make_reason("forced_deletion"),
}


def drain_job(state: CoreState, job: Job) -> None:
    """Have `job` start no more attempts, and exit when its running ones have ended."""
    if not job.is_draining:
        job.is_draining = True
        state.commands.append(ControlWorker(job.site, job.id, "drain"))
        watch_job(state, job)
        state.save_job(job)
    revoke_job_assignments(state, job)


def terminate_job(state: CoreState, job: Job, *, force: bool = False) -> None:
    """Start the termination of `job` and its running attempts. `force` skips to the scheduler's purge."""
    drain_job(state, job)
    job.is_urgent = True
    if any(attempt.phase is AttemptPhase.RUNNING or attempt.is_claimed for attempt in job.attempts.values()):
        state.commands.append(ControlWorker(job.site, job.id, "stop"))
    if job.phase is not JobPhase.TERMINATING:
        site = state.sites[job.site]
        stop_seconds = thresholds.WORKER_STOP_SECONDS + site.extra_kill_grace + site.get_control_latency(job, state.now)
        _enter_step(state, job, "notified", stop_seconds if job.worker_state and site.config.shared_files else 0)
    if force:
        job.is_forced = True
        _enter_step(state, job, "signal", 0)


def expect_job_exit(state: CoreState, job: Job) -> None:
    """Start the exit timeout of the drained, empty `job`. One whose worker has not started is cancelled at once."""
    if not job.termination_step:
        _enter_step(state, job, "notified", thresholds.TERMINATION_STEP_SECONDS if job.worker_state else 0)


def escalate_termination(state: CoreState, job: Job, report: JobReport) -> CancelMethod | None:
    """Advance `job`, which `report` still lists, and return the command to send. None before `job.step_deadline`."""
    if not job.termination_step or job.is_cancel_pending or state.now < job.step_deadline:
        return None
    if not job.attempts and any(each.attempts or not each.termination_step for each in state.iter_sibling_jobs(job)):
        return None  # a cancel command would also end the workers of the other nodes
    if job.phase is JobPhase.STUCK:
        job.step_deadline = state.now + thresholds.STUCK_CANCEL_INTERVAL_SECONDS
        return "cancel"
    match job.termination_step:
        case "notified":
            _enter_step(state, job, "cancel", thresholds.TERMINATION_STEP_SECONDS)
            return "cancel"
        case "cancel":
            _enter_step(state, job, "signal", thresholds.TERMINATION_STEP_SECONDS)
            # A job that is not running has no process to signal, so the first cancel command was lost.
            return "signal" if report.state in ("running", "other") else "cancel"
        case "signal" if job.is_forced:
            _enter_step(state, job, "force", thresholds.TERMINATION_STEP_SECONDS)
            return "force"
        case _:
            _mark_job_stuck(state, job, report)
            return None


def handle_cancel_completed(state: CoreState, event: CancelCompleted) -> None:
    """Start each job's step timeout at the acknowledgement, however long the commands before it took."""
    jobs = [job for job_id in event.job_ids if (job := state.jobs.get(job_id))]
    if event.error and not all(any(job.cancel_errors.values()) for job in jobs):
        if len(jobs) == 1:
            target = make_reason("job", job=jobs[0].scheduler_id)
        else:
            target = make_reason("job_count", count=len(jobs))
        reason = make_reason("cancel_failed", method=_METHOD_NAMES[event.method], target=target, error=event.error)
        state.log(reason, site=event.site)
    for job in jobs:
        job.is_cancel_pending, job.cancel_errors[event.method] = False, event.error
        if job.phase is not JobPhase.STUCK:
            state.shutdown_progress_at = state.now
        if not event.error and not (job.is_forced and job.termination_step == "signal"):
            job.step_deadline = max(job.step_deadline, state.now + thresholds.TERMINATION_STEP_SECONDS)


def escalate_attempt_stops(state: CoreState) -> None:
    """Terminate each job whose worker has not stopped an attempt in time, or cannot receive messages."""
    for attempt in list(state.stopping_attempts.values()):
        job, site = state.jobs.get(attempt.job_id), state.sites[attempt.site]
        latency = site.get_control_latency(job, attempt.stop_requested_at) if job else 0
        waited_seconds = site.connection.last_polled_at - attempt.stop_requested_at
        has_timed_out = waited_seconds > thresholds.TERMINATION_STEP_SECONDS + site.extra_kill_grace + latency
        if job and not job.termination_step and (has_timed_out or not site.config.shared_files):
            terminate_job(state, job)


def abandon_killed_attempts(state: CoreState, job: Job) -> None:
    """End the attempts of the stuck `job` that will not run again, or all of them if it was forced."""
    for attempt in list(job.attempts.values()):
        if attempt.stop_reason == "kill" or job.is_forced:
            end_attempt(state, attempt, "killed", make_reason("abandoned_in_stuck_job"))
        elif attempt.phase is AttemptPhase.RUNNING:
            attempt.reason = make_reason("running_in_stuck_job", job=job.scheduler_id)
            state.stopping_attempts.pop(attempt.id, None)
            state.save_attempt(attempt)


def _enter_step(state: CoreState, job: Job, step: TerminationStep, timeout_seconds: float) -> None:
    job.termination_step, job.step_started_at, job.step_deadline = step, state.now, state.now + timeout_seconds
    transition_job(state, job, JobPhase.TERMINATING)


def _mark_job_stuck(state: CoreState, job: Job, report: JobReport) -> None:
    site = state.sites[job.site]
    job.is_urgent, job.step_deadline = False, state.now + thresholds.STUCK_CANCEL_INTERVAL_SECONDS
    job.reason = make_reason(
        "job_stuck",
        job=job.scheduler_id,
        name=job.name,
        host=site.config.host or make_reason("this_machine"),
        raw_state=report.raw_state,
        node=report.node or job.node,
        scheduler_reason=report.reason,
        steps=tuple(_describe_step(method, error) for method, error in job.cancel_errors.items()),
    )
    transition_job(state, job, JobPhase.STUCK)
    advice = "" if job.is_forced else make_reason("force_kill", job=f"{site.name}/{job.scheduler_id}")
    state.log(make_reason("job_stuck_alert", reason=job.reason, advice=advice), site=site.name, kind="alert")
    abandon_killed_attempts(state, job)


def _describe_step(method: CancelMethod, error: str) -> Reason:
    if error:
        return make_reason("step_not_acknowledged", method=_METHOD_NAMES[method], error=error)
    return make_reason("step_acknowledged", method=_METHOD_NAMES[method])
