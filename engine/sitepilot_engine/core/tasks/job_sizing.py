"""Packing: which attempts may share a job, and that job's slot count, walltime and prefetch depth."""

from itertools import islice
from math import ceil, inf

from msgspec.structs import replace

from sitepilot_engine.core import thresholds
from sitepilot_engine.core.state.job import Job
from sitepilot_engine.core.state.records import Task, TaskGroup
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.site import SiteModel
from sitepilot_engine.core.state.task_table import QUEUED
from sitepilot_engine.core.tasks import node_packing
from sitepilot_engine.core.tasks.auto_limits import choose_auto_limit, is_auto_limit
from sitepilot_engine.model.batch_jobs import JobRequest, JobTemplate, NodeType
from sitepilot_engine.model.plan import Resource


def get_task_limit(task: Task, site_name: str, resource: Resource) -> float | None:
    """Return the step of `resource` that `task` has reached, or None if its group sets no limit."""
    if is_auto_limit(task, site_name, resource):
        return choose_auto_limit(task, site_name, resource)
    steps = task.get_limit_steps(site_name, resource)
    return steps[min(len(steps) - 1, task.count_failures(resource))] if steps else None


def get_job_template(state: CoreState, site: SiteModel, task: Task) -> JobTemplate:
    """Return the template of the jobs that can run `task` on `site`."""
    limits, must_run_alone = None, False  # None: the configured first steps
    if task.failures or task.group.estimators:
        limits = (get_task_limit(task, site.name, "walltime"), get_task_limit(task, site.name, "memory"))
        must_run_alone = task.count_failures("shared_limit_exceeded") > 0
    key = (task.group.name, site.name, task.variant, limits, must_run_alone)
    if key not in state.job_templates:
        state.job_templates[key] = _build_job_template(site, task, must_run_alone=must_run_alone)
    return state.job_templates[key]


def is_long_duration(site: SiteModel, seconds: float) -> bool:
    """Return whether a task of this duration gets its own job on `site`."""
    threshold = max(thresholds.LONG_TASK_SECONDS, thresholds.LONG_TASK_QUEUE_WAITS * site.expected_queue_wait)
    return site.is_batch and not site.config.ahead and seconds > threshold


def get_min_remaining_walltime(group: TaskGroup, template: JobTemplate) -> float:
    """Return the seconds that a job must have left to start a task of `group`."""
    walltime = template.request.walltime
    if group.policy.is_at_most_once:
        return walltime or 0
    return min(walltime or inf, 1.5 * group.comparison_group.durations.maximum + 5)


def get_remaining_walltime(state: CoreState, site: SiteModel, job: Job) -> float:
    limit = min(job.walltime_limit or site.observed_walltime_limit or inf, site.evictions.restart_period or inf)
    return limit if job.started_at is None else limit - (state.now - job.started_at)


def choose_slot_count(state: CoreState, site: SiteModel, group: TaskGroup, template: JobTemplate) -> int:
    """Return the number of attempts that a new job runs concurrently."""
    config, request = site.config, template.request
    if template.fills_node:
        slot_count = node_packing.count_slots_on_node(site, request, node_packing.get_node_type(site, request))
        return slot_count if site.has_automatic_slot_limit else max(1, min(slot_count, site.slot_limit))
    if not template.is_packed:
        return 1
    if not site.is_batch:
        is_gpu_limited = request.gpus and config.node_gpus
        return max(
            1, (config.node_gpus or 0) // request.gpus if is_gpu_limited else site.slot_limit // template.slot_weight
        )
    median_duration = group.comparison_group.durations.median or 0
    if not config.node_cores or group.policy.is_at_most_once or is_long_duration(site, median_duration):
        return 1
    max_count = min(node_packing.count_slots_on_node(site, request, NodeType(0)), site.free_slots)
    task_count = group.packable_count
    for other in islice(state.iter_ready_groups(), max_count + 1):  # each has a ready task, so these may suffice
        if task_count < max_count and other is not group and _can_share_job(state, site, other, template):
            task_count += other.packable_count
    return max(1, min(max_count, task_count))


def _can_share_job(state: CoreState, site: SiteModel, group: TaskGroup, template: JobTemplate) -> bool:
    if site.name not in group.config.requirements or group.policy.is_at_most_once:
        return False
    task = group.find_ready_task()
    return task is not None and get_job_template(state, site, task) == template


def build_job_request(
    state: CoreState, site: SiteModel, group: TaskGroup, template: JobTemplate, slot_count: int
) -> JobRequest:
    """Scale the template to `slot_count`, and extend the walltime for short tasks to amortize the queue wait."""
    task_request = template.request
    request = replace(
        task_request,
        nodes=task_request.nodes * template.worker_count,
        cores=task_request.cores * slot_count,
        gpus=task_request.gpus * slot_count,
        memory=task_request.memory and task_request.memory * slot_count,
    )
    if not site.is_batch:
        return request
    if site.stops_at is not None:
        return replace(request, walltime=max(1, site.stops_at - state.now))
    if request.walltime is None:
        return replace(request, walltime=site.config.max_walltime)
    duration = group.comparison_group.durations.median
    if site.config.ahead:
        duration = get_expected_duration(state, site, group)
    max_walltime = site.config.max_walltime or site.capabilities.max_walltimes.get(request.queue)
    if not template.is_packed or max_walltime is None or duration is None:
        return request
    if is_long_duration(site, duration) and not template.fills_node:
        return request
    target_seconds = max(10 * site.expected_queue_wait, 100 * duration, site.config.ahead)
    extra_minutes = ceil(min(target_seconds, _get_tasks_per_slot(state, group) * duration) / 60)
    return replace(request, walltime=max(request.walltime, min(max_walltime, request.walltime + extra_minutes * 60)))


def get_prefetch_depth(state: CoreState, site: SiteModel, group: TaskGroup) -> float:
    """Return the number of attempts that each slot may hold in addition to its running one."""
    comparison_group = group.comparison_group
    if site.config.ahead:
        return min(site.config.ahead / get_expected_duration(state, site, group), _get_tasks_per_slot(state, group))
    if not group.policy.is_at_most_once and not group.policy.keep_going:
        return 0  # behind a backlog, a failing task's retries would stop the run too late
    backlog_seconds = thresholds.BATCH_BACKLOG_SECONDS if site.is_batch else thresholds.LOCAL_BACKLOG_SECONDS
    failure_durations = () if comparison_group.durations.count else (each.duration for each in site.recent_attempts)
    durations = comparison_group.durations
    duration = max(
        durations.mean if comparison_group.has_similar_durations else durations.maximum, 1e-3, *failure_durations
    )
    if duration > 10 * backlog_seconds:
        return 0
    domain = comparison_group.domains[site.name]
    healthy_count = domain.done_count + domain.failed_count * comparison_group.fails_everywhere
    max_depth = thresholds.BACKLOG_ATTEMPTS_PER_SUCCESS * healthy_count / max(1, site.slot_limit)
    if not comparison_group.has_similar_durations:  # small groups: only a surplus of ready ones is prefetched
        surplus_count = state.table_index.ready.count(True) - 2 * sum(each.slot_limit for each in state.sites.values())
        return min(backlog_seconds / duration, max_depth, max(0, surplus_count) / max(1, site.slot_limit))
    return min(backlog_seconds / duration, max_depth, _get_tasks_per_slot(state, group))


def get_expected_duration(state: CoreState, site: SiteModel, group: TaskGroup) -> float:
    """Return the mean duration of the group's tasks or, before its first success, an upper estimate."""
    comparison_group = group.comparison_group
    if comparison_group.durations.median is not None:
        return max(comparison_group.durations.mean, 1e-3)
    walltime = group.config.requirements[site.name].walltime
    return walltime[0] if walltime else max(state.estimate_task_duration(comparison_group), site.config.ahead / 4, 1)


def _get_tasks_per_slot(state: CoreState, group: TaskGroup) -> float:
    sites = (state.sites[name] for name in group.config.requirements)
    slot_count = sum(site.slot_limit for site in sites if site.domain.accepts_work)
    return (group.table.ready_count + group.table.counts[QUEUED]) / max(1, slot_count)


def _build_job_template(site: SiteModel, task: Task, *, must_run_alone: bool) -> JobTemplate:
    config, policy, requirements = site.config, task.group.policy, task.get_requirements(site.name)
    assert requirements
    walltime, memory = get_task_limit(task, site.name, "walltime"), get_task_limit(task, site.name, "memory")
    request = JobRequest(cores=requirements.cores, gpus=requirements.gpus)
    if site.is_batch:
        request = replace(
            request,
            queue=requirements.queue,
            account=requirements.account,
            directives=requirements.directives,
            walltime=walltime,
            memory=None if memory is None else int(memory),
            restarts=policy.restarts and not policy.is_at_most_once and config.shared_files,
        )
    # A task that may start only once shares a job only if its walltime shows that it fits.
    is_packing_safe = not site.is_batch or config.is_allocation or not policy.is_at_most_once or walltime is not None
    request = node_packing.add_ranks(site, request, requirements)
    has_own_geometry = node_packing.has_own_geometry(site, request)
    can_share = config.pack and config.shared_files and not must_run_alone and not has_own_geometry
    is_packed = can_share and is_packing_safe
    is_packed |= not site.is_batch and requirements.gpus > 0  # with no scheduler, one worker must allocate the GPUs
    return JobTemplate(
        request,
        requirements.setup,
        requirements.env,
        is_packed,
        fills_node=can_share and (config.job_nodes > 1 or node_packing.get_node_type(site, request).is_exclusive),
        worker_count=1 if has_own_geometry else config.job_nodes,
        slot_weight=node_packing.compute_slot_weight(site, request, memory),
    )
