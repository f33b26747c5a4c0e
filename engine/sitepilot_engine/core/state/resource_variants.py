"""The tasks of a group whose resources depend on their parameters. Those with equal resources form a variant."""

from collections.abc import Iterator
from functools import cache

from sitepilot_engine.core.state.task_table import READY, TaskTable
from sitepilot_engine.model.plan import ResourceRequirements, ResourceVariantIndex

_LOOKAHEAD_TASK_COUNT = 512  # ready tasks that one search visits


class ResourceVariants:
    """Only tasks of one variant share a job, so they are selected consecutively."""

    def __init__(self, table: TaskTable, variant_index: ResourceVariantIndex) -> None:
        self.by_task = variant_index.by_task
        self.current_variant = 0  # of the last assigned task
        self._table, self._get_requirements = table, cache(variant_index.get_requirements)

    def get_requirements(self, index: int, site_name: str) -> ResourceRequirements | None:
        return self._get_requirements(self.by_task[index] + 1, site_name)

    def find_ready_index(self) -> int | None:
        return next(self._iter_ready_indexes(self.current_variant), self._table.find_ready_index())

    def count_ready_tasks(self) -> int:
        """Return a lower bound on the ready tasks that have the variant of the next one."""
        index = self.find_ready_index()
        return 1 if index is None else sum(1 for _ in self._iter_ready_indexes(self.by_task[index]))

    def _iter_ready_indexes(self, variant: int) -> Iterator[int]:
        index = self._table.find_ready_index() or 0
        for _ in range(min(self._table.counts[READY], _LOOKAHEAD_TASK_COUNT)):
            index = self._table.states.index(READY, index)
            if self.by_task[index] == variant:
                yield index
            index += 1
