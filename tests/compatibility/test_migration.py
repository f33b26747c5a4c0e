"""The migration of a stored run to the current format."""

import fcntl
import json
import sqlite3
from contextlib import closing

import pytest

from sitepilot_engine.errors import UsageError
from sitepilot_engine.staging.transfer_index import TransferIndex
from sitepilot_engine.store import writer
from sitepilot_engine.store.records import FORMAT_VERSION, RunInfo
from sitepilot_engine.store.run_directory import RunDirectory
from tests.compatibility.samples import SAMPLES_DIRECTORY, unpack_sample


@pytest.fixture
def run(tmp_path):
    unpack_sample(SAMPLES_DIRECTORY / "format-1", tmp_path / "sample")
    return RunDirectory(tmp_path / "sample/run")


def describe_schema(database):
    """Return the columns of each table and the definition of each other object, ignoring column order."""
    schema = {}
    for kind, name, sql in database.execute("SELECT type, name, sql FROM sqlite_schema").fetchall():
        if kind == "table":
            columns = {column[1:] for column in database.execute(f"PRAGMA table_xinfo({name})")}
            schema[name] = (columns, database.execute(f"PRAGMA table_list({name})").fetchone()[2:])
        else:
            schema[name] = (sql or "").split()
    return schema


def read_schema(database_path):
    with closing(sqlite3.connect(database_path)) as database:
        return describe_schema(database)


def test_migrated_schemas_equal_fresh_schemas(run, tmp_path):
    writer.create_database(tmp_path / "run.db", RunInfo("id", "/", 0))
    with run.acquire_lock():
        for path in (tmp_path, run.path):
            with closing(TransferIndex(path)) as index:
                assert index.get_listing("") is None
    assert run.get_format_version() == FORMAT_VERSION
    assert read_schema(run.database_path) == read_schema(tmp_path / "run.db")
    assert read_schema(run.path / "staging.db") == read_schema(tmp_path / "staging.db")


def test_reading_gives_current_schema_without_migrating(run, tmp_path):
    writer.create_database(tmp_path / "run.db", RunInfo("id", "/", 0))
    with closing(run.open_database()) as database:
        assert describe_schema(database) == read_schema(tmp_path / "run.db")
        assert database.execute("SELECT protocol FROM jobs").fetchall() == [(1,)]
    assert run.get_format_version() == 1


def test_run_locked_by_older_engine_is_not_migrated(run):
    with open(run.path / "lock", "wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(UsageError, match="is held by"), run.acquire_lock():
            pass
    assert run.get_format_version() == 1


@pytest.mark.parametrize(("old_state", "expected_state"), [("leaving", "terminating"), ("gone", "finished")])
def test_migration_renames_stored_values(run, old_state, expected_state):
    with closing(sqlite3.connect(run.database_path)) as database, database:
        recovery_state = json.loads(database.execute("SELECT detail FROM jobs").fetchone()[0])
        encoded = json.dumps(recovery_state | {"rung": "told", "worker": "left"}).encode()
        database.execute("UPDATE jobs SET state = ?, detail = ?", (old_state, encoded))
        database.execute("UPDATE attempts SET outcome = 'crowded', pending = 'crowded' WHERE outcome = 'exit'")
    with run.acquire_lock(), closing(run.open_database()) as database:
        [(state, encoded)] = database.execute("SELECT state, recovery_state FROM jobs")
        outcomes = database.execute("SELECT outcome, pending_outcome FROM attempts WHERE exit_code = 3").fetchall()
    assert state == expected_state
    assert json.loads(encoded) == recovery_state | {"rung": "notified", "worker": "exited"}
    assert outcomes == [("shared_limit_exceeded", "shared_limit_exceeded")]
