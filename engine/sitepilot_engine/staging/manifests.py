"""The values of the data model: file versions, the manifests that list them, and the replicas that hold them.

A version is the SHA-256 of a file's content, in hexadecimal. A large file that was produced on a site and left there
has "ATTEMPT-SIZE-MTIME" instead, so that no login node reads it only to identify it.
"""

import hashlib
import os
import time
from collections.abc import Iterable
from typing import NamedTuple

from sitepilot_engine.model.plan import Retention

DIRECTORY_VERSION = "directory"  # of an empty directory; any other is implied by its files
MAX_COPIED_BYTES = 16 << 20  # a larger input is linked read-only, and its upload is resumable
_REPLICA_AGE_SECONDS = 60

type TaskKey = tuple[str, int]  # a group's name and a task number


class OutputFile(NamedTuple):
    path: str  # relative to the attempt's directory
    version: str
    size: int
    mode: int
    retention: Retention


class Manifest(NamedTuple):
    """The files that one attempt produced. It counts only if that attempt has succeeded."""

    site: str
    base_directory: str
    files: tuple[OutputFile, ...]


class AttemptRecord(NamedTuple):
    attempt_id: int
    task_number: int
    inputs: tuple[tuple[str, str], ...]  # the name and version of each ResolvedInput
    manifest: Manifest | None


class InputFile(NamedTuple):
    path: str  # in the attempt's directory
    version: str
    size: int
    mode: int
    local_path: str  # absolute; the file there may be missing, or have another version
    producer: TaskKey | None = None
    produced_path: str = ""  # in the producer's manifest

    @property
    def is_large(self) -> bool:
        return self.size > MAX_COPIED_BYTES


class ResolvedInput(NamedTuple):
    """The files that one entry of `inputs` stands for."""

    name: str  # a path in the attempt's directory, a glob, or "@group"
    version: str  # that of the file `name`, or else a digest of the paths and versions of `files`
    files: tuple[InputFile, ...]

    @classmethod
    def from_files(cls, name: str, files: Iterable[InputFile]) -> ResolvedInput:
        sorted_files = tuple(sorted(files))
        if len(sorted_files) == 1 and sorted_files[0].path == name:
            return cls(name, sorted_files[0].version, sorted_files)
        listing = "".join([f"{file.path}\0{file.version}\0" for file in sorted_files])
        return cls(name, hashlib.blake2b(os.fsencode(listing), digest_size=20).hexdigest(), sorted_files)

    @property
    def is_single_file(self) -> bool:
        return len(self.files) == 1 and self.files[0].version == self.version


class FileStatus(NamedTuple):
    mode: int
    mtime: int
    size: int


class Replica(NamedTuple):
    """A copy of a file version on a site. It is intact while its size and mtime are unchanged."""

    version: str
    path: str  # below `store_directory`
    site: str
    root_directory: str  # of the run that stored it
    store_directory: str  # relative to `root_directory`
    size: int
    mtime: int
    mode: int
    task_id: str = ""  # the task whose output it is; empty for an upload

    @property
    def relative_path(self) -> str:
        return f"{self.store_directory}/{self.path}"

    @property
    def absolute_path(self) -> str:
        return f"{self.root_directory}/{self.store_directory}/{self.path}"

    def matches_status(self, status: FileStatus | None) -> bool:
        return status is not None and (status.size, status.mtime) == (self.size, self.mtime)


def choose_replica_mtime() -> int:
    """Return an mtime that any later write changes, and that is too recent for a purge by age."""
    return int(time.time()) - _REPLICA_AGE_SECONDS


def get_lookup_path(path: str, size: int) -> str | None:
    """Return the name that a replica must have to be staged as `path`. Only a large file can be renamed on the way."""
    return None if size > MAX_COPIED_BYTES else path


def is_digest(version: str) -> bool:
    return len(version) == 64 and "-" not in version


def get_permissions(mode: int) -> int:
    """Return the permission bits that a transfer preserves for a file with `mode`."""
    return mode & 0o777 | 0o400
