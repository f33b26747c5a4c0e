"""Decides when a run ends, and when its jobs are verified to have ended."""

from math import inf

from sitepilot_engine.core import thresholds
from sitepilot_engine.core.jobs.termination import drain_job, expect_job_exit, terminate_job
from sitepilot_engine.core.state.records import Attempt, AttemptPhase
from sitepilot_engine.core.state.run import CoreState, ShutdownReason
from sitepilot_engine.core.state.site import SiteModel
from sitepilot_engine.core.tasks.attempt_control import stop_attempt
from sitepilot_engine.model.states import JobPhase

# By connection state. A login has its own timeouts, and may be waiting for the user.
_SHUTDOWN_TIMEOUT_SECONDS = {
    "connecting": inf,
    "up": 4 * thresholds.TERMINATION_STEP_SECONDS,
    "down": thresholds.TERMINATION_STEP_SECONDS,
}


def cancel_run(state: CoreState, *, force: bool) -> None:
    """Stop every live attempt and terminate every job."""
    for attempt in list(state.attempts.values()):
        if not attempt.stop_reason and attempt.phase is not AttemptPhase.COLLECTING:
            stop_attempt(state, attempt, "cancel")
    begin_shutdown(state, "cancelled" if state.has_unfinished_tasks or state.is_open else "finished")
    if force:
        state.forced_attempts = list(state.attempts.values())
    for job in state.jobs.values():
        terminate_job(state, job, force=force)


def update_shutdown_reason(state: CoreState) -> None:
    """Begin the shutdown when no task can run any more, and abort it if a finished run has work again."""
    has_unfinished_tasks = state.has_unfinished_tasks
    if state.shutdown_reason == "finished" and has_unfinished_tasks:
        state.shutdown_reason = ""
    elif state.shutdown_reason:
        return
    elif not (has_unfinished_tasks or state.is_open):
        begin_shutdown(state, "finished")
    elif state.blocking_tasks and not state.attempts:
        begin_shutdown(state, "stopped_on_failure")


def begin_shutdown(state: CoreState, reason: ShutdownReason) -> None:
    state.shutdown_reason, state.shutdown_progress_at = reason, state.now
    for site in state.sites.values():
        site.polling.fast_query_count = 0
    for job in state.jobs.values():
        if not job.attempts:
            drain_job(state, job)
            expect_job_exit(state, job)


def is_shutdown_complete(state: CoreState) -> bool:
    """Return whether the engine has nothing more to wait for."""
    if not state.is_offline and not state.shutdown_reason:
        return False
    waited_seconds = state.now - state.shutdown_progress_at
    awaited_sites = {name for name, site in state.sites.items() if waited_seconds <= _get_shutdown_timeout(site)}
    jobs = (job for job in state.jobs.values() if job.site in awaited_sites and job.phase is not JobPhase.STUCK)
    attempts = (attempt for attempt in state.attempts.values() if attempt.site in awaited_sites)
    return not (
        any(job.is_draining if state.shutdown_reason else job.is_urgent and job.termination_step for job in jobs)
        or any(_is_awaited(state, attempt) for attempt in attempts)
    )


def _get_shutdown_timeout(site: SiteModel) -> float:
    extra_seconds = 2 * site.config.min_status_interval + site.extra_kill_grace if site.connection.is_up else 0
    return _SHUTDOWN_TIMEOUT_SECONDS.get(site.connection.state, -inf) + extra_seconds


def _is_awaited(state: CoreState, attempt: Attempt) -> bool:
    if attempt.phase is AttemptPhase.COLLECTING:
        is_blocked = state.disk_errors or attempt.id in state.sites[attempt.site].blocked_collections
        return bool(state.shutdown_reason or attempt.stop_reason) and not is_blocked
    return attempt.id in state.stopping_attempts
