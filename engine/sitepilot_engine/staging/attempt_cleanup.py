"""Removes the files of finished attempts from a site. Each claim stays, since it prevents a second start."""

import math
import posixpath
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import batched

from sitepilot_engine.model.plan import is_external_path
from sitepilot_engine.model.site_layout import WRITE_PROBE_SUFFIX, get_attempt_directory
from sitepilot_engine.staging.manifests import AttemptRecord
from sitepilot_engine.staging.path_patterns import get_parent, iter_ancestors
from sitepilot_engine.staging.script_runner import ScriptRunner
from sitepilot_engine.staging.shell_scripts import chunk_arguments, quote_word

# A removal mostly waits for the disk or the file server, so a large batch is divided among several subshells.
MAX_SUBSHELL_COUNT = 4
MIN_ATTEMPTS_PER_SUBSHELL = 50

MAX_NAMED_PATH_COUNT = 16  # of one attempt; above this, a recursive removal costs little more
_ATTEMPT_FILE_SUFFIXES = (".out", ".err", WRITE_PROBE_SUFFIX)

type AttemptPaths = Mapping[int, Collection[str]]  # by attempt id, and relative to its directory


def list_known_paths(record: AttemptRecord | None) -> list[str]:
    """Return the inputs and outputs that `record` names, if they are few."""
    if not (record and record.manifest) or len(record.inputs) + len(record.manifest.files) > MAX_NAMED_PATH_COUNT:
        return []
    paths = [name for name, _ in record.inputs] + [file.path for file in record.manifest.files]
    return [path for path in map(posixpath.normpath, paths) if not is_external_path(path)]


def delete_attempt_files(script_runner: ScriptRunner, known_paths: AttemptPaths) -> None:
    """Delete the directory and logs of each attempt id. Undeletable files remain until `clean`.

    `known_paths` are removed by name first, since listing a directory costs ten requests to a file server.
    """
    script_runner.run_script("attempt_cleanup", _divide_among_subshells(known_paths, _iter_deletion_lines))


def prune_attempt_files(script_runner: ScriptRunner, input_paths: AttemptPaths) -> None:
    """Delete the unchanged `input_paths` of each attempt id, and then its logs and directory if they are empty."""
    script_runner.run_script("attempt_cleanup", _divide_among_subshells(input_paths, _iter_pruning_lines))


def _divide_among_subshells(
    attempt_paths: AttemptPaths, iter_lines: Callable[[AttemptPaths], Iterator[str]]
) -> Iterator[str]:
    yield 'cd "$sp_root" || exit'
    part_size = max(MIN_ATTEMPTS_PER_SUBSHELL, math.ceil(len(attempt_paths) / MAX_SUBSHELL_COUNT))
    for part in batched(attempt_paths.items(), part_size, strict=False):
        yield from ("{", *iter_lines(dict(part)), "} &")
    yield "wait"


def _iter_deletion_lines(known_paths: AttemptPaths) -> Iterator[str]:
    yield from _iter_removal_lines("list_inner_paths", known_paths)
    directories = list(map(get_attempt_directory, known_paths))
    for chunk in chunk_arguments(path + suffix for path in directories for suffix in _ATTEMPT_FILE_SUFFIXES):
        yield f"rm -f {chunk}"
    yield from (f"remove_directories {chunk}" for chunk in chunk_arguments(directories))


def _iter_pruning_lines(input_paths: AttemptPaths) -> Iterator[str]:
    yield from _iter_removal_lines("list_unchanged_inputs", input_paths)
    for chunk in chunk_arguments(map(get_attempt_directory, input_paths)):
        yield f'set -- {chunk}; remove_empty_logs "$@"; rmdir "$@" 2>/dev/null'


def _iter_removal_lines(list_function: str, attempt_paths: AttemptPaths) -> Iterator[str]:
    """Remove the files that the sh `list_function` selects, and then their ancestors that are empty."""
    directories = {
        attempt_id: sorted({each for path in paths for each in iter_ancestors(get_parent(path))} - {"."}, reverse=True)
        for attempt_id, paths in attempt_paths.items()
    }
    yield from _iter_pipeline_lines(list_function, attempt_paths, "rm -f")
    yield from _iter_pipeline_lines("list_inner_paths", directories, "rmdir")


def _iter_pipeline_lines(list_function: str, attempt_paths: AttemptPaths, command: str) -> Iterator[str]:
    listings = [
        f"{list_function} {get_attempt_directory(attempt_id)} {chunk}"
        for attempt_id, paths in attempt_paths.items()
        for chunk in chunk_arguments(map(quote_word, paths))
    ]
    if listings:
        yield from ("{", *listings, f"}} | xargs -0 {command} 2>/dev/null")
