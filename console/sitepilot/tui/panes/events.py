"""The table of decisions, alerts and operator actions."""

from collections.abc import Sequence
from functools import cached_property

from sitepilot.tui.run_context import ActionTarget
from sitepilot.tui.widgets.column_layout import Column
from sitepilot.tui.widgets.styled_text import (
    CRITICAL,
    DIM,
    INFO,
    make_span,
)
from sitepilot.tui.widgets.virtual_table import InMemoryTable
from sitepilot_engine.formatting import format_time
from sitepilot_engine.model.views import EventView

_EVENT_STYLES = {"decision": DIM, "action": INFO, "alert": CRITICAL}


class EventTable(InMemoryTable[EventView]):
    title_text = "Events"
    is_markable = False
    site = ""

    @cached_property
    def columns(self) -> Sequence[Column[EventView]]:
        return (
            Column("time", lambda event: make_span(format_time(event.timestamp), DIM), sort_key=lambda event: event.id),
            Column(
                "kind",
                lambda event: make_span(event.kind, _EVENT_STYLES[event.kind]),
                sort_key=lambda event: event.kind,
            ),
            Column(
                "site",
                lambda event: make_span("" if self.site else event.site),
                max_width=16,
                sort_key=lambda event: event.site,
            ),
            Column("task", lambda event: make_span(event.task_id), hide_priority=1),
            Column("event", lambda event: make_span(event.text)),
        )

    def fetch_rows(self) -> list[EventView]:
        return sorted(self.context.run_handle.list_events(self.site), key=lambda event: -event.id)

    def get_row_key(self, row: EventView) -> int:
        return row.id

    def get_row_target(self, row: EventView) -> ActionTarget | None:
        if row.task_id:
            return ActionTarget("task", row.task_id, clipboard_text=row.text)
        return (
            ActionTarget("site", row.site, clipboard_text=row.text) if row.site in self.context.status.sites else None
        )
