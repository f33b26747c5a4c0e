"""The table of failed attempts, grouped by cause."""

from collections.abc import Sequence
from functools import cached_property

from sitepilot.tui.run_context import ActionTarget
from sitepilot.tui.widgets.column_layout import Column
from sitepilot.tui.widgets.styled_text import (
    BOLD,
    DIM,
    ERROR,
    WARNING,
    make_count_span,
    make_span,
)
from sitepilot.tui.widgets.virtual_table import InMemoryTable
from sitepilot_engine.formatting import format_time
from sitepilot_engine.model.views import FailureView


class FailureTable(InMemoryTable[FailureView]):
    title_text = "Failures by cause"
    empty_message = "No attempt has failed."
    fits_content = True

    @cached_property
    def columns(self) -> Sequence[Column[FailureView]]:
        return (
            Column(
                "attempts",
                lambda row: make_count_span(row.attempt_count, BOLD),
                is_right_aligned=True,
                sort_key=lambda row: row.attempt_count,
            ),
            Column(
                "failed",
                lambda row: make_count_span(row.failed_task_count, ERROR),
                is_right_aligned=True,
                sort_key=lambda row: row.failed_task_count,
            ),
            Column("fault", lambda row: make_span(row.blame or "none", WARNING), sort_key=lambda row: row.blame or ""),
            Column("sites", lambda row: make_span(", ".join(row.sites)), max_width=18),
            Column(
                "last",
                lambda row: make_span(format_time(row.last_failed_at), DIM),
                hide_priority=1,
                sort_key=lambda row: row.last_failed_at,
            ),
            Column("cause", lambda row: make_span(row.cause)),
        )

    def fetch_rows(self) -> list[FailureView]:
        return self.context.run_handle.list_failures()

    def get_row_key(self, row: FailureView) -> tuple[str, str | None]:
        return row.cause, row.blame

    def get_row_target(self, row: FailureView) -> ActionTarget:
        return ActionTarget("cause", row.cause, task_count=row.failed_task_count)
