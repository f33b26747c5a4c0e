"""Keeps the specifications of live attempts when the run's configuration changes.

An attempt's specification normally comes from the catalog, and costs no storage. Before a new catalog replaces it,
the specifications of the live attempts are stored, so that each is collected as it was started.
"""

import json  # unlike msgspec, it can encode a path that is not valid Unicode
import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec

from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.model.plan import PinnedSpecification
from sitepilot_engine.store.migrations.databases import connect_durably

_LIVE_ATTEMPTS = "attempts WHERE outcome != 'done' AND outcome = ''"  # the first condition selects the partial index


def pin_live_attempts(database_path: Path, catalog: Catalog) -> None:
    """Store the specification that `catalog` gives each live attempt without one. Call before replacing `catalog`."""
    with closing(connect_durably(database_path)) as database, database:
        database.execute(f"DELETE FROM pinned_specifications WHERE attempt_id NOT IN (SELECT id FROM {_LIVE_ATTEMPTS})")
        rows = database.execute(
            f"SELECT id, task_group, task_number, site FROM {_LIVE_ATTEMPTS} "
            "AND id NOT IN (SELECT attempt_id FROM pinned_specifications)"
        )
        for attempt_id, group, task_number, site in rows.fetchall():
            spec = catalog.build_task_spec(group, task_number, site)
            encoded = json.dumps(
                msgspec.to_builtins(PinnedSpecification(spec, catalog.plan.groups[group].base_directory))
            )
            database.execute("INSERT INTO pinned_specifications VALUES (?, ?)", (attempt_id, encoded))


def read_pinned_specifications(database: sqlite3.Connection) -> dict[int, PinnedSpecification]:
    """Return the stored specifications by attempt id."""
    rows = database.execute("SELECT attempt_id, specification FROM pinned_specifications")
    return {attempt_id: msgspec.convert(json.loads(encoded), PinnedSpecification) for attempt_id, encoded in rows}
