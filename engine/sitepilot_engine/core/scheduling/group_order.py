"""The exception to the order of `CoreState.groups`, in which later stages come first."""

from sitepilot_engine.core import thresholds
from sitepilot_engine.core.state.records import TaskGroup
from sitepilot_engine.core.state.run import CoreState

_CHECKED_DEPENDENT_COUNT = 20


def find_priority_group(state: CoreState) -> TaskGroup | None:
    """Return the earliest stage's only ready group, if it has retries or its last tasks, and its dependents work.

    Its last task would otherwise start with nothing left to run beside it and its dependents. At least one group must
    be ready.
    """
    index = state.table_index
    table = index.tables[position := index.ready.rfind(True)]
    if not table.dependents or (previous_position := index.ready.rfind(True, 0, position)) < 0:
        return None
    slot_count = sum(site.slot_limit for site in state.sites.values())
    is_urgent = table.retry_queues or table.ready_count <= thresholds.LAST_TASKS_PER_SLOT * slot_count
    if not is_urgent or index.tables[previous_position].stage == table.stage:
        return None
    dependents = (state.groups[dependency.table.name] for dependency in table.dependents[:_CHECKED_DEPENDENT_COUNT])
    return state.groups[table.name] if all(each.comparison_group.has_succeeded for each in dependents) else None
