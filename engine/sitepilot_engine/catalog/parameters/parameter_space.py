"""A group's parameters as the Cartesian product of axes, which is never materialized."""

import math
from array import array
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, repeat

from msgspec import Struct

from sitepilot_engine.catalog.parameters.row_store import RowStore
from sitepilot_engine.model.plan import Value


def format_value(value: Value) -> str:
    return "true" if value is True else "false" if value is False else str(value)


class ValueList(Struct, tag="Choices"):
    names: tuple[str]
    values: tuple[Value, ...]

    def __eq__(self, other: object) -> bool:
        """Compare by representation: 1, 1.0 and True are equal in Python, but render differently."""
        return isinstance(other, ValueList) and repr(self) == repr(other)

    def __len__(self) -> int:
        return len(self.values)

    def get_values(self, index: int) -> Sequence[Value]:
        return (self.values[index],)

    def iter_texts(self, name: str) -> Iterator[str]:
        return map(format_value, self.values)


class UnexpandedGlob(ValueList, tag="Unexpanded"):
    """A `from_group` sweep whose matches are unknown. Its one value is the pattern, and its tasks never start."""


class ValueRange(Struct, tag="Range"):
    """An arithmetic sequence, stored in integer units of 1/`scale` so that a step of 0.1 has no rounding error."""

    names: tuple[str]
    first: int
    step: int
    length: int
    scale: int = 0  # 0 means that the values are integers
    format: str = ""

    def __len__(self) -> int:
        return self.length

    def get_values(self, index: int) -> Sequence[Value]:
        units = self.first + index * self.step
        number = units / self.scale if self.scale else units
        return (format(number, self.format) if self.format else number,)

    def iter_texts(self, name: str) -> Iterator[str]:
        units = range(self.first, self.first + self.length * self.step, self.step)
        return map(format, (unit / self.scale for unit in units) if self.scale else units, repeat(self.format))

    @property
    def has_distinct_digit_values(self) -> bool:
        """Whether the values are distinct strings of digits, so that callers need not check each one."""
        is_non_negative_integer = not self.scale and min(self.first, self.first + (self.length - 1) * self.step) >= 0
        padding = self.format.removesuffix("d")
        return is_non_negative_integer and (not padding or (padding.isdigit() and padding[0] == "0"))


class ValueTable(Struct, tag="Table"):
    """A table's rows, a glob's matches or a list's commands."""

    names: tuple[str, ...]
    rows: RowStore

    def __len__(self) -> int:
        return self.rows.row_count

    def get_values(self, index: int) -> Sequence[Value]:
        return self.rows.get_cells(index, index + 1)

    def iter_texts(self, name: str) -> Iterator[str]:
        return chain.from_iterable(self.rows.iter_column_batches(self.names.index(name)))


type Axis = ValueList | UnexpandedGlob | ValueRange | ValueTable


def iter_text_tuples(axis: Axis, names: Iterable[str]) -> Iterator[tuple[str, ...]]:
    return zip(*(axis.iter_texts(name) for name in names), strict=True)


def has_distinct_entries(axis: Axis, names: Sequence[str]) -> bool:
    """Return whether the columns `names` uniquely identify each entry of `axis`."""
    if len(axis) == 1 or not names:
        return len(axis) == 1
    if isinstance(axis, ValueRange) and axis.has_distinct_digit_values:
        return True
    iter_entries = (lambda: axis.iter_texts(names[0])) if len(names) == 1 else (lambda: iter_text_tuples(axis, names))
    return next(iter_duplicates(iter_entries, len(axis)), None) is None


def iter_duplicates[T: Hashable](
    iter_items: Callable[[], Iterable[T]], item_count: int
) -> Iterator[tuple[T, int, int]]:
    """Yield each repeated item, with the index of its first occurrence and of this one.

    A set of a million paths would take 100 MB, so only items with repeated hashes are stored.
    """
    bucket_count = 8 * item_count + 1
    occupied_buckets, colliding_hashes, hashes = bytearray(bucket_count), set(), array("q", map(hash, iter_items()))
    for item_hash in hashes:
        if occupied_buckets[bucket := item_hash % bucket_count]:
            colliding_hashes.add(item_hash)
        occupied_buckets[bucket] = 1
    repeated_hashes = {
        item_hash
        for item_hash, occurrence_count in Counter(filter(colliding_hashes.__contains__, hashes)).items()
        if occurrence_count > 1
    }
    first_indices: dict[T, int] = {}
    for index, item in enumerate(iter_items() if repeated_hashes else ()):
        if hashes[index] in repeated_hashes and first_indices.setdefault(item, index) != index:
            yield item, first_indices[item], index


class ParameterSpace(Struct, dict=True):
    """The Cartesian product of `axes`. The last axis varies fastest."""

    axes: tuple[Axis, ...] = ()

    @cached_property
    def size(self) -> int:
        return math.prod(map(len, self.axes))

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(name for axis in self.axes for name in axis.names)

    @cached_property
    def unexpanded_names(self) -> frozenset[str]:
        return frozenset(axis.names[0] for axis in self.axes if isinstance(axis, UnexpandedGlob))

    @cached_property
    def _strides(self) -> list[tuple[Axis, int, int]]:
        lengths = [len(axis) for axis in self.axes]
        return [
            (axis, math.prod(lengths[axis_index + 1 :]), lengths[axis_index])
            for axis_index, axis in enumerate(self.axes)
        ]

    def get_parameters(self, index: int) -> dict[str, Value]:
        values: list[Value] = []
        for axis, stride, length in self._strides:
            values += axis.get_values(index // stride % length)
        return dict(zip(self.names, values, strict=True))

    def get_axis(self, name: str) -> Axis:
        return next(axis for axis in self.axes if name in axis.names)

    def replace_axes(self, axes: Iterable[Axis]) -> ParameterSpace:
        """Return the space in which each of `axes` replaces the axis with the same names."""
        axes_by_names = {axis.names: axis for axis in axes}
        return ParameterSpace(tuple(axes_by_names.get(axis.names, axis) for axis in self.axes))

    def select_axes(self, names: Iterable[str]) -> ParameterSpace:
        """Return the space of the axes that contain any of `names`."""
        requested_names = set(names)
        return ParameterSpace(tuple(axis for axis in self.axes if requested_names.intersection(axis.names)))

    def broadcast_axis[T](self, name: str, iter_entries: Callable[[], Iterable[T]]) -> Iterator[T]:
        """Expand one item per entry of the axis of parameter `name` to one item per task."""
        _, stride, length = next(entry for entry in self._strides if name in entry[0].names)
        repeat_count = self.size // (stride * length)
        repetitions = (
            repeat(list(iter_entries()), repeat_count)
            if repeat_count > length
            else (iter_entries() for _ in range(repeat_count))
        )
        items = chain.from_iterable(repetitions)
        return items if stride == 1 else chain.from_iterable(map(repeat, items, repeat(stride)))

    def iter_texts(self, name: str) -> Iterator[str]:
        axis = self.get_axis(name)
        return self.broadcast_axis(name, lambda: axis.iter_texts(name))
