"""The operator's actions on tasks and jobs: kill, retry and cancel. Each validates before it changes anything."""

from collections.abc import Callable, Iterable

from sitepilot_engine.core.events import CollectionCompleted
from sitepilot_engine.core.jobs.attempt_results import end_attempt, handle_collection_completed
from sitepilot_engine.core.jobs.termination import abandon_killed_attempts, drain_job, terminate_job
from sitepilot_engine.core.run.shutdown import cancel_run
from sitepilot_engine.core.state.job import Job
from sitepilot_engine.core.state.records import Attempt, AttemptPhase, TaskGroup
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.task_table import CANCELLED, FAILED, SKIPPED, UNFINISHED
from sitepilot_engine.core.tasks.attempt_control import start_attempt, stop_attempt
from sitepilot_engine.core.tasks.retry_policy import close_task, reset_task
from sitepilot_engine.errors import InvalidActionError, NotFoundError, UsageError, suggest_nearest
from sitepilot_engine.model.actions import Kill, Retry
from sitepilot_engine.model.reasons import Message, Reason, make_reason
from sitepilot_engine.model.states import REMOVED, JobPhase, StopReason

type TaskFinder = Callable[[str], tuple[str, int]]  # from a task id to its group name and number
type _TaskKey = tuple[TaskGroup, int]  # a group and a task index

_KILLABLE_STATES = UNFINISHED | {SKIPPED}


def kill_targets(state: CoreState, action: Kill, find_task: TaskFinder) -> Reason:
    task_keys, jobs = _resolve_targets(state, action.targets, find_task)
    live_attempts = [attempt for group, index in task_keys if (attempt := group.get_task(index).attempt)]
    names = ", ".join(action.targets[:5])
    if not jobs and not any(group.table.states[index] in _KILLABLE_STATES for group, index in task_keys):
        raise InvalidActionError(f"{names} has ended already. `sitepilot retry` runs a task again.")
    if action.requeue and not jobs and not live_attempts:
        raise InvalidActionError(f"{names} is not queued or running, so there is nothing to requeue.")
    stop_reason: StopReason = "requeue" if action.requeue else "kill"
    task_count = sum(_kill_task(state, group, index, stop_reason, force=action.force) for group, index in task_keys)
    task_count += sum(_kill_job(state, job, stop_reason, force=action.force) for job in jobs)
    target: Message = action.targets[0] if len(task_keys) == 1 else make_reason("task_count", count=task_count)
    if jobs:
        job_ids = ", ".join(f"{job.site}/{job.scheduler_id or job.name}" for job in jobs[:5])
        target = make_reason(
            "jobs_with_tasks", count=len(jobs), jobs=job_ids + ", …" * (len(jobs) > 5), task_count=task_count
        )
    elif not live_attempts:
        return make_reason("action_cancel_tasks", target=target)
    if action.force:
        target = make_reason("with_force", target=target)
    unreachable_sites = _describe_unreachable_sites(state, [*jobs, *live_attempts])
    if action.requeue:
        return make_reason("action_requeue", target=target, unreachable_sites=unreachable_sites)
    return make_reason("action_kill", target=target, unreachable_sites=unreachable_sites)


def retry_tasks(state: CoreState, action: Retry, find_task: TaskFinder) -> Reason:
    if not (action.tasks or action.failed or action.groups):
        raise InvalidActionError("Name the tasks to retry, or give --failed.")
    if unknown := [name for name in action.groups if name not in state.groups]:
        raise NotFoundError(f'There is no group "{unknown[0]}".{suggest_nearest(unknown[0], state.groups)}')
    task_keys = [_find_task_key(state, name, find_task) for name in action.tasks]
    if action.failed:
        task_keys += [(group, index) for group in state.groups.values() for index in group.table.find_indexes(FAILED)]
    for group in (state.groups[name] for name in action.groups):
        task_keys += [(group, index) for index, task_state in enumerate(group.table.states) if task_state != REMOVED]
    task_keys = list(dict.fromkeys(task_keys))
    for group, index in task_keys:
        reset_task(state, group, index, make_reason("rerun_requested"))
        group.comparison_group.fails_everywhere = False
    is_one_task = len(task_keys) == len(action.tasks) == 1
    target: Message = action.tasks[0] if is_one_task else make_reason("task_count", count=len(task_keys))
    return make_reason("action_retry", target=target)


def cancel_all_jobs(state: CoreState, *, force: bool) -> Reason:
    cancel_run(state, force=force)
    return make_reason("action_cancel", unreachable_sites=_describe_unreachable_sites(state, state.jobs.values()))


def abandon_unreachable_attempts(state: CoreState) -> None:
    """End the forced attempts on unreachable sites. No kill can be verified there, so only force frees their tasks."""
    for attempt in state.forced_attempts:
        if attempt.id in state.attempts and state.sites[attempt.site].connection.is_unreachable:
            _abandon_attempt(state, attempt)
    state.forced_attempts = [attempt for attempt in state.forced_attempts if attempt.id in state.attempts]


def _abandon_attempt(state: CoreState, attempt: Attempt) -> None:
    if job := state.jobs.get(attempt.job_id):
        drain_job(state, job)
    if attempt.phase is AttemptPhase.ASSIGNED and attempt.task.group.policy.is_at_most_once:
        start_attempt(state, attempt, attempt.assigned_at)  # it may have started
    attempt.reason = make_reason("abandoned_on_unreachable_site", site=attempt.site)
    if not attempt.pending_outcome:
        end_attempt(state, attempt, "killed", attempt.reason)
    if attempt.pending_outcome:  # its files cannot be collected either
        attempt.pending_outcome = "killed"
        handle_collection_completed(state, attempt, CollectionCompleted(attempt.id))


def _find_task_key(state: CoreState, task_id: str, find_task: TaskFinder) -> _TaskKey:
    group_name, number = find_task(task_id)
    if state.groups[group_name].table.states[number - 1] == REMOVED:
        raise NotFoundError(f"{task_id} was removed from the configuration.")
    return state.groups[group_name], number - 1


def _resolve_targets(
    state: CoreState, names: tuple[str, ...], find_task: TaskFinder
) -> tuple[list[_TaskKey], list[Job]]:
    """Return the distinct tasks and jobs that `names` refer to. A task id takes precedence over a job name."""
    if not names:
        raise InvalidActionError("Name the tasks or jobs to kill.")
    task_keys: dict[_TaskKey, None] = {}
    jobs: dict[Job, None] = {}
    jobs_by_name = _index_jobs_by_name(state)
    for name in names:
        try:
            task_keys[_find_task_key(state, name, find_task)] = None
        except UsageError as error:
            if not (named_jobs := jobs_by_name.get(name)):
                raise NotFoundError(f"{error} The run has no active job with that name either.") from None
            if len(choices := sorted({f"{job.site}/{name}" for job in named_jobs})) > 1:
                raise InvalidActionError(f"Several sites have a job {name}. Use {' or '.join(choices)}.") from None
            jobs |= dict.fromkeys(named_jobs)
    return list(task_keys), list(jobs)


def _index_jobs_by_name(state: CoreState) -> dict[str, list[Job]]:
    jobs_by_name: dict[str, list[Job]] = {}
    for job in state.jobs.values():
        for name in {job.scheduler_id, job.scheduler_id.partition(".")[0], job.name} - {""}:
            jobs_by_name.setdefault(name, []).append(job)
            jobs_by_name.setdefault(f"{job.site}/{name}", []).append(job)
    return jobs_by_name


def _describe_unreachable_sites(state: CoreState, targets: Iterable[Attempt | Job]) -> tuple[Reason, ...]:
    names = sorted({target.site for target in targets if state.sites[target.site].connection.is_unreachable})
    return tuple(make_reason("request_not_sent", site=name) for name in names)


def _stop_attempt(state: CoreState, attempt: Attempt, stop_reason: StopReason, *, force: bool) -> None:
    stop_attempt(state, attempt, stop_reason)
    if force:
        state.forced_attempts.append(attempt)


def _kill_task(state: CoreState, group: TaskGroup, index: int, stop_reason: StopReason, *, force: bool) -> bool:
    """Stop the task's live attempt, or cancel the task if it is waiting. Return whether either applied."""
    task = group.get_task(index)
    if attempt := task.attempt:
        _stop_attempt(state, attempt, stop_reason, force=force)
        if job := state.jobs.get(attempt.job_id):
            job.is_urgent = True
            if force and (len(job.attempts) == 1 or job.termination_step):
                terminate_job(state, job, force=True)
            elif job.phase is JobPhase.STUCK:
                abandon_killed_attempts(state, job)
        return True
    if stop_reason == "kill" and group.table.states[index] in _KILLABLE_STATES:
        close_task(state, task, CANCELLED)
        return True
    return False


def _kill_job(state: CoreState, job: Job, stop_reason: StopReason, *, force: bool) -> int:
    """Terminate `job`, and return the number of attempts stopped. Its prefetched attempts are only revoked."""
    running = [attempt for attempt in job.attempts.values() if attempt.phase is AttemptPhase.RUNNING]
    attempts = running or list(job.attempts.values())[: job.slot_count]
    for attempt in attempts:
        keeps_stop_reason = attempt.stop_reason and job.phase is JobPhase.STUCK
        _stop_attempt(state, attempt, attempt.stop_reason if keeps_stop_reason else stop_reason, force=force)
    terminate_job(state, job, force=force)
    return len(attempts)
