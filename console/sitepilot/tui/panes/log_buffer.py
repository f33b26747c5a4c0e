"""A window of at most MAX_BUFFER_BYTES into a log of any size."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from rich.cells import chop_cells

from sitepilot_engine.formatting import sanitize_text
from sitepilot_engine.model.views import LogChunk

CHUNK_BYTES = 16 * 1024
MAX_BUFFER_BYTES = 3 * CHUNK_BYTES

type LogReader = Callable[[int, int], LogChunk]  # takes an offset and a byte limit; blocks


@lru_cache(maxsize=512)
def _wrap_log_line(line: bytes, width: int) -> list[str]:
    return chop_cells(sanitize_text(line.decode(errors="replace")).expandtabs(), width) or [""]


@dataclass(frozen=True)
class LogBuffer:
    data: bytes = b""
    end_offset: int = 0
    is_complete: bool = False  # the log is final and ends at `end_offset`
    is_tail_only: bool = False  # the site is unreachable, and `data` is the tail from the store

    @classmethod
    def read_at(cls, read_log: LogReader, offset: int) -> LogBuffer:
        chunk = read_log(offset, CHUNK_BYTES)
        return cls(chunk.data, chunk.end_offset, chunk.is_complete, chunk.is_tail_only)

    @property
    def start_offset(self) -> int:
        return self.end_offset - len(self.data)

    def wrap_rows(self, width: int) -> list[str]:
        lines = self.data.removesuffix(b"\n").split(b"\n") if self.data else []
        return [row for line in lines for row in _wrap_log_line(line, width)]

    def find_line_rows(self, offset: int, width: int) -> range:
        """Return the indexes in `wrap_rows(width)` of the line that starts at `offset`, if the buffer has it."""
        if not self.start_offset <= offset < self.end_offset:
            return range(0)
        index = offset - self.start_offset
        first_row = len(LogBuffer(self.data[:index]).wrap_rows(width))
        return range(first_row, first_row + len(_wrap_log_line(self.data[index:].partition(b"\n")[0], width)))

    def read_next(self, read_log: LogReader) -> LogBuffer:
        chunk = read_log(self.end_offset, CHUNK_BYTES)
        return LogBuffer(self.data + chunk.data, chunk.end_offset, chunk.is_complete)

    def read_previous(self, read_log: LogReader) -> LogBuffer:
        byte_count = min(self.start_offset, CHUNK_BYTES)
        chunk = read_log(self.start_offset - byte_count, byte_count)
        return self if chunk.is_tail_only else LogBuffer(chunk.data + self.data, self.end_offset, self.is_complete)

    def read_latest(self, read_log: LogReader) -> LogBuffer:
        """Read to the end of the log, skipping ahead if it has grown by CHUNK_BYTES or more."""
        extended = self.read_next(read_log) if self.end_offset and not self.is_tail_only else None
        return (
            extended
            if extended and extended.end_offset - self.end_offset < CHUNK_BYTES
            else LogBuffer.read_at(read_log, -CHUNK_BYTES)
        )

    def keep_head(self) -> LogBuffer:
        return (
            self
            if len(self.data) <= MAX_BUFFER_BYTES
            else LogBuffer(self.data[:MAX_BUFFER_BYTES], self.start_offset + MAX_BUFFER_BYTES)
        )

    def keep_tail(self) -> LogBuffer:
        return (
            self
            if len(self.data) <= MAX_BUFFER_BYTES
            else LogBuffer(self.data[-MAX_BUFFER_BYTES:], self.end_offset, self.is_complete)
        )
