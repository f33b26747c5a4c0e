"""The table of the user's runs."""

import time
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from sitepilot.tui.run_context import ActionTarget, RunContext
from sitepilot.tui.widgets.column_layout import Column
from sitepilot.tui.widgets.styled_text import DIM, ERROR, make_badge, make_count_span, make_span
from sitepilot.tui.widgets.virtual_table import InMemoryTable
from sitepilot_engine.api.run_summaries import RunSummary, RunSummaryReader


def _get_state(run: RunSummary) -> str:
    return "failed" if run.status.state == "finished" and run.status.tasks["failed"] else run.status.state


def _format_directory(directory: str) -> str:
    path = Path(directory)
    return str("~" / path.relative_to(Path.home())) if path.is_relative_to(Path.home()) else directory


class RunTable(InMemoryTable[RunSummary]):
    title_text = "Runs"
    is_markable = False

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._reader = RunSummaryReader()
        self._first_path = context.run_handle.path

    @cached_property
    def columns(self) -> Sequence[Column[RunSummary]]:
        return (
            Column("id", lambda run: make_span(run.info.id)),
            Column(
                "started",
                lambda run: make_span(time.strftime("%F %R", time.localtime(run.info.started_at)), DIM),
                sort_key=lambda run: run.info.started_at,
            ),
            Column("state", lambda run: make_badge(_get_state(run)), sort_key=_get_state),
            Column(
                "done",
                lambda run: make_span(f"{run.status.tasks['done']:,}/{sum(run.status.tasks.values()):,}"),
                is_right_aligned=True,
                sort_key=lambda run: run.status.tasks["done"],
            ),
            Column(
                "failed",
                lambda run: make_count_span(run.status.tasks["failed"], ERROR),
                is_right_aligned=True,
                sort_key=lambda run: run.status.tasks["failed"],
            ),
            Column("from", lambda run: make_span(_format_directory(run.info.start_directory), DIM), hide_priority=1),
            Column("files", lambda run: make_span(" ".join(run.file_names))),
        )

    def select_current_run(self) -> None:
        """Clear the filter and the order, and list the console's current run first, under the cursor."""
        self._first_path, self.sort_column, self.is_reversed = self.context.run_handle.path, None, False
        self.set_filter("")

    def fetch_rows(self) -> list[RunSummary]:
        return self._reader.list_summaries(self._first_path)

    def get_row_key(self, row: RunSummary) -> Path:
        return row.path

    def get_row_target(self, row: RunSummary) -> ActionTarget:
        return ActionTarget("run", row.info.id, clipboard_text=str(row.path))
