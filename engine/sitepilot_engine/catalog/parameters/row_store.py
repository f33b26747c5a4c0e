"""Compact storage for rows of strings, with random access by row index."""

import mmap
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, count
from operator import add
from pathlib import Path
lazy import hashlib

import msgspec
from msgspec import Struct

from sitepilot_engine.config import limits
from sitepilot_engine.errors import ConfigError

ROW_BATCH_SIZE = 512
_OFFSET_TYPECODE = "I"


class RowStore(Struct, dict=True):
    """NUL-terminated cells followed by the offset of each row. A saved store is memory-mapped on first use."""

    digest: str
    row_count: int = msgspec.field(name="length")
    column_count: int = msgspec.field(name="width")

    @classmethod
    def from_batches(cls, batches: Iterable[Sequence[Sequence[str]]], column_count: int) -> RowStore:
        content, offsets = bytearray(), array(_OFFSET_TYPECODE, [0])
        for batch in batches:
            lines = list(map(str.encode, map("\0".join, batch)))
            offsets.extend(map(add, accumulate(map(len, lines)), count(len(content) + 1), strict=False))
            content += b"\0".join([*lines, b""])
            if len(offsets) - 1 > limits.MAX_ROWS:
                raise ConfigError(
                    f"there are more rows than the limit of {limits.MAX_ROWS:,}. Split them over several runs."
                )
        content += offsets.tobytes()
        rows = cls(hashlib.sha256(content).hexdigest()[:32], len(offsets) - 1, column_count)
        rows.__dict__["content"] = content
        return rows

    def get_path(self, directory: Path) -> Path:
        return directory / f"{self.digest}.rows"

    def use_saved_file(self, directory: Path) -> None:
        """Release the in-memory content, and read from the file saved in `directory` from now on."""
        if self.__dict__.get("path") == self.get_path(directory):
            return  # other threads may be reading it
        self.__dict__.clear()
        self.__dict__["path"] = self.get_path(directory)

    @cached_property
    def content(self) -> bytearray | mmap.mmap:
        with open(self.__dict__["path"], "rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    @cached_property
    def _offsets(self) -> Sequence[int]:
        return memoryview(self.content)[-array(_OFFSET_TYPECODE).itemsize * (self.row_count + 1) :].cast("I")

    def get_cells(self, start_row: int, stop_row: int) -> list[str]:
        offsets = self._offsets
        return self.content[offsets[start_row] : offsets[stop_row] - 1].decode().split("\0")

    def iter_column_batches(self, column_index: int) -> Iterator[list[str]]:
        """Yield the cells of column `column_index` in lists of at most ROW_BATCH_SIZE."""
        for start in range(0, self.row_count, ROW_BATCH_SIZE):
            yield self.get_cells(start, min(start + ROW_BATCH_SIZE, self.row_count))[column_index :: self.column_count]
