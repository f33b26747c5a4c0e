"""Upgrades a stored run to the current format. A kill at any point leaves a run that the next call completes.

1. One transaction upgrades `run.db`, sets its `user_version` and inserts the marker `meta.migrating_from`.
   From then on, an earlier sitepilot refuses the run, so it never sees partly upgraded files.
2. Each format's `upgrade_files` upgrades everything else. It is repeated while the marker exists.
3. The marker is deleted.
"""

import sqlite3
from contextlib import closing
from pathlib import Path

from sitepilot_engine.errors import RunStateError
from sitepilot_engine.store.migrations import format_2
from sitepilot_engine.store.migrations.databases import apply_script, connect_durably, get_version
from sitepilot_engine.store.records import FORMAT_VERSION, read_metadata

_MIGRATIONS = {2: format_2}  # by target format
_MARKER_KEY = "migrating_from"


def migrate_run(database_path: Path) -> None:
    """Upgrade the run that contains `database_path`, in place. The caller must hold the run's lock."""
    try:
        with closing(connect_durably(database_path)) as database:
            if (version := get_version(database)) < FORMAT_VERSION:
                marker = f"INSERT OR IGNORE INTO meta VALUES ('{_MARKER_KEY}', '{version}');"
                apply_script(database, _build_run_script(version) + marker, FORMAT_VERSION)
            if source_version := read_metadata(database, _MARKER_KEY, int):
                for target_version in range(source_version + 1, FORMAT_VERSION + 1):
                    _MIGRATIONS[target_version].upgrade_files(database_path.parent)
                with database:
                    database.execute("DELETE FROM meta WHERE key = ?", (_MARKER_KEY,))
    except (OSError, sqlite3.Error) as error:
        raise RunStateError(
            f"The run in {database_path.parent} could not be upgraded to format {FORMAT_VERSION}: {error}. "
            "No data is lost. Check that the directory is writable and has free space, then repeat the command."
        ) from None


def create_migrated_snapshot(source: sqlite3.Connection) -> sqlite3.Connection:
    """Return an in-memory copy of the `run.db` in `source`, in the current format. `source` is only read."""
    snapshot = sqlite3.connect(":memory:", check_same_thread=False)
    source.backup(snapshot)
    apply_script(snapshot, _build_run_script(get_version(snapshot)), FORMAT_VERSION)
    return snapshot


def _build_run_script(source_version: int) -> str:
    return "".join(
        _MIGRATIONS[version].RUN_SCRIPT.read_text() for version in range(source_version + 1, FORMAT_VERSION + 1)
    )
