"""A row of clickable key hints."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from sitepilot.tui.widgets.pane import LineWidget, make_clickable
from sitepilot.tui.widgets.styled_text import ACCENT, Line, get_line_width, justify_line, make_span


class KeyHint(NamedTuple):
    key: str
    label: str
    command: str


def _render_hint(hint: KeyHint) -> Line:
    return make_clickable([make_span(f" {hint.key} ", ACCENT), make_span(f"{hint.label} ")], hint.command)


class KeyBar(LineWidget):
    """Displays as many of `get_hints()` as fit, in order, followed by all `permanent_hints`."""

    def __init__(self, get_hints: Callable[[], Sequence[KeyHint]], permanent_hints: Sequence[KeyHint] = ()) -> None:
        super().__init__()
        self._get_hints = get_hints
        self._permanent_line = [segment for hint in permanent_hints for segment in _render_hint(hint)]

    def render_rows(self, width: int, height: int) -> list[Line]:
        line: Line = []
        for hint in map(_render_hint, self._get_hints()):
            if get_line_width(line + hint + self._permanent_line) <= width:
                line += hint
        return [justify_line(line, self._permanent_line, width)]
