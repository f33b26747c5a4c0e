"""Maps a group's task numbers to parameters across catalog generations. A task's number never changes."""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, chain, compress, repeat
from operator import eq
from typing import NamedTuple

import msgspec
from msgspec import UNSET, Struct

from sitepilot_engine.catalog.parameters.parameter_space import ParameterSpace, ValueTable
from sitepilot_engine.catalog.placeholder_syntax import find_placeholder_names
from sitepilot_engine.catalog.row_matching import TableEdit, iter_matches
from sitepilot_engine.config.file_schema import GroupKeys, SweepKeys
from sitepilot_engine.config.source_location import SourceLocation
from sitepilot_engine.model.plan import Value

COMMAND_LIST_GROUP = "line"  # the group of all command lists
# The keys that determine a task's result. Resources, sites and policies do not.
_DEFINITION_KEYS = (
    "command",
    "env",
    "setup",
    "container",
    "directory",
    "inputs",
    "site_inputs",
    "outputs",
    "site_outputs",
    "temporary_outputs",
)
_SITE_DEFINITION_KEYS = ("env", "setup", "container")  # in `on.SITE`, for the attempts on that site
SITE_KEY_PREFIX = "on."


class OutputSweep(NamedTuple):
    """A sweep over the outputs of `source_group` that match `pattern`."""

    source_group: str
    pattern: str


class GroupDeclaration(Struct, frozen=True):
    keys: GroupKeys
    location: SourceLocation = msgspec.field(name="place")
    list_directory: str = ""  # for command lists only: the directory in which the run was started
    is_open: bool = False

    def get_output_sweeps(self) -> dict[str, OutputSweep]:
        """Return the sweeps that have `from_group`, by parameter name."""
        return {
            name: OutputSweep(sweep.from_group, sweep.glob)
            for name, sweep in self.keys.sweep.items()
            if isinstance(sweep, SweepKeys) and sweep.from_group is not UNSET and sweep.glob is not UNSET
        }

    def get_definition_texts(self) -> dict[str, str]:
        """Return the text of each definition key that is set, independent of the order of its items."""
        values = {key: getattr(self.keys, key) for key in _DEFINITION_KEYS}
        for site, layer in self.keys.on.items():
            values |= {f"{SITE_KEY_PREFIX}{site}.{key}": getattr(layer, key) for key in _SITE_DEFINITION_KEYS}
        texts = {}
        for key, value in values.items():
            if value:
                items = [f"{name}={text}" for name, text in value.items()] if isinstance(value, dict) else value
                texts[key] = items if isinstance(items, str) else "\0".join(sorted(map(str, items)))
        if "outputs" in texts:
            texts["outputs"] += f"\0{self.location.directory}"
        return texts


class TaskBatch(Struct, dict=True):
    """The tasks that one generation added."""

    # The latest declaration with these parameter names, so that a removed task can still be rendered.
    declaration: GroupDeclaration = msgspec.field(name="declared")
    space: ParameterSpace
    included_mask: bytes = msgspec.field(default=b"", name="taken")  # one byte per task of `space`; empty means all

    @cached_property
    def task_count(self) -> int:
        return self.included_mask.count(1) if self.included_mask else self.space.size

    @cached_property
    def indices(self) -> Sequence[int]:
        all_indices = range(self.space.size)
        return array("I", compress(all_indices, self.included_mask)) if self.included_mask else all_indices

    def filter_included[T](self, items: Iterable[T]) -> Iterable[T]:
        """Filter `items`, which has one item per task of `space`, to the tasks of this batch."""
        return compress(items, self.included_mask) if self.included_mask else items


class TaskIndex(Struct, dict=True):
    batches: tuple[TaskBatch, ...] = msgspec.field(name="intakes")
    space: ParameterSpace  # the latest space, which contains exactly the current tasks
    active_mask: bytes = msgspec.field(default=b"", name="live")  # one byte per task number; empty means all

    @cached_property
    def _last_numbers(self) -> list[int]:
        return list(accumulate(batch.task_count for batch in self.batches))

    @property
    def task_count(self) -> int:
        return self._last_numbers[-1]

    @cached_property
    def removed_numbers(self) -> RemovedNumbers:
        return RemovedNumbers(self.active_mask)

    @cached_property
    def parameterless_number(self) -> int:
        """The number of the task without parameters, or 0 if there is none."""
        return next(
            (
                last_number
                for last_number, batch in zip(self._last_numbers, self.batches, strict=True)
                if not batch.space.axes
            ),
            0,
        )

    def format_task_id(self, group: str, number: int) -> str:
        return group if number == self.parameterless_number else f"{group}.{number}"

    def locate_task(self, number: int) -> tuple[int, dict[str, Value]]:
        """Return the index in `batches` and the parameters of task `number`."""
        if not 1 <= number <= self._last_numbers[-1]:
            raise IndexError(number)
        batch_index = bisect_left(self._last_numbers, number)
        batch = self.batches[batch_index]
        return batch_index, batch.space.get_parameters(
            batch.indices[number - 1 - self._last_numbers[batch_index] + batch.task_count]
        )

    def has_current_parameters(self, batch: TaskBatch) -> bool:
        return set(batch.space.names) == set(self.space.names)

    def iter_by_number[T](self, get_items: Callable[[ParameterSpace], Iterable[T]], default: T) -> Iterator[T]:
        """Yield the item of `get_items` for each task number, or `default` if the task has outdated parameter names."""
        return chain.from_iterable(
            batch.filter_included(get_items(batch.space))
            if self.has_current_parameters(batch)
            else repeat(default, batch.task_count)
            for batch in self.batches
        )

    def remove_all_tasks(self) -> TaskIndex:
        return TaskIndex(self.batches, self.space, bytes(self.task_count))

    def apply_table_edits(self, declaration: GroupDeclaration, space: ParameterSpace) -> TaskIndex:
        """Update the rows that the table of `space` has edited, so that their tasks keep their numbers.

        An edited row is one that has kept all the cells that the group uses, or all those in its output paths.
        """
        old_table, new_table = (next(iter(each.axes), None) for each in (self.space, space))
        keys = declaration.keys
        if not (keys.table and isinstance(old_table, ValueTable) and isinstance(new_table, ValueTable)):
            return self
        if old_table == new_table:
            return self
        texts = declaration.get_definition_texts()
        output_texts = (text for key, text in texts.items() if key.endswith("outputs"))
        key_columns = (find_placeholder_names(*texts.values()), find_placeholder_names(*output_texts))
        edit = TableEdit(old_table, new_table, key_columns)
        if not edit.has_edited_rows:
            return self
        batches = (
            TaskBatch(each.declaration, edit.apply_to_space(each.space), each.included_mask) for each in self.batches
        )
        return TaskIndex(tuple(batches), self.space, self.active_mask)

    def build_next_generation(self, declaration: GroupDeclaration, space: ParameterSpace) -> TaskIndex:
        """Return the index for `space`. A task is identified by its parameters and its position among duplicates."""
        if self.task_count <= space.size and all(batch.space.unexpanded_names for batch in self.batches):
            return TaskIndex((TaskBatch(declaration, space),), space)  # no task has started, so the numbers are free
        next_index = TaskIndex(self.batches, space)
        batches = [
            TaskBatch(declaration, old_batch.space, old_batch.included_mask)
            if next_index.has_current_parameters(old_batch)
            else old_batch
            for old_batch in self.batches
        ]
        if space == self.space and 1 in (self.active_mask or b"\1"):
            return TaskIndex(tuple(batches), self.space, self.active_mask)
        old_identities, new_identities = next_index.iter_by_number(_iter_identities, None), _iter_identities(space)
        if self.task_count <= space.size and all(map(eq, old_identities, new_identities, strict=False)):
            # Tasks were only appended. A single batch keeps the dependency keys cheap to compute.
            return TaskIndex((TaskBatch(declaration, space),), space)
        active_mask, added_mask = bytearray(self.task_count), bytearray(b"\1") * space.size
        old_identities = next_index.iter_by_number(_iter_identities, None)
        for old_index, new_index in iter_matches(old_identities, _iter_identities(space)):
            active_mask[old_index], added_mask[new_index] = 1, 0
        if 1 in added_mask:
            batches.append(TaskBatch(declaration, space, bytes(added_mask) if 0 in added_mask else b""))
            active_mask += b"\1" * added_mask.count(1)
        return TaskIndex(tuple(batches), space, bytes(active_mask) if 0 in active_mask else b"")


def _iter_identities(space: ParameterSpace) -> Iterator[bytes]:
    texts = zip(*(space.iter_texts(name) for name in sorted(space.names)), strict=True) if space.names else [()]
    return map(str.encode, map("\0".join, texts))


class RemovedNumbers(Collection[int]):
    """The task numbers whose byte in `active_mask` is 0."""

    def __init__(self, active_mask: bytes) -> None:
        self._active_mask, self._removed_count = active_mask, active_mask.count(0)

    def __len__(self) -> int:
        return self._removed_count

    def __contains__(self, number: object) -> bool:
        return isinstance(number, int) and 1 <= number <= len(self._active_mask) and not self._active_mask[number - 1]

    def __iter__(self) -> Iterator[int]:
        return (number for number, is_active in enumerate(self._active_mask, 1) if not is_active)
