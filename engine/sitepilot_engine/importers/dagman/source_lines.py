"""Reads the logical lines of DAG and submit files, and collects what cannot be converted."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from sitepilot_engine.config import limits
from sitepilot_engine.config.source_location import SourceLocation
from sitepilot_engine.config.text_files import iter_lines, open_text_file
from sitepilot_engine.errors import ConfigError


class SourceLine(NamedTuple):
    path: str
    number: int
    text: str

    def __str__(self) -> str:
        return f"{self.path}, line {self.number} ({self.text[:120]})"

    def build_error(self, message: str) -> ConfigError:
        return ConfigError(f"{self}: {message}")


@dataclass
class Findings:
    """Ordered sets of messages. Nodes share submit files, so the same message is added many times."""

    unresolved: dict[str, None] = field(default_factory=dict)  # they change the meaning, so the result must not load
    notes: dict[str, None] = field(default_factory=dict)

    def add_unresolved(self, line: SourceLine, message: str) -> None:
        self.unresolved[f"{line}: {message}"] = None

    def add_note(self, line: SourceLine, message: str) -> None:
        self.notes[f"{line}: {message}"] = None


def read_source_lines(path: str, referenced_by: SourceLine | None = None) -> list[SourceLine]:
    """Return the lines of `path` without comments and blank lines, with backslash continuations joined."""
    try:
        with open_text_file(SourceLocation(path), limits.MAX_TABLE_BYTES) as file:
            return list(_join_lines(path, iter_lines(file)))
    except ConfigError as error:
        raise referenced_by.build_error(str(error)) if referenced_by else error from None


def _join_lines(path: str, physical_lines: Iterator[str]) -> Iterator[SourceLine]:
    parts: list[str] = []
    first_number = 0
    for number, physical_line in enumerate(physical_lines, 1):
        text = physical_line.strip()
        if text.startswith("#"):
            continue
        first_number = first_number if parts else number
        parts.append(text.removesuffix("\\"))
        if not text.endswith("\\"):
            if logical_line := "".join(parts):
                yield SourceLine(path, first_number, logical_line)
            parts = []
    if parts:
        yield SourceLine(path, first_number, "".join(parts))
