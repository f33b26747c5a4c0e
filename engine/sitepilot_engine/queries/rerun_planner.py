"""Decides which tasks `resume` or `reload` would run, and why. It changes nothing but the cache of file digests."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from enum import IntEnum
from functools import cache, partial
from itertools import compress, count

from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.catalog.selection import select_tasks_to_run
from sitepilot_engine.core.state.task_table import (
    CANCELLED,
    DONE,
    FAILED,
    READY,
    RUNNING,
    SKIPPED,
    UNFINISHED,
    UNSUCCESSFUL,
)
from sitepilot_engine.errors import ConfigError
from sitepilot_engine.model.reasons import Message, make_reason, render_message
from sitepilot_engine.model.reruns import PlanEntry, ResumeOptions, ResumePlan, TaskResets
from sitepilot_engine.model.states import REMOVED
from sitepilot_engine.queries.staleness import StalenessChecker, has_files
from sitepilot_engine.store import task_results
from sitepilot_engine.store.reader import TaskKey, open_reader
from sitepilot_engine.store.records import FORMAT_VERSION
from sitepilot_engine.store.run_directory import RunDirectory
from sitepilot_engine.store.run_files import get_task_result, open_run_files
from sitepilot_engine.store.task_reader import TaskReader
from sitepilot_engine.store.task_results import LatestAttempt

_MAX_LISTED_TASKS = 10  # for each entry
_SECONDS_PER_HOUR = 3600


class _Cause(IntEnum):
    """Why a task would run. A dependent has the highest cause among its predecessors."""

    NONE = 0
    UNFINISHED = 1
    REQUESTED = 2
    STALE = 3


_CAUSES_BY_STATE = bytes(_Cause.UNFINISHED if state in UNFINISHED else _Cause.NONE for state in range(256))


@contextmanager
def open_checker(
    run_directory: RunDirectory, stored_catalog: Catalog, catalog: Catalog, *, is_bulk: bool = True
) -> Iterator[tuple[TaskReader, StalenessChecker]]:
    """Yield a reader with the tasks of `catalog`, and a checker that uses its states and the present files."""
    with open_reader(run_directory) as store_reader:
        reader = TaskReader(store_reader, catalog)
        files = None
        if any(map(has_files, catalog.plan.groups.values())) and run_directory.get_format_version() == FORMAT_VERSION:
            files = open_run_files(
                run_directory, catalog, lambda group, number: get_task_result(reader.get_task_states(group)[number - 1])
            )
        with closing(files) if files else nullcontext():
            if files and is_bulk:
                files.digests.preload()
            yield reader, StalenessChecker(reader.database, stored_catalog, catalog, files)
            if files:
                files.digests.save()


def plan_reruns(
    run_directory: RunDirectory,
    stored_catalog: Catalog,
    catalog: Catalog,
    options: ResumeOptions,
    known_changes: Mapping[TaskKey, Message] = frozendict(),
) -> tuple[ResumePlan, TaskResets]:
    """Return the plan, and the tasks to reset for it. `known_changes` are stale tasks that the caller has found."""
    with open_checker(run_directory, stored_catalog, catalog) as (reader, checker):
        planner = _Planner(reader, checker, options, known_changes)
        for group in catalog.plan.groups:
            planner.plan_group(group)
    for entry in planner.plan.entries:
        if not catalog.plan.groups[entry.group].requirements:
            raise ConfigError(
                f"{entry.group} has tasks to run, but the run would use none of its `sites`. "
                "Add one of them with --site, or change its `sites`."
            )
    return planner.plan, planner.resets


class _Planner:
    """Sets the state of each task that would run to READY in `reader`, so that its outputs count as not produced."""

    def __init__(
        self,
        reader: TaskReader,
        checker: StalenessChecker,
        options: ResumeOptions,
        known_changes: Mapping[TaskKey, Message],
    ) -> None:
        self.plan = ResumePlan()
        self.resets: TaskResets = {}
        self._reader, self._catalog, self._checker = reader, reader.catalog, checker
        self._options, self._known_changes = options, known_changes
        self._selection = select_tasks_to_run(self._catalog, options.selection)
        self._has_no_retries = reader.read_settings().retries == 0
        self._estimate_core_seconds = cache(partial(task_results.estimate_core_seconds, reader.database))
        self._causes: dict[str, bytearray] = {}
        self._entries: dict[tuple[str, Message], PlanEntry] = {}

    def plan_group(self, group: str) -> None:
        """Call for each group in topological order."""
        states, removed_numbers = self._reader.get_task_states(group), self._catalog.get_removed_numbers(group)
        has_restored_tasks = states.count(REMOVED) > len(removed_numbers)
        if has_restored_tasks:  # they are verified like any waiting task with a result
            states[:] = (READY if s == REMOVED and n not in removed_numbers else s for n, s in enumerate(states, 1))
        causes = self._causes[group] = states.translate(_CAUSES_BY_STATE)
        selected = self._selection[group] if self._selection else b"\1" * len(states)
        upstream_causes, unlisted = self._get_upstream_causes(group), bytearray(selected)
        for index in self._iter_requested_indexes(group, states):
            if selected[index]:
                states[index], causes[index] = READY, _Cause.REQUESTED
                self.resets.setdefault((group, make_reason("rerun_requested")), array("I")).append(index + 1)
        needs_check = has_restored_tasks or self._known_changes or self._checker.can_be_stale(group)
        for attempt, record in self._checker.iter_attempts(group) if needs_check else ():
            index = attempt.task_number - 1
            if causes[index] == _Cause.REQUESTED or states[index] in (REMOVED, CANCELLED):
                continue
            change: Message = ""
            if selected[index] and (states[index] != SKIPPED or upstream_causes[index]):
                change = self._known_changes.get((group, index + 1)) or self._checker.check_attempt(
                    group, attempt, record
                )
            if change and self._options.stale_policy == "keep":
                self.plan.kept_count += states[index] == DONE
                change = ""
            if change or upstream_causes[index]:
                unlisted[index] &= not self._plan_rerun(group, attempt, change, upstream_causes[index], selected[index])
            elif attempt.is_success and states[index] == READY:
                states[index], causes[index] = DONE, _Cause.NONE
        for index in compress(count(), upstream_causes):
            if states[index] == SKIPPED:
                states[index], causes[index] = READY, upstream_causes[index]
        self._list_remaining_tasks(group, unlisted)

    def _iter_requested_indexes(self, group: str, states: bytearray) -> Iterator[int]:
        if group in self._options.redo_groups:
            return (index for index, state in enumerate(states) if state != REMOVED)
        return compress(count(), map(FAILED.__eq__, states if self._options.retry_failed else b""))

    def _get_upstream_causes(self, group: str) -> bytes:
        upstream_causes = bytes(self._catalog.count_tasks(group))
        for predecessor in self._catalog.plan.groups[group].after:
            keys, predecessor_keys = self._catalog.get_dependency_keys(group, predecessor)
            causes, causes_by_key = self._causes[predecessor], dict[int, int]()
            for key, cause in compress(zip(predecessor_keys, causes, strict=True), causes):
                causes_by_key[key] = max(cause, causes_by_key.get(key, cause))
            if causes_by_key:
                upstream_causes = bytes(
                    map(max, upstream_causes, (causes_by_key.get(key, 0) for key in keys), strict=True)
                )
        if not self._catalog.is_expanded(group) and all(
            UNSUCCESSFUL.isdisjoint(self._reader.get_task_states(source))
            for source in self._catalog.plan.groups[group].sweep_sources
        ):  # a failed expansion has skipped the tasks, and is repeated
            return bytes(max(cause, _Cause.UNFINISHED) for cause in upstream_causes)
        return upstream_causes

    def _plan_rerun(
        self, group: str, attempt: LatestAttempt, change: Message, upstream_cause: int, is_selected: int
    ) -> bool:
        """Plan a task that has a `change` or a predecessor that would run. Return whether it is listed."""
        plan, config, number = self.plan, self._catalog.plan.groups[group], attempt.task_number
        states, cause = self._reader.get_task_states(group), _Cause.STALE if change else upstream_cause
        state, states[number - 1], self._causes[group][number - 1] = states[number - 1], READY, cause
        is_waiting = state in (READY, SKIPPED)
        if change and (attempt.is_success or not is_waiting or config.checkpoint):
            self.resets.setdefault((group, change), array("I")).append(number)
        if not (is_selected or state == RUNNING) or (is_waiting and not attempt.is_success):
            return False
        core_seconds = attempt.core_seconds if attempt.is_success else None
        reason = make_reason("predecessor_may_change") if attempt.is_success else make_reason("predecessor_reruns")
        self._add_entry(group, change or reason, [number], core_seconds)
        if cause != _Cause.REQUESTED and not is_waiting:
            is_at_most_once = config.policy.is_at_most_once or self._has_no_retries
            plan.at_most_once_count += is_at_most_once and cause == _Cause.STALE
            plan.killed_count += state == RUNNING
            plan.repeated_count += state == DONE
            plan.repeated_core_hours += (core_seconds or 0) / _SECONDS_PER_HOUR
        return True

    def _list_remaining_tasks(self, group: str, unlisted: bytearray) -> None:
        causes = self._causes[group]
        if causes.count(_Cause.NONE) == len(causes):
            return
        requested_numbers = self.resets.get((group, make_reason("rerun_requested")), array("I"))
        for number in requested_numbers:
            unlisted[number - 1] = 0
        self._add_entry(group, make_reason("rerun_requested"), requested_numbers)
        reason = self._catalog.describe_unexpanded_group(group) or make_reason("not_done")
        numbers = array("I", compress(count(1), map(min, causes, unlisted, strict=True)))
        self._add_entry(group, reason, numbers)

    def _add_entry(
        self, group: str, reason: Message, numbers: Sequence[int], core_seconds: float | None = None
    ) -> None:
        """`core_seconds` is the cost of each task. The default is the mean of `group`."""
        if not numbers:
            return
        if not (entry := self._entries.get((group, reason))):
            entry = PlanEntry(group=group, reason=render_message(reason), task_count=0, task_ids=[])
            entry.is_rerun = reason != make_reason("not_done") and self._catalog.is_expanded(group)
            self.plan.entries.append(self._entries.setdefault((group, reason), entry))
        entry.task_count += len(numbers)
        listed_numbers = numbers[: _MAX_LISTED_TASKS - len(entry.task_ids)]
        entry.task_ids += [self._catalog.format_task_id(group, number) for number in listed_numbers]
        if core_seconds is None and (core_seconds := self._estimate_core_seconds(group)) is None:
            self.plan.unestimated_count += len(numbers)
        else:
            self.plan.core_hours += len(numbers) * core_seconds / _SECONDS_PER_HOUR
