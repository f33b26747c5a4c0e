"""Builds the core's state from a catalog, and from the records that an earlier engine stored."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache, partial
from math import inf
from typing import Protocol, cast

from sitepilot_engine.core import thresholds
from sitepilot_engine.core.health.circuit_breaker import freeze_domain
from sitepilot_engine.core.jobs.site_inputs import restart_site_input_checks
from sitepilot_engine.core.jobs.termination import drain_job
from sitepilot_engine.core.run.operator_settings import apply_settings
from sitepilot_engine.core.state.job import Job
from sitepilot_engine.core.state.records import (
    Attempt,
    AttemptPhase,
    ComparisonGroup,
    FailureDomain,
    TaskGroup,
    record_duration,
)
from sitepilot_engine.core.state.resource_variants import ResourceVariants
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.site import Connection, SiteModel
from sitepilot_engine.core.state.task_table import (
    BLOCKED,
    DONE,
    FAILED,
    READY,
    SKIPPED,
    Dependency,
    TableIndex,
    TaskTable,
)
from sitepilot_engine.core.state.transitions import add_job, transition_attempt, update_job, watch_job
from sitepilot_engine.core.tasks.attempt_control import collect_attempt_files, revoke_assignment, stop_attempt
from sitepilot_engine.core.tasks.auto_limits import create_estimators
from sitepilot_engine.core.tasks.retry_policy import close_task, reset_stale_tasks, update_task_state
from sitepilot_engine.model.actions import OperatorSettings
from sitepilot_engine.model.batch_jobs import WORKER_PROTOCOL
from sitepilot_engine.model.plan import Plan, ResourceVariantIndex, Site
from sitepilot_engine.model.reasons import make_reason
from sitepilot_engine.model.selection import TaskMask
from sitepilot_engine.model.states import REMOVED
lazy from sitepilot_engine.catalog.producer_graph import ProducerGraph

_MAX_BLOCKING_TASKS = 1000  # for each group


class TaskCatalog(Protocol):
    """The part of a catalog that the core uses."""

    @property
    def plan(self) -> Plan: ...
    @property
    def generation(self) -> int: ...
    def count_tasks(self, group: str, /) -> int: ...
    def get_removed_numbers(self, group: str, /) -> Collection[int]: ...
    def format_task_id(self, group: str, number: int, /) -> str: ...
    def get_dependency_keys(self, group: str, predecessor: str, /) -> tuple[Sequence[int], Sequence[int]]: ...


class _DataCatalog(Protocol):
    """What the core also uses if a group has inputs."""

    @property
    def producer_graph(self) -> ProducerGraph: ...


class _VariantCatalog(Protocol):
    """A catalog that has a group with `has_task_resources`."""

    def build_variant_index(self, group: str, /) -> ResourceVariantIndex: ...


def create_state(
    catalog: TaskCatalog,
    now: float,
    job_prefix: str,
    settings: OperatorSettings,
    task_states: dict[str, bytearray],
    selection: TaskMask | None = None,
) -> CoreState:
    """Return a state with no jobs or attempts. A group that is missing from `task_states` starts as waiting."""
    state = CoreState(
        now=now,
        job_prefix=job_prefix,
        generation=catalog.generation,
        configured_policy=catalog.plan.policy,
        policy=catalog.plan.policy,
        settings=settings,
        sites={},
        groups={},
        table_index=TableIndex(),
        comparison_groups=[],
        shutdown_progress_at=now,
    )
    apply_catalog(state, catalog, task_states, selection)
    return state


def apply_catalog(
    state: CoreState, catalog: TaskCatalog, task_states: dict[str, bytearray], selection: TaskMask | None
) -> None:
    """Add the new sites, groups and tasks of `catalog`, and update the others. Call `reconcile_task_states` next.

    `task_states` are those of new groups. Only the tasks of `selection` start, unless it is None.
    """
    state.generation, state.configured_policy = catalog.generation, catalog.plan.policy
    state.job_templates.clear()
    for name, config in catalog.plan.sites.items():
        state.sites.setdefault(name, _create_site(config, state.now)).config = config
    groups = _configure_groups(state, catalog, task_states, selection)
    for group in groups.values():
        create_estimators(group, state.sites)
    state.comparison_groups = list(dict.fromkeys(group.comparison_group for group in groups.values()))
    for name, site in state.sites.items():
        site.group_domains = [each.domains[name] for each in state.comparison_groups if name in each.domains]
    # Later stages come first, so that a task starts as soon as its own predecessors are done.
    state.groups = dict(sorted(groups.items(), key=lambda item: -item[1].table.stage))
    state.table_index.set_tables(group.table for group in state.groups.values())


def adopt_records(state: CoreState, jobs: Iterable[Job], attempts: Iterable[Attempt]) -> None:
    """Index the stored unfinished `jobs`, and the `attempts` that are live or are failures of unfinished tasks."""
    for job in jobs:
        _adopt_job(state, job)
    for attempt in attempts:
        task = attempt.task
        task.group.active_tasks[task.index] = task
        if attempt.outcome:
            attempt.phase = AttemptPhase.ENDED
            task.failures.append(attempt)
        else:
            _adopt_live_attempt(state, attempt)
    for job in state.jobs.values():
        if job.is_draining:
            job.is_draining = False  # the control message may never have been sent
            drain_job(state, job)


def restore_durations(successes: Iterable[Attempt]) -> None:
    """Rebuild the duration statistics from the stored `successes`, oldest first."""
    for success in successes:
        if domain := success.comparison_group.domains.get(success.site):
            record_duration(success)
            domain.last_success_start = max(domain.last_success_start, success.start_order)


def restore_removed_task(table: TaskTable, index: int, task_state: int) -> None:
    """Restore a task that is configured again. Passing through READY marks the dependents made without it as stale."""
    table.set_state(index, READY)
    table.set_state(index, task_state)


def reconcile_task_states(state: CoreState, catalog: TaskCatalog) -> None:
    """Make every task's state consistent with `catalog`, the operator's settings and the task's predecessors."""
    state.removed_tasks, state.blocking_tasks = [], {}
    for name, group in state.groups.items():
        for number in catalog.get_removed_numbers(name):
            task = group.get_task(number - 1)
            if task.attempt:
                stop_attempt(state, task.attempt, "kill")
            state.removed_tasks.append(task)
    close_removed_tasks(state)
    apply_settings(state)
    for name in catalog.plan.groups:
        group, table = state.groups[name], state.groups[name].table
        for index in (
            range(len(table.states))
            if table.dependencies or table.unverified_indexes or table.counts[BLOCKED] or table.counts[SKIPPED]
            else ()
        ):
            table.check_predecessors(index)
        for task in list(group.active_tasks.values()):
            update_task_state(state, task)
        if not group.policy.keep_going:
            state.blocking_tasks |= dict.fromkeys(map(group.get_task, table.find_indexes(FAILED)[:_MAX_BLOCKING_TASKS]))
    reset_stale_tasks(state)
    restart_site_input_checks(state)


def restore_freeze(state: CoreState, site: SiteModel) -> None:
    """Freeze a previously frozen `site` if retries are off, where detecting its fault again costs a task per slot."""
    if state.settings.retries == 0 or any(group.policy.is_at_most_once for group in state.groups.values()):
        freeze_domain(state, site.domain, "faulty", make_reason("frozen_before_resume"))
        assert site.domain.incident
        site.domain.incident.last_failure_at = -inf  # its probe is due at once


def close_removed_tasks(state: CoreState) -> None:
    """Mark as REMOVED each task that is no longer configured, once it has no live attempt."""
    for task in state.removed_tasks:
        if not task.attempt:
            close_task(state, task, REMOVED)
    state.removed_tasks = [task for task in state.removed_tasks if task.attempt]


def _create_site(config: Site, now: float) -> SiteModel:
    domain = FailureDomain(config.name, config.name, "site")
    return SiteModel(config, domain, Connection(now), config.slots, config.initial_score, config.initial_score)


def _configure_groups(
    state: CoreState, catalog: TaskCatalog, task_states: dict[str, bytearray], selection: TaskMask | None
) -> dict[str, TaskGroup]:
    """Return the groups of `catalog` in topological order, reusing those of `state`."""
    small_groups = next(
        (each for each in state.comparison_groups if not each.has_similar_durations),
        ComparisonGroup("all small groups", has_similar_durations=False),
    )
    groups: dict[str, TaskGroup] = {}
    for name, config in catalog.plan.groups.items():
        task_count, format_task_id = catalog.count_tasks(name), partial(catalog.format_task_id, name)
        if group := state.groups.get(name):
            group.config, group.format_task_id = config, format_task_id
        else:
            is_small = task_count < thresholds.MIN_COMPARISON_GROUP_SIZE and not (
                config.is_open or config.sweep_sources
            )
            comparison_group = small_groups if is_small else ComparisonGroup(name, has_similar_durations=True)
            table = TaskTable(name, task_states.get(name) or bytearray())
            group = TaskGroup(config, config.policy, table, comparison_group, format_task_id)
        groups[name], table, comparison_group = group, group.table, group.comparison_group
        table.reconfigure(task_count, selection[name] if selection else None, allow_failed=config.allow_failed)
        for site_name in config.requirements:
            _add_group_domain(comparison_group, site_name)
        domains = comparison_group.domains
        comparison_group.domains = {each: domains[each] for each in catalog.plan.sites if each in domains}
        group.variants = None
        if config.has_task_resources:
            group.variants = ResourceVariants(table, cast(_VariantCatalog, catalog).build_variant_index(name))
        comparison_group.has_succeeded |= table.counts[DONE] > 0
        table.expansion, table.expansion_error = "pending" if config.sweep_sources else None, ""
        for source in config.sweep_sources:
            groups[source].table.sweep_dependents.append(table)
        for predecessor in config.after:
            keys, predecessor_keys = catalog.get_dependency_keys(name, predecessor)
            Dependency(table, keys, groups[predecessor].table, predecessor_keys)
        has_choice = config.inputs and config.after and len(catalog.plan.sites) > 1
        group.list_input_producers = (
            cache(partial(_list_input_producers, catalog, groups, name)) if has_choice else list
        )
    return groups


def _list_input_producers(
    catalog: TaskCatalog, groups: dict[str, TaskGroup], name: str
) -> list[tuple[TaskGroup, Callable[[int], frozenset[int]]]]:
    graph = cast(_DataCatalog, catalog).producer_graph
    return [
        (groups[producer], partial(graph.get_ancestor_numbers, name, ancestor_group=producer))
        for producer in graph.list_input_groups(name)
    ]


def _add_group_domain(comparison_group: ComparisonGroup, site_name: str) -> None:
    if site_name not in comparison_group.domains:
        comparison_group.domains[site_name] = FailureDomain(
            site_name, f"{site_name} for {comparison_group.name}", "group"
        )


def _adopt_job(state: CoreState, job: Job) -> None:
    site = state.sites[job.site]
    add_job(state, job)
    watch_job(state, job)
    site.paused_jobs[job.id] = job  # whether its worker is paused is not stored
    job.max_consecutive_failures = thresholds.MIN_CONSECUTIVE_FAILURES
    if not job.scheduler_id:
        job.indeterminate_since, job.reason = state.now, ""
    if job.predecessor_id in state.jobs:
        state.jobs[job.predecessor_id].successor = job
    else:
        job.predecessor_id = None
    if job.node:
        site.get_node(job.node)
    update_job(state, job)


def _adopt_live_attempt(state: CoreState, attempt: Attempt) -> None:
    """Replay the transitions that lead to the stored phase of `attempt`, and repeat its pending commands."""
    _add_group_domain(attempt.comparison_group, attempt.site)  # the group may no longer be allowed on that site
    transition_attempt(state, attempt, AttemptPhase.ASSIGNED)
    job = state.jobs.get(attempt.job_id)
    # An older worker cannot be assigned the task again, so it keeps the assignment until it runs it or exits.
    is_current_worker = job is None or job.protocol_version == WORKER_PROTOCOL
    can_reassign = state.sites[attempt.site].config.shared_files and is_current_worker
    if attempt.started_at is not None:
        transition_attempt(state, attempt, AttemptPhase.RUNNING)
    elif not state.is_offline and (can_reassign or attempt.generation != state.generation):
        # The assignment may not have reached the site, or has an older command. Its job stays in the queue.
        revoke_assignment(state, attempt)
    if attempt.pending_outcome:
        collect_attempt_files(state, attempt)
    if attempt.stop_reason:
        stop_reason, attempt.stop_reason = attempt.stop_reason, ""
        stop_attempt(state, attempt, stop_reason)
