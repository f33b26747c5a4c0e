"""What staleness is derived from: each task's latest attempt, and the definition that it ran under."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

import msgspec

from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.catalog.definitions import iter_replaced_definitions
from sitepilot_engine.store.migrations.databases import connect_durably
from sitepilot_engine.store.pinned_specifications import pin_live_attempts
from sitepilot_engine.store.run_directory import RunDirectory

_CORE_SECONDS = "(attempts.ended_at - attempts.started_at) * coalesce(jobs.cores, 1)"
_ATTEMPTS_WITH_JOBS = "attempts LEFT JOIN jobs ON jobs.id = job_id"
_ESTIMATE_SAMPLE_SIZE = 1000


class LatestAttempt(NamedTuple):
    task_number: int
    id: int
    site: str
    is_success: bool
    assigned_at: float
    core_seconds: float | None
    definition: bytes | None  # JSON; None if the stored catalog has it


def replace_stored_catalog(run_directory: RunDirectory, previous: Catalog, catalog: Catalog) -> None:
    """Save `catalog` as the successor of `previous`, and store what only `previous` says about existing attempts."""
    pin_live_attempts(run_directory.database_path, previous)
    with closing(connect_durably(run_directory.database_path)) as database, database:
        definitions = iter_replaced_definitions(previous, catalog, partial(_list_undefined_attempts, database))
        database.executemany(
            "INSERT INTO replaced_definitions VALUES (?, ?)",
            ((attempt_id, msgspec.json.encode(definition)) for attempt_id, definition in definitions),
        )
    catalog.save(run_directory.catalog_directory)


def iter_latest_attempts(
    database: sqlite3.Connection, group: str, number: int | None = None
) -> Iterator[LatestAttempt]:
    """Yield the latest attempt of each task of `group`, or of task `number`, unless it is a discarded success."""
    query = f"""
        SELECT task_number, max(attempts.id), attempts.site, outcome = 'done', assigned_at, {_CORE_SECONDS}, definition
        FROM {_ATTEMPTS_WITH_JOBS} LEFT JOIN replaced_definitions ON attempt_id = attempts.id
        WHERE task_group = :group {"AND task_number = :number" if number else ""}
        GROUP BY task_number HAVING is_counted OR outcome != 'done' ORDER BY task_number
    """
    return map(LatestAttempt._make, database.execute(query, {"group": group, "number": number}))


def iter_latest_sites(database: sqlite3.Connection, group: str) -> Iterator[tuple[int, int, str]]:
    """Yield the task number, id and site of the latest attempt of each task of `group`."""
    query = "SELECT task_number, max(id), site FROM attempts WHERE task_group = ? GROUP BY task_number"
    return database.execute(query, (group,))


def find_latest_success(
    database: sqlite3.Connection, group: str, numbers: Sequence[int]
) -> tuple[int, int, float] | None:
    """Return the task number, attempt id and end time of the last success among the tasks `numbers` of `group`."""
    query = """
        SELECT task_number, id, ended_at FROM attempts
        WHERE task_group = ? AND task_number IN (SELECT value FROM json_each(?)) AND outcome = 'done' AND is_counted
        ORDER BY ended_at DESC LIMIT 1
    """
    return next(database.execute(query, (group, msgspec.json.encode(list(numbers)).decode())), None)


def has_replaced_definitions(database: sqlite3.Connection) -> bool:
    return database.execute("SELECT 1 FROM replaced_definitions").fetchone() is not None


def estimate_core_seconds(database: sqlite3.Connection, group: str) -> float | None:
    """Return the mean over a sample of the successes of `group`, or None if it has none."""
    sample = f"SELECT {_CORE_SECONDS} AS seconds FROM {_ATTEMPTS_WITH_JOBS} WHERE task_group = ? AND outcome = 'done'"
    query = f"SELECT avg(seconds) FROM ({sample} LIMIT {_ESTIMATE_SAMPLE_SIZE})"
    mean: float | None = database.execute(query, (group,)).fetchone()[0]
    return mean


def read_rerun_reason(database: sqlite3.Connection, group: str, number: int) -> str:
    """Return why the task was last reset, or "" if it never was."""
    query = "SELECT reason FROM rerun_reasons WHERE task_group = ? AND task_number = ?"
    return str(next(database.execute(query, (group, number)), ("",))[0])


def _list_undefined_attempts(database: sqlite3.Connection, group: str) -> list[tuple[int, int]]:
    return [attempt[:2] for attempt in iter_latest_attempts(database, group) if attempt.definition is None]
