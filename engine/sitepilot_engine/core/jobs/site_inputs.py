"""Keeps each task off the sites that lack its `site_inputs`."""

from functools import cache

from sitepilot_engine.core.commands import CheckSiteInputs
from sitepilot_engine.core.events import RevocationCompleted, SiteInputsChecked
from sitepilot_engine.core.jobs.attempt_results import end_attempt
from sitepilot_engine.core.state.records import Attempt
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.site import SiteModel
from sitepilot_engine.core.state.task_table import UNFINISHED
from sitepilot_engine.model.reasons import make_reason


def request_site_input_checks(state: CoreState, site: SiteModel) -> None:
    """Check, once, each group that could use another site instead. `site` gets none of its tasks until the reply."""
    for group in state.groups.values():
        table, requirements = group.table, group.config.requirements
        has_choice = group.config.site_inputs and site.name in requirements and len(requirements) > 1
        if has_choice and site.name not in table.site_input_checks:
            table.site_input_checks[site.name] = "pending"
            task_numbers = [number for number, task_state in enumerate(table.states, 1) if task_state in UNFINISHED]
            state.commands.append(CheckSiteInputs(site.name, group.name, task_numbers))


def restart_site_input_checks(state: CoreState) -> None:
    """Discard what is known about site inputs, since a new catalog may name others."""
    for group in state.groups.values():
        group.table.site_input_checks.clear()
        for index in list(group.table.excluded_sites):
            group.table.set_excluded_sites(index, frozenset())
    for site in state.sites.values():
        if site.connection.is_up:
            request_site_input_checks(state, site)


def handle_site_inputs_checked(state: CoreState, event: SiteInputsChecked) -> None:
    group = state.groups[event.group]
    table, site_count = group.table, len(group.config.requirements)
    table.site_input_checks[event.site] = "complete"
    add_site = cache(lambda sites: sites | {event.site})  # tasks share equal sets
    for number in event.missing_task_numbers:
        sites = add_site(table.get_excluded_sites(number - 1))
        # An input that no site has may yet be written by a predecessor. The task's assignments check it again.
        table.set_excluded_sites(number - 1, sites if len(sites) < site_count else frozenset())
    if missing_count := len(event.missing_task_numbers):
        reason = make_reason(
            "site_lacks_inputs", site=event.site, count=missing_count, group=group.name, path=event.first_missing_path
        )
        state.log(reason, site=event.site)


def handle_site_input_missing(state: CoreState, attempt: Attempt, path: str) -> None:
    """Move the task of `attempt`, whose assignment was not sent, to another site. Fail it if there is none."""
    task, table = attempt.task, attempt.task.group.table
    sites = table.get_excluded_sites(task.index) | {attempt.site}
    reason = make_reason("site_input_missing", path=path, sites=" and ".join(sorted(sites)))
    if sites.issuperset(task.group.config.requirements):
        table.set_excluded_sites(task.index, frozenset())
        end_attempt(state, attempt, "input", reason)
    else:
        table.set_excluded_sites(task.index, sites)
        state.log(make_reason("labelled", label=task.name, reason=reason), site=attempt.site, task=task.name)
        state.deferred_events.append(RevocationCompleted(attempt.id, True, False))
