"""Updates a site's jobs from the scheduler's reply to a status query."""

from msgspec.structs import replace

from sitepilot_engine.core import thresholds
from sitepilot_engine.core.commands import CancelJobs, ControlWorker
from sitepilot_engine.core.events import StatusQueryCompleted, WorkerStarted
from sitepilot_engine.core.jobs.exit_detection import mark_job_found, mark_job_missing, set_running_attempts_reason
from sitepilot_engine.core.jobs.request_fallback import reduce_rejected_request, shorten_blocked_request
from sitepilot_engine.core.jobs.status_polling import complete_status_query
from sitepilot_engine.core.jobs.submission import release_jobs, set_scheduler_id, suspend_node_exclusion
from sitepilot_engine.core.jobs.termination import escalate_termination, expect_job_exit, terminate_job
from sitepilot_engine.core.jobs.worker_events import handle_worker_started
from sitepilot_engine.core.state.job import Job
from sitepilot_engine.core.state.records import AttemptPhase
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.site import SiteModel
from sitepilot_engine.core.state.transitions import add_job, transition_job, update_job
from sitepilot_engine.core.tasks.attempt_control import start_attempt
from sitepilot_engine.model.batch_jobs import CancelMethod, JobReport, JobRequest, JobTemplate
from sitepilot_engine.model.reasons import Message, make_reason
from sitepilot_engine.model.states import JobPhase

type _ReportsByName = dict[tuple[str, int], list[JobReport]]  # by job name and array index


def handle_status_query_completed(state: CoreState, event: StatusQueryCompleted) -> None:
    site = state.sites[event.site]
    complete_status_query(state, site)
    if event.capabilities:
        state.set_capabilities(site, event.capabilities)
    site.down_nodes = tuple(sorted({report.down_node for report in event.reports if report.down_node}))
    reports: _ReportsByName = {}
    for each in event.reports:
        reports.setdefault((each.name, each.array_index), []).append(each)
    _terminate_untracked_jobs(state, site, reports)
    cancellations: dict[tuple[CancelMethod, bool], list[Job]] = {}
    unreleased_jobs = []
    for job in list(site.jobs.values()):
        if job.reports_valid_from > event.requested_at:
            continue
        report = _select_best_match(_cancel_duplicates(state, job, reports.get(job.report_key, [])), job.scheduler_id)
        if report and report.awaits_release:
            unreleased_jobs.append(job)
        if report and job.template.worker_count > 1:  # the report lists all the nodes
            report = None if job.is_released and report.state == "running" else replace(report, node="")
        if method := _apply_report(state, job, report):
            cancellations.setdefault((method, not any(job.cancel_errors.values())), []).append(job)
    release_jobs(state, site, unreleased_jobs)
    for (method, is_batched), jobs in cancellations.items():
        for job in jobs:
            job.is_cancel_pending = True
        scheduler_ids, job_ids = tuple(job.scheduler_id for job in jobs), tuple(job.id for job in jobs)
        state.commands.append(CancelJobs(site.name, scheduler_ids, method, job_ids, is_batched))
        site.polling.fast_query_count = 0


def _cancel_duplicates(state: CoreState, job: Job, same_name_reports: list[JobReport]) -> list[JobReport]:
    """Cancel the unreleased copies of `job`, which must never replace it, and return the other reports."""
    duplicates = [
        each for each in same_name_reports if each.awaits_release and job.scheduler_id not in ("", each.scheduler_id)
    ]
    if duplicates:
        state.commands.append(CancelJobs(job.site, tuple(each.scheduler_id for each in duplicates), "cancel"))
    return [each for each in same_name_reports if each not in duplicates]


def _select_best_match(same_name_reports: list[JobReport], scheduler_id: str) -> JobReport | None:
    """A rejected submission can leave an ended job with the same name, and a site's wrapper may submit twice."""
    return min(
        same_name_reports,
        key=lambda report: (report.state == "ended", report.scheduler_id != scheduler_id),
        default=None,
    )


def _apply_report(state: CoreState, job: Job, report: JobReport | None) -> CancelMethod | None:
    """Update `job` from `report`, and return the cancel command that is due for it."""
    if report and report.scheduler_id != job.scheduler_id:
        set_scheduler_id(state, job, report.scheduler_id)
    job.reported_start_count = max(job.reported_start_count, report.start_count if report else 0)
    if report is None or report.state == "ended":
        job.is_requeued = False
        mark_job_missing(state, job, report)
        return None
    _update_listed_job(state, job, report)
    return escalate_termination(state, job, report)


def _update_listed_job(state: CoreState, job: Job, report: JobReport) -> None:
    site, previous_fields = state.sites[job.site], (job.reason, job.node)
    job.node = job.node or report.node
    if report.walltime and report.walltime != job.walltime_limit:
        job.walltime_limit = report.walltime
        state.commands.append(ControlWorker(site.name, job.id, "walltime", int(report.walltime)))
    # With file transfer, a held job keeps its task: moving the task to a new job would undo the hold.
    is_in_queue = report.state == "queued" or (report.state == "held" and site.config.shared_files)
    if report.state == "failed_held" or (is_in_queue and job.worker_state):
        _update_stopped_job(state, job, report)
        return
    mark_job_found(state, job)
    if not site.config.shared_files and not job.worker_state:
        _infer_worker_start(state, job, report)
    if not job.is_draining:
        _terminate_if_unschedulable(state, job, report)
    if report.start_count > 1 and report.reason and report.state == "running":
        site.evictions.scheduler_reason = report.reason
    if not job.termination_step:
        _update_job_phase(state, job, report)
    if previous_fields != (job.reason, job.node):
        update_job(state, job)


def _update_stopped_job(state: CoreState, job: Job, report: JobReport) -> None:
    """The scheduler has stopped `job`, and either requeued it or holds it until it is cancelled."""
    job.is_requeued = report.state != "failed_held"
    mark_job_missing(state, job, report)
    if job.is_failed_held and not job.attempts:
        expect_job_exit(state, job)
        if job.termination_step == "notified":
            job.step_deadline = min(job.step_deadline, state.now)


def _update_job_phase(state: CoreState, job: Job, report: JobReport) -> None:
    attempt_reason: Message = ""
    job.reason = report.reason
    if report.state == "held" and job.predecessor_id is None:
        phase, attempt_reason = JobPhase.HELD, make_reason("job_held", scheduler_reason=report.reason)
    else:
        phase = JobPhase.RUNNING if job.worker_state or report.state == "running" else JobPhase.QUEUED
    if report.state == "other":
        job.reason = make_reason("raw_job_state", raw_state=report.raw_state, scheduler_reason=report.reason)
        attempt_reason = make_reason("job_is", reason=job.reason)
    set_running_attempts_reason(state, job, attempt_reason)
    if phase is not job.phase:
        transition_job(state, job, phase)
        if phase is JobPhase.HELD:
            alert = make_reason("job_held_alert", job=job.scheduler_id, site=job.site, scheduler_reason=job.reason)
            state.log(alert, site=job.site, kind="alert")


def _terminate_if_unschedulable(state: CoreState, job: Job, report: JobReport) -> None:
    site = state.sites[job.site]
    max_wait = thresholds.DEFAULT_QUEUE_WAIT_SECONDS + 5 * site.expected_queue_wait
    is_overdue = report.state == "queued" and state.now - job.submitted_at > max_wait
    excludes_thawed_nodes = job.predecessor_id is None and not set(job.excluded_nodes) <= set(site.excluded_nodes)
    if job.excluded_nodes and (report.state == "unschedulable" or (is_overdue and excludes_thawed_nodes)):
        suspend_node_exclusion(state, site)
        terminate_job(state, job)
    elif report.state == "unschedulable":
        if not reduce_rejected_request(state, job, report.reason):
            reason = make_reason("job_unschedulable", scheduler_reason=report.reason or report.raw_state)
            job.unstarted_result = ("refused", reason)
        terminate_job(state, job)
    elif report.overlaps_downtime and shorten_blocked_request(state, job, report.reason):
        terminate_job(state, job)


def _infer_worker_start(state: CoreState, job: Job, report: JobReport) -> None:
    """With file transfer the journal arrives only after the job has ended, so `report` substitutes for it."""
    if report.state == "running":
        handle_worker_started(state, job, WorkerStarted(job.id, state.now, report.node))
        for attempt in job.attempts.values():
            if attempt.phase is AttemptPhase.ASSIGNED:
                start_attempt(state, attempt, state.now)
    elif job.cancel_if_queued and not job.termination_step:
        terminate_job(state, job)


def _terminate_untracked_jobs(state: CoreState, site: SiteModel, reports: _ReportsByName) -> None:
    """Terminate each listed job that has this run's prefix but was already considered finished. It has no work."""
    untracked = reports.keys() - {job.report_key for job in site.jobs.values()}
    untracked -= state.recently_finished_jobs.keys()
    if untracked:  # two sites may share a scheduler
        untracked -= {job.report_key for job in state.jobs.values()}
    for name, array_index in sorted(untracked):
        report = _select_best_match(reports[name, array_index], "")
        if report and report.state != "ended" and name.startswith(state.job_prefix):
            template = JobTemplate(JobRequest(), "", (), is_packed=False)
            job = Job(state.next_job_id, site.name, name, array_index, template, 1, state.now, report.scheduler_id)
            state.next_job_id += 1
            add_job(state, job)
            terminate_job(state, job)
    pollings = (other.polling for other in state.sites.values() if other.polling.is_in_progress or other is site)
    oldest_query_at = min(polling.completed_at for polling in pollings)
    state.recently_finished_jobs = {
        key: at for key, at in state.recently_finished_jobs.items() if at >= oldest_query_at
    }
