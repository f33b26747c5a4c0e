"""Initializes the estimates of "auto" limits from this run's attempts, and from those of earlier runs."""

import sqlite3
from contextlib import closing, suppress

from sitepilot_engine.core.state.records import TaskGroup
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.tasks.auto_limits import add_measurements
from sitepilot_engine.errors import UsageError
from sitepilot_engine.store.records import FORMAT_VERSION
from sitepilot_engine.store.run_directory import RunDirectory
from sitepilot_engine.store.run_registry import list_runs_started_in
from sitepilot_engine.store.usage_reader import sample_attempt_usage

_MAX_EARLIER_RUNS = 10


def load_usage_history(state: CoreState, run_directory: RunDirectory) -> None:
    """Read `run_directory`, then the newest runs with the same start directory, until each group has its estimates."""
    groups = [group for group in state.groups.values() if group.estimators]
    if not groups:
        return
    known_runs = list_runs_started_in(run_directory.read_info().start_directory)
    earlier_runs = [run for run in known_runs if run.path.resolve() != run_directory.path.resolve()]
    for run in (run_directory, *earlier_runs[:_MAX_EARLIER_RUNS]):
        with suppress(UsageError, OSError, sqlite3.Error):  # a damaged run must not keep this one from starting
            if run.get_format_version() == FORMAT_VERSION:
                _add_run_measurements(run, groups)
        groups = [group for group in groups if not all(each.get_limit(0) for each in group.estimators.values())]
        if not groups:
            return


def _add_run_measurements(run: RunDirectory, groups: list[TaskGroup]) -> None:
    with closing(run.open_database()) as database:
        for group in groups:
            for attempt in sample_attempt_usage(database, group.name):
                if attempt.outcome == "done":
                    add_measurements(group, attempt.max_rss_bytes, attempt.duration)
