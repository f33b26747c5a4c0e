"""Operations on the relative paths and globs in a task's `inputs` and `outputs`."""

import glob
import os
import posixpath
import re
from collections.abc import Callable, Collection, Iterator
from functools import cache, cached_property, lru_cache
from itertools import takewhile
from typing import Literal

from sitepilot_engine.model.plan import Input, TaskSpec, is_external_path
from sitepilot_engine.staging.shell_scripts import quote_word
from sitepilot_engine.staging.transfer_types import PathRejectedError, format_path

TEMPORARY_PREFIX = ".sitepilot-"  # prefix of the temporary files that staging creates among the user's files

_WILDCARD_PATTERN = re.compile(r"(?:[*?]|\[!?+\]?+[^]]*\])+")
_ESCAPE_PATTERN = re.compile(r"\[([*?[])\]")


def normalize_relative_path(path: str, kind: Literal["input", "output"]) -> str:
    """Return `path` normalized. Raise PathRejectedError if it is absolute or escapes its base directory."""
    normalized_path = posixpath.normpath(path)
    if is_external_path(normalized_path) or "\0" in normalized_path:
        raise PathRejectedError(kind, f"{kind} {format_path(path)} is outside the task's directory")
    return normalized_path


def is_below(path: str, directory: str) -> bool:
    return path == directory or path.startswith(directory.rstrip("/") + "/")


def get_parent(path: str) -> str:
    return path.rpartition("/")[0] or "."


def iter_ancestors(path: str) -> Iterator[str]:
    """Yield the relative `path`, then each ancestor up to and including the current directory."""
    while path != ".":
        yield path
        path = get_parent(path)
    yield "."


def select_root_paths(paths: Collection[str]) -> list[str]:
    """Return the `paths` that have no ancestor in `paths`."""
    covered_directories = {
        directory
        for directory in set(map(get_parent, paths))
        if any(ancestor in paths for ancestor in iter_ancestors(directory))
    }
    return [path for path in paths if path == "." or get_parent(path) not in covered_directories]


@lru_cache(maxsize=256)
def compile_glob(pattern: str) -> re.Pattern[str]:
    return re.compile(glob.translate(pattern, recursive=True))


def build_superset_shell_glob(pattern: str) -> str:
    """Return an sh word that matches every match of `pattern`, or one of its ancestors.

    Shells differ on `**`, character classes and non-ASCII letters, so `compile_glob` filters the result.
    """
    words = ["."]
    for part in pattern.split("/"):
        if part == "**":
            break
        words.append("*".join(quote_word(text) if text else "" for text in _WILDCARD_PATTERN.split(part)))
    return "/".join(words)


def get_literal_prefix(pattern: str) -> str:
    """Return the components of `pattern` before its first wildcard, with `glob.escape` reversed."""
    literal_parts = takewhile(
        lambda part: not _WILDCARD_PATTERN.search(_ESCAPE_PATTERN.sub("", part)), pattern.split("/")
    )
    return _ESCAPE_PATTERN.sub(r"\1", "/".join(literal_parts)) or "."


class InputMatcher:
    """Distinguishes a task's inputs from the files it wrote, for output globs that match both."""

    def __init__(self, task_spec: TaskSpec, get_staged_paths: Callable[[], set[str] | None]) -> None:
        """`get_staged_paths` returns None for an attempt of format 1, whose inputs were not recorded."""
        self._task_spec, self._get_staged_paths = task_spec, cache(get_staged_paths)

    def is_input(self, path: str) -> bool:
        """Return whether `path` is one of the input files or a directory above one."""
        if self._get_staged_paths() is not None:
            return path in self._staged_entries
        for ancestor in iter_ancestors(path):
            base_directories = [
                declared.base_directory
                for declared in self._glob_inputs
                if compile_glob(posixpath.normpath(declared.path)).match(ancestor)
            ]
            base_directories += (
                [self._base_directory_by_literal_path[ancestor]]
                if ancestor in self._base_directory_by_literal_path
                else []
            )
            if any(os.path.lexists(f"{base_directory}/{path}") for base_directory in base_directories):
                return True
        return False

    def is_protected(self, path: str) -> bool:
        """Return whether `path` is an input that `outputs` matches only through a glob."""
        return self._named_outputs.isdisjoint(iter_ancestors(path)) and self.is_input(path)

    @cached_property
    def _named_outputs(self) -> set[str]:
        return {posixpath.normpath(declared.path) for declared in self._task_spec.outputs if not declared.is_glob}

    @cached_property
    def _staged_entries(self) -> set[str]:
        return {ancestor for path in self._get_staged_paths() or () for ancestor in iter_ancestors(path)}

    @cached_property
    def _base_directory_by_literal_path(self) -> dict[str, str]:
        return {
            posixpath.normpath(declared.path): declared.base_directory
            for declared in self._task_spec.inputs
            if not declared.is_glob
        }

    @cached_property
    def _glob_inputs(self) -> list[Input]:
        return [declared for declared in self._task_spec.inputs if declared.is_glob]
