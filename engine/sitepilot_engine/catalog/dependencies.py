"""Matches each task to the predecessor tasks that have the same text for all shared parameters."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate, repeat
from operator import add

from sitepilot_engine.catalog.parameters.parameter_space import ParameterSpace, has_distinct_entries, iter_text_tuples
from sitepilot_engine.catalog.task_index import TaskIndex


class DependencyKeys:
    """An integer key for each task of `group` and `predecessor`. Removed tasks get a key that the other group lacks."""

    def __init__(self, group: TaskIndex, predecessor: TaskIndex) -> None:
        self.shared_parameters = [name for name in group.space.names if name in predecessor.space.names]
        task_indexes = (group, predecessor)
        spaces = [
            batch.space
            for task_index in task_indexes
            for batch in task_index.batches
            if task_index.has_current_parameters(batch)
        ]
        keys: list[Iterable[int]] = [repeat(0, task_index.task_count) for task_index in task_indexes]
        self._key_count = 1
        for axis_names in _group_names_by_axis(self.shared_parameters, spaces):
            code_count, codes = _encode_values(axis_names, spaces)
            for side, task_index in enumerate(task_indexes):
                task_codes = task_index.iter_by_number(partial(_broadcast_codes, axis_names[0], codes), 0)
                keys[side] = (
                    map(add, map(code_count.__mul__, keys[side]), task_codes, strict=True)
                    if self._key_count > 1
                    else task_codes
                )
            self._key_count *= code_count
        if self._key_count > group.task_count + predecessor.task_count:
            compact_keys: dict[int, int] = {}
            keys = [
                array("I", (compact_keys.setdefault(key, len(compact_keys)) for key in side_keys)) for side_keys in keys
            ]
            self._key_count = len(compact_keys)
        self.dependent_keys, self.predecessor_keys = (array("I", side_keys) for side_keys in keys)
        for side_keys, task_index in ((self.dependent_keys, group), (self.predecessor_keys, predecessor)):
            for number in task_index.removed_numbers:
                side_keys[number - 1] = self._key_count
            self._key_count += bool(task_index.removed_numbers)
        self._removed_numbers = group.removed_numbers

    def iter_unmatched_numbers(self) -> Iterator[int]:
        """Yield the numbers of the current tasks that match no predecessor task."""
        has_predecessor = bytearray(self._key_count)
        for key in self.predecessor_keys:
            has_predecessor[key] = 1
        if all(map(has_predecessor.__getitem__, self.dependent_keys)):
            return iter(())
        return (
            number
            for number, key in enumerate(self.dependent_keys, 1)
            if not has_predecessor[key] and number not in self._removed_numbers
        )

    def get_predecessor_numbers(self, number: int) -> Sequence[int]:
        return self.get_predecessors_with_key(self.dependent_keys[number - 1])

    def get_predecessors_with_key(self, key: int) -> Sequence[int]:
        start_offsets, numbers = self._predecessors_by_key
        return numbers[start_offsets[key] : start_offsets[key + 1]]

    def get_dependents_with_key(self, key: int) -> Sequence[int]:
        start_offsets, numbers = self._dependents_by_key
        return numbers[start_offsets[key] : start_offsets[key + 1]]

    @cached_property
    def _predecessors_by_key(self) -> tuple[Sequence[int], Sequence[int]]:
        return _sort_numbers_by_key(self.predecessor_keys, self._key_count)

    @cached_property
    def _dependents_by_key(self) -> tuple[Sequence[int], Sequence[int]]:
        return _sort_numbers_by_key(self.dependent_keys, self._key_count)


def _sort_numbers_by_key(keys: Sequence[int], key_count: int) -> tuple[Sequence[int], Sequence[int]]:
    """Return the start offset of each key, and the task numbers sorted by key (a counting sort)."""
    counts = array("I", [0]) * key_count
    for key in keys:
        counts[key] += 1
    start_offsets = array("I", accumulate(counts, initial=0))
    numbers, next_offsets = array("I", keys), array("I", start_offsets)
    for number, key in enumerate(keys, 1):
        numbers[next_offsets[key]] = number
        next_offsets[key] += 1
    return start_offsets, numbers


def _group_names_by_axis(names: list[str], spaces: list[ParameterSpace]) -> Iterable[list[str]]:
    """Partition `names` into lists whose members share an axis in every one of `spaces`."""
    names_by_axes: dict[tuple[int, ...], list[str]] = {}
    for name in names:
        names_by_axes.setdefault(tuple(id(space.get_axis(name)) for space in spaces), []).append(name)
    return names_by_axes.values()


def _encode_values(axis_names: list[str], spaces: list[ParameterSpace]) -> tuple[int, dict[int, Sequence[int]]]:
    """Number the distinct values of `axis_names`. Return their count, and each axis entry's code by `id(space)`."""
    axes = {id(space): space.get_axis(axis_names[0]) for space in spaces}
    first_axis, *other_axes = axes.values()
    if all(axis == first_axis for axis in other_axes) and has_distinct_entries(first_axis, axis_names):
        return len(first_axis), dict.fromkeys(axes, range(len(first_axis)))
    codes_by_text: dict[str, int] = {}
    codes: dict[int, Sequence[int]] = {
        space_id: array(
            "I",
            (
                codes_by_text.setdefault(text, len(codes_by_text))
                for text in map("\0".join, iter_text_tuples(axis, axis_names))
            ),
        )
        for space_id, axis in axes.items()
    }
    return len(codes_by_text), codes


def _broadcast_codes(name: str, codes: dict[int, Sequence[int]], space: ParameterSpace) -> Iterator[int]:
    return space.broadcast_axis(name, lambda: codes[id(space)])
