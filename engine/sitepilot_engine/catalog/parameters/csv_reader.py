"""Reads CSV and TSV tables, detecting the delimiter and the header. Values stay strings."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice, tee
lazy import csv

from sitepilot_engine.catalog.parameters.parameter_space import ValueTable
from sitepilot_engine.catalog.parameters.row_filter import count_filled_cells
from sitepilot_engine.catalog.parameters.row_store import ROW_BATCH_SIZE
from sitepilot_engine.catalog.parameters.table_layout import HEADER_SEARCH_ROW_COUNT, TableColumns, find_header
from sitepilot_engine.config import limits
from sitepilot_engine.config.source_location import SourceLocation
from sitepilot_engine.config.text_files import iter_lines, open_text_file
from sitepilot_engine.errors import ConfigError
from sitepilot_engine.formatting import format_count

_DELIMITERS = "\t,;|"


def read_csv_table(location: SourceLocation, used_names: set[str]) -> ValueTable:
    csv.field_size_limit(limits.MAX_LINE_CHARACTERS)
    with open_text_file(location, limits.MAX_TABLE_BYTES) as file, location.annotate_errors():
        lines = iter_lines(file)
        sample = list(islice(lines, HEADER_SEARCH_ROW_COUNT))
        parser = _CsvParser(sample, used_names, location.file.lower().endswith((".tsv", ".tab")))
        return parser.columns.build_table(parser.iter_batches(chain(sample, lines)))


def _parse_sample(sample: list[str], delimiter: str) -> list[list[str]]:
    try:
        return list(csv.reader(sample, delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise ConfigError(f"{error}. Check for an unclosed quote.") from None


class _CsvParser:
    """Parses a table whose delimiter and header are detected from the lines in `sample`."""

    def __init__(self, sample: list[str], used_names: set[str], prefers_tabs: bool) -> None:
        separator_hint = re.fullmatch(r'"?sep=(.)"?\s*', sample[0], re.IGNORECASE) if sample else None
        if separator_hint and separator_hint[1] in _DELIMITERS:
            sample[0] = "\n"
        delimiters = (
            separator_hint[1]
            if separator_hint and separator_hint[1] in _DELIMITERS
            else _DELIMITERS
            if prefers_tabs
            else ",\t;|"
        )
        rows_by_delimiter = {delimiter: _parse_sample(sample, delimiter) for delimiter in delimiters}
        headers = {delimiter: find_header(rows, used_names) for delimiter, rows in rows_by_delimiter.items()}
        self._delimiter = max(delimiters, key=lambda delimiter: headers[delimiter][:2])
        self.columns = TableColumns(
            rows_by_delimiter[self._delimiter], headers[self._delimiter], used_names, "put the value in double quotes"
        )
        header = next(islice(csv.reader(sample, delimiter=self._delimiter), self.columns.header_index, None))
        # Spaces around values are padding if the header has them too, and data otherwise.
        self._is_padded = any(cell != cell.lstrip() for cell in header[1:])

    def iter_batches(self, lines: Iterable[str]) -> Iterator[list[list[str]]]:
        lines, raw_lines = tee(lines)
        reader = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=self._is_padded, strict=True)
        try:
            deque(islice(reader, self.columns.header_index + 1), maxlen=0)
            line_number = reader.line_num
            deque(islice(raw_lines, line_number), maxlen=0)
            while batch := list(islice(reader, ROW_BATCH_SIZE)):
                batch_lines = list(islice(raw_lines, reader.line_num - line_number))
                yield (
                    batch
                    if self._accept_regular_batch(batch)
                    else list(self._normalize_rows(batch, batch_lines, line_number))
                )
                line_number = reader.line_num
        except csv.Error as error:
            raise ConfigError(
                f'line {reader.line_num}: {error}. Close each quoted value, and double any quote inside it ("").'
            ) from None

    def _accept_regular_batch(self, batch: list[list[str]]) -> bool:
        return (
            {len(self.columns.header), len(self.columns.named_indexes), *map(len, batch)} == {len(self.columns.header)}
            and not self._is_padded
            and self.columns.row_filter.accept_batch(batch)
        )

    def _normalize_rows(self, batch: list[list[str]], batch_lines: list[str], line_number: int) -> Iterator[list[str]]:
        """Yield the rows of `batch` that are tasks. They were parsed from `batch_lines`, which follow `line_number`."""
        offset = 0
        for row in batch:
            is_quoted = batch_lines[offset].lstrip(" ").startswith('"')
            offset += 1 + "".join(row).count("\n")
            if self.columns.row_filter.accept_row(row, line_number + offset, is_quoted=is_quoted):
                yield self._select_named_cells(row, line_number + offset)

    def _select_named_cells(self, row: list[str], line_number: int) -> list[str]:
        if len(row) <= self.columns.named_indexes[-1] or count_filled_cells(row[len(self.columns.header) :]):
            fix_hint = (
                "Put quotes around a value that contains"
                if len(row) > len(self.columns.header)
                else "Separate them with"
            )
            delimiter_name = "a tab" if self._delimiter == "\t" else f'"{self._delimiter}"'
            raise ConfigError(
                f"line {line_number} has {format_count(len(row), 'value')}, "
                f"but the header has {len(self.columns.header)}. {fix_hint} {delimiter_name}."
            )
        return [row[index].strip() if self._is_padded else row[index] for index in self.columns.named_indexes]
