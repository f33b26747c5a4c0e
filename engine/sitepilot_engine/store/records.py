"""The stored values that both the engine and its readers decode."""

import sqlite3

from msgspec import Struct, field, json

from sitepilot_engine.model.states import STATE_BLOCK_SIZE

FORMAT_VERSION = 2


class RunInfo(Struct, frozen=True):
    id: str
    start_directory: str = field(name="directory")  # the working directory of `sitepilot run`
    started_at: float = field(name="started")


def read_metadata[Value](database: sqlite3.Connection, key: str, value_type: type[Value]) -> Value | None:
    """Decode the JSON that the `meta` table has under `key`. Return None if it has no such row."""
    row = database.execute("SELECT value FROM meta WHERE key = ?", (key,)).fetchone()
    return json.decode(row[0], type=value_type) if row else None


def read_task_states(database: sqlite3.Connection, group: str, task_count: int) -> bytearray:
    """Return the state byte of each task of `group`. Task N has index N - 1."""
    states = bytearray(task_count)
    for block_index, block in database.execute("SELECT block, states FROM task_states WHERE task_group = ?", (group,)):
        start = block_index * STATE_BLOCK_SIZE
        states[start : start + len(block)] = block
    del states[task_count:]
    return states
