"""The table of `sitepilot usage`, and the final summary's advice on oversized requests."""

from collections.abc import Iterable, Iterator

from sitepilot.cli.tables import print_table
from sitepilot.usage_formatting import USAGE_HEADERS, format_usage_cells
lazy from sitepilot_engine.model.usage import GroupUsage

_VALUE_HEADERS = tuple(map(str.upper, USAGE_HEADERS))


def print_usage_table(groups: Iterable[GroupUsage]) -> None:
    rows = (
        [group.group, name, *format_usage_cells(name, usage)]
        for group in groups
        for name, usage in group.resources.items()
    )
    print_table(["GROUP", "RESOURCE", *_VALUE_HEADERS], rows, right_aligned=_VALUE_HEADERS)


def describe_oversized_requests(groups: Iterable[GroupUsage]) -> Iterator[str]:
    """Yield one sentence for each group that requests far more than it uses."""
    for group in groups:
        parts = []
        for name, usage in group.resources.items():
            if usage.is_oversized:
                requested, _, _, maximum, suggested = format_usage_cells(name, usage)
                parts.append(f"{name} {requested}, of which at most {maximum} was used ({suggested} would fit)")
        if parts:
            yield f"{group.group} requests far more than it uses: {'; '.join(parts)}."
