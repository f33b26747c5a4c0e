"""Table columns and the allocation of a table's width among them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rich.segment import Segment

from sitepilot.tui.widgets.styled_text import PLAIN, SELECTED, Line, fit_line

COLUMN_GAP = 2
MIN_LAST_COLUMN_WIDTH = 26  # optional columns are hidden to keep this width
PREFERRED_LAST_COLUMN_WIDTH = 40


@dataclass(frozen=True)
class Column[Row]:
    title: str
    render_cell: Callable[[Row], Segment | Line]
    max_width: int = 24  # in a narrow table; the last column takes the remaining width
    is_right_aligned: bool = False
    is_chart: bool = False  # not highlighted when selected, since reverse video inverts a chart
    hide_priority: int = 0  # in a narrow table, the highest is hidden first; 0 is never hidden
    sort_key: Callable[[Row], float | str] | None = None  # for an InMemoryTable
    query_order: str = ""  # TaskQuery.sort_order, for a table that the store sorts

    @property
    def is_sortable(self) -> bool:
        return bool(self.sort_key or self.query_order)

    def render_line(self, row: Row) -> Line:
        cell = self.render_cell(row)
        return [cell] if isinstance(cell, Segment) else cell


def allocate_widths[Row](columns: Sequence[Column[Row]], requested_widths: Sequence[int], width: int) -> dict[int, int]:
    """Return the width of each visible column by index. A column whose requested width is 0 is hidden."""
    last_index = len(columns) - 1
    widths = {
        index: min(requested_widths[index], columns[index].max_width)
        for index in range(last_index)
        if requested_widths[index]
    }

    def get_remaining_width() -> int:
        return width - sum(widths.values()) - COLUMN_GAP * len(widths)

    min_last_width = min(requested_widths[last_index], MIN_LAST_COLUMN_WIDTH)
    for index in sorted(widths, key=lambda index: -columns[index].hide_priority):
        if columns[index].hide_priority and get_remaining_width() < min_last_width:
            del widths[index]
    for index in widths:  # `max_width` applies only while the last column needs the space
        spare_width = get_remaining_width() - min(requested_widths[last_index], PREFERRED_LAST_COLUMN_WIDTH)
        widths[index] = min(requested_widths[index], widths[index] + max(spare_width, 0))
    return widths | {last_index: max(get_remaining_width(), 0)}


def render_row[Row](
    columns: Sequence[Column[Row]], widths: dict[int, int], cells: Sequence[Line], *, is_selected: bool = False
) -> Line:
    line: Line = []
    for index, width in widths.items():
        cell = fit_line(cells[index], width, is_right_aligned=columns[index].is_right_aligned)
        if is_selected and not columns[index].is_chart:
            cell = [Segment(segment.text, SELECTED) for segment in cell]
        line += cell
        line.append(Segment(" " * COLUMN_GAP, SELECTED if is_selected else PLAIN))
    return line[:-1]
