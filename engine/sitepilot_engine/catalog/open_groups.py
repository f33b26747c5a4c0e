"""Groups that grow while their run is live. Their tasks are numbered, so that adding tasks twice has no effect."""

from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from sitepilot_engine.catalog.groups import resolve_group
from sitepilot_engine.catalog.loader import select_sites
from sitepilot_engine.catalog.parameters.parameter_space import ParameterSpace, ValueRange
from sitepilot_engine.catalog.site_inputs import get_path_names, select_group_sites
from sitepilot_engine.catalog.snapshot import CatalogSnapshot
from sitepilot_engine.catalog.task_index import GroupDeclaration, TaskBatch, TaskIndex
from sitepilot_engine.config.file_schema import GroupKeys
from sitepilot_engine.config.source_location import SourceLocation
from sitepilot_engine.config.toml_decoder import validate_tables
from sitepilot_engine.model.open_groups import NUMBER_PARAMETER, OpenGroup


def grow_groups(previous: CatalogSnapshot, open_groups: Iterable[OpenGroup]) -> CatalogSnapshot:
    """Return the next generation, in which each of `open_groups` has at least its `task_count` tasks."""
    groups, task_indexes = dict(previous.plan.groups), dict(previous.task_indexes)
    declarations, known_sites = dict(previous.declarations), previous.plan.sites
    usable_sites = select_sites({name: known_sites[name] for name in previous.site_names}, previous.selected_sites)
    for open_group in open_groups:
        name = open_group.name
        if name in task_indexes and task_indexes[name].task_count >= open_group.task_count:
            continue
        declaration = declarations[name] = _declare_group(open_group)
        space = ParameterSpace((ValueRange((NUMBER_PARAMETER,), 1, 1, open_group.task_count),))
        task_indexes[name] = TaskIndex((TaskBatch(declaration, space),), space)
        group_sites = select_group_sites(declaration, space.names, usable_sites, get_path_names(known_sites.values()))
        groups[name] = resolve_group(declaration, previous.policy, group_sites, known_sites, space)
        if not groups[name].requirements:
            raise (declaration.location / "sites").build_error(f"name one of: {', '.join(usable_sites)}.")
    return replace(
        previous,
        generation=previous.generation + 1,
        plan=replace(previous.plan, groups=groups),
        task_indexes=task_indexes,
        declarations=declarations,
    )


def _declare_group(group: OpenGroup) -> GroupDeclaration:
    location = SourceLocation(f"{group.base_directory}/<Executor>")
    table = group.keys | {"name": group.name, "sweep": {NUMBER_PARAMETER: {"from": 1, "to": group.task_count}}}
    validate_tables({"tasks": [table]}, location)
    keys = msgspec.convert(table, GroupKeys)
    return GroupDeclaration(keys, location / "tasks" / group.name, is_open=group.has_similar_tasks)
