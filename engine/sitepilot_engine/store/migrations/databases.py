"""Atomic schema changes to a SQLite database whose `user_version` is its format."""

import sqlite3
from pathlib import Path


def connect_durably(database_path: Path) -> sqlite3.Connection:
    """Open `database_path` so that each commit is on the disk before it returns."""
    database = sqlite3.connect(database_path, timeout=30, check_same_thread=False)
    database.execute("PRAGMA synchronous = FULL")
    database.execute("PRAGMA fullfsync = ON")  # macOS's plain fsync stops at the drive's cache
    return database


def get_version(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def apply_script(database: sqlite3.Connection, script: str, target_version: int) -> None:
    """Run `script` and set `target_version` in one transaction, unless `database` already has that version."""
    if get_version(database) < target_version:
        database.executescript(f"BEGIN IMMEDIATE;\n{script}\nPRAGMA user_version = {target_version}; COMMIT;")
