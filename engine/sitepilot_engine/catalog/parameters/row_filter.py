"""Recognizes the rows below a table's header that are not tasks: comments, sections, second tables and footers.

A row is skipped only if it cannot be a task. One that might be a task is rejected, with its line number.
"""

import re
from collections import deque
from collections.abc import Sequence
from operator import itemgetter

from sitepilot_engine.errors import ConfigError

_RECENT_ROW_COUNT = 50  # the rows that a suspicious row is compared with
_match_section = re.compile(r"\[([^\W\d][\w .-]*)\]").fullmatch
_match_comment = re.compile(r"(?:#|//)(?:[\s#]|$)").match
_FOOTER_PATTERN = (
    r"(?:notes?|source|legend|comments?|summary|(?:grand |sub)?totals?|sum|mean|average|count|end|eof)(?:[:\s]|$)"
    r"|(?:generated|exported|created|printed|prepared|downloaded|copyright)(?:[:\s]|$)"
    r"|\(?\d+ (?:rows?|records?|samples?)\b|©|//|[*%;] |[-=*_]{3}"
)
_match_footer = re.compile(_FOOTER_PATTERN, re.IGNORECASE).match
_match_missing_value = re.compile(r"|n/?a|nan|null|none|-?inf|[-.?]", re.IGNORECASE).fullmatch
_search_number_or_path = re.compile(r"[\d./]").search  # common in values, rare in column names
_search_column_marker = re.compile(rf"\n(?:[#\[]|{_FOOTER_PATTERN})").search  # input: one lower-case cell per line


def count_filled_cells(row: Sequence[str]) -> int:
    return sum(1 for cell in row if cell.strip())


def get_section_name(row: Sequence[str]) -> str:
    """Return "Data" for the row `[Data]`, and "" for a row that starts no section."""
    match = _match_section(row[0].strip()) if row else None
    return match[1] if match and count_filled_cells(row) == 1 else ""


def is_data_section(name: str) -> bool:
    """Illumina sample sheets keep their tables in `[Data]` or `[APPLICATION_Data]`, and settings in the rest."""
    return name.lower().rpartition("_")[2] == "data"


def is_comment(row: Sequence[str]) -> bool:
    """Return whether `row` starts as prose comments do, unlike the header `#CHROM` or the value `#ff0000`."""
    return bool(row and _match_comment(row[0].lstrip()))


class RowFilter:
    """Classifies the rows below `header`, in order.

    `section` names the section that contains the header, if any. `escape_hint` says how to keep a leading `#` literal.
    """

    def __init__(self, header: list[str], used_names: set[str], section: str, escape_hint: str) -> None:
        self._header = header
        self._names = {name.casefold() for name in header if name}
        self._used_names = used_names.intersection(header)
        self._section, self._escape_hint = section, escape_hint
        self._recent_rows: deque[list[str]] = deque(maxlen=_RECENT_ROW_COUNT)
        self._follows_empty_row = False
        self._later_section = ""

    def accept_batch(self, batch: list[list[str]]) -> bool:
        """Accept rows of the header's width at once, or return False if any of them needs `accept_row`."""
        first_cells = list(map(str.strip, map(itemgetter(0), batch)))
        column_text = "\n".join(first_cells).casefold()
        if (
            self._follows_empty_row
            or self._later_section
            or not all(first_cells)
            or _search_column_marker(f"\n{column_text}")
            or not self._names.isdisjoint(column_text.split("\n"))
            or (" " in column_text and len(self._header) > 1 and not all(map(str.strip, map(itemgetter(1), batch))))
        ):
            return False
        self._recent_rows.extend(batch[-_RECENT_ROW_COUNT:])
        return True

    def accept_row(self, row: list[str], line_number: int, *, is_quoted: bool) -> bool:
        """Return whether `row` is a task. `is_quoted` says whether its first value is in quotes."""
        cells = list(map(str.strip, row))
        filled_cells = list(filter(None, cells))
        if not filled_cells:
            self._follows_empty_row = bool(self._recent_rows)
            return False
        is_literal = is_quoted and len(self._header) == 1
        if not is_literal and (section := get_section_name(row)):
            if not is_data_section(self._section):
                raise _build_error(line_number, cells, "starts another section. Keep one table in the file.")
            self._later_section = section
            return False
        if self._later_section:
            self._validate_later_section(cells, line_number)
            return False
        if len(cells) > 1 and cells == self._header:  # concatenated tables repeat it
            self._follows_empty_row = False
            return False
        if (cells[0].startswith("#") or is_comment(cells)) and not is_literal:
            if (is_comment(cells) and len(filled_cells) == 1) or not self._has_header_width(cells):
                return False
            if not is_quoted:
                fix_hint = f"Delete the line, or {self._escape_hint} to run it."
                raise _build_error(line_number, cells, f"may be a comment or a task. {fix_hint}")
        self._validate_row(cells, filled_cells, line_number)
        self._follows_empty_row = False
        self._recent_rows.append(cells)
        return True

    def _has_header_width(self, cells: list[str]) -> bool:
        return not any(cells[len(self._header) :]) and not any(self._header[len(cells) :])

    def _validate_later_section(self, cells: list[str], line_number: int) -> None:
        if self._used_names.issubset(cells) and (self._used_names or is_data_section(self._later_section)):
            raise _build_error(
                line_number,
                cells,
                f"in [{self._later_section}] has the columns that the group uses, and so has [{self._section}]. "
                "Delete one of the sections, or use a column that only one of them has.",
            )

    def _validate_row(self, cells: list[str], filled_cells: list[str], line_number: int) -> None:
        name_count = len(self._names.intersection(map(str.casefold, filled_cells)))
        if len(filled_cells) > 1 and cells[0].casefold() in self._names and (name_count > 1 or self._is_outlier(cells)):
            raise _build_error(
                line_number, cells, "looks like the header of a second table. Keep one table in the file."
            )
        is_single_cell = len(filled_cells) == 1 and len(self._names) > 1
        if self._follows_empty_row:
            if name_count or _match_footer(filled_cells[0]) or self._is_outlier(cells):
                raise _build_error(
                    line_number,
                    cells,
                    "follows an empty row and looks like a footer or a second table. "
                    "Delete it and the rest of that part, or delete the empty row if it is a task.",
                )
        elif (is_single_cell and cells[0] and self._is_note(cells[0])) or self._is_labelled_footer(cells):
            fix_hint = "Delete the line. If it is a task, move it to the top of the table."
            raise _build_error(line_number, cells, f"looks like a note or a footer. {fix_hint}")

    def _is_labelled_footer(self, cells: list[str]) -> bool:
        """Return whether `cells` starts with a label such as "Mean", below rows that start with numbers or paths."""
        rows = self._recent_rows
        return bool(_match_footer(cells[0])) and len(rows) > 1 and all(_search_number_or_path(row[0]) for row in rows)

    def _is_note(self, text: str) -> bool:
        rows = self._recent_rows
        is_prose = " " in text and len(rows) > 1 and not any(" " in row[0].strip() for row in rows)
        return bool(rows and (is_prose or _match_footer(text))) and all(count_filled_cells(row) > 1 for row in rows)

    def _is_outlier(self, cells: list[str]) -> bool:
        """Return whether `cells` has one value where earlier rows have several, or words where they have numbers."""
        rows = self._recent_rows
        if count_filled_cells(cells) == 1 and len(self._names) > 1:
            return len(rows) > 1 and all(count_filled_cells(row) > 1 for row in rows)
        compared_cells = [
            cell
            for cell, column in zip(cells, zip(*rows, strict=False), strict=False)
            if not _match_missing_value(cell) and all(map(_search_number_or_path, column))
        ]
        return bool(compared_cells) and not any(map(_search_number_or_path, compared_cells))


def _build_error(line_number: int, cells: list[str], message: str) -> ConfigError:
    return ConfigError(f"line {line_number} ({', '.join(filter(None, cells))[:60]}) {message}")
