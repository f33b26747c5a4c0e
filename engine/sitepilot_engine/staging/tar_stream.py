"""A streaming reader and writer for the subset of tar that staging uses.

`tarfile` takes several times longer per header than the disk takes per small file, so it would limit throughput.
"""

import os
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

BLOCK_SIZE = 512
CHUNK_SIZE = 1 << 20
FILE_TYPE, HARD_LINK_TYPE, DIRECTORY_TYPE = b"0", b"1", b"5"
_LONG_NAME_TYPE, _LONG_LINK_TYPE, _PAX_TYPE = b"L", b"K", b"x"
_GNU_MAGIC, _POSIX_MAGIC = b"ustar  \0", b"ustar\x0000"
# name, mode, (owner, group), size, time, checksum, type, link, magic, (names, device), prefix
_HEADER = struct.Struct("100s8s16x12s12s8sc100s8s80x155s12x")


class CorruptArchiveError(Exception):
    """The stream ends inside a member, or is not a tar archive."""


class TarMember(NamedTuple):
    name: str
    type_flag: bytes
    size: int
    mode: int
    mtime: int
    link_target: str


class TarWriter:
    """Writes the GNU format, which every tar reads, in chunks of about CHUNK_SIZE."""

    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._write = write
        self._buffer = bytearray()
        self._padding = 0
        self.file_sizes: dict[str, int] = {}

    def begin_member(self, name: str, type_flag: bytes, size: int, mode: int, mtime: int) -> None:
        """Write a member's header. The caller must then pass exactly `size` bytes to `write_data`."""
        if type_flag == FILE_TYPE:
            self.file_sizes[name] = size
        encoded_name = os.fsencode(name)
        if len(encoded_name) > 100:
            self.begin_member("././@LongLink", _LONG_NAME_TYPE, len(encoded_name) + 1, 0, 0)
            self.write_data(encoded_name + b"\0")
        length = b"%011o" % size if size < 8**11 else b"\x80" + size.to_bytes(11)
        fields = encoded_name[:100], b"%07o" % mode, length, b"%011o" % min(max(mtime, 0), 8**11 - 1)
        checksum = b"%06o\0 " % sum(b"".join((*fields, b" " * 8, type_flag, _GNU_MAGIC)))
        self.write_data(bytes(self._padding) + _HEADER.pack(*fields, checksum, type_flag, b"", _GNU_MAGIC, b""))
        self._padding = -size % BLOCK_SIZE

    def write_data(self, data: bytes) -> None:
        if len(data) >= CHUNK_SIZE:
            self._flush_buffer()
            self._write(data)
            return
        self._buffer += data
        if len(self._buffer) >= CHUNK_SIZE // 8:  # small enough for the receiver to work concurrently
            self._flush_buffer()

    def finish_archive(self) -> None:
        self.write_data(bytes(self._padding + 2 * BLOCK_SIZE))
        self._flush_buffer()

    def _flush_buffer(self) -> None:
        if self._buffer:
            self._write(bytes(self._buffer))
            self._buffer.clear()


class TarReader:
    """Reads the output of GNU, BSD and busybox tar, including concatenated archives."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read
        self._buffer = memoryview(b"")
        self._remaining_bytes = 0

    def iter_members(self) -> Iterator[TarMember]:
        extended_fields: dict[bytes, bytes] = {}
        while self._fill_buffer():
            self._remaining_bytes = BLOCK_SIZE
            name, mode, length, mtime, _, type_flag, link_target, magic, prefix = _HEADER.unpack(
                b"".join(self.iter_content())
            )
            if not name[0]:
                continue
            if not magic.startswith(b"ustar"):
                raise CorruptArchiveError
            size = self._remaining_bytes = int(extended_fields.get(b"size", 0)) or _decode_number(length)
            if type_flag == _PAX_TYPE:
                extended_fields.update(_parse_pax_records(b"".join(self.iter_content())))
            elif type_flag in (_LONG_NAME_TYPE, _LONG_LINK_TYPE):
                extended_fields[b"path" if type_flag == _LONG_NAME_TYPE else b"linkpath"] = b"".join(
                    self.iter_content()
                )
            else:
                if magic == _POSIX_MAGIC and prefix[0]:
                    name = prefix.rstrip(b"\0") + b"/" + name
                name, link_target = extended_fields.pop(b"path", name), extended_fields.pop(b"linkpath", link_target)
                yield TarMember(
                    _decode_path(name),
                    type_flag,
                    size,
                    _decode_number(mode),
                    _decode_number(mtime),
                    _decode_path(link_target),
                )
                extended_fields.clear()
            self._remaining_bytes += -size % BLOCK_SIZE
            for _ in self.iter_content():
                pass

    def iter_content(self) -> Iterator[memoryview]:
        """Yield the unread content of the current member."""
        while self._remaining_bytes:
            if not (self._buffer or self._fill_buffer()):
                raise CorruptArchiveError
            chunk = self._buffer[: self._remaining_bytes]
            self._buffer = self._buffer[self._remaining_bytes :]
            self._remaining_bytes -= len(chunk)
            yield chunk

    def _fill_buffer(self) -> bool:
        self._buffer = self._buffer or memoryview(self._read(CHUNK_SIZE))
        return bool(self._buffer)


def _decode_path(field: bytes) -> str:
    return os.fsdecode(field.partition(b"\0")[0].removeprefix(b"./"))


def _decode_number(field: bytes) -> int:
    if field[0] & 0x80:  # base 256, for sizes from 8 GiB and times before 1970
        return int.from_bytes(field[1:], signed=True)
    try:
        return int(field.strip(b"\0 ") or b"0", 8)
    except ValueError:
        raise CorruptArchiveError from None


def _parse_pax_records(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    while data:
        length = int(data.partition(b" ")[0])
        key, _, value = data[: length - 1].partition(b" ")[2].partition(b"=")
        yield key, value
        data = data[length:]
