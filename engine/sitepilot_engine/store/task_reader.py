"""Reads tasks: their states and attempts come from `run.db`, and their ids and parameters from the catalog."""

from collections.abc import Iterable, Iterator
from itertools import batched, groupby
from operator import itemgetter

import msgspec

from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.errors import NotFoundError
from sitepilot_engine.formatting import get_additional_stderr_line
from sitepilot_engine.model.states import REMOVED, TASK_STATES, TaskState
from sitepilot_engine.model.views import AttemptView, TaskView
from sitepilot_engine.store.reader import StoreReader, TaskKey

_TASKS_PER_QUERY = 2000
_ATTEMPTS_QUERY = """
    SELECT task_number, attempts.id, attempts.site, attempts.node, scheduler_id, exit_code, outcome, blame, rule_id,
           attempts.reason, evidence, assigned_at, attempts.started_at, attempts.ended_at,
           cpu_seconds, max_rss_bytes, sampled_at, idle_since, cores, memory_limit, walltime_limit,
           iif(outcome = 'done', '', stderr) AS stderr_tail
    FROM attempts LEFT JOIN jobs ON jobs.id = job_id
    WHERE task_group = ? AND task_number IN (SELECT value FROM json_each(?)) ORDER BY task_number, attempts.id
"""


class TaskReader(StoreReader):
    """Extends `reader`, in the same transaction, with the queries that need `catalog`."""

    def __init__(self, reader: StoreReader, catalog: Catalog) -> None:
        super().__init__(reader.database)
        self.catalog = catalog
        self._states_by_group: dict[str, bytearray] = {}

    def get_task_states(self, group: str) -> bytearray:
        """Return the state byte of each task of `group`. Task N has index N - 1. Later calls share the array."""
        if group not in self._states_by_group:
            states = self.read_task_states(group, self.catalog.count_tasks(group))
            for task_number in self.catalog.get_removed_numbers(group):
                states[task_number - 1] = REMOVED
            self._states_by_group[group] = states
        return self._states_by_group[group]

    def get_task_state(self, group: str, task_number: int) -> TaskState | None:
        """Return None for a task that was removed from the configuration."""
        state_byte = self.get_task_states(group)[task_number - 1]
        return None if state_byte == REMOVED else TASK_STATES[state_byte]

    def find_task_key(self, task_id: str) -> TaskKey:
        key = self.catalog.find_task(task_id)
        if self.get_task_state(*key) is None:
            raise NotFoundError(f'The task "{task_id}" was removed from the run\'s configuration.')
        return key

    def get_task(self, key: TaskKey) -> TaskView:
        return next(self.iter_tasks([key]))

    def iter_tasks(self, keys: Iterable[TaskKey]) -> Iterator[TaskView]:
        for group, group_keys in groupby(keys, itemgetter(0)):
            for task_numbers in batched(map(itemgetter(1), group_keys), _TASKS_PER_QUERY, strict=False):
                yield from self._read_tasks(group, task_numbers)

    def _read_tasks(self, group: str, task_numbers: tuple[int, ...]) -> Iterable[TaskView]:
        states, catalog = self.get_task_states(group), self.catalog
        tasks = {
            task_number: TaskView(
                id=catalog.format_task_id(group, task_number),
                state=TASK_STATES[states[task_number - 1]],
                params=catalog.get_parameters(group, task_number),
                attempts=[],
            )
            for task_number in task_numbers
        }
        for row in self.database.execute(_ATTEMPTS_QUERY, (group, msgspec.json.encode(task_numbers).decode())):
            task_number, attempt_id, site, node, scheduler_id, exit_code, outcome = row[:7]
            blame, rule_id, reason, evidence, assigned_at, started_at, ended_at = row[7:14]
            cpu_seconds, max_rss_bytes, sampled_at, idle_since = row[14:18]
            cores, memory_limit, walltime_limit, stderr_tail = row[18:]
            task = tasks[task_number]
            task.attempts.append(
                AttemptView(
                    id=attempt_id,
                    task_id=task.id,
                    site=site,
                    node=node or None,
                    scheduler_id=scheduler_id or None,
                    exit_code=exit_code,
                    outcome=outcome,
                    blame=blame or None,
                    rule_id=rule_id or None,
                    reason=reason,
                    evidence=evidence,
                    stderr_line=stderr_tail and get_additional_stderr_line(stderr_tail, reason),
                    assigned_at=assigned_at,
                    started_at=started_at,
                    ended_at=ended_at,
                    cpu_seconds=cpu_seconds,
                    max_rss_bytes=max_rss_bytes,
                    sampled_at=sampled_at,
                    idle_since=None if ended_at else idle_since,
                    requested_cores=cores,
                    requested_memory_bytes=memory_limit,
                    requested_walltime_seconds=walltime_limit,
                )
            )
        return tasks.values()
