"""Tables with a cursor, marks, a filter and sorting, which hold only the rows near the viewport."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property, partial
from typing import ClassVar

from textual import events
from textual.message import Message

from sitepilot.tui.background_fetch import ApplyResult, BackgroundFetcher, FetchFunction
from sitepilot.tui.run_context import ActionTarget, RunContext
from sitepilot.tui.widgets.column_layout import COLUMN_GAP, Column, allocate_widths, render_row
from sitepilot.tui.widgets.marked_rows import MarkedRows
from sitepilot.tui.widgets.pane import MAX_ROW_OFFSET, Pane
from sitepilot.tui.widgets.styled_text import (
    ACCENT,
    BOLD,
    DIM,
    SELECTED,
    WARNING,
    Line,
    get_line_width,
    make_span,
    strip_badge_icon,
)
from sitepilot_engine.model.row_filter import FilterTerm, parse_filter
from sitepilot_engine.model.views import Page

PREFETCH_ROWS = 4  # fetched beyond each edge of the viewport, so that scrolling shows no blank row


class VirtualTable[Row](Pane):
    empty_message = "No rows."
    is_markable: ClassVar[bool] = True

    class Opened(Message):
        """A row was double-clicked."""

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self.filter_text = ""
        self.sort_column: Column[Row] | None = None
        self.is_reversed = False
        self.marked_targets = MarkedRows()
        self._mark_fetcher = BackgroundFetcher(self, self._handle_fetch_error)
        self.total_count = self.cursor_index = 0
        self._top_row = 0
        self._rows: dict[int, Row] = {}
        self._is_loaded = False
        self._cursor_row_key: Hashable = None  # keeps the cursor on its row when other rows are added or removed
        self._request_version = 0  # incremented when the filter or order changes, to discard outdated results
        self._requested_widths = [0] * len(self.columns)
        self._widths: dict[int, int] = {}
        self._rendered_width = 0

    @cached_property
    def columns(self) -> Sequence[Column[Row]]:
        raise NotImplementedError

    def build_page_reader(self) -> Callable[[int, int], Page[Row]]:
        """Return a blocking function from an offset and a limit to that page of the filtered, sorted rows."""
        raise NotImplementedError

    def get_row_key(self, row: Row) -> Hashable:
        raise NotImplementedError

    def get_row_target(self, row: Row) -> ActionTarget | None:
        return None

    @property
    def selected_row(self) -> Row | None:
        return self._rows.get(self.cursor_index)

    @property
    def page_size(self) -> int:
        return max(self.size.height - 2, 1)

    def get_target(self) -> ActionTarget | None:
        return None if self.selected_row is None else self.get_row_target(self.selected_row)

    def get_targets(self) -> list[ActionTarget]:
        return self.marked_targets.list_targets() or super().get_targets()

    def summarize_targets(self) -> list[ActionTarget]:
        return self.marked_targets.summarize_targets() or super().get_targets()

    def build_target_reader(self) -> Callable[[], Iterable[tuple[Hashable, ActionTarget]]]:
        """Return a blocking function that returns the key and target of every filtered row."""
        read_page = self.build_page_reader()
        return lambda: (
            (self.get_row_key(row), target)
            for row in read_page(0, MAX_ROW_OFFSET).rows
            if (target := self.get_row_target(row))
        )

    def build_fetch(self) -> FetchFunction:
        read_page, request_version = self.build_page_reader(), self._request_version
        offset = max(self._top_row - PREFETCH_ROWS, 0)
        limit = self.page_size + 2 * PREFETCH_ROWS

        def fetch() -> ApplyResult:
            page = read_page(offset, limit)
            return lambda: self._apply_page(offset, page) if request_version == self._request_version else None

        return fetch

    def _apply_page(self, offset: int, page: Page[Row]) -> None:
        if self.fits_content:
            self.set_content_height(page.total_count + 2)
        self._rows, self.total_count, self._is_loaded = dict(enumerate(page.rows, offset)), page.total_count, True
        for index, row in self._rows.items():
            row_key = self.get_row_key(row)
            if row_key == self._cursor_row_key:
                self.cursor_index = index
            if row_key in self.marked_targets and (target := self.get_row_target(row)):
                self.marked_targets.add(row_key, target)
        previous_top_row = self._top_row
        self._set_cursor(self.cursor_index)
        if self._top_row != previous_top_row:
            self._fetch_missing_rows()

    def _set_cursor(self, cursor_index: int) -> None:
        self.cursor_index = max(min(cursor_index, self.total_count - 1), 0)
        self._top_row = max(
            min(self._top_row, self.cursor_index, self.total_count - self.page_size),
            self.cursor_index - self.page_size + 1,
            0,
        )

    def _fetch_missing_rows(self) -> None:
        required_indexes = range(max(self._top_row - 1, 0), min(self._top_row + self.page_size + 1, self.total_count))
        if any(index not in self._rows for index in required_indexes):
            self.reload()

    def move_cursor(self, row_offset: int) -> None:
        self._set_cursor(self.cursor_index + row_offset)
        self._cursor_row_key = None if self.selected_row is None else self.get_row_key(self.selected_row)
        self._fetch_missing_rows()
        if self.selected_row is not None:  # otherwise keep the old rows until the fetch completes, to avoid flicker
            self._notify_changed()

    def reset_rows(self) -> None:
        """Discard the loaded rows, move the cursor to the top and reload."""
        self._request_version += 1
        self._top_row = self.cursor_index = 0
        self._cursor_row_key, self._rows, self._is_loaded = None, {}, False
        self._requested_widths = [0] * len(self.columns)
        self.reload()

    def set_filter(self, text: str) -> None:
        self.filter_text = text
        self.reset_rows()

    def sort_by(self, column: Column[Row] | None, *, is_reversed: bool = False) -> None:
        self.sort_column, self.is_reversed = column, is_reversed
        self.reset_rows()

    def cycle_sort_column(self) -> None:
        sort_columns = [None, *(column for column in self.columns if column.is_sortable)]
        self.sort_by(sort_columns[(sort_columns.index(self.sort_column) + 1) % len(sort_columns)])

    def toggle_mark(self) -> None:
        if self.selected_row is not None and (target := self.get_target()):
            if (row_key := self.get_row_key(self.selected_row)) in self.marked_targets:
                self.marked_targets.remove(row_key)
            else:
                self.marked_targets.add(row_key, target)
            self.move_cursor(1)

    def mark_all_rows(self) -> None:
        """Replace the marks with the filtered rows, unless the filter changes before they are read."""
        read_targets, request_version = self.build_target_reader(), self._request_version

        def apply_marks(marks: MarkedRows) -> None:
            if request_version == self._request_version:
                self.marked_targets = marks
                self._notify_changed()

        self._mark_fetcher.request_fetch(lambda: partial(apply_marks, MarkedRows(read_targets())))

    def clear_marks(self) -> None:
        self.marked_targets.clear()
        self._notify_changed()

    def undo_last_change(self) -> bool:
        if self.marked_targets:
            self.clear_marks()
        elif self.filter_text:
            self.set_filter("")
        else:
            return False
        return True

    def _notify_changed(self) -> None:
        self.redraw()
        self.post_message(self.Changed())

    def render_title(self) -> Line:
        return [
            *super().render_title(),
            make_span(f"  /{self.filter_text}" if self.filter_text else "", WARNING),
            make_span(f"  {len(self.marked_targets):,} marked" if self.marked_targets else "", WARNING),
        ]

    def get_status_text(self) -> str:
        if not self.total_count:
            return ""
        return f"{self.cursor_index + 1:,} of {self.total_count:,}" if self.has_focus else f"{self.total_count:,}"

    def render_body(self, width: int, height: int) -> list[Line]:
        if not self.total_count:
            message = "No row matches the filter." if self.filter_text else self.empty_message
            return [[make_span(f" {message}", DIM)]] if self._is_loaded else []
        self._set_cursor(self.cursor_index)
        visible_indexes = range(self._top_row, min(self._top_row + height - 1, self.total_count))
        cells = {
            row_index: [column.render_line(self._rows[row_index]) for column in self.columns]
            for row_index in visible_indexes
            if row_index in self._rows
        }
        titles = [self._render_column_title(column) for column in self.columns]
        if width != self._rendered_width:
            self._rendered_width, self._requested_widths = width, [0] * len(self.columns)
        for index, title in enumerate(titles):
            # Column widths only grow, so that the layout is stable while rows change.
            if content_width := max((get_line_width(row[index]) for row in cells.values()), default=0):
                self._requested_widths[index] = max(self._requested_widths[index], content_width, get_line_width(title))
        self._widths = allocate_widths(self.columns, self._requested_widths, width - 2)
        header_line = [make_span(" "), *render_row(self.columns, self._widths, titles)]
        return [
            header_line,
            *(
                self._render_table_row(row_index, cells[row_index]) if row_index in cells else []
                for row_index in visible_indexes
            ),
        ]

    def _render_column_title(self, column: Column[Row]) -> Line:
        if column is self.sort_column:
            return [make_span(column.title.upper() + ("↓" if self.is_reversed else "↑"), BOLD)]
        return [make_span(column.title.upper(), DIM)]

    def _render_table_row(self, index: int, cells: list[Line]) -> Line:
        line = render_row(self.columns, self._widths, cells, is_selected=index == self.cursor_index and self.has_focus)
        marker = "*" if self.marked_targets and self.get_row_key(self._rows[index]) in self.marked_targets else " "
        if index != self.cursor_index:
            return [make_span(marker, ACCENT), *line]
        if self.has_focus:
            return [make_span(marker, SELECTED), *line, make_span(" ", SELECTED)]
        return [make_span(marker.strip() or "▸", DIM), *line]

    def on_click(self, event: events.Click) -> None:
        if event.y == 1:
            self._sort_by_clicked_column(event.x)
        elif event.y > 1 and (index := self._top_row + event.y - 2) < self.total_count:
            self.move_cursor(index - self.cursor_index)
            if event.chain == 2:
                self.post_message(self.Opened())

    def _sort_by_clicked_column(self, offset: int) -> None:
        for index, width in self._widths.items():
            if (offset := offset - width - COLUMN_GAP) < 0:
                if (column := self.columns[index]).is_sortable:
                    self.sort_by(column, is_reversed=column is self.sort_column and not self.is_reversed)
                return


class InMemoryTable[Row](VirtualTable[Row]):
    """A table that is small enough to fetch completely, and to filter and sort in memory."""

    def fetch_rows(self) -> Sequence[Row]:
        """Return all rows. This runs in a background thread."""
        raise NotImplementedError

    def build_page_reader(self) -> Callable[[int, int], Page[Row]]:
        terms, sort_column, is_reversed = parse_filter(self.filter_text), self.sort_column, self.is_reversed

        def read_page(offset: int, limit: int) -> Page[Row]:
            rows = [row for row in self.fetch_rows() if all(self._matches_term(row, term) for term in terms)]
            if sort_column and sort_column.sort_key:
                rows.sort(key=sort_column.sort_key)
            if is_reversed:
                rows.reverse()
            return Page(rows[offset : offset + limit], len(rows))

        return read_page

    def _matches_term(self, row: Row, term: FilterTerm) -> bool:
        cells = {column.title: "".join(span.text for span in column.render_line(row)) for column in self.columns}
        if term.name in cells:
            return term.matches_value(strip_badge_icon(cells[term.name])) != term.is_inverted
        return term.matches_text(" ".join(cells.values())) != term.is_inverted
