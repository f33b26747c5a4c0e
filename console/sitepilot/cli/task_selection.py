"""Turns `--only` and `--where` into the task ids that a subcommand acts on."""

from collections.abc import Collection

from sitepilot_engine.api.run_handle import RunHandle
from sitepilot_engine.errors import InvalidActionError, NotFoundError
from sitepilot_engine.model.selection import TaskSelection
from sitepilot_engine.model.states import TaskState
from sitepilot_engine.model.views import TaskQuery


def select_task_ids(
    run: RunHandle, selection: TaskSelection, arguments: Collection[str], states: tuple[TaskState, ...]
) -> tuple[str, ...]:
    """Return the tasks of `selection` in one of `states`. Reject any targets in `arguments`."""
    if arguments:
        raise InvalidActionError("Either name the tasks, or select them with --only and --where, but not both.")
    if task_ids := tuple(task.id for task in run.iter_tasks(TaskQuery(states=states, selection=selection))):
        return task_ids
    raise NotFoundError(f"None of the selected tasks is {' or '.join(states)}.")
