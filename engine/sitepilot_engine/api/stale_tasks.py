"""Tells read-only commands which done tasks the present files make stale."""

from functools import partial

from sitepilot_engine.api.site_client import SiteClient
from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.core.state.task_table import DONE
from sitepilot_engine.errors import UsageError
from sitepilot_engine.model.reasons import Message
from sitepilot_engine.model.selection import TaskMask
from sitepilot_engine.queries.rerun_planner import open_checker
from sitepilot_engine.store.reader import TaskKey
lazy from sitepilot_engine.api.site_input_changes import SiteInputChanges, open_client_reader

STALE, UNCHECKED = 1, 2  # the nonzero flags of `find_stale_tasks`


def find_stale_tasks(client: SiteClient, stored_catalog: Catalog) -> TaskMask:
    """Return a flag for each done task that is stale, or whose site inputs cannot be checked."""
    mask = {group: bytearray(stored_catalog.count_tasks(group)) for group in stored_catalog.plan.groups}
    site_flags = {}
    if any(group.site_inputs for group in stored_catalog.plan.groups.values()):
        changes = SiteInputChanges(client.run_directory, stored_catalog, partial(open_client_reader, client))
        site_flags = dict.fromkeys(changes.unchecked_tasks, UNCHECKED) | dict.fromkeys(changes.locations, STALE)
    with open_checker(client.run_directory, stored_catalog, _reload_catalog(stored_catalog)) as (reader, checker):
        for (group, number), flag in site_flags.items():
            if reader.get_task_state(group, number) == "done":
                mask[group][number - 1] = flag
        for group, flags in mask.items():
            states = reader.get_task_states(group)
            for attempt, record in (
                checker.iter_attempts(group) if DONE in states and checker.can_be_stale(group) else ()
            ):
                if states[attempt.task_number - 1] == DONE and checker.check_attempt(group, attempt, record):
                    flags[attempt.task_number - 1] = STALE
    return mask


def describe_stale_task(client: SiteClient, stored_catalog: Catalog, key: TaskKey) -> tuple[Message, list[str]]:
    """Return what has changed for the done task `key`, or "" if nothing has, and notes on its site inputs."""
    run_directory, catalog = client.run_directory, _reload_catalog(stored_catalog)
    with open_checker(run_directory, stored_catalog, catalog, is_bulk=False) as (reader, checker):
        if reader.get_task_state(*key) != "done":
            return "", []
        if (change := checker.check_task(*key)) or not stored_catalog.plan.groups[key[0]].site_inputs:
            return change, []
    changes = SiteInputChanges(run_directory, stored_catalog, partial(open_client_reader, client), key)
    return changes.reasons.get(key, ""), changes.notes


def _reload_catalog(stored_catalog: Catalog) -> Catalog:
    """A query must work while the files are being edited, so invalid files count as unchanged."""
    try:
        return stored_catalog.reload_files()
    except UsageError:
        return stored_catalog
