"""Finds inputs on the local file system, and pins each file at the version that is first read."""

import glob
import hashlib
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from sitepilot_engine.model.plan import Input
from sitepilot_engine.staging.digest_cache import DigestCache
from sitepilot_engine.staging.manifests import DIRECTORY_VERSION, InputFile, get_permissions
from sitepilot_engine.staging.path_patterns import TEMPORARY_PREFIX
from sitepilot_engine.staging.transfer_types import InputUnavailableError, PathRejectedError, format_path

MAX_RETAINED_FILE_BYTES = 1 << 20
MAX_RETAINED_TOTAL_BYTES = 32 << 20

type PathPredicate = Callable[[str], bool]  # of an absolute path


class LocalInputs:
    """Thread-safe. Pins last as long as this object, and neither link to a user's file nor change it."""

    def __init__(self, run_path: Path, digests: DigestCache) -> None:
        self._run_path, self._digests = os.path.realpath(run_path), digests
        self._pins: dict[str, tuple[str, int, int]] = {}  # the version, size and mode, by absolute path
        self._contents: dict[str, bytes] = {}  # by version: the first small files, such as scripts
        self._retained_bytes = 0
        self._edited_paths: set[str] = set()

    def pin_file(self, task_input: Input) -> InputFile | None:
        """Return the file that `task_input` names, or None if it is not a readable regular file."""
        absolute_path = get_absolute_path(task_input)
        try:
            if absolute_path in self._pins:
                return InputFile(task_input.get_destination(), *self._pins[absolute_path], absolute_path)
            if stat.S_ISREG((status := os.stat(absolute_path)).st_mode):
                return self._describe_file(task_input.get_destination(), absolute_path, status, is_pinned=True)
        except OSError:
            pass  # `list_files` reports it
        return None

    def list_files(
        self, task_input: Input, is_excluded: PathPredicate = lambda _: False, *, is_pinned: bool = True
    ) -> list[InputFile]:
        """Return the files at or below each match of `task_input`, following symbolic links.

        Raise InputUnavailableError if one cannot be read.
        """
        base_directory, files = task_input.base_directory, []
        matches = (
            map(os.path.normpath, glob.iglob(task_input.path, root_dir=base_directory, recursive=True))
            if task_input.is_glob
            else [task_input.path]
        )
        for match in matches:
            root_path = os.path.normpath(os.path.join(base_directory, match))
            if task_input.is_glob and is_excluded(root_path):
                continue
            try:
                for absolute_path, status in self._walk_tree(root_path, is_excluded, ()):
                    path = os.path.normpath(task_input.get_destination(match) + absolute_path[len(root_path) :])
                    files.append(self._describe_file(path, absolute_path, status, is_pinned=is_pinned))
            except OSError as error:
                raise _build_unreadable_error(base_directory, error) from None
        return files

    def read_content(self, file: InputFile) -> bytes | None:
        """Return the content of the small `file`, or None if this machine no longer has its version."""
        if (content := self._contents.get(file.version)) is not None:
            return content
        try:
            with open(file.local_path, "rb") as stream:
                content = stream.read(file.size + 1)
        except OSError:
            return None
        if hashlib.sha256(content).hexdigest() != file.version:
            return None
        has_capacity = file.size <= MAX_RETAINED_FILE_BYTES and self._retained_bytes < MAX_RETAINED_TOTAL_BYTES
        if has_capacity and file.local_path in self._pins:
            self._contents[file.version] = content
            self._retained_bytes += file.size + 200  # with the dictionary entry
        return content

    def is_available(self, file: InputFile) -> bool:
        return file.version in self._contents or self._digests.has_version(file.local_path, file.version, file.size)

    def detect_edit(self, file: InputFile) -> bool:
        """Return True the first time that the pinned `file` is seen with other content."""
        path = file.local_path
        if file.producer or path not in self._pins or path in self._edited_paths or not os.path.isfile(path):
            return False
        if self._digests.has_version(path, file.version, file.size):
            return False
        self._edited_paths.add(path)
        return True

    def _describe_file(self, path: str, absolute_path: str, status: os.stat_result, *, is_pinned: bool) -> InputFile:
        if stat.S_ISDIR(status.st_mode):
            return InputFile(path, DIRECTORY_VERSION, 0, 0, absolute_path)
        if not (is_pinned and (pin := self._pins.get(absolute_path))):
            pin = self._digests.get_version(absolute_path, status), status.st_size, get_permissions(status.st_mode)
            if is_pinned:
                pin = self._pins.setdefault(absolute_path, pin)
        return InputFile(path, *pin, absolute_path)

    def _walk_tree(
        self, path: str, is_excluded: PathPredicate, ancestors: tuple[str, ...]
    ) -> Iterator[tuple[str, os.stat_result]]:
        """Yield the regular files, and the directories in which nothing else is yielded."""
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode):
            yield path, status
        elif not stat.S_ISDIR(status.st_mode):
            raise PathRejectedError("input", f"input {format_path(path)} is neither a regular file nor a directory")
        elif (real_path := os.path.realpath(path)) in ancestors:
            raise PathRejectedError("input", f"input {format_path(path)} is a symbolic link to one of its ancestors")
        elif real_path != self._run_path or not ancestors:
            names = [name for name in os.listdir(path) if not name.startswith(TEMPORARY_PREFIX)]
            children = [child for name in names if not is_excluded(child := os.path.join(path, name))]
            if not children:
                yield path, status
            for child in children:
                yield from self._walk_tree(child, is_excluded, (*ancestors, real_path))


def get_absolute_path(task_input: Input) -> str:
    if task_input.is_external or task_input.path == ".":
        return os.path.normpath(os.path.join(task_input.base_directory, task_input.path))
    return f"{task_input.base_directory}/{task_input.path}"


def _build_unreadable_error(base_directory: str, error: OSError) -> InputUnavailableError:
    problem = "is missing" if isinstance(error, FileNotFoundError) else f"cannot be read ({error.strerror})"
    path = os.fsdecode(error.filename or base_directory)
    return InputUnavailableError(f"input {format_path(path.removeprefix(base_directory + '/'))} {problem}")
