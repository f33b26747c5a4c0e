"""Parses the output of file_metadata.sh."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

_RECORD_PATTERN = re.compile(r"(\d+) (-?\d+) (\d+) (\..*?)\n(?=\d+ -?\d+ \d+ \.(?:/|\n)|\Z)", re.DOTALL)


class FileMetadata(NamedTuple):
    path: str  # without the leading "./"
    ctime: int
    mtime: int
    size: int


def split_records(output: bytes) -> list[tuple[str, str, str, str]]:
    """Return the fields of each line of three numbers and a path."""
    return _RECORD_PATTERN.findall(os.fsdecode(output))


def parse_metadata(output: bytes) -> Iterator[FileMetadata]:
    for ctime, mtime, size, path in split_records(output):
        yield FileMetadata(path.removeprefix("./"), int(ctime), int(mtime), int(size))
