"""The table of groups as a dependency graph."""

import math
import time
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from rich.segment import Segment

from sitepilot.tui.background_fetch import BACKOFF_FACTOR, ApplyResult, BackgroundFetcher
from sitepilot.tui.run_context import ActionTarget, RunContext
from sitepilot.tui.stage_graph import NODE_MARKER, draw_graph, find_limiting_group
from sitepilot.tui.widgets.column_layout import Column
from sitepilot.tui.widgets.sparklines import render_progress_bar
from sitepilot.tui.widgets.styled_text import (
    BOLD,
    DIM,
    ERROR,
    PLAIN,
    WARNING,
    Line,
    make_badge,
    make_count_span,
    make_span,
)
from sitepilot.tui.widgets.virtual_table import InMemoryTable
from sitepilot_engine.formatting import format_count, format_duration
from sitepilot_engine.model.states import TaskState
from sitepilot_engine.model.status import GroupStatus

_MIN_STALE_CHECK_INTERVAL_SECONDS = 3
_STATE_PRIORITY: tuple[TaskState, ...] = ("failed", "running", "queued", "waiting", "skipped", "cancelled")


class StageRow(NamedTuple):
    name: str
    group: GroupStatus
    predecessors: Sequence[str]
    graph_row: str
    is_limiting: bool


def _render_node(row: StageRow) -> Line:
    state = next((state for state in _STATE_PRIORITY if row.group.tasks.get(state)), "done")
    left_edges, _, right_edges = row.graph_row.partition(NODE_MARKER)
    badge = make_badge(state)
    return [make_span(left_edges, DIM), Segment(badge.text[0], badge.style), make_span(right_edges, DIM)]


def _render_done_count(row: StageRow) -> Line:
    return [make_count_span(row.group.tasks.get("done", 0)), make_span(f"/{sum(row.group.tasks.values()):,}", DIM)]


def _make_count_column(state: TaskState, hide_priority: int) -> Column[StageRow]:
    def render_cell(row: StageRow) -> Line:
        count = row.group.tasks.get(state, 0)
        return [make_count_span(count, ERROR if state == "failed" else PLAIN)] if count else []

    return Column(state, render_cell, is_right_aligned=True, hide_priority=hide_priority)


class StageTable(InMemoryTable[StageRow]):
    title_text = "Stages"
    is_markable = False

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._stale_counts: dict[str, int] | None = None
        # The staleness check reads the run's files, so it must not delay the other columns.
        self._stale_fetcher = BackgroundFetcher(self, self._handle_stale_check_error)
        self._stale_check_deadline = 0.0
        self._stale_check_error = ""

    @cached_property
    def columns(self) -> Sequence[Column[StageRow]]:
        return (
            # The edges connect only while all rows are shown in topological order.
            Column("", lambda row: [] if self.filter_text or self.is_reversed else _render_node(row), is_chart=True),
            Column("group", lambda row: make_span(row.name, WARNING + BOLD if row.is_limiting else BOLD), max_width=16),
            Column("progress", lambda row: render_progress_bar(row.group.tasks, 10), is_chart=True, hide_priority=1),
            Column("done", _render_done_count, is_right_aligned=True),
            _make_count_column("running", hide_priority=2),
            _make_count_column("failed", hide_priority=0),
            Column("stale", self._render_stale_count, is_right_aligned=True),
            Column("after", lambda row: make_span(", ".join(row.predecessors), DIM), hide_priority=3),
            Column("", lambda row: make_span("◀ limits the run" if row.is_limiting else "", WARNING + BOLD)),
        )

    def _render_stale_count(self, row: StageRow) -> Segment:
        if self._stale_counts is None:
            return make_span("?", DIM)
        return make_count_span(self._stale_counts.get(row.name, 0), WARNING)

    def fetch_rows(self) -> list[StageRow]:
        groups, predecessors = self.context.status.groups, self.context.run_handle.get_group_predecessors()
        limiting_group = find_limiting_group(predecessors, groups) if self.context.is_live else None
        return [
            StageRow(name, groups[name], predecessors[name], graph_row, name == limiting_group)
            for name, graph_row in draw_graph(predecessors).items()
            if name in groups  # a reload changes the catalog before the status
        ]

    def reload(self) -> None:
        super().reload()
        if self.size.width and time.monotonic() >= self._stale_check_deadline:
            self._stale_check_deadline = math.inf
            self._stale_fetcher.request_fetch(self._fetch_stale_counts)

    def _fetch_stale_counts(self) -> ApplyResult:
        start_cpu_seconds = time.thread_time()
        try:
            stale_counts = {name: flags.count(1) for name, flags in self.context.run_handle.find_stale_tasks().items()}
        finally:
            backoff_seconds = BACKOFF_FACTOR * (time.thread_time() - start_cpu_seconds)
            self._stale_check_deadline = time.monotonic() + max(backoff_seconds, _MIN_STALE_CHECK_INTERVAL_SECONDS)

        def apply_counts() -> None:
            self._stale_counts, self._stale_check_error = stale_counts, ""
            self.redraw()

        return apply_counts

    def _handle_stale_check_error(self, message: str) -> None:
        self._stale_counts, self._stale_check_error = None, message
        self.redraw()

    def describe_selected_stage(self) -> str:
        if not (row := self.selected_row):
            return ""
        summary = f"{row.name}: " + ", ".join(f"{count:,} {state}" for state, count in row.group.tasks.items() if count)
        if row.group.median_duration and row.group.tasks.get("done"):  # small groups share an estimate
            summary += f"; median runtime {format_duration(row.group.median_duration)}"
        if row.predecessors:
            summary += f"; after {', '.join(row.predecessors)}"
        lines = [summary, row.group.reason]
        if row.is_limiting:
            lines.append("It limits the run: it is on the chain of groups with the most remaining time.")
        if self._stale_check_error:
            lines.append(f"The staleness check failed: {self._stale_check_error}")
        elif stale_count := (self._stale_counts or {}).get(row.name):
            lines.append(f"{format_count(stale_count, 'stale task')}: the command or an input has changed.")
        return "\n".join(filter(None, lines))

    def get_row_key(self, row: StageRow) -> str:
        return row.name

    def get_row_target(self, row: StageRow) -> ActionTarget:
        return ActionTarget("group", row.name)
