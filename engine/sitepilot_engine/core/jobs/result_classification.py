"""Pure functions from an exit record, or from the fate of a job, to an attempt's outcome and reason."""

from math import inf

from sitepilot_engine.core.events import AttemptEnded
from sitepilot_engine.core.state.job import AttemptResult, Job
from sitepilot_engine.core.state.records import Attempt
from sitepilot_engine.core.state.site import SiteModel
from sitepilot_engine.core.tasks.auto_limits import is_auto_limit
from sitepilot_engine.core.tasks.job_sizing import get_task_limit
from sitepilot_engine.formatting import get_last_line
from sitepilot_engine.model.plan import Resource
from sitepilot_engine.model.reasons import Reason, make_reason
from sitepilot_engine.model.site_layout import get_job_directory

_SUCCESS: AttemptResult = ("done", make_reason("exit_code", exit_code=0))
_SIGNAL_EXIT_BASE = 128
_SIGKILL_EXIT_CODE = _SIGNAL_EXIT_BASE + 9
# Only these signal numbers are the same on every platform.
_SIGNAL_NAMES = {1: "HUP", 2: "INT", 3: "QUIT", 4: "ILL", 6: "ABRT", 8: "FPE", 11: "SEGV", 13: "PIPE", 15: "TERM"}


def classify_exit_record(site: SiteModel, job: Job | None, attempt: Attempt, event: AttemptEnded) -> AttemptResult:
    """Return the result of `attempt`, whose worker recorded its end."""
    match event.cause:
        case "":
            return _classify_exit_code(site, job, attempt, event.exit_code)
        case "prepare" if attempt.task.group.config.has_task_directories:
            return "output", make_reason("directory_inaccessible", error=get_last_line(event.stderr))
        case "prepare":
            return "setup", make_reason("preparation_failed", error=get_last_line(event.stderr))
        case "container":
            return "setup", make_reason("labelled", label="container", reason=get_last_line(event.stderr))
        case "lost":
            return "lost", make_reason("slot_killed")
        case "full":
            return "setup", make_reason("exit_with_full_disk", exit_code=event.exit_code)
        case "walltime":
            return "walltime", _describe_limit_kill(attempt, "walltime")
        case "idle":
            return "idle", make_reason("idle_timeout_kill")
        case "memory" if job and job.slot_count > 1:
            return "shared_limit_exceeded", make_reason("shared_process_memory_kill", exit_code=event.exit_code)
        case "memory":
            limit_kill = _describe_limit_kill(attempt, "memory")
            return "memory", make_reason("process_memory_kill", exit_code=event.exit_code, reason=limit_kill)
        case "open-output":
            return "output", get_last_line(event.stderr).removeprefix("sitepilot: ")
        case "kill":
            return classify_stop(attempt)


def classify_stop(attempt: Attempt) -> AttemptResult:
    """Return the result of `attempt`, which was killed on the engine's request."""
    match attempt.stop_reason:
        case "relaunch":
            return "relaunched", make_reason("stopped_overdue")
        case "kill":
            return "killed", make_reason("killed_by_operator")
        case "requeue":
            return "killed", make_reason("stopped_for_requeue")
        case _:
            return "killed", make_reason("stopped_by_cancel")


def classify_unstarted(site: SiteModel, job: Job) -> AttemptResult | None:
    """Return the result for the attempts of `job`, whose worker never started. None means that they did not fail."""
    if job.indeterminate_since is not None:
        return ("refused", make_reason("job_not_created", reason=job.reason)) if job.reason else None
    if job.termination_cause in ("preempted", "cancelled"):
        return "evicted", make_reason("job_ended_in_queue", cause=job.termination_cause, scheduler_reason=job.reason)
    return "lost", _describe_missing_status(site, job)


def classify_interrupted(site: SiteModel, job: Job, attempt: Attempt) -> AttemptResult:
    """Return the result of `attempt`, which was running when the worker of `job` died."""
    cause = job.termination_cause
    if not job.scheduler_id and not job.worker_state:
        return "lost", make_reason("indeterminate_start", job=job.name)
    if has_reached_walltime(job, attempt):
        task_limit = _get_attempt_limit(attempt, "walltime") or inf
        had_whole_job = job.started_attempt_count <= job.slot_count and job.is_new_at(attempt.assigned_at)
        if had_whole_job or attempt.duration >= task_limit - 1:
            return "walltime", _describe_limit_kill(attempt, "walltime")
        return "shared_limit_exceeded", make_reason("shared_limit_kill", resource="walltime")
    # Where Slurm enforces memory limits without cgroups, it reports only SIGKILL.
    if cause == "memory" or (cause == "killed" and job.template.request.memory and not job.is_urgent):
        if job.slot_count == 1:
            return "memory", _describe_limit_kill(attempt, "memory")
        return "shared_limit_exceeded", make_reason("shared_limit_kill", resource="memory")
    if cause == "disk":
        return "output", job.reason
    if job.is_requeued:
        return "evicted", make_reason("job_restarted", scheduler_reason=job.reason)
    if cause == "preempted":
        return "evicted", make_reason("job_preempted", scheduler_reason=job.reason)
    if cause == "cancelled" or job.signalled_at or job.is_urgent:
        return "evicted", make_reason("job_terminated_externally", scheduler_reason=job.reason)
    return "lost", _describe_missing_status(site, job)


def has_reached_walltime(job: Job, attempt: Attempt) -> bool:
    """Return whether the walltime limit of `job` interrupted `attempt`, by the scheduler's report or the job's age."""
    job_age = get_job_age(job, attempt)
    # The scheduler's clock starts before the worker does.
    tolerance = 1 if job.termination_cause == "cancelled" else 1 + min(60, job_age / 20)
    is_at_limit = job_age + tolerance >= (job.walltime_limit or inf)
    has_no_other_cause = job.termination_cause in ("", "exited", "killed", "cancelled") and not job.is_requeued
    return job.termination_cause == "walltime" or (is_at_limit and has_no_other_cause)


def get_job_age(job: Job, attempt: Attempt) -> float:
    """Return the seconds for which `job` had run when `attempt` ended."""
    assert attempt.ended_at is not None
    return attempt.ended_at - (job.started_at or attempt.ended_at)


def _classify_exit_code(site: SiteModel, job: Job | None, attempt: Attempt, exit_code: int) -> AttemptResult:
    if exit_code == 0:
        return _SUCCESS
    if exit_code == _SIGKILL_EXIT_CODE:
        if job and job.slot_count > 1 and site.is_batch:
            return "shared_limit_exceeded", make_reason("sigkill_in_shared_job")
        if _get_attempt_limit(attempt, "memory") or is_auto_limit(attempt.task, attempt.site, "memory"):
            return "memory", make_reason("probable_memory_kill", reason=_describe_limit_kill(attempt, "memory"))
        return "exit", make_reason("exit_sigkill")
    if signal_name := _SIGNAL_NAMES.get(exit_code - _SIGNAL_EXIT_BASE):
        return "exit", make_reason("exit_signal", exit_code=exit_code, signal=signal_name)
    if exit_code == 126:
        return "exit", make_reason("exit_not_executable")
    if exit_code == 127 and "shared librar" not in attempt.stderr:  # the dynamic loader also exits with 127
        return "exit", make_reason("exit_not_found")
    return "exit", make_reason("exit_code", exit_code=exit_code)


def _get_attempt_limit(attempt: Attempt, resource: Resource) -> float | None:
    """An estimate may have changed since the assignment, and an attempt from format 1 has no stored limit."""
    if is_auto_limit(attempt.task, attempt.site, resource):
        return attempt.get_limit(resource)
    return get_task_limit(attempt.task, attempt.site, resource)


def _describe_limit_kill(attempt: Attempt, resource: Resource) -> Reason:
    limit = _get_attempt_limit(attempt, resource)
    if limit is None:
        return make_reason("queue_limit_kill", resource=resource)
    if resource == "walltime":
        return make_reason("walltime_limit_kill", seconds=limit)
    return make_reason("memory_limit_kill", byte_count=limit)


def _describe_missing_status(site: SiteModel, job: Job) -> Reason:
    if job.reason:
        end = make_reason("scheduler_says", scheduler_reason=job.reason)
    else:
        end = make_reason("end_not_reported") if site.is_batch else make_reason("worker_died")
    node = job.node or make_reason("unknown_node")
    path = f"{site.connection.root_directory}/{get_job_directory(job.id)}/journal"
    if job.worker_state:
        return make_reason("status_file_missing", path=path, job=job.scheduler_id or job.name, node=node, end=end)
    return make_reason("journal_empty", path=path, job=job.scheduler_id or job.name, node=node, end=end)
