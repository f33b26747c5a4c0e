"""Assigns ready tasks to jobs, and submits new jobs."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import batched, chain
from math import ceil, inf
from typing import NamedTuple

from sitepilot_engine.core import thresholds
from sitepilot_engine.core.commands import SubmitJobs
from sitepilot_engine.core.health.circuit_breaker import get_next_probe_time
from sitepilot_engine.core.jobs.request_fallback import limit_slot_count, limit_walltime
from sitepilot_engine.core.scheduling.allocation import can_end_in_time, select_nodes
from sitepilot_engine.core.scheduling.group_order import find_priority_group
from sitepilot_engine.core.scheduling.job_capacity import (
    accepts_attempts,
    get_avoided_nodes,
    has_enough_walltime,
    iter_free_slots,
    iter_job_slots,
)
from sitepilot_engine.core.scheduling.probe_selection import select_probe_task
from sitepilot_engine.core.scheduling.queue_wait import rank_sites
from sitepilot_engine.core.scheduling.site_selection import SiteSelector
from sitepilot_engine.core.state.job import Job
from sitepilot_engine.core.state.records import Attempt, FailureDomain, Incident, Task, TaskGroup
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.site import SiteModel
from sitepilot_engine.core.state.transitions import add_job
from sitepilot_engine.core.tasks.attempt_control import assign_attempt
from sitepilot_engine.core.tasks.job_sizing import (
    build_job_request,
    choose_slot_count,
    get_expected_duration,
    get_job_template,
    get_prefetch_depth,
)
from sitepilot_engine.core.tasks.node_packing import count_allocated_cores
from sitepilot_engine.model.batch_jobs import JobRequest, JobTemplate
from sitepilot_engine.model.job_names import format_job_name
from sitepilot_engine.model.reasons import make_reason


class _ArrayKey(NamedTuple):
    """New jobs with equal keys can be submitted as one array."""

    template: JobTemplate
    request: JobRequest
    excluded_nodes: tuple[str, ...]
    predecessor_scheduler_id: str


def schedule_tasks(state: CoreState) -> None:
    """Run each placement step on every connected site, best site first, before the next step."""
    if state.is_dispatch_blocked or True not in state.table_index.ready:
        return
    get_selector, priority_group = cache(partial(SiteSelector, state)), find_priority_group(state)
    sites = (site for site in rank_sites(state) if site.connection.is_up)
    placements = [_SitePlacement(state, site, get_selector, priority_group) for site in sites]
    for run_step in (
        _SitePlacement.probe_for_blocked_groups,
        _SitePlacement.fill_running_jobs,
        _SitePlacement.fill_free_slots,
        _SitePlacement.probe_frozen_domains,
        _SitePlacement.fill_prefetch_queues,
        _SitePlacement.submit_new_jobs,
    ):
        for placement in placements:
            run_step(placement)


class _SitePlacement:
    """The placement steps for one site, during one event."""

    def __init__(
        self,
        state: CoreState,
        site: SiteModel,
        get_selector: Callable[[TaskGroup], SiteSelector],
        priority_group: TaskGroup | None,
    ) -> None:
        self.state, self.site, self.get_selector, self.priority_group = state, site, get_selector, priority_group
        self.new_jobs: dict[_ArrayKey, list[Job]] = {}

    def fill_running_jobs(self) -> None:
        self._fill_slots(include_queued=False)

    def fill_free_slots(self) -> None:
        self._fill_slots(include_queued=True)

    def probe_for_blocked_groups(self) -> None:
        """Probe for a group that has no usable site before the other groups take every slot."""
        if self.site.domain.state == "candidate":
            self.probe_frozen_domains(only_blocked_groups=True)

    def probe_frozen_domains(self, *, only_blocked_groups: bool = False) -> None:
        site = self.site
        if site.free_slots <= 0 or site.domain.frozen_until is not None:
            return
        if all(domain.state != "frozen" for domain in (site.domain, *site.group_domains)):
            return
        groups = list(self._iter_ready_groups())
        if only_blocked_groups:
            groups = [group for group in groups if not self.state.get_candidate_sites(group)]
        offset = site.domain.incident.probe_count % len(groups) if site.domain.incident and groups else 0
        get_probe_time = cache(partial(get_next_probe_time, self.state))
        for group in groups[offset:] + groups[:offset]:
            domain = site.domain if site.domain.state != "candidate" else group.comparison_group.domains[site.name]
            if (
                domain.state == "frozen"
                and domain.incident
                and self.state.now >= get_probe_time(domain)
                and site.free_slots > 0
            ):
                self._start_probe(domain, domain.incident, group)

    def fill_prefetch_queues(self) -> None:
        """Prefetch a group only once the earlier ones are assigned, so that it cannot occupy their slots."""
        state, site = self.state, self.site
        has_open_jobs = site.free_slots >= 0 and any(site.jobs_with_free_slots.values())
        # Each group continues where the previous one stopped, so the work is not groups times jobs.
        get_unfilled_jobs = cache(lambda template: deque(site.jobs_with_free_slots.get(template, {}).values()))
        for group in self._iter_eligible_groups() if has_open_jobs else ():
            if task := self._select_task(group):
                unfilled_jobs = get_unfilled_jobs(get_job_template(state, site, task))
                if depth := get_prefetch_depth(state, site, group):
                    while unfilled_jobs and group.table.ready_count:
                        self._fill_prefetch_queue(group, unfilled_jobs[0], depth)
                        if group.table.ready_count:
                            unfilled_jobs.popleft()
                if group.table.ready_count or group.comparison_group.has_similar_durations:
                    break
        for template, jobs in site.jobs_with_free_slots.items():
            site.jobs_with_free_slots[template] = {job.id: job for job in jobs.values() if self._can_take_more(job)}

    def submit_new_jobs(self) -> None:
        for key, jobs in self.new_jobs.items():
            for array in batched(jobs, self._get_max_array_size(key.request) * key.template.worker_count, strict=False):
                first_job, name = array[0], format_job_name(self.state.job_prefix, array[0].id)
                for array_index, job in enumerate(array):
                    job.name, job.array_index = name, array_index
                self.site.submission.pending_count += len(array)
                self.state.commands.append(
                    SubmitJobs(
                        site=self.site.name,
                        job_ids=tuple(job.id for job in array),
                        name=name,
                        slot_count=first_job.slot_count,
                        max_consecutive_failures=first_job.max_consecutive_failures,
                        assigned_nodes=tuple(job.assigned_nodes for job in array if job.assigned_nodes),
                        binds_cpus=self.site.is_batch or len(self.site.jobs) == 1,
                        **key._asdict(),
                    )
                )

    def _iter_ready_groups(self) -> Iterator[TaskGroup]:
        groups = self.state.iter_ready_groups()
        if (first := self.priority_group) and first.table.ready_count:
            groups = chain([first], (group for group in groups if group is not first))
        return (group for group in groups if self.site.name in group.config.requirements)

    def _iter_eligible_groups(self) -> Iterator[TaskGroup]:
        groups = self._iter_ready_groups() if self.site.domain.accepts_work else ()
        return (group for group in groups if self.get_selector(group).is_eligible(self.site))

    def _can_take_more(self, job: Job) -> bool:
        """With `ahead`, the last job of a chain stays in the index until its successor can be submitted."""
        needs_successor = self.site.config.ahead and self.site.is_batch and not job.successor
        return not job.is_draining and bool(job.has_free_slot or needs_successor)

    def _fill_slots(self, *, include_queued: bool) -> None:
        """Fill the free slots of running jobs and, with `include_queued`, of queued and new jobs."""
        state, site = self.state, self.site
        if not self._has_capacity(include_queued=include_queued):
            return
        for group in self._iter_eligible_groups():
            free_slots: dict[JobTemplate, Iterator[Job]] = {}
            while site.free_slots > 0 and (task := self._select_task(group)):
                template, avoided_nodes = get_job_template(state, site, task), get_avoided_nodes(site, task)
                if site.used_slots and template.slot_weight > site.free_slots:
                    break
                if avoided_nodes or template not in free_slots:
                    free_slots[template] = iter_free_slots(
                        state, site, task, avoided_nodes, include_queued=include_queued
                    )
                job = next(free_slots[template], None)
                if job is None and include_queued:
                    job = self._create_job(task, template, avoided_nodes)
                    jobs = (job, *state.iter_sibling_jobs(job)) if job else ()
                    free_slots[template] = chain.from_iterable(iter_job_slots(site, each) for each in jobs)
                if job is None and avoided_nodes and include_queued:
                    job = next(iter_free_slots(state, site, task, set(), include_queued=True), None)
                if job is None:
                    break
                self._assign_task(task, job)
                if avoided_nodes:
                    del free_slots[template]
            if not self._has_capacity(include_queued=include_queued):
                return

    def _has_capacity(self, *, include_queued: bool) -> bool:
        """Return whether some group could get a slot, so that the remaining groups are worth visiting."""
        site = self.site
        if site.free_slots <= 0:
            return False
        jobs = (job for jobs in site.jobs_with_free_slots.values() for job in reversed(jobs.values()))
        return (include_queued and self._can_submit()) or any(
            job.has_free_slot and (include_queued or job.worker_state == "up") for job in jobs
        )

    def _can_submit(self) -> bool:
        submission = self.site.submission
        return not (submission.pending_count and self.site.is_batch) and self.state.now >= submission.retry_at

    def _start_probe(self, domain: FailureDomain, incident: Incident, group: TaskGroup) -> None:
        state, site = self.state, self.site
        task = select_probe_task(state, group, site.name, incident)
        if not task or (incident.kind == "slow" and self._is_nearly_finished(group)):
            return
        # If all the failures were on one node, every second probe avoids it.
        failed_nodes = {failure.node for failure in incident.failures if failure.node}
        is_node_avoided = len(failed_nodes) == 1 and incident.probe_count % 2 == 0 and site.capabilities.can_exclude
        avoided_nodes = failed_nodes if is_node_avoided else set()
        idle_job = next(iter_free_slots(state, site, task, avoided_nodes, include_queued=False), None)
        if job := idle_job or self._create_job(task, get_job_template(state, site, task), avoided_nodes):
            domain.state, domain.probe = "probing", self._assign_task(task, job)
            incident.probe_count += 1
            incident.were_all_sites_frozen = not state.get_candidate_sites(group)
            if incident.probe_count.bit_count() == 1:  # at powers of two, so that a broken site cannot fill the log
                reason = make_reason("probe_started", domain=domain.name, task=task.name, number=incident.probe_count)
                state.log(reason, site=site.name, task=task.name)

    def _fill_prefetch_queue(self, group: TaskGroup, job: Job, depth: float) -> None:
        state, site = self.state, self.site
        if job.has_free_slot or job.successor or not accepts_attempts(site, job):
            return
        duration = get_expected_duration(state, site, group)
        target_count = ceil(job.slot_count * (1 + depth)) - self._count_predecessor_attempts(job)
        while len(job.attempts) < target_count and (task := self._select_task_for_job(group, job)):
            if not has_enough_walltime(state, site, group, job, len(job.attempts) // job.slot_count * duration):
                self._create_successor(task, job)
                return
            self._assign_task(task, job)

    def _create_successor(self, task: Task, job: Job) -> None:
        """With `ahead`, assign the work that exceeds the walltime of `job` to a job that starts after it."""
        site = self.site
        if site.config.ahead and site.capabilities.can_depend and job.scheduler_id and site.config.job_nodes == 1:
            for successor in iter_job_slots(site, self._create_job(task, job.template, set(), predecessor=job)):
                if not (next_task := self._select_task_for_job(task.group, successor)):
                    return
                self._assign_task(next_task, successor)

    def _select_task(self, group: TaskGroup) -> Task | None:
        task = self.get_selector(group).select_task(self.site)
        return task if task and can_end_in_time(self.state, self.site, task) else None

    def _select_task_for_job(self, group: TaskGroup, job: Job) -> Task | None:
        site = self.site
        task = self._select_task(group) if len(site.assigned_attempts) < thresholds.MAX_BACKLOG_ATTEMPTS else None
        if not task or get_job_template(self.state, site, task) != job.template:
            return None
        return None if job.node in get_avoided_nodes(site, task) else task

    def _count_predecessor_attempts(self, job: Job) -> int:
        attempt_count = 0
        while job.predecessor_id is not None:
            job = self.state.jobs[job.predecessor_id]
            attempt_count += len(job.attempts)
        return attempt_count

    def _is_nearly_finished(self, group: TaskGroup) -> bool:
        if group.table.excluded_sites:  # the candidate sites may be unable to run the rest
            return False
        slot_count = sum(site.slot_limit for site in self.state.get_candidate_sites(group))
        return group.table.ready_count < thresholds.SLOW_PROBE_TASKS_PER_SLOT * slot_count

    def _get_max_array_size(self, request: JobRequest) -> int:
        site = self.site
        allows_arrays = site.config.shared_files and (request.restarts or not site.capabilities.arrays_always_restart)
        return site.submission.max_array_size if allows_arrays and site.config.job_nodes == 1 else 1

    def _create_job(
        self, task: Task, template: JobTemplate, avoided_nodes: set[str], predecessor: Job | None = None
    ) -> Job | None:
        """Return a new job for `task`, or None if the site cannot take another submission now."""
        state, site = self.state, self.site
        if not self._can_submit():
            return None
        if not site.is_batch and template.request.gpus and self._are_gpus_in_use():
            return None
        slot_count = predecessor.slot_count if predecessor else choose_slot_count(state, site, task.group, template)
        allocation = site.capabilities.allocation
        assigned_nodes = select_nodes(site, allocation, template.request, avoided_nodes) if allocation else ()
        if allocation and assigned_nodes:
            slot_count = min(slot_count, allocation.cores_by_node[assigned_nodes[0]] // template.request.cores)
        if assigned_nodes is None or (not predecessor and self._has_enough_whole_nodes(task, template)):
            return None
        slot_count = limit_slot_count(state, site, template, slot_count)
        request = build_job_request(state, site, task.group, template, slot_count)
        request = limit_walltime(state, site, template, request)
        excluded_nodes = tuple(sorted({*site.excluded_nodes, *avoided_nodes})) if site.capabilities.can_exclude else ()
        key = _ArrayKey(template, request, excluded_nodes, predecessor.scheduler_id if predecessor else "")
        # One submission at a time makes a rejection cheap, and limits the load on the scheduler.
        joins_array = 0 < len(self.new_jobs.get(key, ())) < self._get_max_array_size(request)
        if site.is_batch and self.new_jobs and not joins_array:
            return None
        jobs = [self._add_job(task.group, key, slot_count, assigned_nodes) for _ in range(template.worker_count)]
        if predecessor:
            jobs[0].predecessor_id, predecessor.successor = predecessor.id, jobs[0]
        return jobs[0]

    def _add_job(self, group: TaskGroup, key: _ArrayKey, slot_count: int, assigned_nodes: tuple[str, ...]) -> Job:
        state, site = self.state, self.site
        job = Job(state.next_job_id, site.name, "", 0, key.template, slot_count, state.now)
        state.next_job_id += 1
        job.walltime_limit, job.assigned_nodes, job.reports_valid_from = key.request.walltime, assigned_nodes, inf
        job.allocated_cores = count_allocated_cores(site, key.request) // key.template.worker_count
        if allocation := site.capabilities.allocation:
            job.allocated_cores = sum(allocation.cores_by_node[name] for name in assigned_nodes)
        job.max_consecutive_failures = (
            group.comparison_group.significant_failure_count if group.policy.keep_going else 1
        )
        add_job(state, job)
        self.new_jobs.setdefault(key, []).append(job)
        return job

    def _has_enough_whole_nodes(self, task: Task, template: JobTemplate) -> bool:
        """The default `slots` is rounded up to whole jobs. A retry that fits no job would block its group's tasks."""
        site = self.site
        if not (template.fills_node and site.has_automatic_slot_limit) or site.config.is_allocation:
            return False
        needs_own_job = bool(task.failures) and not site.jobs_with_free_slots.get(template)
        return site.used_slots >= site.config.slots and not needs_own_job

    def _are_gpus_in_use(self) -> bool:
        return any(job.template.request.gpus and job.attempts for job in self.site.jobs.values())

    def _assign_task(self, task: Task, job: Job) -> Attempt:
        attempt = assign_attempt(self.state, task, job)
        if (node := self.site.nodes.get(job.node)) and node.state == "probing":
            node.probe = attempt
        return attempt
