"""What limits the run and each of its groups, or how the run ended."""

from collections.abc import Iterable
from typing import NamedTuple

from sitepilot_engine.core.health.idle_attempts import diagnose_idle_attempts
from sitepilot_engine.core.health.outage_detector import get_outage_deadline
from sitepilot_engine.core.health.restart_loops import exceeds_restart_period
from sitepilot_engine.core.jobs.input_waits import describe_held_tasks
from sitepilot_engine.core.run.shutdown import is_shutdown_complete
from sitepilot_engine.core.run.stall_detection import describe_stall, get_stall_timeout
from sitepilot_engine.core.scheduling.retry_delay import is_new_group_delayed, is_retry_delayed
from sitepilot_engine.core.scheduling.site_selection import SiteSelector
from sitepilot_engine.core.state.records import TaskGroup
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.site import SiteModel
from sitepilot_engine.core.state.task_table import (
    BLOCKED,
    CANCELLED,
    FAILED,
    QUEUED,
    RUNNING,
    SKIPPED,
    UNSELECTED,
    VERIFYING,
)
from sitepilot_engine.core.status.run_problems import (
    count_running_attempts,
    count_tasks,
    describe_downloads,
    describe_failures,
    find_run_problems,
    request_failure_cause,
)
from sitepilot_engine.core.status.site_diagnosis import (
    describe_freeze,
    describe_full_slots,
    diagnose_site,
    get_site_state,
)
from sitepilot_engine.core.tasks.auto_limits import admit_new_task
from sitepilot_engine.model.reasons import Diagnosis, Message, Reason, join_reasons, make_reason, split_reasons
from sitepilot_engine.model.states import TASK_STATES, JobPhase, SiteState


class RunDiagnosis(NamedTuple):
    run: Diagnosis
    sites: dict[str, Diagnosis]
    site_states: dict[str, SiteState]
    groups: dict[str, Message]  # in stage order: why the group's waiting tasks wait


def diagnose_run(state: CoreState, *, is_engine_exiting: bool) -> RunDiagnosis:
    sites = {name: diagnose_site(state, site) for name, site in state.sites.items()}
    site_states = {name: get_site_state(state, site) for name, site in state.sites.items()}
    stages = sorted(state.groups.values(), key=lambda group: group.table.stage)
    reasons: dict[object, Message] = {}  # most small groups wait for the same reason, which is derived once
    groups = {}
    for group in stages:
        is_shareable = group.table.ready_count and not group.table.retry_queues
        key = (group.comparison_group, *group.config.requirements) if is_shareable else group
        if key not in reasons:
            reasons[key] = _diagnose_group(state, group, sites, site_states)
        groups[group.name] = reasons[key]
    run = _diagnose_interrupted_engine(state) if is_engine_exiting else None
    if run is None:
        run = _diagnose_shutdown(state, sites) if state.shutdown_reason else _diagnose_active_run(state, sites, groups)
    return RunDiagnosis(run, sites, site_states, groups)


def _get_site_errors(sites: dict[str, Diagnosis]) -> tuple[Reason, ...]:
    return tuple(make_reason("labelled", label=name, reason=site.reason) for name, site in sites.items() if site.advice)


def _get_collection_error(state: CoreState) -> Message:
    return next((error for site in state.sites.values() for error in site.blocked_collections.values()), "")


def _diagnose_interrupted_engine(state: CoreState) -> Diagnosis | None:
    """Return the diagnosis for an engine that exits before its shutdown is complete, or None."""
    unverified_count = sum(job.phase is not JobPhase.STUCK for job in state.jobs.values())
    if state.shutdown_reason == "cancelled" and unverified_count and not is_shutdown_complete(state):
        return Diagnosis(make_reason("cancel_unverified", count=unverified_count), make_reason("cancel_again"))
    if state.shutdown_reason:
        return None
    if state.jobs:
        return Diagnosis(
            make_reason("engine_stopped_with_jobs", count=len(state.jobs)), make_reason("resume_or_cancel")
        )
    return Diagnosis(make_reason("engine_stopped"), make_reason("resume"))


def _diagnose_blocker(state: CoreState, sites: dict[str, Diagnosis]) -> Diagnosis | None:
    """Return what keeps the whole run from continuing, if anything does."""
    if state.disk_errors:
        return Diagnosis(state.disk_error, make_reason("free_disk_space"))
    if error := _get_collection_error(state):
        return Diagnosis(error, make_reason("make_path_writable"))
    if state.settings.paused:
        return Diagnosis(make_reason("paused_by_operator"), make_reason("unpause"))
    if state.blocking_tasks:
        task = next(iter(state.blocking_tasks))
        return Diagnosis(make_reason("blocked_by_failure", task=task.name), make_reason("retry_failed"))
    if state.held_tasks and not state.attempts:
        return Diagnosis(describe_held_tasks(state))
    if state.stalled_since is not None:
        remaining_seconds = state.stalled_since + get_stall_timeout(state) - state.now
        deadline = "" if state.is_interactive else make_reason("stops_in", seconds=remaining_seconds)
        return Diagnosis(describe_stall(state, deadline, _get_site_errors(sites)))
    return None


def _diagnose_active_run(state: CoreState, sites: dict[str, Diagnosis], groups: dict[str, Message]) -> Diagnosis:
    """Lead with what blocks the run, or else with its problems. What the remaining tasks wait for comes last."""
    problems = find_run_problems(state, sites)
    advice = problems.advice or next((site.advice for site in sites.values() if site.advice), "")
    if blocker := _diagnose_blocker(state, sites):
        return Diagnosis(join_reasons([blocker.reason, describe_failures(state)]), blocker.advice or advice)
    if group := next((state.groups[name] for name in groups if state.groups[name].table.ready_count), None):
        other_reasons = join_reasons(_omit_sites(split_reasons(groups[group.name]), problems.site_names))
        waiting_count = group.table.count_by_state()["waiting"]
        progress = [make_reason("tasks_waiting", count=waiting_count, group=group.name, reason=other_reasons)]
        if not (advice or problems.is_download_bound):
            advice = _suggest_more_slots(state, group, sites)
        return Diagnosis(join_reasons([*problems.reasons, *progress]), advice)
    last_tasks = _omit_sites(_describe_last_tasks(state, sites, groups), problems.site_names)
    if idle := diagnose_idle_attempts(state):  # they may be all that keeps the run from ending
        last_tasks, advice = [idle.reason, *last_tasks], idle.advice
    reason = join_reasons(dict.fromkeys([*problems.reasons, *last_tasks])) or make_reason(
        "awaiting_tasks" if state.is_open else "starting"
    )
    has_live_tasks = count_tasks(state, QUEUED) or count_tasks(state, RUNNING)
    return Diagnosis(reason, advice if has_live_tasks else problems.advice)


def _omit_sites(reasons: Iterable[Message], site_names: list[str]) -> list[Message]:
    return [
        reason
        for reason in reasons
        if isinstance(reason, str) or reason.arguments.get("label", reason.arguments.get("site")) not in site_names
    ]


def _suggest_more_slots(state: CoreState, group: TaskGroup, sites: dict[str, Diagnosis]) -> Message:
    """Name the largest site on which only the slot limit keeps `group` from running more tasks."""
    full_sites = [site for site in state.get_candidate_sites(group) if _is_only_full(site, sites[site.name])]
    if site := max(full_sites, key=lambda site: (site.is_batch, site.slot_limit), default=None):
        slot_count = site.slot_limit + min(site.slot_limit, group.table.ready_count)
        if site.is_batch:
            return make_reason("add_slots", site=site.name, count=slot_count)
        return make_reason("add_local_slots", site=site.name, count=slot_count)
    return ""


def _describe_last_tasks(state: CoreState, sites: dict[str, Diagnosis], groups: dict[str, Message]) -> list[Message]:
    """Describe a run in which every ready task has been assigned."""
    reasons = [describe_downloads(state)]
    if running_count := count_running_attempts(state):
        reasons.append(make_reason("tasks_running", count=running_count))
    for name, site in state.sites.items():
        if site.assigned_attempts or (sites[name].advice and site.domain.running_attempts):
            reasons.append(make_reason("labelled", label=name, reason=sites[name].reason))
    if verifying_count := count_tasks(state, VERIFYING):
        reasons.append(make_reason("tasks_verifying", count=verifying_count))
    if blocked_group := next((name for name in groups if state.groups[name].table.counts[BLOCKED]), None):
        reasons.append(make_reason("group_waits", group=blocked_group, reason=groups[blocked_group]))
    return reasons


def _diagnose_shutdown(state: CoreState, sites: dict[str, Diagnosis]) -> Diagnosis:
    if not is_shutdown_complete(state):
        return Diagnosis(make_reason("verifying_job_exits", count=len(state.jobs)))
    diagnosis = _diagnose_shutdown_reason(state, sites)
    if count_tasks(state, FAILED) and state.shutdown_reason in ("finished", "stopped_on_failure"):
        diagnosis = Diagnosis(request_failure_cause(diagnosis.reason), diagnosis.advice)
    jobs = [
        job for job in state.jobs.values() if job.is_draining and (job.worker_state != "exited" or job.is_cancel_sent)
    ]
    if not jobs:
        return diagnosis
    names = ", ".join(f"{job.site}/{job.scheduler_id or job.name}" for job in jobs[:20])
    reason = join_reasons([diagnosis.reason, make_reason("jobs_not_cancelled", count=len(jobs), jobs=names)])
    return Diagnosis(reason, make_reason("force_cancel", advice=diagnosis.advice))


def _diagnose_shutdown_reason(state: CoreState, sites: dict[str, Diagnosis]) -> Diagnosis:
    match state.shutdown_reason:
        case "finished":
            counts = {TASK_STATES[each]: count_tasks(state, each) for each in (FAILED, SKIPPED, CANCELLED)}
            parts = tuple(
                make_reason("state_count", count=count, state=name) for name, count in counts.items() if count
            )
            if causes := [each.expansion_error for each in state.table_index.expandable_tables if each.expansion_error]:
                reason = join_reasons([make_reason("finished_with", counts=parts), *causes])
                return Diagnosis(reason, make_reason("resume_expansion"))
            if unselected_count := count_tasks(state, UNSELECTED):
                reason = make_reason("selection_finished", counts=parts, count=unselected_count)
                advice = make_reason("resume_failed") if counts["failed"] else make_reason("resume_unselected")
                return Diagnosis(reason, advice)
            reason = make_reason("finished_with", counts=parts) if parts else make_reason("all_done")
            return Diagnosis(reason, make_reason("resume_failed") if counts["failed"] else "")
        case "stopped_on_failure":
            return Diagnosis(make_reason("stopped_on_failure"), make_reason("resume_failed"))
        case "allocation_ending":
            return Diagnosis(make_reason("allocation_ending"), make_reason("resume_unfinished"))
        case "cancelled":
            return Diagnosis(make_reason("run_cancelled"), make_reason("resume_unfinished"))
        case _:
            errors = state.disk_error or _get_collection_error(state)
            if state.held_tasks and not errors:
                reason = make_reason("stopped_on_input", reason=describe_held_tasks(state))
                return Diagnosis(reason, make_reason("resume_after_fix"))
            return Diagnosis(
                make_reason("stopped_on_stall", errors=errors or _get_site_errors(sites)),
                make_reason("resume_after_fix"),
            )


def _diagnose_group(
    state: CoreState, group: TaskGroup, sites: dict[str, Diagnosis], site_states: dict[str, SiteState]
) -> Message:
    """List the unavailable sites, then the others by free slots, and last those that are only full."""
    if not group.table.ready_count:
        if group.table.expansion_error:
            return group.table.expansion_error
        if group.table.counts[BLOCKED]:
            if group.table.expansion == "pending":
                return make_reason("not_expanded", groups=", ".join(group.config.sweep_sources))
            if state.held_tasks and not any(each.predecessor.unfinished_count for each in group.table.dependencies):
                return describe_held_tasks(state)
            return make_reason("waits_for_groups", groups=", ".join(group.config.after))
        if group.table.counts[SKIPPED]:
            return make_reason("predecessors_failed", groups=", ".join(group.config.after))
        if group.table.counts[VERIFYING]:
            return make_reason("tasks_verifying", count=group.table.counts[VERIFYING])
        return make_reason("not_selected") if group.table.counts[UNSELECTED] else ""
    if state.is_dispatch_blocked:
        return make_reason("run_paused") if state.settings.paused else make_reason("dispatch_blocked")
    reasons, selector = [], SiteSelector(state, group)
    if (deadline := get_outage_deadline(state, group.comparison_group)) is not None:
        reasons.append(make_reason("possible_outage", seconds=deadline - state.now))
    allowed_sites = sorted((state.sites[name] for name in group.config.requirements), key=lambda site: -site.free_slots)
    available_sites = [site for site in allowed_sites if site_states[site.name] == "candidate"]
    full_sites = [site for site in available_sites if _is_only_full(site, sites[site.name])]
    if available_sites:  # otherwise each site's full reason is listed
        reasons += [
            _describe_unavailable_site(site, site_states[site.name])
            for site in allowed_sites
            if site not in available_sites
        ]
    for site in available_sites or allowed_sites:
        if site not in full_sites:
            reason = _explain_unused_site(state, group, selector, site) or sites[site.name].reason
            reasons.append(make_reason("labelled", label=site.name, reason=reason))
    if full_sites:
        slots_in_use = describe_full_slots(sum(site.slot_limit for site in full_sites))
        reasons.append(make_reason("on_sites", reason=slots_in_use, sites=", ".join(site.name for site in full_sites)))
    return join_reasons(reasons)


def _is_only_full(site: SiteModel, diagnosis: Diagnosis) -> bool:
    is_transferring = any(transferred_bytes for transferred_bytes, _ in site.transfers.values())
    has_queued_work = site.is_batch and len(site.domain.running_attempts) < site.slot_limit
    return 0 < site.slot_limit <= site.used_slots and not (diagnosis.advice or has_queued_work or is_transferring)


def _describe_unavailable_site(site: SiteModel, site_state: SiteState) -> Reason:
    if site.connection.state == "needs login":
        return make_reason("site_needs_login", site=site.name, error="")
    if site.connection.state == "down":
        return make_reason("site_unreachable", site=site.name)
    if site.domain.frozen_until is not None:
        return make_reason("domain_is", domain=site.name, reason=make_reason("frozen_by_operator"))
    if site_state == "probing":
        return make_reason("site_probing", site=site.name)
    return make_reason("site_frozen", site=site.name)


def _explain_unused_site(state: CoreState, group: TaskGroup, selector: SiteSelector, site: SiteModel) -> Message:
    """Return why the free slots of `site` get no task of `group`, or "" if the site's own diagnosis explains it."""
    domain = group.comparison_group.domains[site.name]
    if not site.connection.is_up or not site.domain.accepts_work or site.free_slots <= 0 or site.submission.error:
        return ""
    if not domain.accepts_work:
        return describe_freeze(state, domain)
    if group.table.site_input_checks.get(site.name) == "pending":
        return make_reason("checking_site_inputs")
    if not group.table.has_ready_task_for(site.name):
        return make_reason("site_inputs_elsewhere")
    if selector.is_throttled(site):
        return make_reason("throttled")
    if is_new_group_delayed(state, group, site):
        return make_reason("new_group_delayed")
    if exceeds_restart_period(state, site, group):
        return make_reason("restart_period_too_short")
    if selector.is_too_slow(site):
        return make_reason("faster_sites_suffice")
    if (task := group.find_ready_task()) and not admit_new_task(task, site.name, state.now):
        return make_reason("awaiting_peaks")
    if selector.select_task(site):
        return make_reason("submitting")
    first_retries = (group.get_task(next(iter(indexes))) for indexes in group.table.retry_queues.values())
    is_delayed = any(is_retry_delayed(state, task) for task in first_retries)
    return make_reason("retries_delayed") if is_delayed else make_reason("retries_wait")
