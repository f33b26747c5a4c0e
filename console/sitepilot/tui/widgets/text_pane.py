"""Panes of wrapped text."""

from collections.abc import Callable

from sitepilot.tui.run_context import RunContext
from sitepilot.tui.widgets.pane import Pane
from sitepilot.tui.widgets.styled_text import Line, wrap_text


class TextPane(Pane):
    _top_row = _line_count = 0

    def render_text(self, width: int) -> list[Line]:
        raise NotImplementedError

    def render_body(self, width: int, height: int) -> list[Line]:
        lines = self.render_text(width - 1)
        if self.fits_content:
            self.set_content_height(max(len(lines), 1) + 1)
        self._line_count = len(lines)
        self._top_row = max(min(self._top_row, len(lines) - height), 0)
        return lines[self._top_row : self._top_row + height]

    def move_cursor(self, row_offset: int) -> None:
        self._top_row += row_offset
        self.redraw()

    def get_status_text(self) -> str:
        hidden_line_count = self._line_count - self._top_row - self.page_size
        return f"{hidden_line_count:,} more ↓" if hidden_line_count > 0 else ""


class MessagePane(TextPane):
    """Displays `get_text()`, such as the full text of a truncated table row."""

    def __init__(
        self, context: RunContext, title_text: str, get_text: Callable[[], str], *, fits_content: bool = False
    ) -> None:
        self.title_text, self.fits_content = title_text, fits_content
        super().__init__(context)
        self._get_text = get_text

    def render_text(self, width: int) -> list[Line]:
        return wrap_text(self._get_text(), width, prefix=" ")
