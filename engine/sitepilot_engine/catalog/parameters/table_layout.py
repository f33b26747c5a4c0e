"""Finds the header and the columns in a table's rows, whichever file format they come from."""

import math
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from sitepilot_engine.catalog.parameters.parameter_space import ValueTable
from sitepilot_engine.catalog.parameters.row_filter import (
    RowFilter,
    count_filled_cells,
    get_section_name,
    is_comment,
    is_data_section,
)
from sitepilot_engine.catalog.parameters.row_store import RowStore
from sitepilot_engine.errors import ConfigError

HEADER_SEARCH_ROW_COUNT = 500
_match_unit = re.compile(r"-?|\([^()\d,]+\)|\[[^][\d,]+\]").fullmatch
_match_total_label = re.compile(r"\s*(grand )?(totals?|sum):?\s*", re.IGNORECASE).fullmatch


class HeaderMatch(NamedTuple):
    used_name_count: int
    width: int  # 0 if the table is empty
    row_index: int


def find_header(rows: list[list[str]], used_names: set[str]) -> HeaderMatch:
    """Find the header in `rows`. `used_names`, the group's placeholder names, distinguish it from a title."""
    filled_rows = [(index, row) for index, row in enumerate(rows) if count_filled_cells(row)]
    if not filled_rows:
        return HeaderMatch(0, 0, 0)
    uncommented_rows = [entry for entry in filled_rows if not is_comment(entry[1])] or filled_rows
    data_headers = [
        entry
        for previous_entry, entry in pairwise(uncommented_rows)
        if is_data_section(get_section_name(previous_entry[1]))
    ]

    def rank_header(entry: tuple[int, list[str]]) -> tuple[int, bool, bool]:
        row = entry[1]
        name_count = len(used_names.intersection(map(str.strip, row)))
        return name_count, not row[0].lstrip().startswith("#"), count_filled_cells(row) > 1

    index, row = best_entry = max(data_headers or filled_rows, key=rank_header)
    if (name_count := rank_header(best_entry)[0]) or data_headers:
        return HeaderMatch(name_count, count_filled_cells(row), index)
    # No placeholder name matches, so skip title rows: single cells above rows that have several.
    typical_width = Counter(count_filled_cells(row) for _, row in uncommented_rows).most_common(1)[0][0]
    index, row = next(entry for entry in uncommented_rows if count_filled_cells(entry[1]) >= min(typical_width, 2))
    return HeaderMatch(0, count_filled_cells(row), index)


class TableColumns:
    """The columns of the header that `match` locates in `rows`. See RowFilter for `escape_hint`."""

    def __init__(self, rows: list[list[str]], match: HeaderMatch, used_names: set[str], escape_hint: str) -> None:
        if not match.width:
            raise ConfigError("the table is empty. It needs a line that names the columns, then a line for each task.")
        self.header_index = match.row_index
        self.header = [cell.strip() for cell in rows[match.row_index]]
        self.named_indexes = [index for index, name in enumerate(self.header) if name]
        self._names = tuple(filter(None, self.header))
        if duplicate_names := [name for name, count in Counter(self._names).items() if count > 1]:
            raise ConfigError(f'two columns are named "{duplicate_names[0]}". Rename one.')
        sections = list(filter(None, map(get_section_name, rows[: match.row_index])))
        self.row_filter = RowFilter(self.header, used_names, sections[-1] if sections else "", escape_hint)

    def build_table(self, batches: Iterable[Sequence[Sequence[str]]]) -> ValueTable:
        """Store `batches`, which have the named cells of the rows that `row_filter` accepted."""
        rows = RowStore.from_batches(batches, len(self._names))
        if not rows.row_count:
            raise ConfigError("there are no rows below the header. The first line must name the columns.")
        _reject_unit_and_total_rows(rows)
        return ValueTable(self._names, rows)


def _reject_unit_and_total_rows(rows: RowStore) -> None:
    """Reject a row of units or totals. It is not skipped, because it might be intended as a task."""
    if rows.row_count < 3 or rows.column_count < 2:
        return
    first_row, second_row, last_row = (rows.get_cells(index, index + 1) for index in (0, 1, rows.row_count - 1))
    if all(map(_match_unit, first_row)) and not any(map(_match_unit, filter(None, second_row))):
        raise ConfigError(
            f"the row below the header ({', '.join(filter(None, first_row))}) looks like units. Delete it."
        )
    if any(map(_match_total_label, last_row)) and any(
        _is_last_cell_sum(rows, column_index) for column_index in range(rows.column_count)
    ):
        raise ConfigError(
            f"the last row ({', '.join(filter(None, last_row))}) is the sum of the other rows. Delete it."
        )


def _is_last_cell_sum(rows: RowStore, column_index: int) -> bool:
    try:
        *parts, total = array(
            "d",
            (float(cell.replace(",", ".") or 0) for cells in rows.iter_column_batches(column_index) for cell in cells),
        )
    except ValueError:
        return False
    return total != 0 and math.isclose(sum(parts), total, rel_tol=1e-4)
