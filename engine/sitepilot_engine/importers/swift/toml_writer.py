"""Formats one table of an imported TOML file, with its comments."""

from typing import Any

import tomli_w

from sitepilot_engine.importers.conversion import format_comment


class TomlSection:
    def __init__(self, *path: str) -> None:
        self.path = path
        self.values: dict[str, Any] = {}
        self.notes: list[str] = []
        self.unsupported_settings: list[str] = []

    def __str__(self) -> str:
        table = self.values
        for key in reversed(self.path):
            table = {key: table}
        # Write the heading even if the table has only subtables, so that its comments appear under it.
        heading = f"[{'.'.join(tomli_w.dumps({key: 0}).rpartition(' =')[0] for key in self.path)}]\n"
        scalar_text, subtable_start, subtable_text = ("\n" + tomli_w.dumps(table).removeprefix(heading)).partition(
            "\n["
        )
        comments = "".join(
            map(format_comment, [*self.notes, *(f"No equivalent: {text}" for text in self.unsupported_settings)])
        )
        return heading + (scalar_text.strip("\n") + "\n").lstrip("\n") + comments + subtable_start + subtable_text
