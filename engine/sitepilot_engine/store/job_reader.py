"""Finds one job in `run.db`, with the location of its files."""

import sqlite3
from typing import NamedTuple

from sitepilot_engine.errors import NotFoundError


class JobRecord(NamedTuple):
    id: int
    site: str
    scheduler_id: str
    first_job_id: int  # of its submission, whose directory has the script, the settings and the scheduler's logs
    element_index: int  # in the scheduler's array, in which one element may have several workers


_JOB_QUERY = """
    SELECT id, site, scheduler_id, id - array_index, (
        SELECT count(DISTINCT scheduler_id) - 1 FROM jobs WHERE id BETWEEN job.id - job.array_index AND job.id
    )
    FROM jobs AS job WHERE {condition} ORDER BY id DESC LIMIT 1
"""


def find_attempt_job(database: sqlite3.Connection, attempt_id: int) -> JobRecord:
    return _find_job(database, "id = (SELECT job_id FROM attempts WHERE id = ?)", attempt_id)


def find_named_job(database: sqlite3.Connection, name: str) -> JobRecord:
    """`name` is SITE/SCHEDULER_ID, or the job's name."""
    return _find_job(database, "? IN (site || '/' || scheduler_id, name)", name)


def _find_job(database: sqlite3.Connection, condition: str, parameter: int | str) -> JobRecord:
    if row := database.execute(_JOB_QUERY.format(condition=condition), (parameter,)).fetchone():
        return JobRecord(*row)
    raise NotFoundError("The run has no record of that job.")
