"""Why a site is in its current state, and what an operator can do about it."""

from collections.abc import Iterator
from math import inf

from sitepilot_engine.core.health.circuit_breaker import get_active_comparison_groups, get_next_probe_time
from sitepilot_engine.core.health.restart_loops import describe_restart_loop, get_restart_loop_advice
from sitepilot_engine.core.state.job import Job
from sitepilot_engine.core.state.records import FailureDomain
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.site import SiteModel
from sitepilot_engine.model.reasons import Diagnosis, Message, Reason, join_reasons, make_reason
from sitepilot_engine.model.states import JobPhase, SiteState

_SLOW_SETUP_SECONDS = 30
_MIN_REPORTED_WAIT_SECONDS = 2


def get_site_state(state: CoreState, site: SiteModel) -> SiteState:
    return "frozen" if site.connection.is_unreachable else _get_effective_domain(state, site).effective_state


def diagnose_site(state: CoreState, site: SiteModel) -> Diagnosis:
    name, connection, domain = site.name, site.connection, _get_effective_domain(state, site)
    if connection.state == "needs login":
        return Diagnosis(make_reason("needs_login", error=connection.error_message), make_reason("log_in", site=name))
    if connection.state == "down":
        return Diagnosis(connection.error_message, make_reason("reconnecting", site=name))
    if domain.frozen_until is not None:
        return Diagnosis(describe_freeze(state, domain), make_reason("thaw", site=name))
    if connection.state == "connecting":
        return Diagnosis(make_reason("connecting"))
    if not domain.accepts_work:
        return Diagnosis(describe_freeze(state, domain), make_reason("thaw_after_fix", site=name))
    if stuck_jobs := [job for job in site.watched_jobs.values() if job.phase is JobPhase.STUCK]:
        job = stuck_jobs[0]
        force_advice = "" if job.is_forced else make_reason("force_kill", job=_get_qualified_id(job))
        reason = make_reason("jobs_stuck", count=len(stuck_jobs), reason=job.reason)
        return Diagnosis(reason, make_reason("contact_administrator", advice=force_advice))
    if site.submission.error:
        return Diagnosis(site.submission.error, make_reason("resubmitting", site=name))
    if site.evictions.restart_period is not None:
        return Diagnosis(describe_restart_loop(site), get_restart_loop_advice(state, site))
    findings = list(_iter_findings(state, site)) or [Diagnosis(_describe_idle_site(state, site))]
    advice = next((finding.advice for finding in findings if finding.advice), "")
    return Diagnosis(join_reasons(finding.reason for finding in findings), advice)


def describe_freeze(state: CoreState, domain: FailureDomain) -> Reason:
    if domain.frozen_until == inf:
        return make_reason("frozen_by_operator")
    if domain.frozen_until is not None:
        return make_reason("frozen_by_operator_until", seconds=domain.frozen_until - state.now)
    if domain.state == "probing":
        return make_reason("probing", task=domain.probe.task.name if domain.probe else "", reason=domain.reason)
    if (wait_seconds := get_next_probe_time(state, domain) - state.now) > 0:
        return make_reason("frozen_until_probe", reason=domain.reason, seconds=wait_seconds)
    return make_reason("frozen_without_probe", reason=domain.reason)


def describe_node(state: CoreState, node: FailureDomain) -> Message:
    if node.effective_state != "candidate":
        return describe_freeze(state, node)
    return (
        make_reason("node_without_success", count=node.failed_count)
        if node.failed_count and not node.done_count
        else ""
    )


def describe_full_slots(slot_count: int) -> Reason:
    match slot_count:
        case 0:
            return make_reason("no_slots")
        case 1:
            return make_reason("one_slot_in_use")
        case _:
            return make_reason("all_slots_in_use", count=slot_count)


def _iter_transfers(site: SiteModel) -> Iterator[Diagnosis]:
    for direction, (size, total_size) in site.transfers.items():
        if size and direction == "upload":
            yield Diagnosis(make_reason("uploading", size=size, total_size=total_size))
        elif size:
            yield Diagnosis(make_reason("downloading", size=size))


def _get_effective_domain(state: CoreState, site: SiteModel) -> FailureDomain:
    """Return the site's domain, or a group domain if the site is frozen for every group with unfinished tasks."""
    domains = [each.domains[site.name] for each in get_active_comparison_groups(state, site.domain)]
    is_frozen_for_all = site.domain.accepts_work and domains and not any(domain.accepts_work for domain in domains)
    return domains[0] if is_frozen_for_all else site.domain


def _iter_findings(state: CoreState, site: SiteModel) -> Iterator[Diagnosis]:
    """Yield what limits a site that accepts work."""
    if queue_finding := _diagnose_queue(state, site):
        yield queue_finding
    yield from _iter_transfers(site)
    start_times = [job.started_at or state.now for job in site.jobs.values() if _is_in_setup(job)]
    if start_times and (setup_seconds := state.now - min(start_times)) > _SLOW_SETUP_SECONDS:
        reason = make_reason("slow_setup", count=len(start_times), seconds=setup_seconds)
        yield Diagnosis(reason, make_reason("test_setup"))
    if attempt_count := sum(len(job.attempts) for job in site.watched_jobs.values() if job.missing_since is not None):
        yield Diagnosis(make_reason("attempts_unknown", count=attempt_count))
    if site.polling.error_message:
        yield Diagnosis(make_reason("scheduler_unreachable", error=site.polling.error_message))
    if nodes := site.down_nodes:
        yield Diagnosis(make_reason("nodes_down", count=len(nodes), nodes=", ".join(nodes[:5])))
    if nodes := site.excluded_nodes:
        yield Diagnosis(make_reason("nodes_frozen", count=len(nodes), nodes=", ".join(nodes[:5])))
    for comparison_group in state.comparison_groups:
        if (domain := comparison_group.domains.get(site.name)) and domain.reason:
            if domain.accepts_work:
                yield Diagnosis(make_reason("flaky_for_group", group=comparison_group.name, reason=domain.reason))
            else:
                yield Diagnosis(make_reason("frozen_for_group", group=comparison_group.name, reason=domain.reason))
    if not site.slot_limit:
        yield Diagnosis(describe_full_slots(0), make_reason("restore_slots", site=site.name, count=site.config.slots))
    elif site.free_slots <= 0 and not queue_finding:
        yield Diagnosis(describe_full_slots(site.slot_limit))


def _diagnose_queue(state: CoreState, site: SiteModel) -> Diagnosis | None:
    queued_jobs = [
        job for job in site.jobs.values() if job.attempts and not job.worker_state and job.predecessor_id is None
    ]
    held_jobs = [job for job in queued_jobs if job.phase is JobPhase.HELD]
    if not (jobs := held_jobs or queued_jobs):
        return None
    oldest, waited_seconds = jobs[0], state.now - jobs[0].submitted_at
    if held_jobs:
        reason = make_reason("jobs_held", count=len(jobs), seconds=waited_seconds, scheduler_reason=oldest.reason)
        return Diagnosis(reason, make_reason("release_job", job=_get_qualified_id(oldest)))
    has_inputs = next(iter(oldest.attempts.values())).task.group.config.inputs
    if oldest.phase is JobPhase.SUBMITTING and has_inputs and waited_seconds > _MIN_REPORTED_WAIT_SECONDS:
        return Diagnosis(make_reason("inputs_uploading", count=len(jobs), seconds=waited_seconds))
    if not site.is_batch and waited_seconds <= _MIN_REPORTED_WAIT_SECONDS:
        return None
    return Diagnosis(
        make_reason("jobs_queued", count=len(jobs), seconds=waited_seconds, scheduler_reason=oldest.reason)
    )


def _describe_idle_site(state: CoreState, site: SiteModel) -> Reason:
    if site.used_slots:
        return make_reason("working")
    is_allowed = any(site.name in group.config.requirements for group in state.groups.values())
    return make_reason("no_ready_task") if is_allowed else make_reason("no_allowed_group")


def _is_in_setup(job: Job) -> bool:
    first_attempt = next(iter(job.attempts.values()), None)
    has_started_nothing = job.worker_state == "up" and not job.started_attempt_count
    return has_started_nothing and first_attempt is not None and job.is_new_at(first_attempt.assigned_at)


def _get_qualified_id(job: Job) -> str:
    return f"{job.site}/{job.scheduler_id}"
