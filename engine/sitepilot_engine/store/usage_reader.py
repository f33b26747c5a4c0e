"""Reads the usage of a group's attempts, in a time that does not grow with the size of the group."""

import sqlite3
from random import Random

import msgspec

from sitepilot_engine.model.usage import AttemptUsage

SAMPLE_TASK_COUNT = 2000

_USAGE_QUERY = """
    SELECT task_number, outcome, attempts.ended_at - attempts.started_at AS duration, cpu_seconds, max_rss_bytes,
           cores AS requested_cores, memory_limit AS requested_memory_bytes,
           walltime_limit AS requested_walltime_seconds
    FROM attempts INDEXED BY attempts_of_task LEFT JOIN jobs ON jobs.id = job_id
    WHERE task_group = ? AND task_number IN (SELECT value FROM json_each(?)) AND attempts.started_at IS NOT NULL
    ORDER BY task_number, attempts.id
"""
# An attempt without `max_rss_bytes` was too short to be sampled, so the partial indexes have the extremes.
_TASK_NUMBERS_QUERY = """
    SELECT (SELECT min(task_number) FROM attempts WHERE task_group = ?1),
           (SELECT max(task_number) FROM attempts WHERE task_group = ?1),
           (SELECT task_number FROM attempts INDEXED BY attempts_by_memory
            WHERE task_group = ?1 AND max_rss_bytes IS NOT NULL ORDER BY max_rss_bytes DESC LIMIT 1),
           (SELECT task_number FROM attempts INDEXED BY attempts_by_duration
            WHERE task_group = ?1 AND max_rss_bytes IS NOT NULL AND outcome = 'done'
            ORDER BY ended_at - started_at DESC LIMIT 1)
"""


def sample_attempt_usage(database: sqlite3.Connection, group: str) -> list[AttemptUsage]:
    """Return the started attempts of about SAMPLE_TASK_COUNT tasks of `group`, or of all if it has no more.

    The sample is random but repeatable, and includes the tasks with the highest peak and the longest success.
    """
    first_number, last_number, *extreme_numbers = database.execute(_TASK_NUMBERS_QUERY, (group,)).fetchone()
    if first_number is None:
        return []
    all_numbers = range(first_number, last_number + 1)
    numbers = Random(0).sample(all_numbers, min(len(all_numbers), SAMPLE_TASK_COUNT))
    cursor = database.execute(_USAGE_QUERY, (group, msgspec.json.encode(numbers + extreme_numbers).decode()))
    names = [column[0] for column in cursor.description]
    return [AttemptUsage(**dict(zip(names, row, strict=True))) for row in cursor]
