"""Determines which tasks may produce a task's inputs, from the declarations alone."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

from sitepilot_engine.catalog.output_index import OutputIndex
from sitepilot_engine.catalog.task_specs import TaskSpecBuilder
from sitepilot_engine.model.plan import Input, is_external_path

_ANCESTOR_CACHE_SIZE = 1024


class ReaderSet(NamedTuple):
    """The tasks of `group` that may read the temporary outputs of the same tasks of `producer_group`."""

    group: str
    producer_group: str
    key: int | None  # the dependency key of both; None for all tasks, if the dependency is transitive


class ProducerGraph:
    def __init__(self, spec_builder: TaskSpecBuilder) -> None:
        self._spec_builder, self._groups = spec_builder, spec_builder.plan.groups
        self._get_ancestors_by_key = lru_cache(_ANCESTOR_CACHE_SIZE)(self._find_ancestors_by_key)
        self._get_upstream_groups = cache(self._find_upstream_groups)

    def iter_overlapping_outputs(self, group: str, task_input: Input) -> Iterator[tuple[OutputIndex, str]]:
        """Yield the upstream outputs that may supply `task_input`, nearest first, each with the path to match."""
        for output in self._spec_builder.get_upstream_outputs(group) if group else ():
            path = output.get_relative_path(task_input)
            if path is not None and output.may_overlap(path, is_glob=task_input.is_glob):
                yield output, path

    def get_ancestor_numbers(self, group: str, number: int, ancestor_group: str) -> frozenset[int]:
        """Return the tasks of `ancestor_group` that the task waits for, directly or transitively."""
        if self._spec_builder.task_indexes[ancestor_group].task_count == 1:
            return frozenset({1})
        return _unite_sets(
            {
                self._get_ancestors_by_key(group, name, self._get_key(group, number, name), ancestor_group)
                for name in self._groups[group].after
                if name == ancestor_group or ancestor_group in self._get_upstream_groups(name)
            }
        )

    def get_predecessor_numbers(self, group: str, number: int, predecessor: str) -> frozenset[int]:
        return self._get_ancestors_by_key(group, predecessor, self._get_key(group, number, predecessor), predecessor)

    def list_input_groups(self, group: str) -> list[str]:
        """Return the direct and indirect predecessors of `group` whose outputs its inputs may match."""
        outputs = self._spec_builder.get_upstream_outputs(group) if self._groups[group].inputs else ()
        return list(dict.fromkeys(output.group for output in outputs if self._may_read(group, output)))

    def allows_failed_ancestors(self, group: str) -> bool:
        return any(self._groups[name].allow_failed for name in (group, *self._get_upstream_groups(group)))

    def has_consumers(self, group: str) -> bool:
        """Return whether a later group has inputs, and so may read the outputs of `group`."""
        return group in self._groups_with_consumers

    def resembles_output(self, absolute_path: str) -> bool:
        """Return whether some parameter values would make `absolute_path` an output of one of the groups."""
        return bool(self._output_pattern.fullmatch(absolute_path))

    def reads_temporary_outputs(self, group: str) -> bool:
        return group in self._temporary_producers

    def get_sets_with_reader(self, group: str, number: int) -> list[ReaderSet]:
        return [
            ReaderSet(group, name, self._get_key(group, number, name) if is_direct else None)
            for name, is_direct in self._temporary_producers.get(group, {}).items()
        ]

    def get_sets_with_producer(self, group: str, number: int) -> list[ReaderSet]:
        get_keys = self._spec_builder.get_dependency_keys
        return [
            ReaderSet(name, group, get_keys(name, group).predecessor_keys[number - 1] if producers[group] else None)
            for name, producers in self._temporary_producers.items()
            if group in producers
        ]

    def get_reader_numbers(self, readers: ReaderSet) -> Sequence[int]:
        if readers.key is None:
            return range(1, self._spec_builder.task_indexes[readers.group].task_count + 1)
        return self._spec_builder.get_dependency_keys(*readers[:2]).get_dependents_with_key(readers.key)

    def get_producer_numbers(self, readers: ReaderSet) -> Sequence[int]:
        if readers.key is None:
            return range(1, self._spec_builder.task_indexes[readers.producer_group].task_count + 1)
        return self._spec_builder.get_dependency_keys(*readers[:2]).get_predecessors_with_key(readers.key)

    @cached_property
    def _temporary_producers(self) -> dict[str, dict[str, bool]]:
        """For each group, those whose temporary outputs it may read, and whether it waits for them only directly."""
        producers: dict[str, dict[str, bool]] = {}
        if not any(group.temporary_outputs for group in self._groups.values()):
            return producers
        for name, group in self._groups.items():
            for output in self._spec_builder.get_upstream_outputs(name) if group.inputs else ():
                if output.template.raw_text in self._groups[output.group].temporary_outputs and self._may_read(
                    name, output
                ):
                    is_direct = all(output.group not in self._get_upstream_groups(each) for each in group.after)
                    producers.setdefault(name, {})[output.group] = is_direct
        return producers

    def _may_read(self, group: str, output: OutputIndex) -> bool:
        prefixes = (template.source.literals[0] for template in self._spec_builder.get_template(group).inputs)
        return f"@{output.group}" in self._groups[group].inputs or any(
            is_external_path(prefix) or output.may_overlap(prefix, is_glob=True) for prefix in prefixes
        )

    def _get_key(self, group: str, number: int, predecessor: str) -> int:
        return self._spec_builder.get_dependency_keys(group, predecessor).dependent_keys[number - 1]

    def _find_ancestors_by_key(self, group: str, predecessor: str, key: int, ancestor_group: str) -> frozenset[int]:
        numbers = self._spec_builder.get_dependency_keys(group, predecessor).get_predecessors_with_key(key)
        if predecessor == ancestor_group:
            return frozenset(numbers)
        return _unite_sets({self.get_ancestor_numbers(predecessor, number, ancestor_group) for number in numbers})

    def _find_upstream_groups(self, group: str) -> frozenset[str]:
        return frozenset(self._spec_builder.get_upstream_groups(group))

    @cached_property
    def _groups_with_consumers(self) -> set[str]:
        names: set[str] = set()
        for name, group in reversed(self._groups.items()):
            if group.inputs or name in names:
                names.update(group.after)
        return names

    @cached_property
    def _output_pattern(self) -> re.Pattern[str]:
        patterns = {
            re.escape(os.path.join(output.base_directory, "")) + output.shape_pattern
            for name, group in self._groups.items()
            if group.outputs and self._spec_builder.has_current_tasks(name)
            for output in self._spec_builder.get_output_indexes(name)
        }
        return re.compile(f"(?:{'|'.join(patterns) or '(?!)'})(?:/.*)?", re.DOTALL)


def _unite_sets(sets: set[frozenset[int]]) -> frozenset[int]:
    """Return the union. A single set is returned itself, which keeps it cheap as a cache key."""
    return next(iter(sets)) if len(sets) == 1 else frozenset().union(*sets)
