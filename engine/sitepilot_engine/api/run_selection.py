"""Selects the run that `resume FILE` continues, and rejects files that belong to a different workload."""

import os
from collections.abc import Sequence
from pathlib import Path

from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.errors import NotFoundError, UsageError
from sitepilot_engine.store.run_directory import RunDirectory
from sitepilot_engine.store.run_registry import find_run, list_runs_started_in


def find_run_for_files(files: Sequence[Path]) -> RunDirectory:
    """Return the current directory's run that used the most of `files`, and among equals the latest.

    Files that declare tasks take precedence, because unrelated runs often share a file of sites.
    """
    best_run, best_score = find_run(None), (0, 0)
    paths = _resolve_paths(files)
    for run_directory in list_runs_started_in(os.getcwd()) if paths else ():
        try:
            catalog = Catalog.open(run_directory.catalog_directory)
        except UsageError:
            continue
        score = (len(paths & catalog.get_task_files()), len(paths & catalog.get_configuration_files()))
        if score > best_score:
            best_run, best_score = run_directory, score
    return best_run


def validate_files_match_run(
    run_directory: RunDirectory, files: Sequence[Path], previous: Catalog, current: Catalog
) -> None:
    """Raise NotFoundError if `current` would replace every task of a run that was not started from `files`."""
    if _resolve_paths(files) & previous.get_task_files() or current.shares_group_with(previous):
        return
    raise NotFoundError(
        f"{', '.join(map(str, files))}: no run in this directory was started with these tasks, and the selected run "
        f"({run_directory.path}) shares no group or listed command with them. Start a new run with "
        "`sitepilot run FILE`, or replace the tasks of an existing run with `sitepilot resume FILE --run DIR`."
    )


def _resolve_paths(files: Sequence[Path]) -> set[str]:
    """Return the real paths of the regular `files`. The name of a pipe, such as /dev/fd/63, identifies no content."""
    return {os.path.realpath(file) for file in files if file.is_file()}
