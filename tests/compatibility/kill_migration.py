"""Migrates a run, and kills itself before an SQL statement. Usage: kill_migration.py RUN_DIRECTORY STATEMENT_INDEX"""

import itertools
import os
import signal
import sqlite3
import sys
from pathlib import Path

from sitepilot_engine.store.run_directory import RunDirectory

statement_indexes = itertools.count()


def kill_at_selected_statement(statement):
    if next(statement_indexes) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)


def connect_with_trace(*arguments, connect=sqlite3.connect, **options):
    database = connect(*arguments, **options)
    database.set_trace_callback(kill_at_selected_statement)
    return database


sqlite3.connect = connect_with_trace
with RunDirectory(Path(sys.argv[1])).acquire_lock():
    pass
