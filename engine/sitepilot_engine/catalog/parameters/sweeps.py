"""Builds a group's parameter space from its `table` and `sweep` keys."""

import math
import os
import re
from collections.abc import Callable, Iterable
from itertools import batched, islice
lazy import glob
lazy from decimal import Decimal

from msgspec import UNSET

from sitepilot_engine.catalog.parameters.csv_reader import read_csv_table
from sitepilot_engine.catalog.parameters.parameter_space import (
    Axis,
    ParameterSpace,
    UnexpandedGlob,
    ValueList,
    ValueRange,
    ValueTable,
)
from sitepilot_engine.catalog.parameters.row_store import ROW_BATCH_SIZE, RowStore
from sitepilot_engine.catalog.placeholder_syntax import find_placeholder_names
from sitepilot_engine.catalog.resource_keys import find_resource_parameters
from sitepilot_engine.config import limits
from sitepilot_engine.config.file_schema import GroupKeys, SweepKeys
from sitepilot_engine.config.source_location import SourceLocation
from sitepilot_engine.errors import ConfigError
from sitepilot_engine.model.plan import Site, Value, is_external_path
lazy from sitepilot_engine.catalog.parameters.xlsx_reader import read_xlsx_table

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")

type SiteGlobExpander = Callable[[Site, str], list[str]]  # returns the absolute paths that match a pattern there
type NamedSiteGlobExpander = Callable[[str, str], list[str]]  # the same, from the site's name


def read_parameter_space(
    keys: GroupKeys, location: SourceLocation, expand_site_glob: NamedSiteGlobExpander
) -> ParameterSpace:
    axes: list[Axis] = []
    if keys.sheet and not (keys.table or "").lower().endswith(_WORKBOOK_SUFFIXES):
        raise (location / "sheet").build_error("this key requires a `table` that is an .xlsx file. Remove it.")
    if keys.table is not UNSET:
        env_values = [str(value) for layer in (keys, *keys.on.values()) for value in layer.env.values()]
        input_paths = [path for entry in keys.list_inputs() for path in (entry.source, entry.path)]
        used_names = find_placeholder_names(
            keys.command,
            keys.directory,
            *input_paths,
            *keys.list_outputs(),
            *keys.checkpoint,
            *keys.site_inputs,
            *env_values,
        )
        with (location / "table").annotate_errors():
            axes.append(
                _read_table(
                    location.resolve_path(keys.table),
                    (used_names | find_resource_parameters(keys)) - keys.sweep.keys(),
                    keys.sheet,
                )
            )
    for name, sweep in keys.sweep.items():
        with (location / "sweep" / name).annotate_errors():
            if not re.fullmatch(r"[^\W\d][\w-]*", name):
                raise ConfigError("a parameter's name is a letter, then letters, digits, _ or -. Rename it.")
            if axes and name in axes[0].names:
                raise ConfigError(f'the table has a column "{name}" too. Rename one of them.')
            axes.append(_build_axis(name, sweep, location, expand_site_glob))
    space = ParameterSpace(tuple(axes))
    if space.size > limits.MAX_TASKS:
        raise location.build_error(
            f"this defines {space.size:,} tasks; the limit is {limits.MAX_TASKS:,}. Split it over several runs."
        )
    return space


def _read_table(path: str, used_names: set[str], sheet_name: str) -> ValueTable:
    location = SourceLocation(path)
    if path.lower().endswith((".xls", ".xlsb", ".ods", ".numbers")):
        raise location.build_error('a table must be CSV, TSV or .xlsx. Save it as .xlsx or as "CSV UTF-8".')
    if path.lower().endswith(_WORKBOOK_SUFFIXES):
        return read_xlsx_table(location, used_names, sheet_name)
    return read_csv_table(location, used_names)


def _build_axis(
    name: str, sweep: tuple[Value, ...] | SweepKeys, location: SourceLocation, expand_site_glob: NamedSiteGlobExpander
) -> Axis:
    if isinstance(sweep, tuple):
        if not sweep:
            raise ConfigError("the list is empty, so the group would have no tasks. Add a value.")
        if any(isinstance(value, float) and not math.isfinite(value) for value in sweep):
            raise ConfigError('put inf and nan in quotes: "inf".')
        return ValueList((name,), sweep)
    if sweep.glob is UNSET:
        for key in ("site", "from_group"):
            if getattr(sweep, key) is not UNSET:
                raise ConfigError(f"`{key}` requires `glob`. Add that, or remove `{key}`.")
        return _build_range_axis(name, sweep)
    if sweep.get_explicit_values().keys() - {"glob", "site", "from_group"}:
        raise ConfigError("a sweep is a glob or a range, not both. Remove the keys of one.")
    if sweep.from_group is not UNSET:
        if sweep.site is not UNSET:
            raise ConfigError("`from_group` matches that group's outputs on every site. Remove `site`.")
        if is_external_path(os.path.normpath(sweep.glob)) or sweep.glob.startswith("~/"):
            raise ConfigError(f'"{sweep.glob}" cannot match an output. Write a relative path, as in `outputs`.')
        if find_placeholder_names(sweep.glob):
            raise ConfigError(f'"{sweep.glob}" has a placeholder, which a glob does not substitute. Replace it with *.')
        return UnexpandedGlob((name,), (sweep.glob,))
    if sweep.site is not UNSET:
        return build_glob_axis(name, expand_site_glob(sweep.site, sweep.glob), f'"{sweep.glob}" on {sweep.site}')
    matches = glob.iglob(os.path.expanduser(sweep.glob), root_dir=location.directory, recursive=True)
    return build_glob_axis(name, matches, f'"{sweep.glob}" in {location.directory}')


def _build_range_axis(name: str, sweep: SweepKeys) -> ValueRange:
    if sweep.first is UNSET or sweep.to is UNSET:
        raise ConfigError("a range requires both `from` and `to`: { from = 1, to = 100 }.")
    numbers = (sweep.first, sweep.to, 1 if sweep.step is UNSET else sweep.step)
    if not all(abs(number) < 1e30 for number in numbers):
        raise ConfigError("from, to and step must be finite, and below 1e30.")
    decimals = [Decimal(repr(number)) for number in numbers]
    decimal_places = max(0, *(-int(number.normalize().as_tuple().exponent) for number in decimals))
    first, last, step = (int(number.scaleb(decimal_places)) for number in decimals)
    if not step or (last - first) * step < 0:
        raise ConfigError(
            f"step = {numbers[2]} never leads from {numbers[0]} to {numbers[1]}. Fix `from`, `to` or `step`."
        )
    length = (last - first) // step + 1
    if length > limits.MAX_TASKS:
        raise ConfigError(
            f"this defines {length:,} tasks; the limit is {limits.MAX_TASKS:,}. Split it over several runs."
        )
    scale = 10**decimal_places
    if first % scale == step % scale == 0 and not isinstance(numbers[0] + numbers[2], float):
        first, step, scale = first // scale, step // scale, 0
    axis = ValueRange((name,), first, step, length, scale, sweep.format or "")
    if not re.fullmatch(
        r"\+?\d{0,2}(\.\d{1,2}[efg]|[efg])" + ("" if scale else r"|\+?\d{0,2}[dxXob]?"), axis.format or "g"
    ):
        raise ConfigError(f'format = "{axis.format}" is invalid for these numbers. Write it like "06d" or ".2f".')
    return axis


def build_glob_axis(name: str, matches: Iterable[str], description: str) -> ValueTable:
    paths = sorted({os.path.normpath(path) for path in islice(matches, limits.MAX_ROWS + 1)})
    if not paths:
        raise ConfigError(f"nothing matches {description}. Fix the pattern.")
    try:
        return ValueTable((name,), RowStore.from_batches(batched(zip(paths), ROW_BATCH_SIZE, strict=False), 1))
    except UnicodeEncodeError as error:
        raise ConfigError(f"the name {error.object!a} is not UTF-8. Rename that file.") from None
