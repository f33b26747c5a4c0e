"""The files that a run's current configuration comes from, which `resume` and `reload` read again."""

import os
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace


class SourceFile(Struct, frozen=True, kw_only=True):
    path: str  # absolute
    has_tasks: bool
    has_sites: bool
    ignores_sites: bool = False  # a later file has replaced its sites

    @property
    def is_available(self) -> bool:
        """Whether it can be read again. A path such as /dev/stdin names another file in each process."""
        return os.path.isfile(self.path) and not self.path.startswith(("/dev/fd/", "/dev/stdin", "/proc/"))


def merge_source_files(previous_files: Sequence[SourceFile], new_files: Sequence[SourceFile]) -> tuple[SourceFile, ...]:
    """Return those of `previous_files` that still supply tasks, sites or policy, followed by `new_files`."""
    has_new_tasks = any(file.has_tasks for file in new_files)
    has_new_sites = any(file.has_sites for file in new_files)
    new_paths = {file.path for file in new_files}

    def is_replaced(file: SourceFile) -> bool:
        return file.path in new_paths or (has_new_sites if file.has_sites and not file.has_tasks else has_new_tasks)

    kept_files = (
        replace(file, has_sites=False, ignores_sites=True) if has_new_sites else file
        for file in previous_files
        if not is_replaced(file)
    )
    return (*kept_files, *new_files)


def select_available_files(files: Sequence[SourceFile]) -> list[SourceFile]:
    """Return the `files` to read again. Reading only some task files, or site files, would remove the others' part."""
    missing_files = [file for file in files if not file.is_available]
    keeps_tasks = any(file.has_tasks for file in missing_files)
    keeps_sites = any(file.has_sites for file in missing_files)
    return [
        replace(file, ignores_sites=True) if keeps_sites else file
        for file in files
        if file.is_available and not (keeps_tasks and file.has_tasks)
    ]
