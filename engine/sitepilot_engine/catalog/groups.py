"""Resolves group declarations to the plan's groups: their order, policy and resource requirements per site."""

from collections.abc import Collection, Iterable, Mapping
from itertools import pairwise
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from sitepilot_engine.catalog.parameters.parameter_space import ParameterSpace
from sitepilot_engine.catalog.placeholder_syntax import find_placeholder_names
from sitepilot_engine.catalog.resource_keys import RESOURCE_KEYS
from sitepilot_engine.catalog.site_inputs import find_implicit_site_inputs
from sitepilot_engine.catalog.task_index import GroupDeclaration
from sitepilot_engine.catalog.task_resources import substitute_largest_resources
from sitepilot_engine.catalog.templates.environment_template import EnvironmentTemplate
from sitepilot_engine.config.file_schema import GroupKeys, ResourceKeys, TaskPolicyKeys
from sitepilot_engine.config.sites import parse_seconds, validate_job_keys
from sitepilot_engine.config.source_location import SourceLocation
from sitepilot_engine.config.units import parse_duration, parse_size
from sitepilot_engine.errors import ConfigError, suggest_nearest
from sitepilot_engine.formatting import format_duration, format_size
from sitepilot_engine.model.plan import Group, Policy, ResourceRequirements, Site
from sitepilot_engine.model.scheduler_registry import SCHEDULERS


def format_unknown_name_error(noun: str, name: str, choices: Collection[str]) -> str:
    return f'there is no {noun} "{name}".' + (suggest_nearest(name, choices) or f" There are: {', '.join(choices)}.")


def sort_groups_topologically(groups: Mapping[str, GroupDeclaration]) -> list[str]:
    """Return the group names with each after its predecessors, and otherwise in declaration order."""
    sorted_names: dict[str, None] = {}
    for root_name in groups:
        path = {root_name: iter(groups[root_name].keys.after)}  # each group's remaining predecessors
        while path:
            dependent, predecessors = next(reversed(path.items()))
            name = next((name for name in predecessors if name not in sorted_names), None)
            if name is None:
                path.popitem()
                sorted_names[dependent] = None
            elif name not in groups:
                message = format_unknown_name_error("group", name, groups)
                raise (groups[dependent].location / "after").build_error(message)
            elif name in path:
                cycle = " → ".join([*list(path)[list(path).index(name) :], name])
                raise (groups[dependent].location / "after").build_error(
                    f"these groups form a dependency cycle: {cycle}. Remove one `after`."
                )
            else:
                path[name] = iter(groups[name].keys.after)
    return list(sorted_names)


def resolve_group(
    declaration: GroupDeclaration,
    policy: Policy,
    usable_sites: Mapping[str, Site],
    known_site_names: Collection[str],
    space: ParameterSpace,
) -> Group:
    """Build the group for `usable_sites`. `known_site_names` also includes unselected and former sites."""
    keys, location = declaration.keys, declaration.location
    for key, names in (("sites", keys.sites or ()), ("on", keys.on)):
        for name in names:
            if name not in known_site_names:
                raise (location / key).build_error(format_unknown_name_error("site", name, known_site_names))
    largest_keys, sources = substitute_largest_resources(declaration, space, _parse_resource)
    requirements = resolve_requirements(largest_keys, location, usable_sites.values(), space.names)
    for name, site_requirements in requirements.items():
        _validate_site_limits(usable_sites[name], site_requirements, location, sources)
        _validate_geometry(usable_sites[name], site_requirements, location, space.names)
    return Group(
        name=keys.name,
        command=keys.command,
        policy=_override_policy(policy, declaration),
        requirements=requirements,
        base_directory=declaration.list_directory or location.directory,
        inputs=tuple(entry.source for entry in keys.list_inputs()),
        outputs=keys.list_outputs(),
        temporary_outputs=keys.temporary_outputs,
        checkpoint=keys.checkpoint,
        after=tuple(dict.fromkeys(keys.after)),
        sweep_sources=tuple(dict.fromkeys(each.source_group for each in declaration.get_output_sweeps().values())),
        site_inputs=tuple(dict.fromkeys([*keys.site_inputs, *find_implicit_site_inputs(keys)])),
        allow_failed=keys.allow_failed,
        pins_zero_retries=keys.retries == 0,
        is_open=declaration.is_open,
        has_task_directories=bool(find_placeholder_names(keys.directory)),
        has_task_resources=largest_keys != keys,
    )


def _override_policy(policy: Policy, declaration: GroupDeclaration) -> Policy:
    keys = declaration.keys
    values = keys.get_explicit_values(TaskPolicyKeys)
    if keys.idle_timeout is not UNSET:
        values["idle_timeout"] = parse_seconds(keys.idle_timeout, declaration.location / "idle_timeout")
    return replace(policy, **values)


def resolve_requirements(
    keys: GroupKeys, location: SourceLocation, sites: Iterable[Site], parameter_names: Collection[str]
) -> dict[str, ResourceRequirements]:
    """Return the requirements on each of `sites`. The resources of `keys` have no placeholders."""
    group_layer = _parse_resource_keys(keys, location)
    site_layers = {name: _parse_resource_keys(layer, location / "on" / name) for name, layer in keys.on.items()}
    return {
        site.name: _merge_requirements(
            site,
            EnvironmentTemplate(keys, site.name, [*parameter_names, *dict(site.paths)]),
            group_layer,
            site_layers.get(site.name, {}),
        )
        for site in sites
    }


def _parse_resource_keys(keys: ResourceKeys, location: SourceLocation) -> dict[str, Any]:
    validate_job_keys(keys, location.__truediv__)
    values: dict[str, Any] = keys.get_explicit_values(ResourceKeys)
    for key in RESOURCE_KEYS:
        if key in values:
            with (location / key).annotate_errors():
                if key in ("walltime", "memory"):
                    values[f"is_{key}_auto"], _ = _split_auto_step(values[key])
                values[key] = _parse_resource(key, values[key])
    return values


def _parse_resource(key: str, value: Any) -> Any:
    """Return the count of `cores` or `gpus`, or the steps of `walltime` or `memory`."""
    if key in ("cores", "gpus"):
        if isinstance(value, str):
            raise ConfigError(f'expected an integer or a placeholder, got "{value}". Write it like 4 or "{{threads}}".')
        return value
    _, steps = _split_auto_step(value)
    limits = tuple(map(parse_duration if key == "walltime" else parse_size, steps))
    if not all(previous_limit < limit for previous_limit, limit in pairwise((0, *limits))):
        raise ConfigError("each limit must be greater than zero and than the previous limit.")
    return limits


def _split_auto_step(value: str | tuple[str, ...]) -> tuple[bool, tuple[str, ...]]:
    """Return whether the first step of `value` is "auto", and its explicit steps."""
    steps = (value,) if isinstance(value, str) else value
    are_auto = [step.strip().lower() == "auto" for step in steps]
    if any(are_auto[1:]):
        raise ConfigError('"auto" must be the first step, and appear only once.')
    return (True, steps[1:]) if any(are_auto) else (False, steps)


def get_site_requirements(site: Site) -> ResourceRequirements:
    return ResourceRequirements(
        queue=site.queue, account=site.account, directives=site.directives, setup=site.setup, env=site.env
    )


def _validate_site_limits(
    site: Site, requirements: ResourceRequirements, location: SourceLocation, sources: Mapping[str, str]
) -> None:
    """Reject `requirements` that exceed the limits of `site`, which apply only to the site's default queue.

    `sources` names the task that a key's value is from, if it has a placeholder.
    """
    for key, requested, limit_key, maximum, format_limit in (
        ("cores", requirements.cores, "node_cores", site.node_cores, str),
        ("gpus", requirements.gpus, "node_gpus", site.node_gpus, str),
        ("memory", max(requirements.memory, default=0), "node_memory", site.node_memory, format_size),
        ("walltime", max(requirements.walltime, default=0), "max_walltime", site.max_walltime, format_duration),
    ):
        if maximum is not None and requested > maximum and requirements.queue == site.queue:
            raise (location / key).build_error(
                f"{sources.get(f'{site.name}.{key}') or sources.get(f'.{key}', '')}"
                f"{format_limit(requested)} is more than sites.{site.name}.{limit_key}, "
                f"which is {format_limit(maximum)}. Change one of them, "
                f"give the group another queue with `on.{site.name}`, or leave that site out of its `sites`."
            )


def _validate_geometry(
    site: Site, requirements: ResourceRequirements, location: SourceLocation, parameter_names: Collection[str]
) -> None:
    if (requirements.ranks or requirements.nodes) and "ranks" in parameter_names:
        raise (location / "ranks").build_error(
            "{ranks} is the group's `ranks`, but a parameter has that name too. Rename it."
        )
    if 0 < requirements.ranks < requirements.nodes:
        raise (location / "nodes").build_error(
            f"{requirements.nodes} nodes are more than `ranks`, which is {requirements.ranks}. Change one of them."
        )
    if requirements.nodes > 1 and not SCHEDULERS[site.scheduler].supports_multiple_nodes:
        raise (location / "nodes").build_error(
            f'a task on site {site.name} has one node, since its scheduler is "{site.scheduler}". '
            f"Set `on.{site.name}.nodes = 1`, or leave that site out of the group's `sites`."
        )


def _merge_requirements(site: Site, environment: EnvironmentTemplate, *layers: dict[str, Any]) -> ResourceRequirements:
    """Apply `layers` to the site's settings. `directives`, `setup` and `env` accumulate; other keys are replaced."""
    requirements = get_site_requirements(site)
    for layer in filter(None, layers):
        accumulated = {
            "directives": requirements.directives + layer["directives"],
            "setup": "\n".join(filter(None, (requirements.setup, layer["setup"]))),
        }
        requirements = replace(requirements, **(layer | accumulated))
    variables = (dict(site.env) | environment.job_variables).items()
    return replace(
        requirements, env=tuple(variable for variable in variables if variable[0] not in environment.task_variables)
    )
