"""Applies a scheduler's out-of-memory report to the attempts that exited 0 in that job."""

from sitepilot_engine.core.state.job import Job
from sitepilot_engine.core.state.records import Attempt
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.task_table import CANCELLED, DONE, QUEUED, READY
from sitepilot_engine.core.tasks.attempt_control import stop_attempt
from sitepilot_engine.core.tasks.retry_policy import (
    close_task,
    get_final_reason,
    reset_task,
    take_stale_tasks,
    update_task_state,
)
from sitepilot_engine.model.reasons import Reason, make_reason
from sitepilot_engine.model.states import Outcome

MAX_REPEATED_SUCCESSES = 100  # of one job; it bounds the engine's memory, and the jobs that one kill can cost
_MAX_NAMED_TASKS = 10


def track_success(state: CoreState, attempt: Attempt) -> None:
    """Keep `attempt`, which exited 0, revocable until the scheduler has reported how its job ended."""
    job = state.jobs.get(attempt.job_id)
    if job and state.sites[attempt.site].is_batch and len(job.revocable_successes) <= MAX_REPEATED_SUCCESSES:
        job.revocable_successes.append(attempt)
        attempt.task.group.revocable_successes[attempt.task.index] = attempt


def apply_memory_kill(state: CoreState, job: Job) -> None:
    """Revoke or report the successes of the ended `job`, if its termination cause is "memory"."""
    successes = []
    for attempt in job.revocable_successes:
        if attempt.task.group.revocable_successes.get(attempt.task.index) is attempt:
            successes.append(attempt.task.group.revocable_successes.pop(attempt.task.index))
    if job.termination_cause != "memory" or not successes or job.has_attributed_memory_kill:
        return
    if job.started_attempt_count <= 1 and len(successes) == 1:
        _revoke_success(state, successes[0], "memory", make_reason("job_memory_kill", job=job.scheduler_id))
        return
    is_complete = len(job.revocable_successes) <= MAX_REPEATED_SUCCESSES
    is_job_killed = job.worker_state != "exited" or job.signalled_at is not None  # then the successes preceded the kill
    if is_job_killed or not is_complete:
        _report_successes(state, job, successes, is_complete=is_complete)
        return
    reason = make_reason("shared_job_memory_kill", job=job.scheduler_id)
    for attempt in successes:  # the report has no time, so any of them may have overlapped the kill
        if not attempt.task.group.policy.is_at_most_once:
            _revoke_success(state, attempt, "shared_limit_exceeded", reason)
    if unrepeatable := [attempt for attempt in successes if attempt.task.group.policy.is_at_most_once]:
        _report_successes(state, job, unrepeatable, is_complete=True)


def _report_successes(state: CoreState, job: Job, successes: list[Attempt], *, is_complete: bool) -> None:
    tasks: str | Reason = ", ".join(attempt.task.name for attempt in successes[:_MAX_NAMED_TASKS])
    if len(successes) > _MAX_NAMED_TASKS or not is_complete:
        tasks = make_reason("and_later_tasks", tasks=tasks)
    reason = make_reason("unattributed_memory_kill", job=job.scheduler_id, site=job.site, tasks=tasks)
    state.log(reason, site=job.site, kind="alert")


def _revoke_success(state: CoreState, attempt: Attempt, outcome: Outcome, reason: Reason) -> None:
    task, table = attempt.task, attempt.task.group.table
    if attempt.pending_outcome == "done":
        attempt.pending_outcome, attempt.reason = outcome, reason
        state.save_attempt(attempt)
    elif attempt.outcome == "done" and (table.states[task.index] == DONE or task.index in table.unverified_indexes):
        table.unverified_indexes.discard(task.index)
        attempt.outcome, attempt.blame, attempt.reason = outcome, "task" if outcome == "memory" else None, reason
        state.save_attempt(attempt)
        state.log(make_reason("success_revoked", task=task.name, reason=reason), site=attempt.site, task=task.name)
        for domain in attempt.domains or (state.sites[attempt.site].domain,):
            domain.done_count, domain.failed_count = max(domain.done_count - 1, 0), domain.failed_count + 1
        task.is_closed = False
        task.failures.append(attempt)
        table.set_state(task.index, READY)  # marks the dependents that have used its outputs as stale
        _reset_dependents(state, will_retry=not get_final_reason(task))
        update_task_state(state, task)


def _reset_dependents(state: CoreState, *, will_retry: bool) -> None:
    """Reset stale tasks transitively. Cancel those that would start a second time despite `retries = 0`."""
    cancelled = []
    for group, index in take_stale_tasks(state):
        would_run_again = will_retry or group.config.allow_failed
        if group.policy.is_at_most_once and group.table.states[index] != QUEUED and would_run_again:
            cancelled.append((group, index))
        reset_task(state, group, index, make_reason("predecessor_reruns"))
    for group, index in cancelled:
        task = group.get_task(index)
        state.log(make_reason("dependent_cancelled", task=task.name), task=task.name)
        if task.attempt:
            stop_attempt(state, task.attempt, "kill")
        else:
            close_task(state, task, CANCELLED)
