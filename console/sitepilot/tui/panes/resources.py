"""The tables that compare the CPU and memory of tasks and groups with their requests."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from rich.segment import Segment

from sitepilot.tui.panes.tasks import TaskTable
from sitepilot.tui.run_context import ActionTarget
from sitepilot.tui.widgets.column_layout import Column
from sitepilot.tui.widgets.sparklines import render_bar_chart
from sitepilot.tui.widgets.styled_text import BOLD, DIM, INFO, PLAIN, WARNING, Line, format_age, make_span
from sitepilot.tui.widgets.virtual_table import InMemoryTable
from sitepilot.usage_formatting import USAGE_HEADERS, format_quantity, format_usage_cells
from sitepilot_engine.model.usage import ResourceName, ResourceUsage
from sitepilot_engine.model.views import Page, TaskView

_GAUGE_WIDTH = 8
_WARNING_FRACTIONS = frozendict(memory=0.9, cores=1.1)  # of the request: near a kill; oversubscribed
_ROWS_PER_GROUP = 3  # one for each ResourceName


def _get_usage(resource: ResourceName, task: TaskView) -> tuple[float | None, float | None]:
    """Return the used and the requested `resource` of the latest attempt of `task`."""
    if not task.attempts:
        return None, None
    attempt = task.attempts[-1]
    if resource == "cores":
        return attempt.busy_cores, attempt.requested_cores
    return attempt.max_rss_bytes, attempt.requested_memory_bytes


def _render_usage(resource: ResourceName, task: TaskView) -> Line:
    used, requested = _get_usage(resource, task)
    is_high = used and requested and used >= _WARNING_FRACTIONS[resource] * requested
    return [
        make_span(format_quantity(resource, used), WARNING + BOLD if is_high else PLAIN),
        make_span(f" of {format_quantity(resource, requested)}" if requested else "", DIM),
    ]


def _render_gauge(resource: ResourceName, task: TaskView) -> Line:
    used, requested = _get_usage(resource, task)
    if used is None or not requested:
        return []
    filled_count = min(round(_GAUGE_WIDTH * used / requested), _GAUGE_WIDTH)
    return [
        make_span("█" * filled_count, WARNING if used >= _WARNING_FRACTIONS[resource] * requested else INFO),
        make_span("░" * (_GAUGE_WIDTH - filled_count), DIM),
    ]


class TaskUsageTable(TaskTable):
    title_text = "Usage by task"

    def build_columns(self) -> Sequence[Column[TaskView]]:
        task_columns = {column.title: column for column in super().build_columns()}
        return (
            task_columns["task"],
            task_columns["state"],
            replace(task_columns["site"], hide_priority=2),
            replace(task_columns["node"], hide_priority=4),
            task_columns["age"],
            Column("cores", partial(_render_usage, "cores"), is_right_aligned=True, query_order="cores"),
            Column("", partial(_render_gauge, "cores"), is_chart=True, hide_priority=3),
            Column("peak memory", partial(_render_usage, "memory"), is_right_aligned=True, query_order="memory"),
            Column("", partial(_render_gauge, "memory"), is_chart=True, hide_priority=1),
            Column("sampled", self._render_sample_age),
        )

    def _render_sample_age(self, task: TaskView) -> Segment:
        attempt = task.attempts[-1] if task.attempts and task.state == "running" else None
        if attempt and attempt.idle_since:
            return make_span(f"idle {format_age(self.context.now - attempt.idle_since)}", WARNING)
        if attempt and attempt.sampled_at:
            return make_span(f"{format_age(self.context.now - attempt.sampled_at)} ago", DIM)
        return make_span("not yet" if attempt else "", DIM)


class GroupUsageRow(NamedTuple):
    group: str
    resource: ResourceName
    usage: ResourceUsage


def _make_value_column(index: int, title: str) -> Column[GroupUsageRow]:
    def render_cell(row: GroupUsageRow) -> Segment:
        is_flagged = row.usage.is_oversized and title in ("requested", "would fit")
        text = format_usage_cells(row.resource, row.usage)[index]
        return make_span(f"▲ {text}" if is_flagged and not index else text, WARNING if is_flagged else PLAIN)

    return Column(title, render_cell, is_right_aligned=True, hide_priority={"95%": 2, "median": 1}.get(title, 0))


def _render_histogram(row: GroupUsageRow) -> Line:
    if not (used := row.usage.used):
        return []
    axis_max = max(used.histogram) * 8 / 7  # so that the highest bar does not touch the row above
    return [make_span(render_bar_chart(used.histogram, axis_max, 1)[0], INFO)]


class GroupUsageTable(InMemoryTable[GroupUsageRow]):
    title_text = "Usage by group"
    is_markable = False
    fits_content = True

    @cached_property
    def columns(self) -> Sequence[Column[GroupUsageRow]]:
        return (
            Column("group", lambda row: make_span(row.group, BOLD), max_width=12, sort_key=lambda row: row.group),
            Column("resource", lambda row: make_span(row.resource), sort_key=lambda row: row.resource),
            *(_make_value_column(index, title) for index, title in enumerate(USAGE_HEADERS)),
            Column("0 to maximum", _render_histogram, is_chart=True),
        )

    def fetch_rows(self, groups: Sequence[str] = ()) -> list[GroupUsageRow]:
        return [
            GroupUsageRow(group.group, resource, usage)
            for group in self.context.run_handle.list_group_usage(groups)
            for resource, usage in group.resources.items()
        ]

    def build_page_reader(self) -> Callable[[int, int], Page[GroupUsageRow]]:
        if self.filter_text or self.sort_column or self.is_reversed:
            return super().build_page_reader()
        groups = list(self.context.status.groups)

        def read_page(offset: int, limit: int) -> Page[GroupUsageRow]:
            """Summarize only the groups of the page, since each costs a query of up to 2,000 tasks."""
            first_index, skipped_count = divmod(offset, _ROWS_PER_GROUP)
            page_groups = groups[first_index : (offset + limit) // _ROWS_PER_GROUP + 1]
            rows = self.fetch_rows(page_groups) if page_groups else []
            return Page(rows[skipped_count : skipped_count + limit], _ROWS_PER_GROUP * len(groups))

        return read_page

    def get_row_key(self, row: GroupUsageRow) -> tuple[str, str]:
        return row.group, row.resource

    def get_row_target(self, row: GroupUsageRow) -> ActionTarget:
        return ActionTarget("group", row.group)
