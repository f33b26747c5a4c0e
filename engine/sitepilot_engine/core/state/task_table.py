"""The states of one group's tasks, one byte each, and the dependencies between groups."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, compress, repeat
from typing import Literal, NamedTuple

from sitepilot_engine.model.reasons import Message
from sitepilot_engine.model.states import REMOVED, STATE_BLOCK_SIZE, TASK_STATES, TaskState

READY, QUEUED, RUNNING, DONE, FAILED, SKIPPED, CANCELLED = range(7)
# A task waits for a predecessor, in a retry queue, for a check of its earlier result, or for a wider selection.
WAITING_STATES = BLOCKED, RETRY_PENDING, VERIFYING, UNSELECTED = range(8, 12)  # all are stored as READY
UNFINISHED = frozenset({READY, QUEUED, RUNNING, *WAITING_STATES})
UNSUCCESSFUL = frozenset({FAILED, SKIPPED, CANCELLED})
_STORED_STATES = bytes.maketrans(bytes(WAITING_STATES), bytes([READY] * len(WAITING_STATES)))

# Whether a group's tasks match the outputs that it sweeps over. It is not stored: each engine starts at "pending".
type Expansion = Literal["pending", "current", "failed"]


class VerificationRequest(NamedTuple):
    """Asks whether a task's earlier result is still current. The reply is TasksVerified."""

    id: int
    group: str
    task_index: int


class TaskTable:
    """Tasks are addressed by index, which is the task number minus 1."""

    table_index: TableIndex  # both are set by TableIndex, before any state changes
    position: int

    def __init__(self, name: str, states: bytearray) -> None:
        self.name = name
        self.states = states
        self.counts = [states.count(task_state) for task_state in range(WAITING_STATES.stop)]
        self.retry_queues: dict[frozenset[str], dict[int, None]] = {}  # indexes, by the sites that they avoid
        self.excluded_sites: dict[int, frozenset[str]] = {}  # by index: the sites that lack the task's site inputs
        self.site_input_checks: dict[str, Literal["pending", "complete"]] = {}  # by site
        self.site_cursors: dict[str, int] = {}  # by site: READY tasks with a lower index have their inputs elsewhere
        self.dependencies: list[Dependency] = []
        self.dependents: list[Dependency] = []
        self.sweep_dependents: list[TaskTable] = []  # the groups whose `from_group` is this one
        self.expansion: Expansion | None = None  # None if the group has no `from_group`
        self.expansion_error: Message = ""
        self.stale_indexes: list[int] = []  # tasks that started before a predecessor was reset
        self.dirty_blocks: set[int] = set()
        self.unverified_indexes: set[int] = set()  # waiting tasks whose earlier result may still be current
        self.verification_ids: dict[int, int] = {}  # by index: the latest request of each VERIFYING task
        self._selection_mask: bytearray | None = None
        self._allow_failed = False
        self._retry_queue_keys: dict[int, frozenset[str]] = {}
        self._ready_cursor = 0  # no READY task has a lower index

    @property
    def ready_count(self) -> int:
        return self.counts[READY] + self.counts[RETRY_PENDING]

    @property
    def unfinished_count(self) -> int:
        """The number of tasks that this engine has yet to finish."""
        counts = self.counts
        return self.ready_count + counts[BLOCKED] + counts[VERIFYING] + counts[QUEUED] + counts[RUNNING]

    @cached_property
    def stage(self) -> int:
        """The depth in the dependency graph, from 1. It is cached, so all dependencies must exist already."""
        return 1 + max((dependency.predecessor.stage for dependency in self.dependencies), default=0)

    def reconfigure(self, task_count: int, selection_mask: bytearray | None, *, allow_failed: bool) -> None:
        """Grow to `task_count` tasks and remove all dependencies. The caller then rebuilds those and the TableIndex."""
        self.counts[READY] += task_count - len(self.states)
        self.states.extend(bytes(task_count - len(self.states)))
        if selection_mask is not None or self.counts[UNSELECTED]:
            self.states[:] = [
                (READY if is_selected else UNSELECTED) if task_state in (READY, UNSELECTED) else task_state
                for task_state, is_selected in zip(self.states, selection_mask or repeat(1), strict=False)
            ]
            self.counts[READY], self.counts[UNSELECTED] = self.states.count(READY), self.states.count(UNSELECTED)
        self._selection_mask, self._allow_failed, self._ready_cursor = selection_mask, allow_failed, 0
        self.dependencies, self.dependents, self.sweep_dependents = [], [], []
        self.__dict__.pop("stage", None)

    def are_selected_tasks_done(self) -> bool:
        return {DONE, REMOVED}.issuperset(compress(self.states, self._selection_mask or repeat(1)))

    def count_by_state(self) -> dict[TaskState, int]:
        waiting_count = self.counts[READY] + sum(self.counts[WAITING_STATES.start :])
        return dict(zip(TASK_STATES, self.counts, strict=False)) | {"waiting": waiting_count}

    def encode_block(self, block: int) -> bytes:
        return bytes(self.states[block * STATE_BLOCK_SIZE : (block + 1) * STATE_BLOCK_SIZE].translate(_STORED_STATES))

    def find_ready_index(self, *, from_end: bool = False) -> int | None:
        if not self.counts[READY]:
            return None
        if from_end:
            return self.states.rindex(READY)
        self._ready_cursor = self.states.index(READY, self._ready_cursor)
        return self._ready_cursor

    def find_later_ready_index(self, min_index: int) -> int:
        """Return the first ready index from `min_index` or, if there is none, the last. One must exist."""
        index = self.states.find(READY, min_index)
        return index if index >= 0 else self.states.rindex(READY, 0, min_index)

    def find_indexes(self, task_state: int) -> list[int]:
        indexes, index = [], -1
        while (index := self.states.find(task_state, index + 1)) >= 0:
            indexes.append(index)
        return indexes

    def set_state(self, index: int, task_state: int) -> None:
        """Set one task's state, and update the counts, the retry queues and the dependent tasks."""
        previous_state = self.states[index]
        if previous_state == task_state:
            return
        if previous_state == RETRY_PENDING:
            self._remove_from_retry_queue(index)
        elif previous_state == VERIFYING:
            del self.verification_ids[index]
        self.states[index] = task_state
        self.counts[previous_state] -= 1
        self.counts[task_state] += 1
        self.dirty_blocks.add(index // STATE_BLOCK_SIZE)
        self.table_index.dirty_tables[self] = None
        if not self.counts[previous_state] or self.counts[task_state] == 1:
            self.table_index.update_flags(self)
        if task_state == READY:
            self._ready_cursor = min(self._ready_cursor, index)
            for site_name, cursor in self.site_cursors.items():
                self.site_cursors[site_name] = min(cursor, index)
        for dependency in self.dependents:
            dependency.handle_predecessor_change(index, previous_state, task_state)
        for table in self.sweep_dependents:
            table.invalidate_expansion()
        if previous_state == CANCELLED and self.expansion == "failed":
            self.invalidate_expansion()

    def invalidate_expansion(self) -> None:
        """Block the waiting tasks until the next expansion, also in the dependents, which may have the same sweep."""
        if self.expansion in ("current", "failed"):
            self.set_expansion("pending")
            for dependency in self.dependents:
                dependency.table.invalidate_expansion()

    def set_expansion(self, expansion: Expansion, error: Message = "") -> None:
        self.expansion, self.expansion_error = expansion, error
        for index, task_state in enumerate(self.states):
            if task_state in (READY, SKIPPED) or task_state in WAITING_STATES:
                self.enqueue_task(index)

    def enqueue_task(self, index: int, avoided_sites: frozenset[str] = frozenset()) -> None:
        """Make a task READY, BLOCKED or SKIPPED, by its predecessors. With `avoided_sites`, READY is RETRY_PENDING."""
        task_state = self._get_dependency_state(index)
        if self._selection_mask and not self._selection_mask[index] and task_state != SKIPPED:
            task_state = UNSELECTED
        elif task_state == READY and index in self.unverified_indexes:
            task_state, self.verification_ids[index] = VERIFYING, self.table_index.request_verification(self, index)
        if index in self.excluded_sites:
            avoided_sites |= self.excluded_sites[index]
        if task_state == READY and avoided_sites:
            if self.states[index] == RETRY_PENDING:
                self._remove_from_retry_queue(index)
            self.retry_queues.setdefault(avoided_sites, {})[index] = None
            self._retry_queue_keys[index] = avoided_sites
            task_state = RETRY_PENDING
        self.set_state(index, task_state)

    def get_excluded_sites(self, index: int) -> frozenset[str]:
        return self.excluded_sites.get(index, frozenset())

    def set_excluded_sites(self, index: int, sites: frozenset[str]) -> None:
        """A ready task with excluded sites waits in a retry queue, so that no site scans tasks that it cannot run."""
        if sites:
            self.excluded_sites[index] = sites
        else:
            self.excluded_sites.pop(index, None)
        if self.states[index] in (READY, RETRY_PENDING):
            self.enqueue_task(index, self._retry_queue_keys.get(index, frozenset()))

    def has_ready_task_for(self, site_name: str) -> bool:
        """Return whether a ready task, or the head of a retry queue, does not exclude the site."""
        heads = (next(iter(indexes)) for indexes in self.retry_queues.values())
        return self.counts[READY] > 0 or any(site_name not in self.get_excluded_sites(index) for index in heads)

    def check_predecessors(self, index: int) -> None:
        """Update a waiting task from its predecessors' states, or mark a started task stale if one is unfinished."""
        task_state = self.states[index]
        if task_state in (READY, SKIPPED) or task_state in WAITING_STATES:
            self.enqueue_task(index)
        elif task_state in (QUEUED, RUNNING, DONE, FAILED) and any(
            dependency.unfinished_counts[dependency.keys[index]] for dependency in self.dependencies
        ):
            self.mark_stale(index)

    def is_blocked_by_predecessor(self, index: int) -> bool:
        """Later groups usually finish later, so a search from the end is short even among thousands of them."""
        return self.states[index] == BLOCKED and any(
            dependency.unfinished_counts[dependency.keys[index]] for dependency in reversed(self.dependencies)
        )

    def mark_stale(self, index: int) -> None:
        self.stale_indexes.append(index)
        self.table_index.stale[self.position] = True

    def take_stale_indexes(self) -> list[int]:
        indexes, self.stale_indexes = self.stale_indexes, []
        self.table_index.stale[self.position] = False
        return indexes

    def _get_dependency_state(self, index: int) -> int:
        if self.expansion == "failed":
            return SKIPPED
        task_state = BLOCKED if self.expansion == "pending" else READY
        for dependency in self.dependencies:
            key = dependency.keys[index]
            has_usable_predecessor = dependency.unfinished_counts[key] or dependency.done_counts[key]
            if dependency.unsuccessful_counts[key] and not (self._allow_failed and has_usable_predecessor):
                return SKIPPED
            if dependency.unfinished_counts[key]:
                task_state = BLOCKED
        return task_state

    def _remove_from_retry_queue(self, index: int) -> None:
        avoided_sites = self._retry_queue_keys.pop(index)
        del self.retry_queues[avoided_sites][index]
        if not self.retry_queues[avoided_sites]:
            del self.retry_queues[avoided_sites]


class TableIndex:
    """Which tables have tasks in each state, as one flag byte for each table, so that no event visits every table."""

    def __init__(self) -> None:
        self.dirty_tables: dict[TaskTable, None] = {}  # those with `dirty_blocks`
        self.verification_requests: list[VerificationRequest] = []  # the engine takes them after each commit
        self._last_request_id = 0
        self.set_tables(())

    def set_tables(self, tables: Iterable[TaskTable]) -> None:
        self.tables = list(tables)  # in scheduling order
        self.expandable_tables = [table for table in reversed(self.tables) if table.expansion]  # earlier stages first
        self.ready, self.queued, self.unfinished, self.stale = (bytearray(len(self.tables)) for _ in range(4))
        for position, table in enumerate(self.tables):
            table.table_index, table.position = self, position
            self.stale[position] = bool(table.stale_indexes)
            self.update_flags(table)

    def request_verification(self, table: TaskTable, index: int) -> int:
        self._last_request_id += 1
        self.verification_requests.append(VerificationRequest(self._last_request_id, table.name, index))
        return self._last_request_id

    def update_flags(self, table: TaskTable) -> None:
        self.ready[table.position] = table.ready_count > 0
        self.queued[table.position] = table.counts[QUEUED] > 0
        self.unfinished[table.position] = table.unfinished_count > 0

    def iter_tables(self, flags: bytearray) -> Iterator[TaskTable]:
        """Yield, in order, each table whose byte in `flags` is set when the iteration reaches it."""
        position = -1
        while (position := flags.find(True, position + 1)) >= 0:
            yield self.tables[position]


class Dependency:
    """One entry of `after`: each task of `table` waits for the tasks of `predecessor` that have the same key."""

    def __init__(
        self, table: TaskTable, keys: Sequence[int], predecessor: TaskTable, predecessor_keys: Sequence[int]
    ) -> None:
        self.table, self.keys = table, keys
        self.predecessor, self.predecessor_keys = predecessor, predecessor_keys
        self.key_count = max(max(keys, default=0), max(predecessor_keys, default=0)) + 1
        self.unfinished_counts = _create_zero_array(self.key_count)
        self.done_counts = _create_zero_array(self.key_count)
        self.unsuccessful_counts = _create_zero_array(self.key_count)
        self._counts_by_state = (
            dict.fromkeys(UNFINISHED, self.unfinished_counts)
            | dict.fromkeys(UNSUCCESSFUL, self.unsuccessful_counts)
            | {DONE: self.done_counts, REMOVED: _create_zero_array(self.key_count)}
        )
        for key, task_state in zip(predecessor_keys, predecessor.states, strict=True):
            self._counts_by_state[task_state][key] += 1
        table.dependencies.append(self)
        predecessor.dependents.append(self)

    def get_dependent_indexes(self, key: int) -> Sequence[int]:
        indexes, offsets = self._indexes_by_key
        return indexes[offsets[key] : offsets[key + 1]]

    def handle_predecessor_change(self, index: int, previous_state: int, task_state: int) -> None:
        source, target = self._counts_by_state[previous_state], self._counts_by_state[task_state]
        if source is target:
            return
        key = self.predecessor_keys[index]
        source[key] -= 1
        target[key] += 1
        if (not source[key] and source is not self.done_counts) or (
            target[key] == 1 and target is not self.done_counts
        ):
            is_success = source is self.unfinished_counts and target is self.done_counts
            for dependent_index in self.get_dependent_indexes(key):
                if not (is_success and self.table.is_blocked_by_predecessor(dependent_index)):
                    self.table.check_predecessors(dependent_index)

    @cached_property
    def _indexes_by_key(self) -> tuple[Sequence[int], Sequence[int]]:
        """The task indexes sorted by key (a counting sort), and the offset of each key in them."""
        remaining_counts = _create_zero_array(self.key_count)
        for key in self.keys:
            remaining_counts[key] += 1
        offsets = array("i", accumulate(remaining_counts, initial=0))
        indexes = _create_zero_array(len(self.keys))
        for index, key in enumerate(self.keys):
            indexes[offsets[key + 1] - remaining_counts[key]] = index
            remaining_counts[key] -= 1
        return indexes, offsets


def _create_zero_array(size: int) -> array[int]:
    return array("i", bytes(4 * size))
