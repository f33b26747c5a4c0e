"""Ends attempts, and passes each result to failure attribution and the retry policy."""

from sitepilot_engine.core.commands import CleanUpAttempt, PruneAttempt
from sitepilot_engine.core.events import AssignmentFailed, CollectionCompleted, RevocationCompleted
from sitepilot_engine.core.health.circuit_breaker import handle_probe_end
from sitepilot_engine.core.health.monitor import record_evicted_attempt, record_failure, record_success
from sitepilot_engine.core.health.restart_loops import clear_restart_loop, discount_checkpointed_work
from sitepilot_engine.core.jobs.memory_kills import track_success
from sitepilot_engine.core.state.job import Job
from sitepilot_engine.core.state.records import (
    AMBIGUOUS_OUTCOMES,
    SITE_FAULT_OUTCOMES,
    Attempt,
    AttemptPhase,
)
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.task_table import CANCELLED, DONE, FAILED
from sitepilot_engine.core.state.transitions import set_attempt_node, set_revoking, transition_attempt
from sitepilot_engine.core.tasks.attempt_control import collect_attempt_files, revoke_assignment
from sitepilot_engine.core.tasks.auto_limits import learn_from_result
from sitepilot_engine.core.tasks.retry_policy import (
    close_task,
    has_no_retry_code,
    is_rejected_limit_step,
    update_task_state,
)
from sitepilot_engine.model.reasons import Message, make_reason
from sitepilot_engine.model.states import Blame, Outcome

_DEFAULT_BLAME: dict[Outcome, Blame] = {
    **dict.fromkeys(("exit", "output", "idle", "input", "walltime", "memory"), "task"),
    **dict.fromkeys(("lost", "refused", "setup", "relaunched"), "site"),
    "killed": "operator",
}


def end_attempt(state: CoreState, attempt: Attempt, outcome: Outcome, reason: Message) -> None:
    """End `attempt`, whose processes are known to be dead. Its outputs or checkpoint are collected first."""
    attempt.reason = reason
    if attempt.ended_at is None:
        attempt.ended_at = max(state.now, attempt.start_time)
    declared = attempt.pinned.spec if attempt.pinned else attempt.task.group.config
    if outcome == "done":
        track_success(state, attempt)
    if declared.outputs if outcome == "done" else (declared.checkpoint and attempt.started_at is not None):
        attempt.pending_outcome = outcome
        collect_attempt_files(state, attempt)
    else:
        _finish_attempt(state, attempt, outcome)
        _prune_attempt(state, attempt)


def end_unstarted_attempt(state: CoreState, attempt: Attempt, job: Job) -> None:
    """End `attempt`, whose command never ran, with `job.unstarted_result`."""
    assert job.unstarted_result
    set_attempt_node(state, attempt, job.node)
    attempt.started_at = None
    end_attempt(state, attempt, *job.unstarted_result)


def handle_collection_completed(state: CoreState, attempt: Attempt, event: CollectionCompleted) -> None:
    outcome, attempt.pending_outcome = attempt.pending_outcome, ""
    state.sites[attempt.site].blocked_collections.pop(attempt.id, None)
    if outcome == "done" and event.error_kind:
        outcome, attempt.reason = ("setup" if event.error_kind == "site" else "output"), event.reason
    elif outcome == "done":
        state.commands.append(CleanUpAttempt(attempt.site, attempt.id))
    elif event.has_checkpoint_advanced and outcome not in AMBIGUOUS_OUTCOMES:
        attempt.is_counted, attempt.evidence = False, (make_reason("checkpoint_advanced"),)
        if outcome == "evicted":
            discount_checkpointed_work(state.sites[attempt.site], attempt)
    _finish_attempt(state, attempt, outcome)
    if outcome != "done":
        _prune_attempt(state, attempt)


def handle_collection_blocked(state: CoreState, attempt: Attempt, error: str) -> None:
    blocked_collections = state.sites[attempt.site].blocked_collections
    reason = make_reason("labelled", label=attempt.task.name, reason=error)
    if not blocked_collections:
        state.log(reason, site=attempt.site, task=attempt.task.name, kind="alert")
    blocked_collections[attempt.id] = reason


def handle_assignment_failed(state: CoreState, attempt: Attempt, event: AssignmentFailed) -> None:
    if event.kind == "input":
        end_attempt(state, attempt, "input", event.reason)
    else:
        # Part of the assignment may have been written, so only its claim proves that it will never start.
        attempt.assignment_error = event.reason
        revoke_assignment(state, attempt)


def handle_revocation_completed(state: CoreState, attempt: Attempt, event: RevocationCompleted) -> None:
    set_revoking(state, attempt, is_revoking=False)
    if attempt.phase is not AttemptPhase.ASSIGNED:
        return
    job = state.jobs.get(attempt.job_id)
    if not event.is_revoked:
        attempt.is_claimed, attempt.is_claim_orphaned = True, event.is_job_finished
        if job and not state.sites[job.site].config.shared_files:
            job.cancel_if_queued = True
    elif attempt.assignment_error and not attempt.stop_reason:
        end_attempt(state, attempt, "setup", attempt.assignment_error)
    elif job and job.unstarted_result and not attempt.stop_reason:
        end_unstarted_attempt(state, attempt, job)
    else:
        withdraw_attempt(state, attempt)


def withdraw_attempt(state: CoreState, attempt: Attempt) -> None:
    """Remove `attempt`, which can no longer start."""
    transition_attempt(state, attempt, AttemptPhase.REVOKED)
    _release_task(state, attempt)
    _prune_attempt(state, attempt)


def _prune_attempt(state: CoreState, attempt: Attempt) -> None:
    """The last attempt of a failed task keeps all its files, for debugging."""
    if attempt.task.group.table.states[attempt.task.index] != FAILED:
        state.commands.append(PruneAttempt(attempt.site, attempt.id, bool(attempt.task.group.config.inputs)))


def _finish_attempt(state: CoreState, attempt: Attempt, outcome: Outcome) -> None:
    if outcome == "done" and attempt.stop_reason == "requeue":
        outcome, attempt.reason = "killed", make_reason("ended_during_requeue")
    attempt.outcome, attempt.blame = outcome, _DEFAULT_BLAME.get(outcome)
    transition_attempt(state, attempt, AttemptPhase.ENDED)
    if attempt.task.group.estimators:
        learn_from_result(attempt)
    site = state.sites[attempt.site]
    if outcome != "killed":
        site.recent_attempts.append(attempt)
    if outcome == "done":
        clear_restart_loop(site, attempt)
        if attempt.task.failures and attempt.task.may_reject_links:
            attempt.task.group.copies_large_inputs = True
        close_task(state, attempt.task, DONE)
        record_success(state, attempt)
        handle_probe_end(state, attempt)
    else:
        _record_failed_attempt(state, attempt)
        _release_task(state, attempt)


def _record_failed_attempt(state: CoreState, failure: Attempt) -> None:
    failure.task.failures.append(failure)
    if failure.outcome != "killed":
        for domain in failure.domains:
            domain.failed_count += 1
    # A `no_retry_on` code is attributed to the task, except on a site that has had no success yet.
    is_final = has_no_retry_code(failure) and failure.group_domain.done_count
    is_site_fault = failure.outcome in SITE_FAULT_OUTCOMES and not is_rejected_limit_step(failure)
    if is_site_fault or (failure.outcome in AMBIGUOUS_OUTCOMES and not is_final):
        record_failure(state, failure)
    elif failure.outcome == "evicted":
        record_evicted_attempt(state, failure)


def _release_task(state: CoreState, attempt: Attempt) -> None:
    """Update the task of `attempt`, which has failed or was revoked."""
    handle_probe_end(state, attempt)
    if attempt.stop_reason == "kill":
        close_task(state, attempt.task, CANCELLED)
    else:
        update_task_state(state, attempt.task)
