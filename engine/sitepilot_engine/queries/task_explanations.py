"""Explains the state of one task: its command, its attempts, its files and a suggested action."""

import time
from collections.abc import Callable
from heapq import nsmallest
from itertools import compress, count

from sitepilot_engine.core.thresholds import MAX_EVICTIONS
from sitepilot_engine.formatting import format_count, format_duration, format_time
from sitepilot_engine.model.reasons import Message, get_reason_code, make_reason, render_message
from sitepilot_engine.model.site_layout import get_attempt_directory, get_output_store_directory
from sitepilot_engine.model.states import UNFINISHED_STATES, Blame, JobPhase
from sitepilot_engine.model.status import Status
from sitepilot_engine.model.views import AttemptView, Explanation, TaskView
from sitepilot_engine.queries.evidence import MAX_EVIDENCE_ITEMS, describe_stderr, format_events, format_sentence
from sitepilot_engine.queries.undeclared_inputs import suggest_undeclared_input
from sitepilot_engine.queries.usage import describe_attempt_usage
from sitepilot_engine.store.reader import TaskKey
from sitepilot_engine.store.task_reader import TaskReader
lazy from sitepilot_engine.store.task_results import read_rerun_reason

type StalenessDescriber = Callable[[TaskKey], tuple[Message, list[str]]]  # what has changed, or "", and notes

_MAX_COMMAND_LENGTH = 400
_OUTPUT_DESCRIPTIONS = {
    "local": "Its outputs were downloaded to {base_directory}.",
    "site": "It left an output on the site, which `sitepilot fetch` downloads: {path}",
    "temporary": "It left an output on the site, until the last task that reads it is done: {path}",
}
_BLAME_LABELS: dict[Blame | None, str] = {
    "task": "The task's fault",
    "node": "The node's fault",
    "site": "The site's fault",
    "operator": "Stopped by the operator",
    None: "Not attributed",
}


def explain_task(
    reader: TaskReader,
    status: Status,
    key: TaskKey,
    cleanup_markers: dict[str, int],
    describe_staleness: StalenessDescriber | None,
    *,
    is_brief: bool,
) -> Explanation:
    """Explain the task `key`. `is_brief` omits its parameters and attempts.

    `cleanup_markers` has, by site, the id of the last attempt whose files `clean` has removed.
    """
    task = reader.get_task(key)
    reason, suggestion = _describe_state(reader, status, key[0], task)
    change, evidence = describe_staleness(key) if task.state == "done" and describe_staleness else ("", [])
    if change:
        reason = format_sentence(f"{task.id} is done, but stale", render_message(change))
        is_live = status.state in ("running", "paused")
        suggestion = make_reason("reload_stale") if is_live else make_reason("resume_stale")
    evictions = [attempt for attempt in task.attempts if attempt.outcome == "evicted"]
    if evictions and task.state in UNFINISHED_STATES:
        evidence.append(
            f"It has been evicted {format_count(len(evictions), 'time')}. "
            f"The limit is {MAX_EVICTIONS} evictions that advance no checkpoint."
        )
        site = status.sites.get(task.attempts[-1].site)
        if site and get_reason_code(site.diagnosis.reason) == "restart_loop":
            reason = f"{format_sentence(task.attempts[-1].site, site.reason)} {reason}"
            suggestion = site.diagnosis.advice
    if rerun_reason := read_rerun_reason(reader.database, *key):
        evidence.append(format_sentence("Reason for its latest rerun", rerun_reason))
    elif task.state == "waiting" and task.attempts and task.attempts[-1].outcome == "done":
        evidence.append("It keeps its result, unless the results of its predecessors change.")
    if status.state == "stopped" and task.state in UNFINISHED_STATES:
        evidence.append("The run is stopped: this is the last known state.")
        suggestion = status.diagnosis.advice
    if task.state == "skipped" and reader.catalog.plan.groups[key[0]].sweep_sources:
        group_status = status.groups[key[0]]
        if group_status.reason and not group_status.tasks["waiting"]:  # otherwise the reason is that of those tasks
            reason = format_sentence(f"{task.id} is skipped", group_status.reason)
            suggestion = status.diagnosis.advice or suggestion
    elif task.state == "waiting" and (note := reader.catalog.describe_unexpanded_group(key[0])):
        reason = format_sentence(f"{task.id} is waiting", render_message(note))
    if task.params and not is_brief:
        evidence.append(", ".join(f"{name} = {value}" for name, value in task.params.items()))
    evidence += _describe_command(reader, key, task)
    if task.state in ("waiting", "skipped"):
        evidence += _describe_unfinished_predecessors(reader, key)
    if not is_brief:
        for number, each in enumerate(task.attempts, 1):
            usage = describe_attempt_usage(each)
            evidence.append(_describe_attempt(number, each) + (usage and f" It used {usage}."))
    if attempt := task.last_started_attempt:
        evidence += describe_stderr(reader.read_stderr_tail(attempt.id), attempt.reason)
        evidence += _describe_files(reader, status, key, attempt, cleanup_markers)
    evidence += format_events(reader.list_events(task_id=task.id, limit=MAX_EVIDENCE_ITEMS))
    return Explanation(reason=reason, evidence=evidence, suggestion=suggest_undeclared_input(reader, key) or suggestion)


def _describe_state(reader: TaskReader, status: Status, group: str, task: TaskView) -> tuple[str, Message]:
    """Return a sentence about the state of `task`, and the suggested action."""
    attempt = task.attempts[-1] if task.attempts else None
    match task.state:
        case "done":
            return f"{task.id} is done" + (f", on {_format_location(attempt)}." if attempt else "."), ""
        case "failed":
            statement = f"{task.id} failed after {format_count(len(task.attempts), 'attempt')}"
            suggestion = make_reason("inspect_and_retry", task=task.id)
            return format_sentence(statement, attempt.reason if attempt else ""), suggestion
        case "cancelled":
            return f"{task.id} was cancelled by an operator.", make_reason("retry_task", task=task.id)
        case "skipped":
            return f"{task.id} is skipped: a task that it waits for did not succeed.", make_reason("retry_predecessor")
        case "running" if attempt and attempt.started_at:
            age_seconds, overdue_seconds = time.time() - attempt.started_at, status.groups[group].overdue_threshold
            statement = f"{task.id} has run for {format_duration(age_seconds)} on {_format_location(attempt)}"
            if attempt.idle_since is not None:
                idle_time = format_duration(time.time() - attempt.idle_since)
                statement += f", and is idle: it has used no CPU and written nothing for {idle_time}"
                return format_sentence(statement, attempt.reason), make_reason("requeue_task", task=task.id)
            if overdue_seconds is None or age_seconds <= overdue_seconds:
                return format_sentence(statement, attempt.reason), make_reason("follow_log", task=task.id)
            statement += f", and is overdue: other tasks of its group end within {format_duration(overdue_seconds)}"
            return format_sentence(statement, attempt.reason), make_reason("requeue_task", task=task.id)
        case "queued" | "running" if attempt:
            site = status.sites.get(attempt.site)
            return _describe_queued_attempt(reader, attempt), site.diagnosis.advice if site else ""
        case _:
            reason = status.groups[group].reason or status.reason
            return format_sentence(f"{task.id} is waiting", reason), status.diagnosis.advice


def _describe_queued_attempt(reader: TaskReader, attempt: AttemptView) -> str:
    job_state, job_reason = reader.find_job_state(attempt.id) or (JobPhase.SUBMITTING.value, "")
    job = f"its job {attempt.scheduler_id}" if attempt.scheduler_id else "its job"
    activity = "runs other attempts first" if JobPhase(job_state) is JobPhase.RUNNING else f"is {job_state}"
    age = format_duration(time.time() - attempt.assigned_at)
    statement = f"{attempt.task_id} has been queued on {attempt.site} for {age}; {job} {activity}"
    return format_sentence(statement, attempt.reason or job_reason)


def _describe_attempt(attempt_number: int, attempt: AttemptView) -> str:
    heading = f"Attempt {attempt_number} on {_format_location(attempt)}"
    if attempt.scheduler_id:
        heading += f", job {attempt.scheduler_id}"
    if not attempt.outcome:
        event, timestamp = ("started", attempt.started_at) if attempt.started_at else ("queued", attempt.assigned_at)
        return format_sentence(f"{heading}, {event} at {format_time(timestamp)}", attempt.reason)
    if attempt.started_at and attempt.ended_at:
        heading += f", ran {format_duration(attempt.ended_at - attempt.started_at)}"
    if attempt.outcome == "done":
        return f"{heading}: done."
    attribution = format_sentence(_BLAME_LABELS[attempt.blame], attempt.evidence)
    return f"{format_sentence(heading, attempt.reason or attempt.outcome)} {attribution}"


def _describe_command(reader: TaskReader, key: TaskKey, task: TaskView) -> list[str]:
    """Return the first line of the task's command in the current configuration, for the site of its last attempt."""
    plan = reader.catalog.plan
    sites = plan.groups[key[0]].requirements or plan.sites  # the run may no longer use any of the group's sites
    site = task.attempts[-1].site if task.attempts and task.attempts[-1].site in sites else next(iter(sites))
    command = reader.catalog.build_task_spec(*key, site).command
    first_line, _, other_lines = command.strip().partition("\n")
    if task.params == {"command": first_line}:  # a task of a command list
        return []
    is_truncated = other_lines or len(first_line) > _MAX_COMMAND_LENGTH
    return [f"Its command: {first_line[:_MAX_COMMAND_LENGTH]}{' …' if is_truncated else ''}"]


def _describe_unfinished_predecessors(reader: TaskReader, key: TaskKey) -> list[str]:
    """Return a line for each group in which the task has unfinished predecessors, naming failed tasks first."""
    (group, task_number), catalog = key, reader.catalog
    lines = []
    for predecessor in catalog.plan.groups[group].after:
        keys, predecessor_keys = catalog.get_dependency_keys(group, predecessor)
        unfinished_states = {
            number: state
            for number in compress(count(1), map(keys[task_number - 1].__eq__, predecessor_keys))
            if (state := reader.get_task_state(predecessor, number)) not in ("done", None)
        }
        listed = nsmallest(MAX_EVIDENCE_ITEMS, unfinished_states.items(), key=lambda item: item[1] != "failed")
        if names := ", ".join(f"{catalog.format_task_id(predecessor, number)} ({state})" for number, state in listed):
            omitted_count = len(unfinished_states) - len(listed)
            lines.append(f"It waits for {names}" + (f" and {omitted_count:,} more." if omitted_count else "."))
    return lines


def _describe_files(
    reader: TaskReader, status: Status, key: TaskKey, attempt: AttemptView, cleanup_markers: dict[str, int]
) -> list[str]:
    site, group = status.sites.get(attempt.site), reader.catalog.plan.groups[key[0]]
    if not site or not site.root_directory:
        return []
    if attempt.outcome == "done" and group.outputs:
        store_directory = f"{site.host}:{site.root_directory}/{get_output_store_directory(group.base_directory)}"
        is_cleaned = attempt.id <= cleanup_markers.get(attempt.site, 0)
        lines = [
            _OUTPUT_DESCRIPTIONS[output.retention].format(
                base_directory=group.base_directory, path=f"{store_directory}/{output.path}".removeprefix(":")
            )
            if output.retention == "local" or not is_cleaned
            else f"`sitepilot clean` has removed its files from {attempt.site}."
            for output in reader.catalog.get_outputs(*key)
        ]
        return list(dict.fromkeys(lines))
    directory = ""
    if attempt.site in reader.catalog.plan.sites:
        directory = reader.catalog.build_task_spec(*key, attempt.site).directory
    if not directory and attempt.id <= cleanup_markers.get(attempt.site, 0):
        return [f"`sitepilot clean` has removed its files from {attempt.site}, and kept its logs."]
    directory = directory or f"{site.root_directory}/{get_attempt_directory(attempt.id)}"
    return [f"Its files are in {site.host}:{directory}" if site.host else f"Its files are in {directory}"]


def _format_location(attempt: AttemptView) -> str:
    return f"{attempt.site}/{attempt.node}" if attempt.node else attempt.site
