"""Matches the rows of an edited table to its previous rows, so that an edited row remains the same task."""

from array import array
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from itertools import batched, zip_longest

from sitepilot_engine.catalog.parameters.parameter_space import ParameterSpace, ValueTable, iter_text_tuples
from sitepilot_engine.catalog.parameters.row_store import ROW_BATCH_SIZE, RowStore

_UNMATCHED = -1


def iter_matches(old_items: Iterable[Hashable], new_items: Iterable[Hashable]) -> Iterator[tuple[int, int]]:
    """Yield the old and new index of each pair of equal items. Duplicates pair in order, and None matches nothing.

    Both sequences are iterated together and only unmatched items are stored, so a small edit uses little memory.
    """
    unmatched: tuple[dict[Hashable, list[int]], dict[Hashable, list[int]]] = ({}, {})
    for index, pair in enumerate(zip_longest(old_items, new_items)):
        if pair[0] == pair[1] and pair[0] is not None and pair[0] not in unmatched[0] and pair[0] not in unmatched[1]:
            yield index, index
            continue
        for side, item in enumerate(pair):
            if item is None:
                continue
            if counterparts := unmatched[1 - side].get(item):
                yield (counterparts.pop(0), index) if side else (index, counterparts.pop(0))
                if not counterparts:
                    del unmatched[1 - side][item]
            else:
                unmatched[side].setdefault(item, []).append(index)


class TableEdit:
    """Pairs the rows that are equal in all common columns, and then the others by each of `key_columns` in turn."""

    def __init__(self, old_table: ValueTable, new_table: ValueTable, key_columns: Iterable[Collection[str]]) -> None:
        self._old_table, self._new_table = old_table, new_table
        self._new_indexes = array("i", [_UNMATCHED]) * len(old_table)  # by old row
        self._is_old_matched, self._is_new_matched = bytearray(len(old_table)), bytearray(len(new_table))
        common_names = [name for name in new_table.names if name in old_table.names]
        equal_row_count = self._match_rows(common_names)
        edited_row_count = sum(self._match_rows([name for name in common_names if name in key]) for key in key_columns)
        has_other_columns = set(old_table.names) != set(new_table.names)
        self.has_edited_rows = bool(edited_row_count or (equal_row_count and has_other_columns))

    def apply_to_space(self, space: ParameterSpace) -> ParameterSpace:
        """Return `space`, which may have an earlier version of the table, with the edited cells and the new columns."""
        table = space.axes[0] if space.axes else None
        if not isinstance(table, ValueTable) or set(table.names) != set(self._old_table.names):
            return space
        new_indexes = array("i", [_UNMATCHED]) * len(table)
        for index, old_index in iter_matches(*(_iter_keys(each, table.names) for each in (table, self._old_table))):
            new_indexes[index] = self._new_indexes[old_index]
        names = self._new_table.names
        rows = batched(self._iter_edited_rows(table, new_indexes), ROW_BATCH_SIZE, strict=False)
        return ParameterSpace((ValueTable(names, RowStore.from_batches(rows, len(names))), *space.axes[1:]))

    def _match_rows(self, names: Sequence[str]) -> int:
        """Pair the unmatched rows that are equal in the columns `names`, and return the number of pairs."""
        if not (names and 0 in self._is_old_matched and 0 in self._is_new_matched):
            return 0
        old_keys, new_keys = (
            (
                None if is_matched else key
                for key, is_matched in zip(_iter_keys(table, names), bytes(flags), strict=True)
            )
            for table, flags in ((self._old_table, self._is_old_matched), (self._new_table, self._is_new_matched))
        )
        pair_count = 0
        for old_index, new_index in iter_matches(old_keys, new_keys):
            self._new_indexes[old_index] = new_index
            self._is_old_matched[old_index] = self._is_new_matched[new_index] = 1
            pair_count += 1
        return pair_count

    def _iter_edited_rows(self, table: ValueTable, new_indexes: Iterable[int]) -> Iterator[list[str]]:
        for index, new_index in enumerate(new_indexes):
            if new_index == _UNMATCHED:
                cells = dict(zip(table.names, table.rows.get_cells(index, index + 1), strict=True))
                yield [cells.get(name, "") for name in self._new_table.names]
            else:
                yield self._new_table.rows.get_cells(new_index, new_index + 1)


def _iter_keys(table: ValueTable, names: Sequence[str]) -> Iterator[str]:
    return map("\0".join, iter_text_tuples(table, names))
