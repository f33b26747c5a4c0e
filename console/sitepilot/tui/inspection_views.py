"""The views that show the matches of a search in all logs, and the details of a scheduler job."""

from collections.abc import Sequence
from functools import cached_property

from sitepilot.tui.panes.log import LogPane
from sitepilot.tui.panes.log_search import LogSearch
from sitepilot.tui.run_context import ActionTarget, RunContext
from sitepilot.tui.views import View
from sitepilot.tui.widgets.column_layout import Column
from sitepilot.tui.widgets.styled_text import ACCENT, BOLD, DIM, WARNING, Line, make_span, wrap_text
from sitepilot.tui.widgets.text_pane import TextPane
from sitepilot.tui.widgets.virtual_table import InMemoryTable
from sitepilot_engine.model.inspection import JobSection, LogMatch

_MAX_CELL_BYTES = 1000


class MatchTable(InMemoryTable[LogMatch]):
    title_text = "Matches in all tasks"
    is_markable = False
    search: LogSearch | None = None

    @cached_property
    def columns(self) -> Sequence[Column[LogMatch]]:
        return (
            Column("task", lambda match: make_span(match.log.task_id, BOLD)),
            Column("site", lambda match: make_span(match.log.site), max_width=16),
            Column("line", lambda match: make_span(match.line[:_MAX_CELL_BYTES].decode(errors="replace"))),
        )

    def fetch_rows(self) -> Sequence[LogMatch]:
        return self.search.matches if self.search else []

    def get_row_key(self, row: LogMatch) -> tuple[int, int]:
        return row.log.attempt_id, row.offset

    def get_row_target(self, row: LogMatch) -> ActionTarget:
        return ActionTarget("task", row.log.task_id, attempt_number=row.log.attempt_number)

    def render_title(self) -> Line:
        return [*super().render_title(), make_span(f"  {self.search.label}" if self.search else "", WARNING)]


class MatchListView(View):
    def __init__(self, context: RunContext) -> None:
        self.match_table, self.output_pane = MatchTable(context), LogPane(context)
        self._displayed_match: LogMatch | None = None
        super().__init__(self.match_table, self.output_pane)

    def set_search(self, search: LogSearch) -> None:
        self.match_table.search, self.pane, self._displayed_match = search, self.match_table, None
        self.match_table.set_filter("")

    def sync_panes(self) -> None:
        if (match := self.match_table.selected_row) and match is not self._displayed_match:
            self._displayed_match = match
            self.output_pane.set_subject(self.match_table.get_target())
            self.output_pane.show_match(match)


class JobDetailPane(TextPane):
    """Shows one query's result. It does not poll, since each query loads the scheduler."""

    title_text = "Job details"
    _sections: Sequence[JobSection] = ()
    _wrapped: tuple[int, list[Line]] = (0, [])  # with its width

    def set_sections(self, subject_name: str, sections: Sequence[JobSection]) -> None:
        self.title_text = f"Job details  {subject_name}"
        self._sections, self._top_row, self._wrapped = sections, 0, (0, [])
        self.redraw()

    def render_text(self, width: int) -> list[Line]:
        if self._wrapped[0] != width:
            lines: list[Line] = []
            for section in self._sections:
                body = wrap_text(section.text.rstrip(), width, prefix="  ") or [[make_span("  (empty)", DIM)]]
                lines += [*wrap_text(section.title, width, ACCENT, " "), *body, []]
            self._wrapped = width, lines
        return self._wrapped[1]


class JobDetailView(View):
    def __init__(self, context: RunContext) -> None:
        self.detail_pane = JobDetailPane(context)
        super().__init__(self.detail_pane)
