"""The engine's access to `run.db`. All the changes of one batch of events are one transaction."""

import os
import sqlite3
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path

import msgspec

from sitepilot_engine.core.state.job import Job
from sitepilot_engine.core.state.records import Attempt, Task, TaskGroup
from sitepilot_engine.core.state.run import Changes
from sitepilot_engine.core.state.task_table import UNFINISHED, TaskTable
from sitepilot_engine.filesystem import replace_atomically
from sitepilot_engine.model.reasons import render_message
from sitepilot_engine.model.selection import TaskSelection
from sitepilot_engine.store.migrations.databases import connect_durably
from sitepilot_engine.store.pinned_specifications import read_pinned_specifications
from sitepilot_engine.store.record_codec import (
    ATTEMPT_COLUMNS,
    JOB_COLUMNS,
    MUTABLE_ATTEMPT_COLUMNS,
    Row,
    decode_attempt,
    decode_job,
    encode_attempt,
    encode_job,
)
from sitepilot_engine.store.records import FORMAT_VERSION, RunInfo

type SampleRow = tuple[str, float, str, float, int, int, int, int]

_SAMPLE_COLUMNS = ("site", "at", "state", "score", "queued", "running", "done", "failed")
_SELECT_ATTEMPTS = f"SELECT {', '.join(ATTEMPT_COLUMNS)} FROM attempts"
# An attempt is saved at each phase. Unlike a replacement, an update leaves its entry in `attempts_of_task` alone.
_UPSERT_ATTEMPT = (
    f"INSERT INTO attempts ({', '.join(ATTEMPT_COLUMNS)}) VALUES ({', '.join('?' * len(ATTEMPT_COLUMNS))}) "
    f"ON CONFLICT (id) DO UPDATE SET {', '.join(f'{name} = excluded.{name}' for name in MUTABLE_ATTEMPT_COLUMNS)}"
)


def create_database(path: Path, info: RunInfo) -> None:
    """Create an empty run at `path`, atomically."""
    with replace_atomically(path) as temporary_path, closing(sqlite3.connect(temporary_path)) as database:
        schema = Path(__file__).with_name("schema.sql").read_text()
        database.executescript(f"BEGIN; {schema} PRAGMA user_version = {FORMAT_VERSION};")
        database.execute("INSERT INTO meta VALUES ('run', ?)", (msgspec.json.encode(info),))
        database.commit()
        database.execute("PRAGMA journal_mode = WAL")


def save_selection(path: Path, selection: TaskSelection) -> None:
    """Store the tasks that the next engine runs."""
    with closing(connect_durably(path)) as database, database:
        database.execute("INSERT OR REPLACE INTO meta VALUES ('selection', ?)", (msgspec.json.encode(selection),))


class StoreWriter:
    def __init__(self, path: Path) -> None:
        self.database = connect_durably(path)  # an assignment that was lost in a power cut could be made twice
        self._path, self._stat_at_open = path, path.stat()

    def has_moved(self) -> bool:
        """Return whether the database was moved or deleted, so that no reader can find it or the engine's lock."""
        try:
            return not os.path.samestat(self._stat_at_open, self._path.stat())
        except OSError as error:
            return isinstance(error, FileNotFoundError | NotADirectoryError)

    def save_changes(
        self,
        changes: Changes,
        dirty_tables: dict[TaskTable, None],
        metadata: Mapping[str, object],
        samples: Iterable[SampleRow],
    ) -> None:
        blocks = [
            (table.name, block, table.encode_block(block)) for table in dirty_tables for block in table.dirty_blocks
        ]
        log_rows = [
            (each.at, each.kind, each.site, each.task, render_message(each.message)) for each in changes.log_entries
        ]
        with self.database:
            self.database.executemany(_UPSERT_ATTEMPT, map(encode_attempt, changes.attempts.values()))
            self.database.executemany("DELETE FROM attempts WHERE id = ?", zip(changes.revoked_attempt_ids))
            self.database.executemany(
                "UPDATE attempts SET is_counted = 0 "
                "WHERE task_group = ? AND task_number = ? AND outcome != '' AND id < ?",
                changes.task_resets,
            )
            self._upsert_rows(
                "rerun_reasons",
                ("task_group", "task_number", "reason"),
                ((*task_key, render_message(reason)) for task_key, reason in changes.rerun_reasons.items()),
            )
            self._upsert_rows("applied_requests", ("id", "response"), changes.request_responses.items())
            self._upsert_rows("jobs", JOB_COLUMNS, map(encode_job, changes.jobs.values()))
            self._upsert_rows("events", ("at", "kind", "site", "task", "text"), log_rows)
            self._upsert_rows("task_states", ("task_group", "block", "states"), blocks)
            self._upsert_rows(
                "meta", ("key", "value"), [(key, msgspec.json.encode(value)) for key, value in metadata.items()]
            )
            self._upsert_rows("samples", _SAMPLE_COLUMNS, samples)
        for table in dirty_tables:
            table.dirty_blocks.clear()
        dirty_tables.clear()

    def checkpoint_wal(self) -> None:
        """Let the next commits overwrite the write-ahead log, so that they need no more disk space."""
        with suppress(sqlite3.OperationalError):
            self.database.execute("PRAGMA wal_checkpoint")

    def get_request_response(self, request_id: str) -> str | None:
        """Return the response to the action that was committed with `request_id`, if there is one."""
        row = self.database.execute("SELECT response FROM applied_requests WHERE id = ?", (request_id,)).fetchone()
        return row[0] if row else None

    def iter_active_jobs(self) -> Iterator[Job]:
        query = f"SELECT {', '.join(JOB_COLUMNS)} FROM jobs WHERE state != 'finished'"
        return map(decode_job, self.database.execute(query))

    def iter_unresolved_attempts(
        self, groups: Mapping[str, TaskGroup], refundable_tasks: Container[tuple[str, int]]
    ) -> Iterator[Attempt]:
        """Yield the live attempts and the counted failures of unfinished or refundable tasks, oldest first."""
        pinned_specifications = read_pinned_specifications(self.database)
        tasks: dict[tuple[str, int], Task] = {}
        condition = "outcome != 'done' AND (is_counted OR outcome = '')"
        for row in self.database.execute(
            f"{_SELECT_ATTEMPTS} INDEXED BY attempts_not_done WHERE {condition} ORDER BY id"
        ):
            group, index = groups[row[0]], row[1] - 1
            if group.table.states[index] in UNFINISHED or (group.name, index) in refundable_tasks:
                attempt = decode_attempt(row, tasks.setdefault((group.name, index), group.get_task(index)))
                attempt.pinned = pinned_specifications.get(attempt.id)
                yield attempt

    def iter_revocable_successes(self, groups: Mapping[str, TaskGroup]) -> Iterator[Attempt]:
        """Yield the attempts that exited 0 in unfinished jobs, oldest first."""
        condition = "outcome = 'done' AND is_counted AND job_id IN (SELECT id FROM jobs WHERE state != 'finished')"
        for row in self.database.execute(f"{_SELECT_ATTEMPTS} WHERE {condition} ORDER BY id"):
            yield decode_attempt(row, Task(groups[row[0]], row[1] - 1))

    def list_recent_successes(self, groups: Mapping[str, TaskGroup], limit: int = 2000) -> list[Attempt]:
        """Return the latest `limit` successes, oldest first."""
        query = f"{_SELECT_ATTEMPTS} WHERE outcome = 'done' ORDER BY id DESC LIMIT ?"
        rows = self.database.execute(query, (limit,)).fetchall()
        return [decode_attempt(row, Task(groups[row[0]], row[1] - 1)) for row in reversed(rows)]

    def has_task_succeeded(self, group: str, task_number: int) -> bool:
        query = "SELECT 1 FROM attempts WHERE task_group = ? AND task_number = ? AND outcome = 'done' AND is_counted"
        return self.database.execute(query, (group, task_number)).fetchone() is not None

    def iter_succeeded_numbers(self, group: str) -> Iterator[int]:
        query = "SELECT task_number FROM attempts WHERE task_group = ? AND outcome = 'done' AND is_counted"
        return (number for (number,) in self.database.execute(query, (group,)))

    def _upsert_rows(self, table: str, columns: Sequence[str], rows: Iterable[Row]) -> None:
        placeholders = ", ".join("?" * len(columns))
        self.database.executemany(
            f"INSERT OR REPLACE INTO {table} ({', '.join(columns)}) VALUES ({placeholders})", rows
        )
