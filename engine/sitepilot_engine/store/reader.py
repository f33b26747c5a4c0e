"""Queries on `run.db` that need no catalog."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager

from sitepilot_engine.model.status import Status
from sitepilot_engine.store.records import read_metadata, read_task_states
from sitepilot_engine.store.run_directory import RunDirectory
lazy from sitepilot_engine.model.actions import OperatorSettings
lazy from sitepilot_engine.model.history import GroupHistory
lazy from sitepilot_engine.model.selection import TaskSelection
lazy from sitepilot_engine.model.states import Blame
lazy from sitepilot_engine.model.views import EventView, JobView, SiteSample

type TaskKey = tuple[str, int]  # group, task number
# Plain tuples, because a query may return a million of them.
type FailureRow = tuple[str, int, str, Blame | None, str, str, float | None]
type TimingRow = tuple[str, str, str, float, float | None, float | None, int]

FAILED_OUTCOMES = (
    "exit",
    "output",
    "idle",
    "input",
    "walltime",
    "memory",
    "shared_limit_exceeded",
    "evicted",
    "lost",
    "refused",
    "setup",
)

# SQLite uses the partial index `attempts_not_done` only if a query repeats the index's condition verbatim.
NOT_DONE_CONDITION = "outcome != 'done'"
LIVE_CONDITION = f"{NOT_DONE_CONDITION} AND outcome = ''"
_FAILED_CONDITION = f"{NOT_DONE_CONDITION} AND outcome IN {FAILED_OUTCOMES}"
_FAILURE_COLUMNS = "task_group, task_number, site, blame, reason, stderr"


@contextmanager
def open_reader(run_directory: RunDirectory) -> Iterator[StoreReader]:
    """Open one read transaction, so that every query in the block sees the same commit."""
    with closing(run_directory.open_database()) as database:
        database.execute("BEGIN")
        yield StoreReader(database)


class StoreReader:
    def __init__(self, database: sqlite3.Connection) -> None:
        self.database = database

    def read_status(self) -> Status | None:
        """Return the latest stored status, or None if no engine has stored one."""
        return read_metadata(self.database, "status", Status)

    def read_settings(self) -> OperatorSettings:
        return read_metadata(self.database, "settings", OperatorSettings) or OperatorSettings()

    def read_selection(self) -> TaskSelection:
        return read_metadata(self.database, "selection", TaskSelection) or TaskSelection()

    def read_task_states(self, group: str, task_count: int) -> bytearray:
        return read_task_states(self.database, group, task_count)

    def list_active_jobs(self) -> list[JobView]:
        query = f"""
            SELECT site, scheduler_id, name, state, reason, node, coalesce(live_count, 0) AS attempt_count,
                   submitted_at, started_at,
                   coalesce(CAST(recovery_state AS TEXT) ->> 'rung', '') AS termination_step,
                   CAST(recovery_state AS TEXT) ->> 'step_started_at' AS step_started_at,
                   coalesce(CAST(recovery_state AS TEXT) ->> 'force', 0) AS is_forced
            FROM jobs INDEXED BY jobs_active
            LEFT JOIN (SELECT job_id, count(*) AS live_count FROM attempts WHERE {LIVE_CONDITION} GROUP BY job_id)
            ON job_id = jobs.id
            WHERE state != 'finished' ORDER BY site, jobs.id
        """
        return self._fetch_views(JobView, query)

    def list_events(self, *, site: str = "", task_id: str = "", after_id: int = 0, limit: int) -> list[EventView]:
        """Return the newest events first. An empty `site` or `task_id` matches every event."""
        query = """
            SELECT id, at AS timestamp, kind, site, task AS task_id, text FROM events
            WHERE id > ? AND ? IN ('', site) AND ? IN ('', task) ORDER BY id DESC LIMIT ?
        """
        return self._fetch_views(EventView, query, after_id, site, task_id, limit)

    def list_samples(self, site: str) -> list[SiteSample]:
        query = """
            SELECT at AS timestamp, state, score, queued, running, done, failed FROM samples WHERE site = ? ORDER BY at
        """
        return self._fetch_views(SiteSample, query, site)

    def find_sites_with_jobs(self) -> set[str]:
        """Return the sites that have any job, including finished jobs."""
        return self._fetch_names("SELECT DISTINCT site FROM jobs")

    def find_sites_with_started_attempts(self) -> set[str]:
        return self._fetch_names("SELECT DISTINCT site FROM attempts WHERE started_at IS NOT NULL")

    def find_active_sites(self) -> set[str]:
        """Return the sites that have an active job or a live attempt."""
        return self._fetch_names(
            f"SELECT site FROM jobs WHERE state != 'finished' UNION SELECT site FROM attempts WHERE {LIVE_CONDITION}"
        )

    def count_live_attempts(self) -> int:
        return int(self.database.execute(f"SELECT count(*) FROM attempts WHERE {LIVE_CONDITION}").fetchone()[0])

    def get_last_attempt_id(self) -> int:
        """Return the highest attempt id, or 0 if there is no attempt."""
        return int(self.database.execute("SELECT coalesce(max(id), 0) FROM attempts").fetchone()[0])

    def read_stderr_tail(self, attempt_id: int) -> str:
        return str(self.database.execute("SELECT stderr FROM attempts WHERE id = ?", (attempt_id,)).fetchone()[0])

    def find_job_state(self, attempt_id: int) -> tuple[str, str] | None:
        """Return the state and the reason of the attempt's job, or None if that job is not stored."""
        query = "SELECT state, jobs.reason FROM attempts JOIN jobs ON jobs.id = job_id WHERE attempts.id = ?"
        row: tuple[str, str] | None = self.database.execute(query, (attempt_id,)).fetchone()
        return row

    def iter_failures(self) -> Iterator[FailureRow]:
        """Yield (group, task number, site, blame, reason, stderr tail, end time) of each failure, newest first."""
        return self.database.execute(f"""
            SELECT {_FAILURE_COLUMNS}, ended_at FROM attempts
            WHERE id IN (SELECT id FROM attempts INDEXED BY attempts_not_done WHERE {_FAILED_CONDITION})
            ORDER BY id DESC
        """)

    def list_last_failures(self, keys: Iterable[TaskKey]) -> list[FailureRow]:
        """Return the last failure of each task in `keys` that has one, as rows of `iter_failures`."""
        query = f"""
            SELECT {_FAILURE_COLUMNS}, ended_at FROM attempts INDEXED BY attempts_of_task
            WHERE task_group = ? AND task_number = ? AND {_FAILED_CONDITION} ORDER BY id DESC LIMIT 1
        """
        return [row for key in keys for row in self.database.execute(query, key)]

    def find_latest_failure(self, site: str, node: str = "") -> FailureRow | None:
        """Return the failure that ended last on `site`, or on its `node`, as a row of `iter_failures`."""
        query = f"""
            SELECT {_FAILURE_COLUMNS}, max(ended_at) FROM attempts
            WHERE {_FAILED_CONDITION} AND site = ? AND ? IN ('', node)
        """
        row: FailureRow = self.database.execute(query, (site, node)).fetchone()
        return None if row[-1] is None else row

    def list_recently_failed_tasks(self) -> list[TaskKey]:
        """Return the task of the latest attempt with each of `FAILED_OUTCOMES`, newest first."""
        query = f"""
            SELECT ended_at, task_group, task_number FROM attempts
            WHERE {NOT_DONE_CONDITION} AND outcome = ? ORDER BY ended_at DESC LIMIT 1
        """
        rows = [row for outcome in FAILED_OUTCOMES for row in self.database.execute(query, (outcome,))]
        return [(group, task_number) for _, group, task_number in sorted(rows, reverse=True)]

    def iter_attempt_timings(self) -> Iterator[TimingRow]:
        """Yield (site, node, outcome, assigned_at, started_at, ended_at, cores) of each started or ended attempt."""
        return self.database.execute("""
            SELECT attempts.site, attempts.node, outcome, assigned_at, attempts.started_at, attempts.ended_at,
                   coalesce(cores, 1)
            FROM attempts LEFT JOIN jobs ON jobs.id = job_id WHERE attempts.started_at IS NOT NULL OR outcome != ''
        """)

    def summarize_group_times(self, now: float) -> dict[str, GroupHistory]:
        """Return the times of each group that has a started attempt. A running attempt counts until `now`."""
        query = """
            SELECT task_group, min(started_at), max(coalesce(ended_at, ?1)),
                   total(max(0, coalesce(ended_at, ?1) - started_at))
            FROM attempts WHERE started_at IS NOT NULL GROUP BY task_group
        """
        return {group: GroupHistory(*times) for group, *times in self.database.execute(query, (now,))}

    def sum_allocated_core_seconds(self, now: float) -> dict[str, float]:
        """Return, by site, the core-seconds that the run's batch jobs have held until `now`."""
        query = """
            SELECT site, total(allocated_cores * max(0, coalesce(ended_at, ?) - started_at)) FROM jobs
            WHERE started_at IS NOT NULL GROUP BY site
        """
        return dict(self.database.execute(query, (now,)))

    def _fetch_names(self, query: str) -> set[str]:
        return {name for (name,) in self.database.execute(query)}

    def _fetch_views[View](self, view_type: type[View], query: str, *parameters: object) -> list[View]:
        """Build a `view_type` from each row of `query`, whose column names must be the attribute names."""
        cursor = self.database.execute(query, parameters)
        names = [column[0] for column in cursor.description]
        return [view_type(**dict(zip(names, row, strict=True))) for row in cursor]
