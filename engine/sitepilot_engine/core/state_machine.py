"""The interface of the core. Events and actions add to `state.changes` and `state.commands`."""

from typing import assert_never

from sitepilot_engine.core import events, thresholds
from sitepilot_engine.core.commands import Command
from sitepilot_engine.core.health import domain_evaluation, monitor
from sitepilot_engine.core.jobs import (
    attempt_results,
    exit_detection,
    input_waits,
    site_inputs,
    status_polling,
    status_reconciliation,
    submission,
    termination,
    worker_events,
)
from sitepilot_engine.core.run import (
    allocation_deadline,
    connections,
    operator_settings,
    recovery,
    shutdown,
    stall_detection,
    task_actions,
)
from sitepilot_engine.core.scheduling import data_locality, placement, work_stealing
from sitepilot_engine.core.state.records import Attempt, AttemptPhase
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.tasks import retry_policy, verification
from sitepilot_engine.model import actions
from sitepilot_engine.model.reasons import Reason, make_reason


def handle_event(state: CoreState, event: events.Event, now: float) -> None:
    """Apply `event` at time `now`, and then the replies that the core can produce without I/O."""
    state.now = now
    _dispatch_event(state, event)
    while state.deferred_events:
        _dispatch_event(state, state.deferred_events.popleft())


def handle_action(state: CoreState, action: actions.Action, find_task: task_actions.TaskFinder, now: float) -> Reason:
    """Apply and log `action`, and return its confirmation. Raise UsageError, with no change, if it is invalid."""
    state.now, site = now, ""
    match action:
        case actions.Freeze(domain_name, seconds):
            result, site = operator_settings.set_freeze(state, domain_name, seconds), domain_name.partition("/")[0]
        case actions.Thaw(domain_name):
            result, site = operator_settings.clear_freeze(state, domain_name), domain_name.partition("/")[0]
        case actions.SetRetries(retries):
            result = operator_settings.set_retries(state, retries)
        case actions.SetSlots(site, slot_limit):
            result = operator_settings.set_slots(state, site, slot_limit)
        case actions.Pause(is_paused):
            result = operator_settings.set_paused(state, is_paused=is_paused)
        case actions.Kill():
            result = task_actions.kill_targets(state, action, find_task)
        case actions.Retry():
            result = task_actions.retry_tasks(state, action, find_task)
        case actions.Cancel(force):
            result = task_actions.cancel_all_jobs(state, force=force)
    state.log(make_reason("operator_action", action=result), site=site, kind="action")
    return result


def take_commands(state: CoreState) -> list[Command]:
    """Return and clear the pending commands. The caller must have stored `state.changes`."""
    commands, state.commands = state.commands, []
    return commands


def _dispatch_event(state: CoreState, event: events.Event) -> None:
    """The most frequent events are matched first."""
    match event:
        case events.AttemptStarted():
            if attempt := _get_attempt(state, event.attempt_id, AttemptPhase.ASSIGNED, AttemptPhase.RUNNING):
                worker_events.handle_attempt_started(state, attempt, event)
        case events.AttemptEnded():
            if attempt := _get_attempt(state, event.attempt_id, AttemptPhase.RUNNING):
                worker_events.handle_attempt_ended(state, attempt, event)
        case events.JournalRead():
            if job := state.jobs.get(event.job_id):
                job.journal_offset = event.offset
                state.save_job(job)
        case events.UsageSampled():
            if attempt := _get_attempt(state, event.attempt_id, AttemptPhase.RUNNING):
                worker_events.handle_usage_sampled(state, attempt, event)
        case events.Tick():
            _handle_tick(state)
        case events.PollCompleted():
            state.sites[event.site].connection.last_polled_at = event.at
        case events.CollectionCompleted():
            if attempt := _get_attempt(state, event.attempt_id, AttemptPhase.COLLECTING):
                attempt_results.handle_collection_completed(state, attempt, event)
        case events.CollectionBlocked():
            if attempt := _get_attempt(state, event.attempt_id, AttemptPhase.COLLECTING):
                attempt_results.handle_collection_blocked(state, attempt, event.reason)
        case events.RevocationCompleted():
            if attempt := state.attempts.get(event.attempt_id):
                attempt_results.handle_revocation_completed(state, attempt, event)
        case events.AssignmentFailed():
            if attempt := _get_attempt(state, event.attempt_id, AttemptPhase.ASSIGNED, AttemptPhase.RUNNING):
                attempt_results.handle_assignment_failed(state, attempt, event)
        case events.SiteInputMissing():
            if attempt := _get_attempt(state, event.attempt_id, AttemptPhase.ASSIGNED):
                site_inputs.handle_site_input_missing(state, attempt, event.path)
        case events.SiteInputsChecked():
            site_inputs.handle_site_inputs_checked(state, event)
        case events.AssignmentDeferred():
            if attempt := _get_attempt(state, event.attempt_id, AttemptPhase.ASSIGNED):
                input_waits.handle_assignment_deferred(state, attempt, event)
        case events.InputsAvailable():
            input_waits.release_held_tasks(state, event.reason)
        case events.OutputsStored():
            data_locality.handle_outputs_stored(state, event)
        case events.InputEdited():
            state.log(make_reason("input_edited", path=event.path), kind="alert")
        case events.TransferProgressed():
            state.sites[event.site].transfers[event.direction] = event.transferred_bytes, event.total_bytes
        case events.WorkerStarted():
            if job := state.jobs.get(event.job_id):
                worker_events.handle_worker_started(state, job, event)
        case events.WorkerReported():
            if job := state.jobs.get(event.job_id):
                worker_events.handle_worker_reported(state, job, event)
        case events.ControlWriteFailed():
            if job := state.jobs.get(event.job_id):
                exit_detection.restart_grace_period(state, job)
        case events.JobsSubmitted():
            submission.handle_jobs_submitted(state, event)
        case events.SubmissionFailed():
            submission.handle_submission_failed(state, event)
        case events.StatusQueryCompleted():
            status_reconciliation.handle_status_query_completed(state, event)
        case events.StatusQueryFailed():
            status_polling.complete_status_query(state, state.sites[event.site], event.reason)
        case events.CancelCompleted():
            termination.handle_cancel_completed(state, event)
        case events.SiteConnecting():
            connections.handle_site_connecting(state.sites[event.site])
        case events.SiteConnected():
            connections.handle_site_connected(state, state.sites[event.site], event)
            site_inputs.request_site_input_checks(state, state.sites[event.site])
        case events.SiteDisconnected():
            connections.handle_site_disconnected(state, state.sites[event.site], event)
        case events.TransferFailed():
            reason = make_reason("transfer_failed", site=event.site, error=event.reason)
            state.log(reason, site=event.site, kind="alert")
        case events.TasksVerified():
            verification.handle_tasks_verified(state, event)
        case events.LocalDiskChanged():
            connections.handle_local_disk_changed(state, event)
        case events.ResumedFromSuspend():
            connections.handle_resume_from_suspend(state)
        case _:
            assert_never(event)


def _get_attempt(state: CoreState, attempt_id: int, *phases: AttemptPhase) -> Attempt | None:
    """Return the live attempt if it is in one of `phases`. An event for any other is late or repeated."""
    attempt = state.attempts.get(attempt_id)
    return attempt if attempt and attempt.phase in phases else None


def _handle_tick(state: CoreState) -> None:
    task_actions.abandon_unreachable_attempts(state)
    recovery.close_removed_tasks(state)
    domain_evaluation.evaluate_domains(state)
    are_timers_due = state.now - state.timers_checked_at >= thresholds.TIMER_INTERVAL_SECONDS
    if are_timers_due:
        state.timers_checked_at = state.now
        _check_timers(state)
    retry_policy.reset_stale_tasks(state)
    placement.schedule_tasks(state)
    if are_timers_due:
        work_stealing.steal_attempts(state)
    shutdown.update_shutdown_reason(state)
    for site in state.sites.values():
        if site.connection.is_up:
            worker_events.resume_paused_workers(state, site)
            status_polling.query_status_if_due(state, site)


def _check_timers(state: CoreState) -> None:
    operator_settings.expire_timed_freezes(state)
    monitor.run_periodic_checks(state)
    termination.escalate_attempt_stops(state)
    for site in state.sites.values():
        if site.connection.is_up:
            for job in list(site.watched_jobs.values()):
                exit_detection.check_job_exit(state, job)
            work_stealing.drain_idle_jobs(state, site)
        allocation_deadline.check_allocation_deadline(state, site)
    stall_detection.check_stall_timeout(state)
