"""Stops a headless run in which no site has been able to run tasks for the stall timeout."""

from collections.abc import Iterator

from sitepilot_engine.core import thresholds
from sitepilot_engine.core.health.outage_detector import get_outage_deadline
from sitepilot_engine.core.jobs.input_waits import describe_held_tasks
from sitepilot_engine.core.jobs.termination import drain_job, expect_job_exit
from sitepilot_engine.core.run.shutdown import begin_shutdown
from sitepilot_engine.core.state.records import Attempt, AttemptPhase, FailureDomain, TaskGroup
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.site import SiteModel
from sitepilot_engine.core.state.task_table import VERIFYING
from sitepilot_engine.core.tasks.attempt_control import stop_attempt
from sitepilot_engine.model.reasons import Message, Reason, make_reason
from sitepilot_engine.model.states import JobPhase


def check_stall_timeout(state: CoreState) -> None:
    if state.shutdown_reason or not _is_stalled(state):
        state.stalled_since = None
        return
    if state.stalled_since is None:
        state.stalled_since, state.is_stall_reported = state.now, False
    stalled_seconds, timeout_seconds = state.now - state.stalled_since, get_stall_timeout(state)
    if not state.is_interactive and stalled_seconds >= timeout_seconds and not _is_probe_running(state):
        _cancel_queued_probes(state)
        begin_shutdown(state, "stalled")
    elif not state.is_stall_reported and stalled_seconds >= min(thresholds.STALL_ALERT_SECONDS, timeout_seconds / 2):
        state.is_stall_reported = True
        deadline = "" if state.is_interactive else make_reason("stops_in", seconds=timeout_seconds - stalled_seconds)
        state.log(describe_stall(state, deadline), kind="alert")


def describe_stall(state: CoreState, deadline: Message, site_errors: tuple[Reason, ...] = ()) -> Reason:
    """While no task is ready, one that waits for an input is the cause, however many sites work."""
    if state.held_tasks and not any(state.iter_ready_groups()):
        return make_reason("stalled_on_input", reason=describe_held_tasks(state), deadline=deadline)
    return make_reason("run_stalled", deadline=deadline, site_errors=site_errors or "")


def get_stall_timeout(state: CoreState) -> float:
    """Return the seconds a headless run may stall: `policy.give_up_after`, or a multiple of the task duration."""
    if state.policy.give_up_after is not None:
        return state.policy.give_up_after
    if not any(map(_has_run_tasks, state.sites.values())):
        return thresholds.INITIAL_STALL_TIMEOUT_SECONDS
    task_duration = max(map(state.estimate_task_duration, state.comparison_groups))
    min_seconds = 2 * thresholds.INITIAL_STALL_TIMEOUT_SECONDS
    if any(not site.connection.is_up or site.submission.error for site in state.sites.values()):
        min_seconds = thresholds.UNREACHABLE_STALL_TIMEOUT_SECONDS
    return min(thresholds.MAX_WAIT_SECONDS, max(min_seconds, thresholds.OUTAGE_TASK_DURATIONS * task_duration))


def _iter_probes(site: SiteModel) -> Iterator[Attempt]:
    return (domain.probe for domain in (site.domain, *site.group_domains) if domain.probe)


def _is_probe_running(state: CoreState) -> bool:
    probes = (probe for site in state.sites.values() if site.connection.is_up for probe in _iter_probes(site))
    return any(probe.started_at is not None and not _is_in_stuck_job(state, probe) for probe in probes)


def _is_in_stuck_job(state: CoreState, attempt: Attempt) -> bool:
    return attempt.job_id in state.jobs and state.jobs[attempt.job_id].phase is JobPhase.STUCK


def _cancel_queued_probes(state: CoreState) -> None:
    for site in state.sites.values():
        for probe in _iter_probes(site):
            if probe.phase is AttemptPhase.ASSIGNED and (job := site.jobs.get(probe.job_id)):
                stop_attempt(state, probe, "cancel")
                drain_job(state, job)
                expect_job_exit(state, job)


def _has_run_tasks(site: SiteModel) -> bool:
    domain = site.domain
    return bool(domain.done_count or domain.running_attempts or (not site.connection.is_up and domain.live_count))


def _is_stalled(state: CoreState) -> bool:
    """Return whether each unfinished task has an unknown state or no usable site. Pauses and queues do not count."""
    if state.settings.paused or state.is_offline or not state.has_unfinished_tasks:
        return False
    if state.blocking_tasks and not state.attempts:
        return False
    if state.disk_errors:
        return True
    if any(map(_has_productive_attempts, state.sites.values())):
        return False
    if any(group.table.counts[VERIFYING] for group in state.iter_unfinished_groups()):
        return False
    return not any(_can_make_progress(state, group) for group in state.iter_ready_groups())


def _has_productive_attempts(site: SiteModel) -> bool:
    stuck_count = sum(len(job.attempts) for job in site.watched_jobs.values() if job.phase is JobPhase.STUCK)
    probe_count = sum(map(_has_inconclusive_probe, (site.domain, *site.group_domains)))
    unproductive_count = stuck_count + probe_count + len(site.blocked_collections)
    return site.connection.state in ("up", "connecting") and site.domain.live_count > unproductive_count


def _has_inconclusive_probe(domain: FailureDomain) -> bool:
    """In a faulty domain a start is no evidence, because the worker's preparation may still fail."""
    is_faulty = domain.incident is not None and domain.incident.kind == "faulty"
    return domain.probe is not None and (domain.probe.started_at is None or is_faulty)


def _can_make_progress(state: CoreState, group: TaskGroup) -> bool:
    if state.blocking_tasks:
        return False
    sites = (state.sites[name] for name in group.config.requirements if group.table.has_ready_task_for(name))
    has_usable_site = any(
        _is_wait_expected(site) or (state.is_candidate_site(site, group) and not site.submission.is_scheduler_down)
        for site in sites
    )
    return has_usable_site or get_outage_deadline(state, group.comparison_group) is not None


def _is_wait_expected(site: SiteModel) -> bool:
    probe_job = site.jobs.get(site.domain.probe.job_id) if site.domain.probe else None
    is_probe_queued = probe_job is not None and probe_job.phase is JobPhase.QUEUED
    return (
        site.connection.state == "connecting"
        or site.domain.frozen_until is not None
        or not site.slot_limit
        or (is_probe_queued and site.connection.is_up and site.domain.done_count > 0)
    )
