"""Moves attempts that have not started to slots where they start sooner, and drains idle workers."""

from collections.abc import Callable
from itertools import islice
from math import inf

from sitepilot_engine.core import thresholds
from sitepilot_engine.core.commands import ControlWorker
from sitepilot_engine.core.jobs.termination import drain_job
from sitepilot_engine.core.scheduling import data_locality
from sitepilot_engine.core.scheduling.job_capacity import accepts_attempts, get_avoided_nodes, iter_free_slots
from sitepilot_engine.core.scheduling.queue_wait import estimate_queue_wait, rank_sites
from sitepilot_engine.core.scheduling.site_selection import SiteSelector
from sitepilot_engine.core.state.job import Job
from sitepilot_engine.core.state.records import Attempt, Task, TaskGroup
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.site import SiteModel
from sitepilot_engine.core.tasks.attempt_control import revoke_assignment
from sitepilot_engine.core.tasks.job_sizing import get_job_template
from sitepilot_engine.core.tasks.retry_policy import get_avoided_sites
from sitepilot_engine.model.reasons import make_reason
from sitepilot_engine.model.states import JobPhase

_EXTRA_SCANNED_ATTEMPTS = 200  # for each source site, in addition to the number of free slots


def steal_attempts(state: CoreState) -> None:
    """Revoke assigned attempts that a site with free slots would start sooner. Placement then assigns them there."""
    sources = [site for site in state.sites.values() if site.assigned_attempts and site.connection.is_up]
    if state.is_dispatch_blocked or not sources or any(site.revoking_count for site in sources):
        return
    for source in sources:
        _steal_overtaken_attempts(state, source)
    if not (targets := [site for site in rank_sites(state) if site.free_slots > 0]):
        return
    selectors = {group: SiteSelector(state, group) for group in state.iter_groups(state.table_index.queued)}
    for target in targets:
        starved_groups = {
            group: selector
            for group, selector in selectors.items()
            if selector.is_eligible(target) and not selector.select_task(target)
        }
        if starved_groups:
            _steal_for_site(state, target, sources, starved_groups)


def drain_idle_jobs(state: CoreState, site: SiteModel) -> None:
    """Drain each job of `site` that has had no attempt for a while. In an open run, it waits longer for new tasks."""
    max_idle_seconds = thresholds.OPEN_RUN_WORKER_IDLE_SECONDS if state.is_open else thresholds.WORKER_IDLE_SECONDS
    has_work = site.used_slots or True in state.table_index.ready
    for jobs in site.jobs_with_free_slots.values():
        for job in [job for job in jobs.values() if not job.attempts and not job.is_draining and not job.successor]:
            if (has_work and _occupies_frozen_node(state, site, job)) or _has_active_sibling(state, job):
                _keep_worker_alive(state, job)
            elif state.now - (job.idle_since or state.now) >= max_idle_seconds:
                drain_job(state, job)
            job.idle_since = job.idle_since or state.now


def _occupies_frozen_node(state: CoreState, site: SiteModel, job: Job) -> bool:
    """A node that is due for a probe is left to overdue jobs, which may hold all the slots and wait for it."""
    node = site.nodes.get(job.node)
    if not node or node.effective_state == "candidate" or site.capabilities.can_exclude:
        return False
    max_wait = 2 * site.expected_queue_wait + thresholds.DEFAULT_QUEUE_WAIT_SECONDS
    return not (node.accepts_work and estimate_queue_wait(state, site) > max_wait)


def _has_active_sibling(state: CoreState, job: Job) -> bool:
    """The workers of one scheduler job stay until all of them are idle."""
    return any(
        each.attempts
        or (not each.is_draining and state.now - (each.idle_since or state.now) < thresholds.WORKER_IDLE_SECONDS)
        for each in state.iter_sibling_jobs(job)
    )


def _keep_worker_alive(state: CoreState, job: Job) -> None:
    """An idle worker stays on a node that its job holds anyway, or on a frozen node that cannot be excluded."""
    if job.idle_since is None or state.now - job.idle_since >= thresholds.KEEP_ALIVE_SECONDS / 2:
        job.idle_since = state.now
        state.commands.append(ControlWorker(job.site, job.id, "keep_alive", thresholds.KEEP_ALIVE_SECONDS))


def _steal_overtaken_attempts(state: CoreState, source: SiteModel) -> None:
    """Move the oldest attempts of queued jobs to sites that have already started later tasks of their group.

    They would otherwise start last, which delays their dependents and the end of the run. Each job keeps its
    position in the queue, and gets a later task.
    """
    if not (source.is_batch and source.config.shared_files):
        return
    for attempt in list(islice(source.assigned_attempts.values(), _EXTRA_SCANNED_ATTEMPTS)):
        job, task, wait = state.jobs.get(attempt.job_id), attempt.task, state.now - attempt.assigned_at
        if not job or job.worker_state or job.phase is not JobPhase.QUEUED or job.predecessor_id is not None:
            return
        # The timeout grows with the job's age, which bounds the number of revocations in a long queue.
        task_duration = state.estimate_task_duration(attempt.comparison_group)
        if wait <= max(task_duration, (state.now - job.submitted_at) / 4, thresholds.DEFAULT_QUEUE_WAIT_SECONDS):
            return
        if attempt.is_revoking or attempt.is_claimed or any(domain.probe is attempt for domain in attempt.domains):
            continue
        if not (target := _find_overtaking_site(state, attempt, wait)):
            return
        if attempt.assigned_at <= job.submitted_at:  # only for the job's first attempts
            reason = make_reason("task_overtaken", task=task.name, seconds=wait, site=source.name, target=target.name)
            state.log(reason, site=source.name, task=task.name)
        task.group.target_sites[task.index] = target.name
        revoke_assignment(state, attempt)


def _find_overtaking_site(state: CoreState, attempt: Attempt, wait: float) -> SiteModel | None:
    """Return the best site that runs a task assigned after `attempt`, and would start it within one round of slots."""
    group = attempt.task.group
    selector = SiteSelector(state, group)
    for site in rank_sites(state):
        if site.name == attempt.site or len(group.target_sites) >= site.slot_limit or not selector.is_eligible(site):
            continue
        newest = next(reversed(group.comparison_group.domains[site.name].running_attempts.values()), None)
        if newest and newest.assigned_at > attempt.assigned_at and _can_steal(state, attempt, site, selector, wait):
            return site
    return None


def _steal_for_site(
    state: CoreState, target: SiteModel, sources: list[SiteModel], selectors: dict[TaskGroup, SiteSelector]
) -> None:
    jobs = [
        job for jobs in target.jobs_with_free_slots.values() for job in jobs.values() if accepts_attempts(target, job)
    ]
    idle_slots = sum(max(0, job.slot_count - len(job.attempts)) for job in jobs if job.worker_state == "up")
    if idle_slots:
        free_slots, start_delay = min(idle_slots, target.free_slots), 0.0
    elif target.submission.error or state.now < target.submission.retry_at:
        return
    else:
        free_slots, start_delay = target.free_slots, estimate_queue_wait(state, target)
        sources = [source for source in sources if source is not target]
    has_free_slot = _cache_free_slot_search(state, target)
    for source in sources:
        for attempt in list(islice(reversed(source.assigned_attempts.values()), free_slots + _EXTRA_SCANNED_ATTEMPTS)):
            job, task = state.jobs.get(attempt.job_id), attempt.task
            if free_slots <= 0:
                return
            if not job or attempt.is_revoking or attempt.is_claimed or task.group not in selectors:
                continue
            if source is target and job.phase is JobPhase.HELD:
                continue
            wait = _estimate_wait(state, job, attempt)
            if wait <= 2 * start_delay + 0.1 or not _can_steal(state, attempt, target, selectors[task.group], wait):
                continue
            if not idle_slots or has_free_slot(task):
                free_slots -= 1
                task.group.target_sites[task.index] = target.name
                _steal_attempt(state, job, attempt, target)


def _cache_free_slot_search(state: CoreState, site: SiteModel) -> Callable[[Task], bool]:
    """Return whether a running job of `site` can take a task. Each search visits all jobs, so equal tasks share one."""
    results: dict[object, bool] = {}

    def has_free_slot(task: Task) -> bool:
        avoided_nodes = get_avoided_nodes(site, task)
        key = (task.group, get_job_template(state, site, task), frozenset(avoided_nodes))
        if key not in results:
            results[key] = any(iter_free_slots(state, site, task, avoided_nodes, include_queued=False))
        return results[key]

    return has_free_slot


def _estimate_wait(state: CoreState, job: Job, attempt: Attempt) -> float:
    """Return the seconds until `attempt` starts in `job`. The time that it has waited is the usual estimate."""
    duration = state.estimate_task_duration(attempt.comparison_group)
    waited_seconds = state.now - attempt.assigned_at
    if job.predecessor_id is not None:
        return 0 if job.successor else max(duration, waited_seconds)
    if not job.worker_state:
        return max(0, state.now - max(job.submitted_at, attempt.assigned_at) - 2)
    if len(job.attempts) <= job.slot_count:
        return max(0, waited_seconds - 30)
    return max(duration * (len(job.attempts) / job.slot_count - 1), waited_seconds)


def _can_steal(state: CoreState, attempt: Attempt, target: SiteModel, selector: SiteSelector, wait: float) -> bool:
    if target.name in attempt.task.group.table.get_excluded_sites(attempt.task.index):
        return False
    input_sizes = data_locality.count_input_bytes(attempt.task.group, attempt.task.index)
    if wait < data_locality.estimate_extra_transfer(input_sizes, target.name, attempt.site):
        return False
    is_long_wait = wait > state.estimate_task_duration(attempt.comparison_group)
    if any(domain.probe is attempt for domain in attempt.domains):
        return is_long_wait
    avoided_sites = get_avoided_sites(attempt.task)
    retry_count = inf if is_long_wait else 1
    return not avoided_sites or selector.retry_router.accepts_retry(target, attempt.task, avoided_sites, retry_count)


def _steal_attempt(state: CoreState, job: Job, attempt: Attempt, target: SiteModel) -> None:
    """Revoke `attempt` with one slot's share of the backlog or, if `job` is still queued, drain the job."""
    if job.worker_state == "up":
        backlog_share = (len(job.attempts) - job.slot_count) // (job.slot_count + 1)
        for stolen in (attempt, *islice(reversed(job.attempts.values()), backlog_share)):
            revoke_assignment(state, stolen)
        return
    if job.predecessor_id is None:
        source, task_name, waited_seconds = state.sites[job.site], attempt.task.name, state.now - job.submitted_at
        source.measured_queue_wait = max(source.measured_queue_wait or 0, waited_seconds)
        reason = make_reason("task_moved", task=task_name, seconds=waited_seconds, site=source.name, target=target.name)
        state.log(reason, site=source.name, task=task_name)
    drain_job(state, job)
