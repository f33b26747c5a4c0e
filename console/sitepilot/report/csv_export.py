"""Exports a run as CSV, with one row per attempt."""

import csv
import re
from functools import lru_cache
from typing import TextIO

from sitepilot_engine.api.run_handle import RunHandle
from sitepilot_engine.model.views import AttemptView, TaskQuery

_COLUMNS = (
    *("task", "attempt", "site", "node", "job", "outcome", "exit_code", "blame"),
    *("started", "ended", "waited", "ran", "reason", "evidence"),
    *("cpu_seconds", "max_rss_bytes"),
)
# Matches text that a spreadsheet would evaluate as a formula, except for a signed number.
_FORMULA_PATTERN = re.compile(r"(?![-+][0-9.]+(?:[eE][-+]?[0-9]+)?\Z)(?:[\t\r]|\s*[-+=@\uff0b\uff0d\uff1d\uff20])")


def write_attempts_csv(run: RunHandle, file: TextIO) -> None:
    """Write `_COLUMNS` and the task's parameters for each attempt. `file` must be opened with newline=""."""
    parameter_names = run.list_parameter_names()
    parameter_headers = (_escape_formula(f"param.{name}" if name in _COLUMNS else name) for name in parameter_names)
    writer = csv.writer(file, quoting=csv.QUOTE_STRINGS)
    writer.writerow([*_COLUMNS, *parameter_headers])
    for task in run.iter_tasks(TaskQuery()):
        parameter_values = [_escape_formula(task.params.get(name)) for name in parameter_names]
        for attempt_number, attempt in enumerate(task.attempts, 1):
            writer.writerow([_escape_formula(task.id), attempt_number, *_get_cells(attempt), *parameter_values])


def _get_cells(attempt: AttemptView) -> list[object]:
    """Return the values of the columns from "site" to "max_rss_bytes"."""
    started_at, ended_at = attempt.started_at, attempt.ended_at
    return [
        *map(_escape_repeated_text, (attempt.site, attempt.node, attempt.scheduler_id)),
        attempt.outcome or ("running" if started_at else "queued"),
        attempt.exit_code,
        attempt.blame,
        started_at and round(started_at, 3),
        ended_at and round(ended_at, 3),
        started_at and round(max(started_at - attempt.assigned_at, 0), 3),
        started_at and ended_at and round(ended_at - started_at, 3),
        _escape_repeated_text(attempt.reason or None),
        _escape_repeated_text(attempt.evidence or None),
        attempt.cpu_seconds,
        attempt.max_rss_bytes,
    ]


def _escape_formula(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and _FORMULA_PATTERN.match(value) else value


_escape_repeated_text = lru_cache(4096)(_escape_formula)
