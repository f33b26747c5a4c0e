"""Presents the key commands in the help pane and as hints in the key bar."""

from itertools import zip_longest

from sitepilot.tui.key_bindings import COMMAND_SECTIONS, COMMANDS
from sitepilot.tui.main_screen import MainScreen
from sitepilot.tui.widgets.key_bar import KeyHint
from sitepilot.tui.widgets.styled_text import ACCENT, BOLD, Line, fit_line, make_span
from sitepilot.tui.widgets.text_pane import TextPane

PERMANENT_HINTS = (KeyHint("?", "help", "help"), KeyHint("q", "quit", "quit"))
_LEADING_COMMANDS = ("back", "next match", "previous match", "login", "copy")
_TRAILING_COMMANDS = (
    "pause",
    "retries",
    "why",
    "runs",
    "edit",
    "stream",
    "shell",
    "describe",
    "pager",
    "mark",
    "sort",
    "go",
)  # omitted first in a narrow bar


def list_key_hints(main_screen: MainScreen) -> list[KeyHint]:
    """Return the hints of the commands whose preconditions hold, the most specific first."""
    names = [
        *_LEADING_COMMANDS,
        *(name for name in COMMANDS if name not in _LEADING_COMMANDS + _TRAILING_COMMANDS),
        *_TRAILING_COMMANDS,
    ]
    names.insert(names.index("open") + 1, "next pane")
    available_commands = [
        COMMANDS[name] for name in dict.fromkeys(names) if not COMMANDS[name].get_unmet_precondition(main_screen)
    ]
    return [
        KeyHint(command.key_labels[0], label, command.name)
        for command in available_commands
        if (label := command.get_hint_label(main_screen))
    ]


class HelpPane(TextPane):
    title_text = "Keys"

    def render_text(self, width: int) -> list[Line]:
        sections: list[list[Line]] = []
        for title, commands in COMMAND_SECTIONS.items():
            keys = [" ".join(command.key_labels) for command in commands]
            key_width = max(map(len, keys))
            lines = [
                [make_span(f" {key:>{key_width}} ", ACCENT), make_span(command.description)]
                for key, command in zip(keys, commands, strict=True)
            ]
            sections.append([[make_span(f" {title}", BOLD)], *lines, []])
        columns: list[list[Line]] = [[] for _ in range(min(max(width // 39, 1), 3))]
        for section in sections:
            min(columns, key=len).extend(section)
        column_width = width // len(columns)
        return [
            [segment for line in row for segment in fit_line(line, column_width)]
            for row in zip_longest(*columns, fillvalue=[])
        ]
