"""Decides whether an output may overwrite an existing local file, and backs up the files that no run produced."""

import os
import shutil
import sqlite3
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from functools import cached_property
from itertools import count
from pathlib import Path

from sitepilot_engine.staging.digest_cache import compute_digest
lazy from sitepilot_engine.catalog.protected_files import ProtectedFiles


def get_backup_directory(base_directory: str, run_id: str) -> Path:
    return Path(base_directory, ".sitepilot", "replaced", run_id)


class OverwritePolicy:
    """One instance per run."""

    def __init__(
        self, run_id: str, protected_files: ProtectedFiles | None, list_other_runs: Callable[[], Iterable[Path]]
    ) -> None:
        self._run_id = run_id
        self._protected_files = protected_files
        self._list_other_runs = list_other_runs

    def is_definition_file(self, path: str) -> bool:
        return bool(self._protected_files and self._protected_files.is_definition_file(path))

    def find_reader(self, path: str, producer_group: str, *, is_named_output: bool) -> str | None:
        """Return a group for which the user's file at `path` is an input.

        If `outputs` names the file exactly, the producer updates it in place or a later stage expects the new content.
        """
        if files := self._protected_files:
            for group in files.find_readers(path):
                if not (is_named_output and (group == producer_group or files.is_downstream(group, producer_group))):
                    return group
        return None

    def is_recorded_output(self, path: str, database: sqlite3.Connection) -> bool:
        """Return whether this run (`database`) or another from the same directory produced the content of `path`."""
        if os.path.islink(path) or not os.path.isfile(path) or not os.access(path, os.R_OK):
            return False
        digest = compute_digest(path)
        return _matches_record(database, path, digest) or self.is_output_of_other_run(path, digest)

    def is_output_of_other_run(self, path: str, digest: bytes) -> bool:
        uris = self._other_database_uris
        for index, uri in enumerate(uris):
            with suppress(sqlite3.Error), closing(sqlite3.connect(uri, uri=True)) as other_database:
                if _matches_record(other_database, path, digest):
                    # The next file probably comes from the same run.
                    self._other_database_uris = [uri, *uris[:index], *uris[index + 1 :]]
                    return True
        return False

    def move_to_backup(self, path: str, base_directory: str, relative_path: str) -> Sequence[str]:
        """Move `path` into the backup directory under an unused name. Return the directories to flush."""
        preferred_path = get_backup_directory(base_directory, self._run_id) / relative_path
        preferred_path.parent.mkdir(parents=True, exist_ok=True)
        names = (f"{preferred_path}.{number}" if number else str(preferred_path) for number in count())
        shutil.move(path, next(name for name in names if not os.path.lexists(name)))
        return [str(directory) for directory in preferred_path.parents if directory.is_relative_to(base_directory)]

    @cached_property
    def _other_database_uris(self) -> list[str]:
        return [f"{(run_path / 'staging.db').as_uri()}?mode=ro" for run_path in self._list_other_runs()]


def _matches_record(database: sqlite3.Connection, path: str, digest: bytes) -> bool:
    """Return whether `database` records the output `path` with `digest`.

    Format 1 stored no digests, so its outputs are compared by size and mtime.
    """
    key = os.fsencode(path)
    table_names = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
    if "output_digests" in table_names and (
        digests := database.execute("SELECT digest FROM output_digests WHERE path = ?", [key]).fetchall()
    ):
        return (digest,) in digests
    status = os.stat(path)
    if "output_owners" in table_names:
        query = "SELECT 1 FROM output_owners WHERE path = ? AND size = ? AND mtime_ns = ?"
    else:  # another run that is still in format 1
        query = "SELECT 1 FROM landed WHERE path = ? AND size = ? AND time = ?"
    return database.execute(query, [key, status.st_size, status.st_mtime_ns]).fetchone() is not None
