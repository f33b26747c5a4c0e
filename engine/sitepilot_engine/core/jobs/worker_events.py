"""Handles the records of a worker's journal, and resumes paused workers."""

from sitepilot_engine.core import thresholds
from sitepilot_engine.core.commands import ControlWorker
from sitepilot_engine.core.events import AttemptEnded, AttemptStarted, UsageSampled, WorkerReported, WorkerStarted
from sitepilot_engine.core.health.idle_attempts import report_idle_attempt
from sitepilot_engine.core.health.suspension_detection import record_ping_reply
from sitepilot_engine.core.jobs.attempt_results import end_attempt, end_unstarted_attempt
from sitepilot_engine.core.jobs.exit_detection import (
    activate_successor,
    check_job_exit,
    end_interrupted_attempts,
    mark_job_found,
    mark_job_missing,
)
from sitepilot_engine.core.jobs.result_classification import classify_exit_record
from sitepilot_engine.core.jobs.termination import drain_job
from sitepilot_engine.core.state.job import Job
from sitepilot_engine.core.state.records import Attempt, AttemptPhase
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.site import SiteModel
from sitepilot_engine.core.state.transitions import transition_job, update_job, watch_job
from sitepilot_engine.core.tasks.attempt_control import revoke_job_assignments, start_attempt
from sitepilot_engine.core.tasks.auto_limits import learn_from_running_attempt
from sitepilot_engine.core.tasks.job_sizing import is_long_duration
from sitepilot_engine.core.tasks.node_packing import get_node_type, get_queue, has_own_geometry
from sitepilot_engine.model.reasons import make_reason
from sitepilot_engine.model.states import JobPhase


def handle_worker_started(state: CoreState, job: Job, event: WorkerStarted) -> None:
    """Mark `job` as running. A second worker starts only after the first has stopped, whose attempts then end."""
    site = state.sites[job.site]
    if job.worker_state and site.config.shared_files:
        job.is_requeued = True
        end_interrupted_attempts(state, job, job.signalled_at or event.at)
    elif job.started_at is None and job.predecessor_id is None:
        wait, average = max(0, event.at - job.submitted_at), site.measured_queue_wait
        site.measured_queue_wait = wait if average is None else 0.7 * average + 0.3 * wait
    job.worker_state, job.node, job.started_at = "up", event.node, event.at
    job.is_released = False
    job.reports_valid_from = max(job.reports_valid_from, state.now)
    if site.config.shared_files:
        job.signalled_at, job.missing_since, job.missing_count, job.started_attempt_count = None, None, 0, 0
        job.is_requeued, job.termination_cause, job.unstarted_result = False, "", None
    activate_successor(state, job)
    if event.node and not site.get_node(event.node).accepts_work:  # a status reply may not name the node
        revoke_job_assignments(state, job)
    if job.termination_step:
        update_job(state, job)
    else:
        job.reason = ""
        transition_job(state, job, JobPhase.RUNNING)


def handle_worker_reported(state: CoreState, job: Job, event: WorkerReported) -> None:
    site = state.sites[job.site]
    state.save_job(job)
    match event.message_type:
        case "paused":
            site.paused_jobs[job.id] = job
        case "alive":
            mark_job_found(state, job)
            record_ping_reply(state, job)
        case "error":
            node = job.node if site.is_batch else ""
            job.unstarted_result = ("setup", make_reason("worker_error", error=event.text, node=node))
            if not site.config.shared_files:  # with no claims, only this record shows that the command never ran
                for attempt in list(job.attempts.values()):
                    end_unstarted_attempt(state, attempt, job)
        case "signalled":
            job.worker_state, job.signalled_at = "signalled", event.at
            watch_job(state, job)
        case "allocated":
            _record_allocated_cores(state, site, job, int(event.text))
        case "released" if job.worker_state != "exited" and job.template.worker_count > 1:
            job.is_released, job.node, job.reason = True, event.text, make_reason("worker_step_ended")
            mark_job_missing(state, job, None)
        case "exited":
            job.worker_state = "exited"
            watch_job(state, job)
            # After an external signal, only the scheduler knows the cause and whether it restarts the job.
            if not job.signalled_at or job.termination_step:
                drain_job(state, job)
                check_job_exit(state, job)


def handle_attempt_started(state: CoreState, attempt: Attempt, event: AttemptStarted) -> None:
    started_at = min(max(event.at, attempt.assigned_at), state.now)
    attempt.clock_offset = started_at - event.at
    if attempt.phase is AttemptPhase.ASSIGNED:
        start_attempt(state, attempt, started_at)
    attempt.started_at = started_at  # with file transfer, this replaces an estimate from a status query


def handle_usage_sampled(state: CoreState, attempt: Attempt, event: UsageSampled) -> None:
    attempt.cpu_seconds, attempt.max_rss_bytes = event.cpu_seconds, event.max_rss_bytes
    attempt.sampled_at = sampled_at = min(event.at + attempt.clock_offset, state.now)
    attempt.idle_since = sampled_at - event.idle_seconds if event.idle_seconds else None
    learn_from_running_attempt(attempt, sampled_at)
    report_idle_attempt(state, attempt)
    state.save_attempt(attempt)


def handle_attempt_ended(state: CoreState, attempt: Attempt, event: AttemptEnded) -> None:
    site, job = state.sites[attempt.site], state.jobs.get(attempt.job_id)
    attempt.ended_at = max(min(event.at + attempt.clock_offset, state.now), attempt.start_time)
    attempt.stderr = event.stderr
    if event.cpu_seconds is not None:
        attempt.cpu_seconds, attempt.max_rss_bytes, attempt.sampled_at = event.cpu_seconds, event.max_rss_bytes, None
    outcome, reason = classify_exit_record(site, job, attempt, event)
    if event.cause in ("", "full", "memory"):
        attempt.exit_code = event.exit_code
    elif event.cause == "open-output":
        attempt.exit_code = 0
    if event.cause in ("prepare", "container") and outcome == "setup":
        attempt.started_at = None  # the command never ran
    if event.cause == "memory" and job:
        job.has_attributed_memory_kill = True
    end_attempt(state, attempt, outcome, reason)
    if job and not job.is_draining:
        is_long = not job.template.fills_node and is_long_duration(site, attempt.duration)
        if is_long or not job.template.is_packed:
            drain_job(state, job)


def resume_paused_workers(state: CoreState, site: SiteModel) -> None:
    """Resume each worker on `site` that reached `max_consecutive_failures`, unless its failure domain is suspect."""
    for job in list(site.paused_jobs.values()):
        assigned = (each for each in job.attempts.values() if each.phase is AttemptPhase.ASSIGNED)
        next_attempt = next((attempt for attempt in assigned if not attempt.is_revoking), None)
        if job.is_draining:
            del site.paused_jobs[job.id]
        elif next_attempt and _can_resume(state, job, next_attempt):
            comparison_group = next_attempt.comparison_group
            if comparison_group.fails_everywhere:
                job.max_consecutive_failures = min(thresholds.MAX_WORKER_FAILURES, 2 * job.max_consecutive_failures)
            else:
                job.max_consecutive_failures = comparison_group.significant_failure_count
            failure_limit = job.max_consecutive_failures if next_attempt.task.group.policy.keep_going else 1
            state.commands.append(ControlWorker(site.name, job.id, "resume", failure_limit))
            del site.paused_jobs[job.id]


def _record_allocated_cores(state: CoreState, site: SiteModel, job: Job, core_count: int) -> None:
    """A site's plugin may allocate whole nodes without the scheduler's settings showing it."""
    request = job.template.request
    if has_own_geometry(site, request):
        return
    job.allocated_cores, node_type = core_count, get_node_type(site, request)
    # A scheduler also rounds a request up to the hardware threads of a core.
    if not node_type.is_exclusive and core_count >= node_type.cores > 2 * request.cores * job.slot_count:
        site.exclusive_queues.add(get_queue(site, request))
        state.job_templates.clear()
        state.log(make_reason("whole_nodes_observed", count=core_count), site=site.name)


def _can_resume(state: CoreState, job: Job, next_attempt: Attempt) -> bool:
    node = state.sites[job.site].nodes.get(job.node)
    is_node_usable = node is None or (node.accepts_work and not node.is_throttled)
    is_throttled = any(domain.is_throttled for domain in next_attempt.domains)
    return is_node_usable and not is_throttled and not state.is_dispatch_blocked
