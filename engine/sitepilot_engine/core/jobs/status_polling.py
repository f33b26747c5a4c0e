"""Decides when to query a scheduler. A failed query changes no job."""

from sitepilot_engine.core import thresholds
from sitepilot_engine.core.commands import QueryJobStatus
from sitepilot_engine.core.state.job import Job
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.site import SiteModel
from sitepilot_engine.model.reasons import make_reason
from sitepilot_engine.model.states import JobPhase


def query_status_if_due(state: CoreState, site: SiteModel) -> None:
    polling = site.polling
    if polling.is_in_progress or not site.jobs:
        return
    is_fast = any(_needs_fast_polling(state, job) for job in site.watched_jobs.values())
    if state.now - polling.completed_at >= _get_poll_interval(state, site, is_fast=is_fast):
        polling.is_in_progress = True
        polling.fast_query_count = polling.fast_query_count + 1 if is_fast else 0
        jobs = (job for job in site.jobs.values() if job.attempts or job.revocable_successes)
        scheduler_ids = tuple(job.scheduler_id for job in jobs if job.scheduler_id and not job.termination_cause)
        state.commands.append(QueryJobStatus(site.name, scheduler_ids))


def complete_status_query(state: CoreState, site: SiteModel, error_message: str = "") -> None:
    """Record the end of the site's status query, which failed if `error_message` is set."""
    polling = site.polling
    if error_message and not polling.error_message:
        state.log(make_reason("status_query_failed", site=site.name, error=error_message), site=site.name)
    polling.is_in_progress, polling.completed_at, polling.error_message = False, state.now, error_message
    polling.query_count += not error_message


def _get_poll_interval(state: CoreState, site: SiteModel, *, is_fast: bool) -> float:
    # The first intervals are short, since an unschedulable job shows itself right after its submission.
    bounds = [site.config.status_interval, 2.0 ** min(site.polling.query_count + 1, 20) if site.is_batch else 5]
    if is_fast:
        bounds.append(thresholds.FAST_POLL_INTERVAL_SECONDS)
        if state.shutdown_reason or not site.is_batch or any(job.is_urgent for job in site.watched_jobs.values()):
            bounds.append((1.0 if site.is_batch else 0.02) * 1.5 ** min(site.polling.fast_query_count, 20))
    if site.config.is_allocation:  # the query is local, and a node is reused only after it
        bounds.append(1)
    return max(min(bounds), site.config.min_status_interval)


def _needs_fast_polling(state: CoreState, job: Job) -> bool:
    if job.phase in (JobPhase.STUCK, JobPhase.HELD):
        return False
    if job.missing_since is not None:
        return job.missing_count < thresholds.MISSING_CONFIRMATIONS
    if job.indeterminate_since is not None or (job.signalled_at and job.attempts):
        return True
    is_awaited = job.phase is JobPhase.TERMINATING and bool(job.is_urgent or state.shutdown_reason)
    return is_awaited and (job.worker_state == "exited" or job.is_cancel_sent or state.now >= job.step_deadline)
