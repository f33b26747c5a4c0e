"""Loads the core's state from a run's catalog and database."""

from itertools import chain
from typing import Self

from msgspec import Struct, field

from sitepilot_engine import clock
from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.catalog.selection import select_tasks_to_run
from sitepilot_engine.core.health.snapshots import HealthSnapshot, restore_health
from sitepilot_engine.core.jobs.memory_kills import track_success
from sitepilot_engine.core.run import recovery
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.site import RequestLimit
from sitepilot_engine.core.state.task_table import DONE, READY, SKIPPED, UNSELECTED
from sitepilot_engine.model.job_names import format_job_prefix
from sitepilot_engine.model.states import REMOVED
from sitepilot_engine.model.status import Status
from sitepilot_engine.store.pinned_specifications import read_pinned_specifications
from sitepilot_engine.store.reader import StoreReader
from sitepilot_engine.store.records import read_metadata, read_task_states
from sitepilot_engine.store.writer import StoreWriter


class RunCounters(Struct):
    """A revoked attempt has no row, but its claim stays on the site, so its id must never be reused."""

    next_attempt_id: int = field(default=1, name="attempt")
    next_job_id: int = field(default=1, name="job")
    # Attempts done and failed, by site. The stored status may be older.
    site_attempt_counts: dict[str, tuple[int, int]] = field(default_factory=dict, name="sites")
    request_limits: dict[str, list[RequestLimit]] = field(default_factory=dict)  # by site

    @classmethod
    def from_state(cls, state: CoreState) -> Self:
        counts = {name: (site.domain.done_count, site.domain.failed_count) for name, site in state.sites.items()}
        limits = {name: list(site.request_limits.values()) for name, site in state.sites.items() if site.request_limits}
        return cls(state.next_attempt_id, state.next_job_id, counts, limits)


def load_state(store: StoreWriter, catalog: Catalog, run_id: str, *, is_offline: bool) -> CoreState:
    database = store.database
    task_states = {name: read_task_states(database, name, catalog.count_tasks(name)) for name in catalog.plan.groups}
    reader = StoreReader(database)
    settings, selection = reader.read_settings(), select_tasks_to_run(catalog, reader.read_selection())
    counters = read_metadata(database, "counters", RunCounters) or RunCounters()
    state = recovery.create_state(
        catalog, clock.get_time(), format_job_prefix(run_id), settings, task_states, selection
    )
    state.is_offline, state.verifies_results = is_offline, True
    state.next_attempt_id, state.next_job_id = counters.next_attempt_id, counters.next_job_id
    _restore_reconfigured_tasks(state, store, catalog)
    _restore_unverified_tasks(state, store)
    _restore_statistics(state, store, counters)
    health = read_metadata(database, "health", HealthSnapshot)
    if health and health.generation != catalog.generation:
        health = None
    attempts = store.iter_unresolved_attempts(state.groups, health.refundable_tasks if health else ())
    recovery.adopt_records(state, store.iter_active_jobs(), attempts)
    if health:
        restore_health(state, health)
    if any(site.is_batch and site.jobs for site in state.sites.values()):
        collecting = [attempt for attempt in state.attempts.values() if attempt.pending_outcome == "done"]
        for attempt in chain(store.iter_revocable_successes(state.groups), collecting):
            track_success(state, attempt)
    recovery.reconcile_task_states(state, catalog)
    return state


def reconfigure_state(state: CoreState, store: StoreWriter, catalog: Catalog) -> None:
    """Update the live `state` to `catalog`, which has just replaced the stored one."""
    for attempt_id, specification in read_pinned_specifications(store.database).items():
        if attempt := state.attempts.get(attempt_id):
            attempt.pinned = specification
    selection = select_tasks_to_run(catalog, StoreReader(store.database).read_selection())
    recovery.apply_catalog(state, catalog, {}, selection)
    _restore_reconfigured_tasks(state, store, catalog)
    recovery.reconcile_task_states(state, catalog)


def _restore_unverified_tasks(state: CoreState, store: StoreWriter) -> None:
    """Find the waiting tasks that have a result: their predecessors were running again when the last engine stopped."""
    waiting_states = (READY, SKIPPED, UNSELECTED)
    for name, group in state.groups.items():
        table = group.table
        if table.dependencies and any(table.counts[task_state] for task_state in waiting_states):
            indexes = (number - 1 for number in store.iter_succeeded_numbers(name))
            table.unverified_indexes.update(index for index in indexes if table.states[index] in waiting_states)


def _restore_reconfigured_tasks(state: CoreState, store: StoreWriter, catalog: Catalog) -> None:
    """Restore the tasks that were removed from the configuration, and have been added again."""
    for name in catalog.plan.groups:
        table, removed_numbers = state.groups[name].table, catalog.get_removed_numbers(name)
        for index in table.find_indexes(REMOVED):
            if index + 1 in removed_numbers:
                continue
            task_state = DONE if store.has_task_succeeded(name, index + 1) else READY
            if task_state == DONE and table.expansion:  # no plan has compared the file that has reappeared
                table.unverified_indexes.add(index)
                task_state = READY
            recovery.restore_removed_task(table, index, task_state)


def _restore_statistics(state: CoreState, store: StoreWriter, counters: RunCounters) -> None:
    for name, counts in counters.site_attempt_counts.items():
        state.sites[name].domain.done_count, state.sites[name].domain.failed_count = counts
    for name, limits in counters.request_limits.items():
        state.sites[name].request_limits = {(limit.resource, limit.scope): limit for limit in limits}
    recovery.restore_durations(store.list_recent_successes(state.groups))
    status = read_metadata(store.database, "status", Status)
    for name, stored in status.sites.items() if status else ():
        site = state.sites[name]
        site.connection.root_directory, site.score, site.initial_score = (
            stored.root_directory,
            stored.score,
            stored.score,
        )
        if stored.state != "candidate" and stored.stale_since is None and name not in state.settings.frozen:
            recovery.restore_freeze(state, site)
        for node_name, stored_node in stored.nodes.items():
            node = site.get_node(node_name)
            node.done_count, node.failed_count = stored_node.done, stored_node.failed
