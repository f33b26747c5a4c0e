"""Builds a run's next catalog snapshot from its files and the previous snapshot."""

import os
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from sitepilot_engine.catalog.groups import format_unknown_name_error, resolve_group, sort_groups_topologically
from sitepilot_engine.catalog.output_sweeps import keep_expansions
from sitepilot_engine.catalog.parameters.sweeps import NamedSiteGlobExpander, SiteGlobExpander
from sitepilot_engine.catalog.site_inputs import get_path_names, select_group_sites
from sitepilot_engine.catalog.snapshot import CatalogSnapshot
from sitepilot_engine.catalog.source_files import merge_source_files
from sitepilot_engine.catalog.source_merger import SourceMerger
from sitepilot_engine.catalog.task_index import TaskBatch, TaskIndex
from sitepilot_engine.catalog.templates.environment_template import (
    validate_group_placeholders,
    validate_notify_placeholders,
    validate_site_placeholders,
)
from sitepilot_engine.config import limits
from sitepilot_engine.config.sites import BUILT_IN_SITE_NAMES, create_default_site
from sitepilot_engine.errors import ConfigError
from sitepilot_engine.model.plan import Plan, Policy, Site

_EMPTY_SNAPSHOT = CatalogSnapshot(
    generation=0,
    plan=Plan(policy=Policy(), sites={}, groups={}),
    task_indexes={},
    declarations={},
    policy=Policy(),
    site_names=(),
    declares_sites=False,
    selected_sites=(),
    retries=None,
)


def build_next_snapshot(
    merger: SourceMerger,
    selected_sites: Sequence[str],
    retries: int | None,
    previous: CatalogSnapshot | None,
    expand_site_glob: SiteGlobExpander | None,
) -> CatalogSnapshot:
    """Merge the files into `previous`. If they omit the sites, or the tasks and their policy, those are kept."""
    previous = previous or _EMPTY_SNAPSHOT
    generation, has_files = previous.generation + 1, bool(merger.toml_texts or merger.groups)
    keeps_sites = bool(previous.site_names) and not merger.declares_sites and (previous.declares_sites or not has_files)
    if has_files and not set(selected_sites) <= set(
        previous.site_names
    ):  # --site may name a site in the user's sites.toml
        keeps_sites = False
    sites = {name: previous.plan.sites[name] for name in previous.site_names} if keeps_sites else merger.resolve_sites()
    has_same_site_source = keeps_sites or not (merger.declares_sites or previous.declares_sites)
    selected_sites = tuple(selected_sites) or (previous.selected_sites if has_same_site_source else ())
    for name in BUILT_IN_SITE_NAMES:
        if name in selected_sites and name not in sites:
            sites[name] = create_default_site(name)
    retries = previous.retries if retries is None else retries
    if retries is not None and retries < 0:
        raise ConfigError("--retries cannot be negative. 0 means that no command starts twice.")

    declarations = merger.groups or previous.declarations
    policy = merger.resolve_policy(
        previous.policy if not merger.groups else previous.site_policy if keeps_sites else Policy()
    )
    known_sites = sites | {name: site for name, site in previous.plan.sites.items() if name not in sites}
    usable_sites = select_sites(sites, selected_sites)
    ordered_names = sort_groups_topologically(declarations)
    expand_glob = partial(_expand_site_glob, known_sites, expand_site_glob)
    task_indexes = _build_task_indexes(merger, previous, expand_glob) if merger.groups else previous.task_indexes
    groups, path_names = {}, get_path_names(known_sites.values())
    for name in ordered_names:
        space = task_indexes[name].space
        group_sites = select_group_sites(declarations[name], space.names, usable_sites, path_names)
        groups[name] = resolve_group(declarations[name], policy, group_sites, known_sites, space)
    for name, group in groups.items():
        if not group.requirements and name not in previous.plan.groups:  # an existing group may be finished
            message = f"none of these is a site that the run uses ({', '.join(usable_sites)}). Add one."
            raise (declarations[name].location / "sites").build_error(message)
    for name, group in previous.plan.groups.items():
        groups.setdefault(name, replace(group, requirements={}, after=(), sweep_sources=()))
    plan = Plan(policy=policy, sites=known_sites, groups=groups)
    if has_files or not previous.generation:
        _validate_placeholders(merger, plan, task_indexes)
    return CatalogSnapshot(
        generation=generation,
        plan=plan if retries is None else _override_retries(plan, retries),
        task_indexes=task_indexes,
        declarations=declarations,
        policy=policy,
        site_names=tuple(sites),
        declares_sites=previous.declares_sites if keeps_sites else merger.declares_sites,
        selected_sites=selected_sites,
        retries=retries,
        site_policy=previous.site_policy if keeps_sites else merger.resolve_site_policy(),
        reuses_previous_sites=keeps_sites and has_files,
        current_files=merge_source_files(previous.current_files, merger.source_files),
        source_files=tuple(
            dict.fromkeys([*previous.source_files, *(os.path.realpath(file.path) for file in merger.source_files)])
        ),
    )


def _validate_placeholders(merger: SourceMerger, plan: Plan, task_indexes: dict[str, TaskIndex]) -> None:
    """Reject a placeholder in any key that does not substitute it."""
    names_by_site: dict[str, set[str]] = {}
    path_names = get_path_names(plan.sites.values())
    for name, group in plan.groups.items():
        names = (*task_indexes[name].space.names, *path_names)
        if declaration := merger.groups.get(name):
            if declaration.list_directory:
                names = ()
            validate_group_placeholders(
                declaration, names, {site: requirements.setup for site, requirements in group.requirements.items()}
            )
        for site in group.requirements:
            names_by_site.setdefault(site, set()).update(names)
    for site, parameter_names in names_by_site.items():
        validate_site_placeholders(plan.sites[site], partial(merger.locate_key, f"sites.{site}"), parameter_names)
    validate_notify_placeholders(
        plan.policy.notify, merger.locate_key("policy", "notify"), set().union(*names_by_site.values())
    )


def select_sites(sites: dict[str, Site], selected_sites: Sequence[str]) -> dict[str, Site]:
    for name in selected_sites:
        if name not in sites:
            raise ConfigError(f"--site: {format_unknown_name_error('site', name, sites)}")
    return {name: site for name, site in sites.items() if not selected_sites or name in selected_sites}


def _override_retries(plan: Plan, retries: int) -> Plan:
    groups = {
        name: group if group.pins_zero_retries else replace(group, policy=replace(group.policy, retries=retries))
        for name, group in plan.groups.items()
    }
    return replace(plan, policy=replace(plan.policy, retries=retries), groups=groups)


def _expand_site_glob(
    sites: dict[str, Site], expand_glob: SiteGlobExpander | None, name: str, pattern: str
) -> list[str]:
    if name not in sites:
        raise ConfigError(format_unknown_name_error("site", name, sites))
    if expand_glob is None:
        raise ConfigError(f"this command cannot log in to {name} to expand the glob. Use `sitepilot run` or `resume`.")
    return expand_glob(sites[name], pattern)


def _build_task_indexes(
    merger: SourceMerger, previous: CatalogSnapshot, expand_glob: NamedSiteGlobExpander
) -> dict[str, TaskIndex]:
    previous_indexes = previous.task_indexes
    spaces = {
        name: keep_expansions(previous, declaration, merger.build_parameter_space(name, expand_glob))
        for name, declaration in merger.groups.items()
    }
    if (task_count := sum(space.size for space in spaces.values())) > limits.MAX_TASKS:
        raise ConfigError(
            f"The files define {task_count:,} tasks; the limit is {limits.MAX_TASKS:,}. Split them over several runs."
        )
    task_indexes = {
        name: task_index.remove_all_tasks() for name, task_index in previous_indexes.items() if name not in spaces
    }
    for name, space in spaces.items():
        declaration = merger.groups[name]
        if name in previous_indexes:
            edited_index = previous_indexes[name].apply_table_edits(declaration, space)
            task_indexes[name] = edited_index.build_next_generation(declaration, space)
        else:
            task_indexes[name] = TaskIndex((TaskBatch(declaration, space),), space)
    return task_indexes
