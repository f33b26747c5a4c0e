"""Computes the versions of local files, and reads an unchanged file only once."""

import errno
import hashlib
import os
import time

from sitepilot_engine.staging.transfer_index import TransferIndex

# Two writes within one tick of a file system's clock get the same timestamp.
_FINE_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_000_000_000


def compute_digest(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").digest()


def format_signature(status: os.stat_result) -> str:
    """Return text that changes with any edit. The ctime reveals an edit that restores the mtime."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


class DigestCache:
    """Thread-safe."""

    def __init__(self, index: TransferIndex) -> None:
        self._index = index
        self._unsaved_entries: dict[str, tuple[str, str]] = {}  # the signature and version, by path
        self._preloaded_entries: dict[str, tuple[str, str]] | None = None

    def preload(self) -> None:
        """Read the whole cache into memory, which is faster than a query for each of many files."""
        self._preloaded_entries = self._index.read_digests()

    def get_version(self, path: str, status: os.stat_result | None = None) -> str:
        """Return the version of the file at the absolute `path`. Raise OSError if it cannot be read."""
        status = status or os.stat(path)
        signature = format_signature(status)
        entry = self._unsaved_entries.get(path) or (
            self._index.get_digest(path) if self._preloaded_entries is None else self._preloaded_entries.get(path)
        )
        if entry and entry[0] == signature:
            return entry[1]
        read_at_ns = time.time_ns()
        version = compute_digest(path).hex()
        if format_signature(os.stat(path)) != signature:
            raise OSError(errno.EBUSY, "it is being written", path)
        self._add_version(path, status, version, read_at_ns)
        return version

    def has_version(self, path: str, version: str, size: int) -> bool:
        """Return whether `path` is a readable file with `version`."""
        try:
            status = os.stat(path)
            return status.st_size == size and self.get_version(path, status) == version
        except OSError:
            return False

    def add_downloaded_file(self, path: str, version: str) -> None:
        self._add_version(path, os.stat(path), version, time.time_ns())

    def _add_version(self, path: str, status: os.stat_result, version: str, read_at_ns: int) -> None:
        """Cache `version`, unless an edit after `read_at_ns` could leave the timestamps in `status` unchanged."""
        tick_ns = _FINE_TICK_NS if status.st_ctime_ns % 1_000_000_000 else _COARSE_TICK_NS
        has_whole_second_mtime = tick_ns == _FINE_TICK_NS and not status.st_mtime_ns % 1_000_000_000
        if has_whole_second_mtime or abs(read_at_ns - status.st_mtime_ns) > tick_ns:
            self._unsaved_entries[path] = entry = format_signature(status), version
            if self._preloaded_entries is not None:
                self._preloaded_entries[path] = entry

    def save(self) -> None:
        entries, self._unsaved_entries = self._unsaved_entries, {}
        if entries:
            self._index.add_digests(entries.copy())
