"""Resources that depend on a task's parameters, such as `cores = "{threads}"`."""

from array import array
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from sitepilot_engine.catalog.parameters.parameter_space import ParameterSpace, ValueTable, format_value
from sitepilot_engine.catalog.resource_keys import find_resource_parameters, get_texts, iter_templates
from sitepilot_engine.catalog.task_index import GroupDeclaration, TaskIndex
from sitepilot_engine.catalog.templates.placeholders import split_template
from sitepilot_engine.config.file_schema import MAX_COUNT, GroupKeys, ResourceKeys
from sitepilot_engine.errors import ConfigError
from sitepilot_engine.model.plan import Value

type ResourceParser = Callable[[str, Any], Any]  # from a key and its literal value to a count or to steps


def _parse_count(key: str, text: str) -> int:
    """Return the value of `cores` or `gpus` in `text`. A spreadsheet may write 4 as "4.0"."""
    minimum = int(key == "cores")
    try:
        if minimum <= (count := msgspec.convert(text.strip(), int, strict=False)) <= MAX_COUNT:
            return count
    except msgspec.ValidationError:
        pass
    raise ConfigError(f'"{text}" is not an integer from {minimum} to {MAX_COUNT:,}.')


def substitute_resources(keys: GroupKeys, parameters: Mapping[str, Value]) -> GroupKeys:
    """Return `keys` with the resources of the task that has `parameters`."""

    def substitute_layer[Layer: ResourceKeys](layer: Layer) -> Layer:
        return replace(layer, **{key: _render_value(key, value, parameters) for key, value in iter_templates(layer)})

    return replace(substitute_layer(keys), on={site: substitute_layer(layer) for site, layer in keys.on.items()})


def substitute_largest_resources(
    declaration: GroupDeclaration, space: ParameterSpace, parse_resource: ResourceParser
) -> tuple[GroupKeys, dict[str, str]]:
    """Validate the resources of every task, and return the group's keys with the largest value of each.

    Also return the error prefix that names the source of each such value, by "SITE.KEY" or, outside `on`, ".KEY".
    """
    keys, sources = declaration.keys, {}

    def substitute_layer[Layer: ResourceKeys](layer: Layer, site: str) -> Layer:
        location = declaration.location / "on" / site if site else declaration.location
        values = {}
        for key, template in iter_templates(layer):
            with (location / key).annotate_errors():
                values[key], sources[f"{site}.{key}"] = _find_largest_value(keys, key, template, space, parse_resource)
        return replace(layer, **values)

    site_layers = {site: substitute_layer(layer, site) for site, layer in keys.on.items()}
    return replace(substitute_layer(keys, ""), on=site_layers), sources


def compute_resource_variants(keys: GroupKeys, task_index: TaskIndex) -> Sequence[int]:
    """Return, for each task index, the index of the first task with the same resource parameters."""
    names = find_resource_parameters(keys).intersection(task_index.space.names)
    removed_numbers = task_index.removed_numbers
    no_texts: tuple[str, ...] = ()
    texts = enumerate(task_index.iter_by_number(lambda space: _iter_texts(space, names), no_texts), 1)
    return array("I", _iter_first_indexes(no_texts if number in removed_numbers else each for number, each in texts))


def _find_largest_value(
    keys: GroupKeys, key: str, template: Any, space: ParameterSpace, parse_resource: ResourceParser
) -> tuple[Any, str]:
    """Validate each distinct value of `template`, and return the largest with its source."""
    names = {each.name for text in get_texts(template) for each in split_template(text, space.names)[1]}
    if not names:
        raise ConfigError(f'"{template}" has no placeholder. Write a literal value, or "{{NAME}}" for a parameter.')
    space = space.select_axes(names)

    def measure_value(index: int) -> Any:
        try:
            parsed = parse_resource(key, _render_value(key, template, space.get_parameters(index)))
        except ConfigError as error:
            raise ConfigError(f"{_describe_source(keys, space, index, names)}{error}") from None
        return parsed[::-1] if isinstance(parsed, tuple) else parsed

    index = max(dict.fromkeys(_iter_first_indexes(_iter_texts(space, names))), key=measure_value)
    return _render_value(key, template, space.get_parameters(index)), _describe_source(keys, space, index, names)


def _render_value(key: str, template: str | tuple[str, ...], parameters: Mapping[str, Value]) -> Any:
    if isinstance(template, tuple):
        return tuple(_render_value(key, step, parameters) for step in template)
    literals, placeholders = split_template(template, parameters)
    parts = (each.render(parameters) + literal for each, literal in zip(placeholders, literals[1:], strict=True))
    text = literals[0] + "".join(parts)
    return _parse_count(key, text) if key in ("cores", "gpus") else text


def _iter_texts(space: ParameterSpace, names: Collection[str]) -> Iterator[tuple[str, ...]]:
    return zip(*map(space.iter_texts, sorted(names)), strict=True)


def _iter_first_indexes(items: Iterator[tuple[str, ...]]) -> Iterator[int]:
    first_indexes: dict[tuple[str, ...], int] = {}
    return (first_indexes.setdefault(item, index) for index, item in enumerate(items))


def _describe_source(keys: GroupKeys, space: ParameterSpace, index: int, names: Collection[str]) -> str:
    """Return an error prefix with the table row or the sweep values of task `index` of `space`."""
    parameters, axis = space.get_parameters(index), space.axes[0]
    is_from_table = isinstance(axis, ValueTable) and axis.names[0] not in keys.sweep
    shown_names = (name for name in space.names if name in names or (is_from_table and name == axis.names[0]))
    values = ", ".join(f'{name} = "{format_value(parameters[name])}"' for name in shown_names)
    if not is_from_table:
        return f"for {values}: "
    return f"in {keys.table}, row {index * len(axis) // space.size + 1} below the header ({values}): "
