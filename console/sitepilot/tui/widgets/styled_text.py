"""Styled lines of text. All displayed text passes through `make_span`, which removes control sequences.

Styles use the terminal's 16 ANSI colours, to suit light and dark themes. No state is indicated by colour alone.
"""

from collections.abc import Iterable

from rich.cells import cell_len, chop_cells, set_cell_size
from rich.segment import Segment
from rich.style import Style

from sitepilot_engine.formatting import format_duration, sanitize_text

type Line = list[Segment]

PLAIN = Style()
BOLD = Style(bold=True)
DIM = Style(dim=True)
SELECTED = Style(reverse=True)
ACCENT = Style(color="blue", bold=True)
INFO = Style(color="cyan")
SUCCESS = Style(color="green")
WARNING = Style(color="yellow")
ERROR = Style(color="red")
CRITICAL = Style(color="red", bold=True)

_STATE_ICONS_AND_STYLES = {
    "waiting": ("·", DIM),
    "submitting": ("◌", PLAIN),
    "queued": ("○", PLAIN),
    "running": ("●", INFO),
    "overdue": ("●", WARNING),
    "terminating": ("◌", WARNING),
    "done": ("✓", SUCCESS),
    "finished": ("✓", SUCCESS),
    "failed": ("✗", ERROR),
    "skipped": ("-", WARNING),
    "cancelled": ("■", WARNING),
    "stopped": ("■", WARNING),
    "paused": ("‖", WARNING),
    "held": ("‖", WARNING),
    "candidate": ("●", SUCCESS),
    "probing": ("◐", WARNING),
    "frozen": ("■", ERROR),
    "degraded": ("▲", WARNING),
    "restart loop": ("↻", CRITICAL),
    "stale": ("?", CRITICAL),
    "needs login": ("!", CRITICAL),
    "stuck": ("!", CRITICAL),
}
_LINE_BREAKS_TO_SPACES = str.maketrans(dict.fromkeys("\n\t\u2028\u2029", " "))


def make_span(text: str, style: Style = PLAIN) -> Segment:
    return Segment(text if text.isprintable() else sanitize_text(text).translate(_LINE_BREAKS_TO_SPACES), style)


def get_state_style(state: str) -> Style:
    return _STATE_ICONS_AND_STYLES[state][1] if state in _STATE_ICONS_AND_STYLES else DIM


def make_badge(state: str, label: str = "") -> Segment:
    icon, style = _STATE_ICONS_AND_STYLES.get(state, ("·", DIM))
    return make_span(f"{icon} {label or state}", style)


def strip_badge_icon(text: str) -> str:
    icon, _, label = text.partition(" ")
    return label if label and any(icon == each for each, _ in _STATE_ICONS_AND_STYLES.values()) else text


def make_count_span(number: int, style: Style = PLAIN) -> Segment:
    return make_span(f"{number:,}", style if number else DIM)


def format_age(seconds: float) -> str:
    return format_duration(int(seconds))


def get_line_width(line: Iterable[Segment]) -> int:
    return sum(cell_len(segment.text) for segment in line)


def fit_line(line: Line, width: int, *, is_right_aligned: bool = False) -> Line:
    """Pad `line` to `width` cells, or truncate it with an ellipsis."""
    padding_width = width - get_line_width(line)
    if padding_width >= 0:
        padding = Segment(" " * padding_width, PLAIN)
        return [padding, *line] if is_right_aligned else [*line, padding]
    truncated: Line = []
    for segment in line:
        if (cell_count := cell_len(segment.text)) >= width:
            if width > 0:
                truncated.append(Segment(set_cell_size(segment.text, width - 1) + "…", segment.style))
            break
        truncated.append(segment)
        width -= cell_count
    return truncated


def justify_line(left: Line, right: Line, width: int) -> Line:
    """Return a line of `width` cells that ends with `right`. `left` is padded or truncated to fit."""
    return [*fit_line(left, max(width - get_line_width(right), 0)), *right]


def wrap_text(text: str, width: int, style: Style = PLAIN, prefix: str = "") -> list[Line]:
    """Word-wrap `text` to `width`, with `prefix` before the first line and the other lines indented to match."""
    text_width = max(width - len(prefix), 2)
    rows: list[str] = []
    for paragraph in sanitize_text(text).expandtabs().splitlines():
        row, used_width = "", 0
        for word in paragraph.split(" "):
            for fragment in chop_cells(word, text_width) or [""]:
                cell_count = cell_len(fragment)
                if used_width and used_width + cell_count > text_width:
                    rows.append(row.rstrip())
                    row, used_width = "", 0
                row, used_width = f"{row}{fragment} ", used_width + cell_count + 1
        rows.append(row.rstrip())
    return [
        [make_span(" " * len(prefix) if index else prefix, DIM), make_span(row, style)]
        for index, row in enumerate(rows)
    ]
