"""Writes a run's store directly, for histories that are hard to produce with a real run."""

import os
import sqlite3
from contextlib import closing, contextmanager
from unittest import mock

import msgspec

from sitepilot_engine.api.runs import create_run
from sitepilot_engine.model.reasons import Diagnosis
from sitepilot_engine.model.states import REMOVED, STATE_BLOCK_SIZE, TASK_STATES

_ATTEMPT_DEFAULTS = {
    "site": "east",
    "job_id": 1,
    "generation": 1,
    "node": "n1",
    "exit_code": None,
    "outcome": "",
    "blame": None,
    "reason": "",
    "evidence": "",
    "stderr": "",
    "stop_reason": "",
    "is_counted": 1,
}
_JOB_DEFAULTS = {
    "site": "east",
    "name": "sp-1",
    "array_index": 0,
    "scheduler_id": "101.head",
    "state": "running",
    "reason": "",
    "node": "n1",
    "slot_count": 1,
    "cores": 1,
    "submitted_at": 0,
    "recovery_state": b"{}",
}
_SITES_TOML = """
[sites.east]
scheduler = "local"
slots = 4
[sites.west]
scheduler = "local"
slots = 4
"""


class StoreBuilder:
    def __init__(self, directory, tasks_toml):
        (directory / "run.toml").write_text(_SITES_TOML + tasks_toml)
        with mock.patch.dict(
            os.environ, HOME=str(directory), XDG_STATE_HOME=str(directory)
        ):  # isolates the run registry
            self.run_handle = create_run([directory / "run.toml"], directory / "run", (), None)
        self.started_at = self.run_handle.get_info().started_at

    @contextmanager
    def _open_for_writing(self):
        with closing(sqlite3.connect(self.run_handle.path / "run.db")) as database, database:
            yield database

    def insert_rows(self, table, *rows):
        with self._open_for_writing() as database:
            for row in rows:
                placeholders = ", ".join("?" * len(row))
                database.execute(
                    f"INSERT OR REPLACE INTO {table} ({', '.join(row)}) VALUES ({placeholders})", list(row.values())
                )

    def set_task_states(self, group, states):
        data = bytes(TASK_STATES.index(state) if state else REMOVED for state in states)
        starts = range(0, len(data), STATE_BLOCK_SIZE)
        blocks = (
            {"task_group": group, "block": start // STATE_BLOCK_SIZE, "states": data[start : start + STATE_BLOCK_SIZE]}
            for start in starts
        )
        self.insert_rows("task_states", *blocks)

    def add_attempt(self, group, task_number, assigned_at=0, started_at=1, ended_at=None, **columns):
        """Times are seconds since the start of the run."""
        times = {"assigned_at": assigned_at, "started_at": started_at, "ended_at": ended_at}
        times = {name: None if offset is None else self.started_at + offset for name, offset in times.items()}
        self.insert_rows(
            "attempts", _ATTEMPT_DEFAULTS | {"task_group": group, "task_number": task_number} | times | columns
        )

    def add_success(self, group, task_number, **columns):
        self.add_attempt(group, task_number, **{"ended_at": 2, "outcome": "done", "exit_code": 0} | columns)

    def add_failure(self, group, task_number, **columns):
        failed = {"ended_at": 2, "outcome": "exit", "exit_code": 1, "blame": "task", "reason": "exit 1"}
        self.add_attempt(group, task_number, **failed | columns)

    def add_job(self, job_id, **columns):
        self.insert_rows("jobs", _JOB_DEFAULTS | {"id": job_id} | columns)

    def add_sample(self, site, elapsed_seconds, **columns):
        row = {"state": "candidate", "score": 1, "queued": 0, "running": 0, "done": 0, "failed": 0}
        self.insert_rows("samples", row | {"site": site, "at": self.started_at + elapsed_seconds} | columns)

    @contextmanager
    def edit_status(self, state="finished", elapsed_seconds=10):
        status = self.run_handle.get_status()
        status.state, status.updated, status.reason, status.advice = state, self.started_at + elapsed_seconds, "", ""
        status.diagnosis = Diagnosis("")
        yield status
        self.insert_rows("meta", {"key": "status", "value": msgspec.json.encode(status)})


def make_sweep_group(name, task_count, extra_keys=""):
    sweep = f"{{ n = {{ from = 1, to = {task_count} }} }}"
    return f'[[tasks]]\nname = "{name}"\ncommand = "true"\nsweep = {sweep}\n{extra_keys}\n'
