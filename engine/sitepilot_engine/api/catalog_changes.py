"""Describes how the files that `resume` or `reload` reads change a run."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import msgspec

from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.config.file_schema import PolicyKeys
from sitepilot_engine.formatting import format_count, format_duration, format_size
from sitepilot_engine.model.plan import Group, Plan

_SITE_KEYS = ("slots", "pack", "job_nodes")
_RESOURCE_KEYS = ("queue", "account", "directives", "cores", "gpus", "ranks", "nodes", "walltime", "memory")


def describe_catalog_changes(previous: Catalog, current: Catalog) -> Iterator[str]:
    """Yield a sentence for each difference in sites, policy keys, resources and task counts."""
    if current.generation == previous.generation:
        return
    if current.reuses_previous_sites:
        yield f"The files name no site, so the run keeps {', '.join(current.get_used_sites())}. `--site NAME` moves it."
    elif added_sites := [site for site in current.get_used_sites() if site not in previous.get_used_sites()]:
        yield f"The run now uses {', '.join(added_sites)}."
    yield from _describe_setting_changes(previous.plan, current.plan)
    for group in current.plan.groups:
        added_count, removed_count = current.count_tasks(group), 0
        if group in previous.plan.groups:
            added_count -= previous.count_tasks(group)
            removed_count = len(_find_newly_removed_tasks(previous, current, group))
        changes = []
        if added_count:
            changes.append(f"has {format_count(added_count, 'new task')}")
        if removed_count:
            changes.append(f"loses {format_count(removed_count, 'task')} removed from the configuration")
        if changes:
            yield f"{group} {', and '.join(changes)}."


def _describe_setting_changes(previous: Plan, current: Plan) -> Iterator[str]:
    policy_changes = _list_changes(previous.policy, current.policy, PolicyKeys.__struct_fields__)
    yield from (f"policy.{change}." for change in policy_changes)
    for name, site in current.sites.items():
        yield from (
            f"sites.{name}.{change}." for change in _list_changes(previous.sites.get(name, site), site, _SITE_KEYS)
        )
    for name, group in current.groups.items():
        old_group = previous.groups.get(name, group)
        for change in _list_changes(old_group.policy, group.policy, PolicyKeys.__struct_fields__):
            if change not in policy_changes:
                yield f"{name}: {change}."
        yield from _describe_resource_changes(old_group, group)


def _describe_resource_changes(previous: Group, current: Group) -> Iterator[str]:
    sites_by_change = defaultdict(list)
    for site, requirements in current.requirements.items():
        for change in _list_changes(previous.requirements.get(site, requirements), requirements, _RESOURCE_KEYS):
            sites_by_change[change].append(site)
    for change, sites in sites_by_change.items():
        scope = "" if len(sites) == len(current.requirements) else f" on {', '.join(sites)}"
        yield f"{current.name}{scope}: {change}."


def _list_changes(previous: object, current: object, keys: Sequence[str]) -> list[str]:
    values = ((key, _format_setting(previous, key), _format_setting(current, key)) for key in keys)
    return [f"{key} was {old}, and is now {new}" for key, old, new in values if old != new]


def _format_setting(settings: object, key: str) -> str:
    value = getattr(settings, key)
    if key not in ("walltime", "memory"):
        return msgspec.json.encode(value).decode()
    steps = ["auto"] if getattr(settings, f"is_{key}_auto") else []
    return " then ".join([*steps, *map(format_duration if key == "walltime" else format_size, value)]) or "unset"


def _find_newly_removed_tasks(previous: Catalog, current: Catalog, group: str) -> set[int]:
    return set(current.get_removed_numbers(group)).difference(previous.get_removed_numbers(group))
