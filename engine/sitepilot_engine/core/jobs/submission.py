"""Handles the scheduler's reply to a submission: job ids, back-off and the array size."""

from msgspec.structs import replace

from sitepilot_engine.core import thresholds
from sitepilot_engine.core.commands import ReleaseJobs
from sitepilot_engine.core.events import JobsSubmitted, SubmissionFailed
from sitepilot_engine.core.jobs.exit_detection import mark_submission_failed
from sitepilot_engine.core.jobs.request_fallback import reduce_rejected_request
from sitepilot_engine.core.state.job import Job
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.site import SiteModel
from sitepilot_engine.core.state.transitions import transition_job, update_job, watch_job
from sitepilot_engine.model.reasons import Reason, make_reason
from sitepilot_engine.model.states import JobPhase

_MIN_HALVED_ARRAY_SIZE = 100  # a smaller rejected array suggests that the site accepts no arrays


def handle_jobs_submitted(state: CoreState, event: JobsSubmitted) -> None:
    site, jobs = _complete_submission(state, event)
    submission = site.submission
    _reset_backoff(site)
    if len(jobs) >= submission.max_array_size and not submission.is_array_size_final:
        submission.max_array_size = min(2 * submission.max_array_size, site.capabilities.max_array_size)
    if submission.exclusion_retry_at is not None and state.now >= submission.exclusion_retry_at:
        site.capabilities, submission.exclusion_retry_at = replace(site.capabilities, can_exclude=True), None
    if event.warning and event.warning != submission.last_warning:
        submission.last_warning = event.warning
        state.log(make_reason("submission_warning", warning=event.warning), site=site.name)
    for job, scheduler_id in zip(jobs, event.scheduler_ids, strict=True):
        set_scheduler_id(state, job, scheduler_id)
    if not site.config.shared_files:
        release_jobs(state, site, jobs)


def release_jobs(state: CoreState, site: SiteModel, jobs: list[Job]) -> None:
    """With file transfer there are no claims, so jobs are submitted on hold, and only a stored id is ever released."""
    if scheduler_ids := tuple(job.scheduler_id for job in jobs if not job.termination_step):
        state.commands.append(ReleaseJobs(site.name, scheduler_ids))


def handle_submission_failed(state: CoreState, event: SubmissionFailed) -> None:
    site, jobs = _complete_submission(state, event)
    submission, kind, error = site.submission, event.error.kind, event.error.reason
    submission.is_scheduler_down = kind == "down"
    if kind == "indeterminate":
        _back_off(state, site, make_reason("submission_indeterminate", error=error))
        for job in jobs:
            job.indeterminate_since, job.reason = state.now, error
            watch_job(state, job)
        return
    if kind == "down":
        _back_off(state, site, make_reason("scheduler_unreachable", error=error))
    elif kind == "refused" and event.excluded_nodes:
        suspend_node_exclusion(state, site)
    elif len(jobs) > jobs[0].template.worker_count:
        # The site may reject only the array, or its size.
        submission.max_array_size = len(jobs) // 2 if kind == "full" or len(jobs) > _MIN_HALVED_ARRAY_SIZE else 1
        submission.is_array_size_final |= kind == "refused"
    elif kind == "full":
        if not submission.error and len(site.jobs) == 1:  # no job of this run will end and free a queue position
            state.log(make_reason("queue_full_alert", site=site.name, error=error), site=site.name, kind="alert")
        _back_off(state, site, make_reason("queue_full", error=error))
    else:
        submission.is_array_size_final = False
        if not (site.is_batch and reduce_rejected_request(state, jobs[0], error)):
            for job in jobs:
                job.unstarted_result = ("refused", make_reason("job_refused", error=error))
    for job in jobs:
        mark_submission_failed(state, job, error)


def set_scheduler_id(state: CoreState, job: Job, scheduler_id: str) -> None:
    """Record that `job` exists under `scheduler_id`, from the submission's reply or a status query."""
    if job.indeterminate_since is not None:
        _reset_backoff(state.sites[job.site])
    job.scheduler_id, job.indeterminate_since = scheduler_id, None
    if job.phase is JobPhase.SUBMITTING:
        transition_job(state, job, JobPhase.QUEUED)
    else:
        update_job(state, job)


def suspend_node_exclusion(state: CoreState, site: SiteModel) -> None:
    """Submit without exclusions for a while, as they may cover every node. Workers still avoid the frozen nodes."""
    site.capabilities = replace(site.capabilities, can_exclude=False)
    site.submission.exclusion_retry_at = state.now + thresholds.EXCLUSION_BACKOFF_SECONDS


def _complete_submission(state: CoreState, event: JobsSubmitted | SubmissionFailed) -> tuple[SiteModel, list[Job]]:
    jobs = [state.jobs[job_id] for job_id in event.job_ids]
    site = state.sites[jobs[0].site]
    site.submission.pending_count -= len(jobs)
    for job in jobs:
        job.reports_valid_from, job.excluded_nodes = state.now, event.excluded_nodes
    return site, jobs


def _reset_backoff(site: SiteModel) -> None:
    submission = site.submission
    submission.error, submission.backoff_seconds, submission.retry_at, submission.is_scheduler_down = "", 0, 0, False


def _back_off(state: CoreState, site: SiteModel, error: Reason) -> None:
    submission = site.submission
    if not submission.error:
        state.log(make_reason("labelled", label=site.name, reason=error), site=site.name)
    submission.error = error
    submission.backoff_seconds = min(thresholds.MAX_SUBMIT_BACKOFF_SECONDS, max(2, 1.5 * submission.backoff_seconds))
    submission.retry_at = state.now + submission.backoff_seconds
