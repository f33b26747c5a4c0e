"""Moves one attempt's outputs to their destinations: all or none, and never over another task's output."""

import filecmp
import hashlib
import os
import posixpath
import shutil
import sqlite3
from contextlib import suppress

from sitepilot_engine.staging.digest_cache import compute_digest
from sitepilot_engine.staging.manifests import OutputFile, get_permissions
from sitepilot_engine.staging.path_patterns import TEMPORARY_PREFIX, InputMatcher, get_parent, is_below
from sitepilot_engine.staging.run_files import RunFiles
from sitepilot_engine.staging.stage_out.output_listing import DIRECTORY_KIND, PathKinds
from sitepilot_engine.staging.stage_out.output_retention import format_owner_conflict
from sitepilot_engine.staging.transfer_types import PathRejectedError, TransferSpec, format_path


class OutputCommit:
    """Each entry is downloaded under a hidden name in its nearest existing ancestor, so that rename() can move it.

    A new directory appears atomically. An existing directory gains the new files and keeps its others.
    """

    def __init__(self, transfer: TransferSpec, files: RunFiles, input_matcher: InputMatcher, run_tag: str) -> None:
        self.transfer_spec, self._files, self._input_matcher = transfer, files, input_matcher
        self.downloaded_files: dict[str, OutputFile] = {}  # by path
        self.temporary_paths: dict[str, str] = {}  # by path relative to the base directory
        self._new_directories: dict[str, str] = {}  # likewise, for the output directories that do not exist yet
        self.changed_directories: set[str] = set()  # directories that `commit_outputs` modified
        self._temporary_name = f"{TEMPORARY_PREFIX}{run_tag}-{transfer.attempt_id}"
        self._renames: dict[str, str] = {}  # the destination of each hidden entry
        self._destination_directories: dict[str, str] = {}  # the resolved path of each output directory
        self._destination_paths: dict[str, str] = {}
        self._paths_to_back_up: list[str] = []

    def prepare_temporary_paths(self, entries: PathKinds) -> None:
        for path, kind in entries.items():
            if kind == DIRECTORY_KIND:
                self._resolve_directory(path)
            else:
                self._destination_paths[path] = self._get_destination(path)
                self.temporary_paths[path] = self._allocate_temporary_path(path)

    def list_paths_to_flush(self) -> list[str]:
        return [*self.temporary_paths.values(), *self._new_directories.values()]

    def compute_digests(self) -> None:
        """Call after the download and before `register_outputs`, whose transaction blocks all sites."""
        for path, temporary_path in self.temporary_paths.items():
            status, version = os.stat(temporary_path), compute_digest(temporary_path).hex()
            self.downloaded_files[path] = OutputFile(
                path, version, status.st_size, get_permissions(status.st_mode), "local"
            )

    def register_outputs(self, database: sqlite3.Connection) -> None:
        """Record this task as the owner of `temporary_paths`, or raise PathRejectedError on any conflict.

        A file that equals another owner's existing file is removed from `temporary_paths`.
        """
        task_id = self.transfer_spec.task_id
        existing_directories = {
            directory
            for directory, destination_directory in self._destination_directories.items()
            if _check_directory_exists(destination_directory, directory)
        }
        rows = []
        for path, temporary_path in list(self.temporary_paths.items()):
            destination_path = self._destination_paths[path]
            path_key = os.fsencode(destination_path)
            owners = [
                owner for (owner,) in database.execute("SELECT task_id FROM output_owners WHERE path = ?", [path_key])
            ]
            other_owners = [owner for owner in owners if owner != task_id and not self._files.is_task_removed(owner)]
            destination_exists = get_parent(path) in existing_directories and os.path.lexists(destination_path)
            if destination_exists and os.path.isdir(destination_path):
                raise PathRejectedError(
                    "output",
                    f"output {format_path(path)} is a file, but {format_path(destination_path)} is a directory",
                )
            if destination_exists and (
                other_owners or (task_id not in owners and self._input_matcher.is_protected(path))
            ):
                if not filecmp.cmp(temporary_path, destination_path, shallow=False):
                    raise PathRejectedError("output", _format_conflict(path, other_owners))
                os.unlink(self.temporary_paths.pop(path))
                if not other_owners:
                    continue
            elif destination_exists and _has_same_content(temporary_path, destination_path):
                if task_id not in owners and self._find_conflict(path, database):
                    # Recording it would let a later attempt replace or delete it.
                    os.unlink(self.temporary_paths.pop(path))
                    continue
            elif destination_exists:
                if conflict := self._find_conflict(path, database):
                    fix_hint = "narrow `outputs`, or rename one of the files"
                    raise PathRejectedError(
                        "output", f"output {format_path(path)} would replace {conflict}; {fix_hint}"
                    )
                if not self._files.overwrite_policy.is_recorded_output(destination_path, database):
                    self._paths_to_back_up.append(path)
            status = os.stat(self.temporary_paths.get(path, destination_path))
            rows.append((task_id, path_key, status.st_size, status.st_mtime_ns))
        database.executemany("INSERT OR REPLACE INTO output_owners VALUES (?, ?, ?, ?)", rows)
        digest_rows = [
            (os.fsencode(self._destination_paths[path]), bytes.fromhex(self.downloaded_files[path].version))
            for path in self.temporary_paths
        ]
        database.executemany("INSERT OR IGNORE INTO output_digests VALUES (?, ?)", digest_rows)

    def commit_outputs(self) -> None:
        for path in self._paths_to_back_up:
            self.changed_directories.update(
                self._files.overwrite_policy.move_to_backup(
                    self._destination_paths[path], self.transfer_spec.base_directory, path
                )
            )
        for temporary_path, destination in self._renames.items():
            if os.path.lexists(temporary_path):  # `register_outputs` removes a file that needs no commit
                self._move_entry(temporary_path, destination)
        for path in self.temporary_paths:
            self._files.digests.add_downloaded_file(
                f"{self.transfer_spec.base_directory}/{path}", self.downloaded_files[path].version
            )

    def remove_stale_outputs(self, database: sqlite3.Connection) -> None:
        """Delete the unmodified outputs of the task's earlier attempts that this attempt did not produce."""
        task_id = self.transfer_spec.task_id
        current_keys = set(map(os.fsencode, self._destination_paths.values()))
        for path_key, *recorded_metadata in database.execute(
            "SELECT path, size, mtime_ns FROM output_owners WHERE task_id = ?", [task_id]
        ).fetchall():
            if path_key in current_keys or not is_below(
                destination_path := os.fsdecode(path_key), self._destination_directories.get(".", "\0")
            ):
                continue
            database.execute("DELETE FROM output_owners WHERE task_id = ? AND path = ?", [task_id, path_key])
            has_other_owner = database.execute("SELECT 1 FROM output_owners WHERE path = ?", [path_key]).fetchone()
            with suppress(FileNotFoundError, NotADirectoryError):
                status = os.lstat(destination_path)
                is_unchanged = [status.st_size, status.st_mtime_ns] == recorded_metadata
                if not has_other_owner and is_unchanged and _has_recorded_content(destination_path, database):
                    os.unlink(destination_path)

    def remove_temporary_paths(self) -> None:
        for temporary_path in self._renames:
            _remove_entry(temporary_path)

    def _find_conflict(self, path: str, database: sqlite3.Connection) -> str | None:
        """Describe the existing file at output `path` if the run reads it, and so must not replace it."""
        policy, destination = self._files.overwrite_policy, self._destination_paths[path]
        if policy.is_definition_file(destination):
            return "a table or configuration file of the run"
        is_named = any(
            not output.is_glob and posixpath.normpath(output.path) == path
            for output in self.transfer_spec.task_spec.outputs
        )
        reader = policy.find_reader(destination, self.transfer_spec.group_name, is_named_output=is_named)
        if reader and not policy.is_recorded_output(destination, database):
            return f"an input of {reader} that no run produced"
        return None

    def _get_destination(self, path: str) -> str:
        return f"{self._resolve_directory(get_parent(path))}/{posixpath.basename(path)}"

    def _resolve_directory(self, directory: str) -> str:
        """Return the destination of the output `directory`. If that does not exist, create it at a temporary path."""
        if directory in self._destination_directories:
            return self._destination_directories[directory]
        if directory == ".":
            destination = os.path.realpath(self.transfer_spec.base_directory)
            if not os.path.isdir(destination):
                os.makedirs(destination, exist_ok=True)
        else:
            if os.path.islink(destination := self._get_destination(directory)):
                destination = os.path.realpath(destination)
            if not _check_directory_exists(destination, directory):
                self._new_directories[directory] = self._allocate_temporary_path(directory)
                os.mkdir(self._new_directories[directory])
            else:  # it may not have existed when a killed engine downloaded it
                _remove_entry(self._get_hidden_path(directory))
        _remove_entry(f"{destination}/{self._temporary_name}")  # where format 1 kept an interrupted download
        self._destination_directories[directory] = destination
        return destination

    def _allocate_temporary_path(self, path: str) -> str:
        if temporary_parent := self._new_directories.get(get_parent(path)):
            return f"{temporary_parent}/{posixpath.basename(path)}"
        temporary_path = self._get_hidden_path(path)
        self._renames[temporary_path] = self._get_destination(path)
        _remove_entry(temporary_path)  # a killed engine may have left it
        return temporary_path

    def _get_hidden_path(self, path: str) -> str:
        """The name depends only on the attempt and `path`, so that a later engine finds what a killed one left."""
        digest = hashlib.blake2b(os.fsencode(path), digest_size=8).hexdigest()
        return f"{self._destination_directories[get_parent(path)]}/{self._temporary_name}-{digest}"

    def _move_entry(self, source: str, destination: str) -> None:
        """Rename `source`, or merge it into a directory that another attempt has created meanwhile."""
        self.changed_directories.add(os.path.dirname(destination))
        if os.path.isdir(destination) and os.path.isdir(source):
            for name in os.listdir(source):
                self._move_entry(f"{source}/{name}", f"{destination}/{name}")
        else:
            os.replace(source, destination)


def _has_recorded_content(path: str, database: sqlite3.Connection) -> bool:
    """Return whether `path` has a recorded digest. An output of format 1 has none, and counts as matching."""
    digests = database.execute("SELECT digest FROM output_digests WHERE path = ?", [os.fsencode(path)]).fetchall()
    return not digests or (compute_digest(path),) in digests


def _has_same_content(temporary_path: str, destination: str) -> bool:
    is_readable = os.path.isfile(destination) and os.access(destination, os.R_OK)
    return is_readable and filecmp.cmp(temporary_path, destination, shallow=False)


def _check_directory_exists(destination_directory: str, directory: str) -> bool:
    """Return whether `destination_directory` exists. Raise PathRejectedError if it is not a directory."""
    if os.path.isdir(destination_directory):
        return True
    if os.path.lexists(destination_directory):
        raise PathRejectedError(
            "output",
            f"output {format_path(directory)} is a directory, but {format_path(destination_directory)} is a file",
        )
    return False


def _format_conflict(path: str, other_owners: list[str]) -> str:
    if other_owners:
        return format_owner_conflict(path, other_owners[0])
    return f"{format_path(path)} is an input that the task changed; to replace it, list it in `outputs` without a glob"


def _remove_entry(path: str) -> None:
    if os.path.isdir(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            os.unlink(path)
