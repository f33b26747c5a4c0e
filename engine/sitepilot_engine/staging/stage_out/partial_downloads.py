"""Keeps the received bytes of large downloads, so that an interrupted one continues where it stopped.

Each has an entry in the run's `partial_downloads` directory. For a destination outside the run's directory, the entry
is a symbolic link to a hidden file near that destination, whose file system, group and ACL the download must have.
"""

import hashlib
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from sitepilot_engine.filesystem import create_private_directory
from sitepilot_engine.staging.digest_cache import compute_digest
from sitepilot_engine.staging.path_patterns import TEMPORARY_PREFIX
from sitepilot_engine.staging.replica_store import ReplicaStore
from sitepilot_engine.staging.stage_out.downloader import DownloadRequest, download_files
from sitepilot_engine.staging.transfer_progress import TransferProgress
from sitepilot_engine.staging.transfer_types import SiteOperationError, TransferError, classify_disk_error

_DIRECTORY_NAME = "partial_downloads"


class ResumableDownloader:
    """Downloads files, and first completes those that have a partial file. It is not thread-safe."""

    def __init__(self, store: ReplicaStore, run_path: Path, progress: TransferProgress) -> None:
        self._store, self._directory, self._progress = store, run_path / _DIRECTORY_NAME, progress
        self._entries: dict[str, Path] = {}  # of the current call's large files, by local path

    def download_files(self, requests: dict[int, DownloadRequest]) -> dict[int, TransferError]:
        """Like `downloader.download_files`. If that raises ConnectionFailure, the partial files stay."""
        self._entries = {}
        errors: dict[int, TransferError] = {}
        remaining_requests = requests
        if _list_entries(self._directory):
            remaining_requests = {}
            for attempt_id, request in requests.items():
                try:
                    remaining_requests[attempt_id] = self._resume_request(request)
                except OSError as error:
                    errors[attempt_id] = classify_disk_error(error)
        errors |= download_files(self._store.transport, remaining_requests, self._progress, self._create_partial_path)
        for attempt_id, request in requests.items() if self._entries else ():
            for local_path in self._entries.keys() & {*request.files.values(), *request.logs.values()}:
                if attempt_id not in errors:
                    shutil.move(self._entries[local_path].resolve(), local_path)
                _remove_entries([self._entries[local_path]])
        return errors

    def _get_entry(self, local_path: str) -> Path:
        return self._directory / hashlib.blake2b(os.fsencode(local_path), digest_size=12).hexdigest()

    def _create_partial_path(self, local_path: str) -> str:
        entry = self._entries[local_path] = self._get_entry(local_path)
        _remove_entries([entry])
        if not Path(local_path).is_relative_to(create_private_directory(self._directory).parent):
            # The temporary directory that holds `local_path` is removed after an interruption.
            parent = local_path.rpartition(f"/{TEMPORARY_PREFIX}")[0] or os.path.dirname(local_path)
            entry.symlink_to(os.path.abspath(f"{parent}/{TEMPORARY_PREFIX}{entry.name}.partial"))
        return str(entry)

    def _resume_request(self, request: DownloadRequest) -> DownloadRequest:
        """Complete the partial files of `request`, and return a request for its other files."""
        files = {remote: local for remote, local in request.files.items() if not self._resume_file(remote, local)}
        return request if files == request.files else replace(request, archive_roots=list(files), files=files)

    def _resume_file(self, remote_path: str, local_path: str) -> bool:
        """Append the missing bytes to the partial file, and return whether it then has the digest of `remote_path`."""
        if not (entry := self._get_entry(local_path)).exists():
            return False
        self._entries[local_path] = entry
        with suppress(SiteOperationError):
            if status := self._store.stat_files([remote_path]).get(remote_path):
                with entry.open("ab") as file:
                    self._progress.add_bytes(offset := file.tell())
                    for chunk in self._store.iter_chunks(remote_path, offset):
                        self._progress.add_bytes(file.write(chunk))
                digests = self._store.compute_digests({remote_path: entry.stat().st_size})
                if digests[remote_path] == compute_digest(str(entry)).hex():
                    os.utime(entry, (status.mtime, status.mtime))
                    return True
        _remove_entries([self._entries.pop(local_path)])
        return False


def remove_partial_downloads(run_path: Path) -> None:
    _remove_entries(_list_entries(run_path / _DIRECTORY_NAME))


def _list_entries(directory: Path) -> list[Path]:
    return list(directory.iterdir()) if directory.is_dir() else []


def _remove_entries(entries: Iterable[Path]) -> None:
    for entry in entries:
        entry.resolve().unlink(missing_ok=True)
        entry.unlink(missing_ok=True)
