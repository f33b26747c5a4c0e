"""Assigns, starts, revokes and stops attempts, and requests their files."""

from sitepilot_engine.core.commands import (
    AssignAttempt,
    AttemptRef,
    CollectCheckpoint,
    CollectOutputs,
    ControlWorker,
    RevokeAssignment,
)
from sitepilot_engine.core.events import CollectionCompleted, RevocationCompleted
from sitepilot_engine.core.state.job import Job
from sitepilot_engine.core.state.records import Attempt, AttemptPhase, FailureDomain, Task
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.transitions import set_revoking, transition_attempt
from sitepilot_engine.core.tasks.job_sizing import get_min_remaining_walltime, get_task_limit
from sitepilot_engine.model.reasons import make_reason
from sitepilot_engine.model.states import StopReason


def assign_attempt(state: CoreState, task: Task, job: Job) -> Attempt:
    """Create the next attempt of `task` in `job`."""
    attempt = Attempt(state.next_attempt_id, task, job.site, job.id, state.generation, state.now)
    state.next_attempt_id += 1
    if variants := task.group.variants:
        variants.current_variant = task.variant
    attempt.memory_limit = get_task_limit(task, job.site, "memory")
    attempt.walltime_limit = walltime = get_task_limit(task, job.site, "walltime")
    transition_attempt(state, attempt, AttemptPhase.ASSIGNED)
    min_remaining_walltime = get_min_remaining_walltime(task.group, job.template)
    idle_timeout = task.group.policy.idle_timeout
    state.commands.append(AssignAttempt(job.site, _get_ref(attempt), walltime, min_remaining_walltime, idle_timeout))
    return attempt


def start_attempt(state: CoreState, attempt: Attempt, started_at: float) -> None:
    """Mark `attempt` as running, and kill it if it was stopped before its start was known."""
    attempt.started_at = started_at
    transition_attempt(state, attempt, AttemptPhase.RUNNING)
    if job := state.jobs.get(attempt.job_id):
        job.started_attempt_count += 1
    if attempt.stop_reason:
        state.commands.append(ControlWorker(attempt.site, attempt.job_id, "kill", attempt.id))


def collect_attempt_files(state: CoreState, attempt: Attempt) -> None:
    """Free the slot of `attempt`, and request its outputs or checkpoint, according to `pending_outcome`."""
    transition_attempt(state, attempt, AttemptPhase.COLLECTING)
    if attempt.pending_outcome == "done":
        state.commands.append(
            CollectOutputs(attempt.site, _get_ref(attempt), attempt.task.group.policy.trust_exit_code)
        )
    elif attempt.is_counted:
        has_crashed = attempt.pending_outcome == "exit"
        state.commands.append(CollectCheckpoint(attempt.site, _get_ref(attempt), has_crashed))
    else:  # a reset task does not inherit a checkpoint
        state.deferred_events.append(CollectionCompleted(attempt.id))


def revoke_assignment(state: CoreState, attempt: Attempt, *, is_job_finished: bool = False) -> None:
    """Request the claim of `attempt`, unless it has started or the result is known or pending."""
    has_failed_before = attempt.is_claim_orphaned if is_job_finished else attempt.is_claimed
    if attempt.phase is not AttemptPhase.ASSIGNED or attempt.is_revoking or has_failed_before:
        return
    set_revoking(state, attempt, is_revoking=True)
    if state.sites[attempt.site].config.shared_files:
        state.commands.append(RevokeAssignment(attempt.site, attempt.id, attempt.job_id, is_job_finished))
    else:  # with file transfer there are no claims, so only the scheduler can confirm that it never started
        job = state.jobs.get(attempt.job_id)
        state.deferred_events.append(RevocationCompleted(attempt.id, bool(job and job.never_ran), is_job_finished))


def revoke_job_assignments(state: CoreState, job: Job, *, is_job_finished: bool = False) -> None:
    for attempt in job.attempts.values():
        revoke_assignment(state, attempt, is_job_finished=is_job_finished)


def revoke_domain_assignments(state: CoreState, domain: FailureDomain) -> None:
    site = state.sites[domain.site]
    for attempt in site.assigned_attempts.values():
        job = state.jobs.get(attempt.job_id)
        if domain in attempt.domains or (job and site.nodes.get(job.node) is domain):
            revoke_assignment(state, attempt)


def revoke_all_assignments(state: CoreState) -> None:
    for site in state.sites.values():
        revoke_domain_assignments(state, site.domain)


def stop_attempt(state: CoreState, attempt: Attempt, stop_reason: StopReason) -> None:
    """Revoke `attempt`, or have its worker kill it. If neither happens in time, its job is terminated."""
    if attempt.stop_reason == "kill" and stop_reason != "requeue":
        return
    attempt.stop_reason, attempt.stop_requested_at = stop_reason, state.now
    state.save_attempt(attempt)
    if attempt.phase is AttemptPhase.COLLECTING:
        return
    state.stopping_attempts[attempt.id] = attempt
    attempt.reason = attempt.reason or make_reason("stop_requested")
    if attempt.phase is AttemptPhase.ASSIGNED:
        revoke_assignment(state, attempt)
    else:
        state.commands.append(ControlWorker(attempt.site, attempt.job_id, "kill", attempt.id))


def _get_ref(attempt: Attempt) -> AttemptRef:
    task, group = attempt.task, attempt.task.group
    copies_large_inputs = group.copies_large_inputs or (bool(task.failures) and task.may_reject_links)
    return AttemptRef(attempt.id, attempt.job_id, group.name, task.index + 1, attempt.pinned, copies_large_inputs)
