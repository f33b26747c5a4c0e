"""What `resume` and `reload` are asked to do, and their plan: which tasks would run, and why."""

from array import array
from pathlib import Path
from typing import Literal

from msgspec import Struct

from sitepilot_engine.errors import RunStateError
from sitepilot_engine.formatting import format_count
from sitepilot_engine.model.reasons import Message
from sitepilot_engine.model.selection import TaskSelection

type StalePolicy = Literal["rerun", "keep"]
type TaskResets = dict[tuple[str, Message], array[int]]  # task numbers, by group and reason

MAX_UNCONFIRMED_CORE_HOURS = 1


class ResumeOptions(Struct, frozen=True, kw_only=True):
    files: tuple[Path, ...] = ()  # they replace the run's files
    sites: tuple[str, ...] = ()
    reloads_files: bool = True  # without `files`: read the run's own files again
    stale_policy: StalePolicy | None = None  # None: rerun, except that a stale task with `retries = 0` is an error
    retry_failed: bool = False
    redo_groups: tuple[str, ...] = ()
    selection: TaskSelection = TaskSelection()
    is_run_explicit: bool = True  # false: `files` that are unrelated to the run are rejected


class PlanEntry(Struct, kw_only=True):
    """The tasks of one group that would run for the same reason."""

    group: str
    reason: str
    task_count: int
    task_ids: list[str]  # the first few
    is_rerun: bool = True  # false: they have not finished before


class ResumePlan(Struct, kw_only=True):
    notes: list[str] = []  # how the configuration changes
    entries: list[PlanEntry] = []
    core_hours: float = 0  # of `entries`, estimated from earlier attempts
    unestimated_count: int = 0  # tasks that `core_hours` omits, because their group has no success yet
    kept_count: int = 0  # stale tasks that the policy "keep" leaves as they are
    # The remaining fields exclude the tasks that the operator asked to repeat, and their dependents.
    repeated_count: int = 0  # done tasks that would or may run again
    repeated_core_hours: float = 0
    killed_count: int = 0  # running tasks
    at_most_once_count: int = 0  # stale tasks with `retries = 0`

    def needs_confirmation(self, *, is_interactive: bool) -> bool:
        is_costly = self.repeated_count > 0 if is_interactive else self.repeated_core_hours > MAX_UNCONFIRMED_CORE_HOURS
        return is_costly or self.killed_count > 0

    def validate_stale_policy(self, stale_policy: StalePolicy | None) -> None:
        """Raise RunStateError if a task with `retries = 0` would start twice without an explicit `stale_policy`."""
        if self.at_most_once_count and stale_policy is None:
            raise RunStateError(
                f"{format_count(self.at_most_once_count, 'task')} with `retries = 0` would start a second time. "
                "Nothing was changed. Allow that with `--stale rerun`, or keep the results with `--stale keep`."
            )
