"""Reads a table from one sheet of an .xlsx workbook. Each value is the text that the spreadsheet displays."""

import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import batched, islice
from typing import Any, NamedTuple
from xml.etree import ElementTree

import openpyxl
from openpyxl.utils.cell import coordinate_to_tuple, get_column_letter

from sitepilot_engine.catalog.parameters.cell_formats import format_cell
from sitepilot_engine.catalog.parameters.parameter_space import ValueTable
from sitepilot_engine.catalog.parameters.row_store import ROW_BATCH_SIZE
from sitepilot_engine.catalog.parameters.table_layout import HEADER_SEARCH_ROW_COUNT, TableColumns, find_header
from sitepilot_engine.config import limits
from sitepilot_engine.config.source_location import SourceLocation
from sitepilot_engine.config.text_files import convert_read_errors
from sitepilot_engine.errors import ConfigError
from sitepilot_engine.formatting import format_size

_MAX_SHEET_ROWS = 1 << 20  # the limit of the file format
_TEXT_FORMAT = "@"
# openpyxl has no exception type of its own for a damaged workbook.
_PARSE_ERRORS = (zipfile.BadZipFile, zlib.error, SyntaxError, EOFError, LookupError, ValueError, TypeError)


class _Row(NamedTuple):
    cells: list[str]
    errors: dict[int, str]  # by column index: why the cell has no usable value
    starts_with_text_format: bool


def read_xlsx_table(location: SourceLocation, used_names: set[str], sheet_name: str) -> ValueTable:
    """Read the sheet `sheet_name` or, if that is empty, the sheet whose header has the most of `used_names`."""
    with convert_read_errors(location), location.annotate_errors(), _open_workbook(location.file) as workbook:
        sheet = _select_sheet(workbook.worksheets, used_names, sheet_name)
        rows = _SheetReader(sheet).iter_rows()
        sample = _read_sample(sheet)
        columns = TableColumns(sample, find_header(sample, used_names), used_names, "format that cell as Text")
        task_rows = _iter_task_rows(rows, columns, used_names)
        return columns.build_table(batched(task_rows, ROW_BATCH_SIZE, strict=False))


@contextmanager
def _open_workbook(path: str) -> Iterator[Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > limits.MAX_WORKBOOK_BYTES:
                limit = format_size(limits.MAX_WORKBOOK_BYTES)
                raise ConfigError(f'its uncompressed size exceeds the limit of {limit}. Save it as "CSV UTF-8".')
        with (
            warnings.catch_warnings(action="ignore"),  # about features that openpyxl would not preserve on saving
            closing(openpyxl.load_workbook(path, read_only=True, data_only=True, keep_links=False)) as workbook,
        ):
            yield workbook
    except _PARSE_ERRORS:
        raise ConfigError(
            "this is not an .xlsx workbook, or it is damaged or has a password. "
            'Save it again as .xlsx, or as "CSV UTF-8" with the suffix .csv.'
        ) from None


def _select_sheet(sheets: list[Any], used_names: set[str], sheet_name: str) -> Any:
    if sheet_name:
        candidates = [sheet for sheet in sheets if sheet.title == sheet_name]
    else:
        visible_sheets = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
        headers = [find_header(_read_sample(sheet), used_names) for sheet in visible_sheets]
        ranks = [(header.used_name_count, header.width > 0) for header in headers]
        candidates = [sheet for sheet, rank in zip(visible_sheets, ranks, strict=True) if rank == max(ranks)]
    if len(candidates) != 1:
        cause = f'there is no sheet "{sheet_name}"' if sheet_name else "several sheets could be the table"
        titles = ", ".join(f'"{sheet.title}"' for sheet in candidates or sheets)
        raise ConfigError(f"{cause}. Set the group's `sheet` to one of {titles}.")
    return candidates[0]


def _read_sample(sheet: Any) -> list[list[str]]:
    sheet.reset_dimensions()  # some programs store a range that omits rows
    rows = islice(sheet.iter_rows(), HEADER_SEARCH_ROW_COUNT)
    return [[_read_cell(cell)[0] for cell in row] for row in rows]


def _read_cell(cell: Any) -> tuple[str, str]:
    """Return the displayed text, and an error message or ""."""
    if cell.data_type == "e":
        return str(cell.value).lstrip("#"), f"it shows the error {cell.value}. Fix its formula."
    try:
        return format_cell(cell.value, cell.number_format or "General"), ""
    except ConfigError as error:
        return str(cell.value), str(error)


def _iter_task_rows(rows: Iterator[_Row], columns: TableColumns, used_names: set[str]) -> Iterator[list[str]]:
    for row_number, row in islice(enumerate(rows, 1), columns.header_index + 1, None):
        # A cell to the right of the header is in a column without a heading.
        cells = (row.cells + [""] * len(columns.header))[: len(columns.header)]
        for index, message in row.errors.items():
            if index < len(cells) and columns.header[index] in used_names:
                raise ConfigError(f"cell {get_column_letter(index + 1)}{row_number}: {message}")
        if columns.row_filter.accept_row(cells, row_number, is_quoted=row.starts_with_text_format):
            yield [cells[index] for index in columns.named_indexes]


class _SheetReader:
    """Adds what openpyxl's streaming mode omits: merged ranges, and formulas that have no cached value."""

    def __init__(self, sheet: Any) -> None:
        self._sheet = sheet
        self._uncached_columns: dict[int, list[int]] = {}  # column indexes, by row number
        self._merged_ranges: dict[int, list[tuple[int, int]]] = {}  # column index and last row, by first row
        with sheet._get_source() as source:
            for _, element in ElementTree.iterparse(source):
                if element.tag.endswith("}row"):
                    self._find_uncached_formulas(element)
                    element.clear()
                elif element.tag.endswith("}mergeCell"):
                    references = element.attrib["ref"].split(":")
                    first_row, column_number = coordinate_to_tuple(references[0])
                    last_row = coordinate_to_tuple(references[-1])[0]
                    self._merged_ranges.setdefault(first_row, []).append((column_number - 1, last_row))

    def _find_uncached_formulas(self, row: ElementTree.Element) -> None:
        for cell in row:
            if cell.find("{*}f") is not None and not cell.findtext("{*}v") and cell.get("t") != "str":
                row_number, column_number = coordinate_to_tuple(cell.attrib["r"])
                self._uncached_columns.setdefault(row_number, []).append(column_number - 1)

    def iter_rows(self) -> Iterator[_Row]:
        """Yield each row. A merged cell has its value in every row of its first column."""
        self._sheet.reset_dimensions()
        merged_cells: dict[int, tuple[tuple[str, str], int]] = {}  # text and error, and last row, by column index
        for row_number, row in enumerate(islice(self._sheet.iter_rows(), _MAX_SHEET_ROWS), 1):
            cells = {index: _read_cell(cell) for index, cell in enumerate(row) if cell.value is not None}
            for index in self._uncached_columns.get(row_number, ()):
                cells[index] = "", "its formula has no stored result. Open the file in a spreadsheet, and save it."
            for index, last_row in self._merged_ranges.get(row_number, ()):
                merged_cells[index] = cells.get(index, ("", "")), last_row
            cells |= {index: cell for index, (cell, last_row) in merged_cells.items() if row_number <= last_row}
            yield _Row(
                [cells.get(index, ("", ""))[0] for index in range(max(cells, default=-1) + 1)],
                {index: error for index, (_, error) in cells.items() if error},
                bool(row) and row[0].number_format == _TEXT_FORMAT,
            )
