"""Finds the task of a group that produces a given path."""

import re
from collections.abc import Iterator
from functools import cached_property
from posixpath import dirname, join, relpath
lazy import glob

from sitepilot_engine.catalog.task_index import TaskIndex
from sitepilot_engine.catalog.templates.placeholders import PathTemplate
from sitepilot_engine.model.plan import Input, is_external_path

_MAX_EXACT_GLOB_COUNT = 100  # with more rendered globs than this, each placeholder is treated as a wildcard


def _compile_glob(pattern: str) -> re.Pattern[str]:
    return re.compile(glob.translate(pattern, recursive=True, include_hidden=True))


def get_fixed_prefix(path: str, *, is_glob: bool) -> str:
    """Return the text with which every path at or below a match of `path` starts."""
    if path == ".":
        return ""
    return re.split(r"[*?\[]", path, maxsplit=1)[0] if is_glob else path


class OutputIndex:
    """The paths that one entry of a group's `outputs` renders to, for all of its tasks."""

    def __init__(self, group: str, base_directory: str, template: PathTemplate, task_index: TaskIndex) -> None:
        self.group, self.base_directory, self.template, self._task_index = group, base_directory, template, task_index
        literals = template.literals
        self._fixed_prefix = get_fixed_prefix(literals[0], is_glob=template.is_glob)
        if template.is_glob:  # only the text before the first wildcard is fixed
            self.shape_pattern = re.escape(self._fixed_prefix) + ".*"
        else:
            self.shape_pattern = ".*".join(map(re.escape, literals))

    @cached_property
    def _prefilter_pattern(self) -> re.Pattern[str]:
        return re.compile(self.shape_pattern, re.DOTALL)

    def iter_paths(self) -> Iterator[tuple[str, int]]:
        """Yield the path and number of each current task."""
        paths = enumerate(self._task_index.iter_by_number(self.template.render_all, ""), 1)
        removed_numbers = self._task_index.removed_numbers or ()
        return ((path, number) for number, path in paths if number not in removed_numbers)

    @cached_property
    def _numbers_by_path(self) -> dict[str, int]:
        return dict(self.iter_paths())

    @cached_property
    def _glob_pattern(self) -> re.Pattern[str]:
        exceeds_limit = len(self._numbers_by_path) > _MAX_EXACT_GLOB_COUNT
        patterns = ["*".join(self.template.literals)] if exceeds_limit else self._numbers_by_path
        return re.compile("|".join(_compile_glob(pattern).pattern for pattern in patterns))

    def find_producer(self, path: str) -> int | None:
        """Return the number of the task whose output is `path` or a parent directory of it.

        Return 0 if a glob matches, so that the task is unknown, and None if nothing matches.
        """
        while path:
            if self._prefilter_pattern.fullmatch(path):
                if self.template.is_glob:
                    if self._glob_pattern.match(path):
                        return 0
                elif path in self._numbers_by_path:
                    return self._numbers_by_path[path]
            path = path.rpartition("/")[0]
        return None

    def has_outputs_in(self, directory: str) -> bool:
        """Return whether any output path is inside `directory`."""
        directory_prefix, fixed_prefix = f"{directory}/", self.template.literals[0]
        if fixed_prefix.startswith(directory_prefix):
            return True
        return (
            bool(self.template.placeholders)
            and directory_prefix.startswith(fixed_prefix)
            and directory in self._parent_directories
        )

    @cached_property
    def _parent_directories(self) -> set[str]:
        directories: set[str] = set()
        for path, _ in self.iter_paths():
            while (path := dirname(path)) and path not in directories:
                directories.add(path)
        return directories

    def get_relative_path(self, task_input: Input) -> str | None:
        """Return the path under which these outputs could supply `task_input`, or None if it lies elsewhere."""
        if not task_input.is_external:
            return task_input.path
        path = relpath(join(task_input.base_directory, task_input.path), self.base_directory)
        return None if is_external_path(path) else path

    def may_overlap(self, path: str, *, is_glob: bool) -> bool:
        """Return False if no output can be, contain or lie below `path` or its matches. It enumerates no tasks."""
        prefix = get_fixed_prefix(path, is_glob=is_glob)
        if not (prefix.startswith(self._fixed_prefix) or self._fixed_prefix.startswith(prefix)):
            return False
        if is_glob or self.template.is_glob or path == "." or self.template.placeholders:
            return True
        return f"{path}/".startswith(f"{self._fixed_prefix}/") or self._fixed_prefix.startswith(f"{path}/")
