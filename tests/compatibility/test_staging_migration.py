"""The rows of a format-1 staging.db remain usable, both after its migration and by other runs before it."""

import os
import sqlite3
from contextlib import closing

import pytest

from sitepilot_engine.staging.overwrite_policy import OverwritePolicy
from sitepilot_engine.staging.transfer_index import TransferIndex
from sitepilot_engine.store.migrations import format_2
from tests.compatibility.samples import SAMPLES_DIRECTORY, unpack_sample


@pytest.fixture
def run_path(tmp_path):
    unpack_sample(SAMPLES_DIRECTORY / "format-1", tmp_path / "sample")
    return tmp_path / "sample/run"


def read_tables(run_path, *table_names):
    with closing(sqlite3.connect(run_path / "staging.db")) as database:
        return [database.execute(f"SELECT * FROM {name}").fetchall() for name in table_names]


def test_migration_keeps_rows_of_renamed_tables(run_path):
    expected_rows = read_tables(run_path, "landed")
    assert all(expected_rows)
    for _ in range(2):
        format_2.upgrade_files(run_path)
        assert read_tables(run_path, "output_owners") == expected_rows


@pytest.mark.parametrize("is_migrated", [False, True])
def test_overwrite_policy_recognizes_output_of_format_1_run(run_path, tmp_path, is_migrated):
    (output_path := tmp_path / "output").write_text("text")
    with closing(sqlite3.connect(run_path / "staging.db")) as database, database:
        row = os.fsencode(output_path), output_path.stat().st_mtime_ns
        database.execute("INSERT INTO landed VALUES ('task', ?, 4, ?)", row)
    if is_migrated:
        format_2.upgrade_files(run_path)
    policy = OverwritePolicy("new-run", None, lambda: [run_path])
    with closing(TransferIndex(tmp_path / "new-run")) as index, index.open_transaction() as database:
        assert policy.is_recorded_output(str(output_path), database)
        output_path.write_text("edited")
        assert not policy.is_recorded_output(str(output_path), database)
