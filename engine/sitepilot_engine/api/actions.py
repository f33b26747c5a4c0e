"""Applies an operator's action through the running engine or, if there is none, through an offline engine."""

import os
from collections import Counter, defaultdict

from sitepilot_engine.api.rpc_client import send_request, wait_for_engine_exit
from sitepilot_engine.errors import UsageError
from sitepilot_engine.formatting import format_count
from sitepilot_engine.model.actions import Action, Cancel, Kill
from sitepilot_engine.model.login_prompts import PromptCallback
from sitepilot_engine.model.rpc_messages import ApplyActionRequest
from sitepilot_engine.model.states import JobPhase
from sitepilot_engine.store.reader import open_reader
from sitepilot_engine.store.run_directory import RunDirectory
lazy from sitepilot_engine.core.state.run import CoreState
lazy from sitepilot_engine.runtime.diagnostic_log import enable_diagnostic_log
lazy from sitepilot_engine.runtime.event_loop import Engine

_MAX_LISTED_JOBS = 50


def apply_action(run_directory: RunDirectory, action: Action, prompt_user: PromptCallback, run_option: str) -> str:
    """Apply `action` once, and describe its verified result. For Cancel, wait until the engine has exited."""
    request = ApplyActionRequest(action, request_id=os.urandom(16).hex())
    if response := send_request(run_directory, request):
        result = response.text
        if isinstance(action, Cancel):
            wait_for_engine_exit(run_directory)
    else:
        with run_directory.acquire_lock(), enable_diagnostic_log(run_directory):
            result = _apply_action_offline(run_directory, request, prompt_user, run_option)
    if isinstance(action, Cancel):
        return f"{result} {_describe_remaining_jobs(run_directory) or 'All its jobs have ended.'}"
    return result


def _apply_action_offline(
    run_directory: RunDirectory, request: ApplyActionRequest, prompt_user: PromptCallback, run_option: str
) -> str:
    action = request.action
    engine = Engine(run_directory, is_offline=True, prompt_user=prompt_user)
    try:
        # Cancel is idempotent, and one that an engine left incomplete must be continued, so it is not deduplicated.
        result = engine.apply_action(action, "" if isinstance(action, Cancel) else request.request_id)
    except UsageError:
        engine.close()
        raise
    if not isinstance(action, Cancel | Kill):
        engine.close()
        return f"{result} No engine is running: this takes effect at the next `sitepilot resume{run_option}`."
    engine.run()
    if isinstance(action, Cancel):
        return result
    remaining_jobs = _describe_remaining_jobs(run_directory, only_terminating=True)
    return "\n".join(filter(None, [result, *_describe_unverified_kills(engine.state, run_option), remaining_jobs]))


def _describe_unverified_kills(state: CoreState, run_option: str) -> list[str]:
    """Return a line for each site that has attempts with a pending stop request."""
    lines = []
    for site, attempt_count in Counter(attempt.site for attempt in state.stopping_attempts.values()).items():
        connection = state.sites[site].connection
        cause = "no end was recorded" if connection.is_up else f"{site} is unreachable ({connection.error_message})"
        lines.append(
            f"{format_count(attempt_count, 'task')} on {site} may still be running: {cause}. "
            f"`sitepilot resume{run_option}` retries."
        )
    return lines


def _describe_remaining_jobs(run_directory: RunDirectory, *, only_terminating: bool = False) -> str:
    """List the jobs that are not known to have ended, each with the cause. Return "" if there are none."""
    with open_reader(run_directory) as reader:
        jobs, status = reader.list_active_jobs(), reader.read_status()
    if only_terminating:
        jobs = [job for job in jobs if JobPhase(job.state) in (JobPhase.TERMINATING, JobPhase.STUCK)]
    if not jobs:
        return ""
    lines = [f"{format_count(len(jobs), 'job')} may still be running or queued:"]
    job_ids_by_cause = defaultdict(list)
    for job in jobs[:_MAX_LISTED_JOBS]:
        site = status.sites.get(job.site) if status else None
        cause = "removal could not be checked"
        if JobPhase(job.state) is JobPhase.STUCK:
            cause = job.reason
        elif site and (site.stale_since is not None or site.needs_login):
            cause += f", because {job.site} is unreachable"
        job_ids_by_cause[cause].append(f"{job.site}/{job.scheduler_id or job.name}")
    lines += (f"  {', '.join(job_ids)}: {cause}" for cause, job_ids in job_ids_by_cause.items())
    if len(jobs) > _MAX_LISTED_JOBS:
        lines.append(f"  and {len(jobs) - _MAX_LISTED_JOBS:,} more")
    return "\n".join([*lines, "Repeat the command to try again. With --force, their tasks are released unverified."])
