"""Finds the placeholders in a group's resource keys, also before its parameters are known."""

from collections.abc import Iterator
from typing import Any

from sitepilot_engine.catalog.placeholder_syntax import find_placeholder_names
from sitepilot_engine.config.file_schema import GroupKeys, ResourceKeys

RESOURCE_KEYS = ("cores", "gpus", "walltime", "memory")


def find_resource_parameters(keys: GroupKeys) -> set[str]:
    """Return the names of the parameters that the resources of `keys` refer to, also in `on.SITE`."""
    values = (value for layer in (keys, *keys.on.values()) for _, value in iter_templates(layer))
    return {name for value in values for name in find_placeholder_names(*get_texts(value))}


def iter_templates(layer: ResourceKeys) -> Iterator[tuple[str, Any]]:
    for key in RESOURCE_KEYS:
        value = getattr(layer, key)
        if any("{" in text for text in get_texts(value)):
            yield key, value


def get_texts(value: object) -> tuple[str, ...]:
    return value if isinstance(value, tuple) else (value,) if isinstance(value, str) else ()
