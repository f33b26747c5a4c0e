"""Base widgets that render whole lines and repaint only the lines that changed."""

from itertools import zip_longest

from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.geometry import Region, Size
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from sitepilot.tui.background_fetch import ApplyResult, BackgroundFetcher, FetchFunction
from sitepilot.tui.run_context import ActionTarget, RunContext
from sitepilot.tui.widgets.styled_text import (
    ACCENT,
    BOLD,
    DIM,
    PLAIN,
    WARNING,
    Line,
    fit_line,
    format_age,
    get_line_width,
    make_span,
    wrap_text,
)

WHEEL_ROWS = 3
MAX_ROW_OFFSET = 10**9  # exceeds any row count, so it moves to the first or last row


class LineWidget(Widget):
    ALLOW_SELECT = False

    def __init__(self, classes: str | None = None) -> None:
        super().__init__(classes=classes)
        self.auto_links = False
        self.lines: list[Line] = []

    def render_rows(self, width: int, height: int) -> list[Line]:
        raise NotImplementedError

    def redraw(self) -> None:
        width, height = self.size
        if not width:
            return
        previous_lines, self.lines = self.lines, self.render_rows(width, height)[:height]
        changed_rows = [
            row_index for row_index, (old, new) in enumerate(zip_longest(previous_lines, self.lines)) if old != new
        ]
        if changed_rows:
            self.refresh(*(Region(0, row_index, width, 1) for row_index in changed_rows))

    def render_line(self, y: int) -> Strip:
        line = self.lines[y] if y < len(self.lines) else []
        return Strip(Segment.apply_style(fit_line(line, self.size.width), self.rich_style), self.size.width)

    def on_resize(self) -> None:
        self.redraw()


def make_clickable(line: Line, command: str) -> Line:
    """Return `line` with `command` in its style metadata, which click events carry."""
    return list(Segment.apply_style(line, Style(meta={"command": command})))


def format_stale_label(age_seconds: float | None) -> Line:
    """Return the warning for data that is `age_seconds` old; empty for None."""
    return [] if age_seconds is None else [make_span(f" stale: {format_age(age_seconds)} old ", WARNING + BOLD)]


class Pane(LineWidget, can_focus=True):
    """A titled, focusable part of a view that fetches its own content while it is visible."""

    title_text = ""
    fits_content = False  # whether the pane's height shrinks to its content
    _content_height = 2

    class Changed(Message):
        """The pane's selection or focus has changed."""

    def __init__(self, context: RunContext) -> None:
        super().__init__(classes="fit-content" if self.fits_content else None)
        self.context = context
        self.fetch_error = ""
        self._fetcher = BackgroundFetcher(self, self._handle_fetch_error)

    def build_fetch(self) -> FetchFunction | None:
        """Return a function that fetches the pane's current content, or None if it needs no fetch."""
        return None

    def render_body(self, width: int, height: int) -> list[Line]:
        raise NotImplementedError

    def move_cursor(self, row_offset: int) -> None:
        raise NotImplementedError

    def render_title(self) -> Line:
        return [make_span(self.title_text, ACCENT if self.has_focus else BOLD)]

    def get_status_text(self) -> str:
        """Return the text at the right end of the title line."""
        return ""

    def get_stale_age(self) -> float | None:
        """Return the age of the displayed data in seconds, or None if it is current."""
        # Panes read the store, which is no newer than the engine's last status.
        return self._fetcher.get_stale_age(is_live=self.context.is_live) or self.context.status_age

    def get_target(self) -> ActionTarget | None:
        return None

    def get_targets(self) -> list[ActionTarget]:
        return [target] if (target := self.get_target()) else []

    def summarize_targets(self) -> list[ActionTarget]:
        """Return at least one target of each kind and state in `get_targets()`. Their names may be empty."""
        return self.get_targets()

    def undo_last_change(self) -> bool:
        """Clear the marks, the filter or the scroll position, and return whether there was any to clear."""
        return False

    @property
    def page_size(self) -> int:
        """The number of content rows that fit in the pane."""
        return max(self.size.height - 1, 1)

    def set_content_height(self, height: int) -> None:
        if height != self._content_height:
            self._content_height = height
            self.refresh(layout=True)

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return self._content_height

    def reload(self) -> None:
        if self.size.width and (fetch := self.build_fetch()):
            self._fetcher.request_fetch(lambda: self._fetch_and_redraw(fetch))

    def handle_tick(self) -> None:
        if self._fetcher.is_ready:
            self.reload()
        else:
            self.redraw()

    def _fetch_and_redraw(self, fetch: FetchFunction) -> ApplyResult:
        apply_result = fetch()

        def apply_and_redraw() -> None:
            previous_target = self.get_target()
            self.fetch_error = ""
            apply_result()
            self.redraw()
            if self.get_target() != previous_target:
                self.post_message(self.Changed())

        return apply_and_redraw

    def _handle_fetch_error(self, message: str) -> None:
        self.fetch_error = message
        self.redraw()

    def render_rows(self, width: int, height: int) -> list[Line]:
        error_lines = wrap_text(self.fetch_error, width - 1, WARNING, " ")[: height // 2]
        body = self.render_body(width, max(height - 1 - len(error_lines), 0))
        border, style = ("━", ACCENT) if self.has_focus else ("─", DIM)
        status_text = self.get_status_text()
        suffix = [make_span(f" {status_text} ", PLAIN if self.has_focus else DIM)] if status_text else []
        suffix = format_stale_label(self.get_stale_age()) or suffix
        title = self.render_title()
        title_width = width - get_line_width(suffix) - 4
        title = fit_line(title, min(get_line_width(title), title_width))
        fill = make_span(" " + border * (title_width - get_line_width(title)), style)
        return [[make_span(border + " ", style), *title, fill, *suffix, make_span(border, style)], *error_lines, *body]

    def watch_has_focus(self, _has_focus: bool) -> None:
        self.redraw()
        self.post_message(self.Changed())

    def on_resize(self) -> None:
        self.reload()

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        event.stop()
        self.move_cursor(WHEEL_ROWS)

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        event.stop()
        self.move_cursor(-WHEEL_ROWS)
