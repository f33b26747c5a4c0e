"""Durable and private writes on the local file system."""

import os
import sys
from collections.abc import Buffer, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
lazy import ctypes

MAX_FSYNC_FILE_COUNT = 64  # above this, one syncfs() is faster than an fsync() per file


def create_private_directory(directory: Path) -> Path:
    """Create `directory` and its missing ancestors with mode 0700, and return it."""
    if not directory.is_dir():
        create_private_directory(directory.parent)
        directory.mkdir(mode=0o700, exist_ok=True)
    return directory


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield an empty temporary file with mode 0600, which durably replaces `path` if the block succeeds.

    A crash leaves either the old or the new content at `path`. Callers serialize writes to one `path`.
    """
    temporary_path = create_private_directory(path.parent) / f"{path.name}.partial"
    temporary_path.unlink(missing_ok=True)
    temporary_path.touch(mode=0o600)
    try:
        yield temporary_path
        sync_paths([str(temporary_path)])
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
    sync_paths([str(path.parent)])


def write_atomically(path: Path, content: Buffer) -> None:
    """Replace `path` with `content`, with the guarantees of `replace_atomically`."""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def sync_paths(paths: Collection[str]) -> None:
    """Flush the files and directories at `paths` to the disk."""
    uses_syncfs = sys.platform == "linux" and len(paths) > MAX_FSYNC_FILE_COUNT
    if uses_syncfs:
        directories = {path.rpartition("/")[0] or "/" for path in paths}
        paths = {os.stat(directory).st_dev: directory for directory in directories}.values()
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            if not uses_syncfs:
                os.fsync(descriptor)
            elif ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)
        finally:
            os.close(descriptor)


def start_writeback(descriptor: int) -> None:
    """Start writing the dirty pages of `descriptor` without waiting, which shortens a later `sync_paths`."""
    if sys.platform == "linux":
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
