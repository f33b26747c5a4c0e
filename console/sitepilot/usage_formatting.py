"""Formats resource usage for the command line, the console and the report."""

from collections.abc import Callable

from sitepilot_engine.formatting import format_duration, format_size
lazy from sitepilot_engine.model.usage import ResourceName, ResourceUsage

USAGE_HEADERS = ("requested", "median", "95%", "maximum", "would fit")
_FORMATTERS: frozendict[str, Callable[[float], str]] = frozendict(
    memory=format_size, cores=lambda count: f"{round(count, 2):g}", walltime=format_duration
)


def format_quantity(resource: ResourceName, value: float | None) -> str:
    return "-" if value is None else _FORMATTERS[resource](value)


def format_usage_cells(resource: ResourceName, usage: ResourceUsage) -> list[str]:
    """Return the cells under `USAGE_HEADERS`."""
    used = (usage.used.median, usage.used.p95, usage.used.maximum) if usage.used else (None, None, None)
    return [format_quantity(resource, value) for value in (usage.requested, *used, usage.suggested)]
