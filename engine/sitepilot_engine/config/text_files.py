"""Reads the user's text files within the input limits, and converts I/O and encoding errors to ConfigError."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from io import StringIO
from itertools import chain
from typing import TextIO

from sitepilot_engine.config import limits
from sitepilot_engine.config.source_location import SourceLocation
from sitepilot_engine.errors import ConfigError, suggest_nearest
from sitepilot_engine.formatting import format_size

_BLOCK_CHARACTERS = 1 << 16
_MAX_SUGGESTION_CANDIDATES = 2000


@contextmanager
def open_text_file(location: SourceLocation, max_bytes: int) -> Iterator[TextIO]:
    with convert_read_errors(location), open(location.file, encoding="utf-8-sig") as file:
        if os.fstat(file.fileno()).st_size > max_bytes:
            raise location.build_error(f"the file is larger than the limit of {format_size(max_bytes)}. Split it.")
        yield file


@contextmanager
def convert_read_errors(location: SourceLocation) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise location.build_error(
            'this is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: "CSV UTF-8").'
        ) from None
    except FileNotFoundError:
        raise location.build_error(f"there is no such file.{suggest_nearest_file(location.file)}") from None
    except OSError as error:
        raise location.build_error(f"the file cannot be read: {error.strerror or error}.") from None


def iter_lines(file: TextIO) -> Iterator[str]:
    return chain.from_iterable(map(StringIO, _iter_blocks(file)))


def _iter_blocks(file: TextIO) -> Iterator[str]:
    """Yield bounded blocks of complete lines, so that an unterminated line or pipe cannot exhaust memory."""
    line_count = character_count = 0
    while block := file.read(_BLOCK_CHARACTERS):
        line_remainder = file.readline(limits.MAX_LINE_CHARACTERS)
        block += line_remainder
        if "\0" in block:
            line_number = line_count + block.count("\n", 0, block.index("\0")) + 1
            raise ConfigError(f"line {line_number} contains a NUL byte. Save the file as UTF-8 text.")
        line_count, character_count = line_count + block.count("\n"), character_count + len(block)
        if len(line_remainder.removesuffix("\n")) == limits.MAX_LINE_CHARACTERS:
            raise ConfigError(
                f"line {line_count + 1} is longer than the limit of {limits.MAX_LINE_CHARACTERS:,} characters."
            )
        if character_count > limits.MAX_TABLE_BYTES:
            raise ConfigError(f"the file is larger than the limit of {format_size(limits.MAX_TABLE_BYTES)}. Split it.")
        yield block


def suggest_nearest_file(path: str) -> str:
    """Return a "Did you mean" sentence for a similar name in the directory of `path`, or ""."""
    directory, name = os.path.split(path)
    try:
        return suggest_nearest(name, os.listdir(directory)[:_MAX_SUGGESTION_CANDIDATES])
    except OSError:
        return ""
