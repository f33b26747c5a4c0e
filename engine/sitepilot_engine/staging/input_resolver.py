"""Resolves a task's declared inputs to file versions: from its predecessors' manifests, or else from local files."""

import os
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Literal, NamedTuple

from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.catalog.output_index import OutputIndex, get_fixed_prefix
from sitepilot_engine.model.plan import Input
from sitepilot_engine.staging.local_inputs import LocalInputs, get_absolute_path
from sitepilot_engine.staging.manifests import DIRECTORY_VERSION, InputFile, Manifest, ResolvedInput
from sitepilot_engine.staging.path_patterns import compile_glob, is_below, iter_ancestors
from sitepilot_engine.staging.transfer_index import TransferIndex
from sitepilot_engine.staging.transfer_types import InputUnavailableError, PathRejectedError, format_path

_CACHE_SIZE = 256

type TaskResult = Literal["done", "failed", "unfinished", "removed"]
type ResultGetter = Callable[[str, int], TaskResult]  # of a group's name and a task number
type PinnedListings = dict[tuple[str, Input], list[InputFile]]  # by group and input


class _Producers(NamedTuple):
    """Some tasks of one group. `manifest_count` makes a cache entry expire when the group gains a manifest."""

    group: str
    numbers: frozenset[int]
    manifest_count: int


class _ProducedFiles(NamedTuple):
    files: list[InputFile]  # sorted by path
    failed_number: int | None  # of one of the producers that have not succeeded


class _Source(NamedTuple):
    output: OutputIndex
    path: str  # the input's path or glob, relative to the base directory of `output`
    producers: _Producers


class InputResolver:
    """Thread-safe. Each method raises InputUnavailableError if the task must wait, or else PathRejectedError."""

    def __init__(
        self,
        catalog: Catalog,
        index: TransferIndex,
        local_inputs: LocalInputs,
        get_result: ResultGetter,
        get_manifest: Callable[[str, int], Manifest],
        is_recorded_output: Callable[[str], bool],
        pinned_listings: PinnedListings,
    ) -> None:
        self._catalog, self._graph, self._index = catalog, catalog.producer_graph, index
        self._local_inputs, self._get_result, self._get_manifest = local_inputs, get_result, get_manifest
        self._is_recorded_output = is_recorded_output
        self._pinned_listings = pinned_listings
        self.clear_caches()

    def clear_caches(self) -> None:
        """Call when the result of a finished task has changed. Pins are kept."""
        self._get_produced_files = lru_cache(_CACHE_SIZE)(self._read_produced_files)
        self._get_group_input = lru_cache(_CACHE_SIZE)(self._resolve_group_input)
        self._get_path_input = lru_cache(_CACHE_SIZE)(self._resolve_path_input)

    def resolve_inputs(self, group: str, number: int, inputs: Sequence[Input] | None = None) -> list[ResolvedInput]:
        """Return one entry for each of `inputs`, which are by default those that the catalog declares."""
        inputs = self._catalog.get_inputs(group, number) if inputs is None else inputs
        return [self._resolve_input(group, number, task_input) for task_input in inputs]

    def _resolve_input(self, group: str, number: int, task_input: Input) -> ResolvedInput:
        graph, counts = self._graph, self._index.manifest_counts
        if name := task_input.group:
            numbers = graph.get_predecessor_numbers(group, number, name)
            return self._get_group_input(group, _Producers(name, numbers, counts[name]))
        sources = []
        for output, path in graph.iter_overlapping_outputs(group, task_input):
            numbers = graph.get_ancestor_numbers(group, number, output.group)
            sources.append(_Source(output, path, _Producers(output.group, numbers, counts[output.group])))
        if not (sources or task_input.is_glob) and (file := self._local_inputs.pin_file(task_input)):
            return ResolvedInput(file.path, file.version, (file,))
        return self._get_path_input(group, task_input, tuple(sources))

    def _resolve_group_input(self, group: str, producers: _Producers) -> ResolvedInput:
        produced = self._get_produced_files(producers)
        self._validate_failure(group, producers.group, produced.failed_number)
        return ResolvedInput.from_files(f"@{producers.group}", produced.files)

    def _resolve_path_input(self, group: str, task_input: Input, sources: tuple[_Source, ...]) -> ResolvedInput:
        name = task_input.path if task_input.is_glob else task_input.get_destination()
        files: dict[str, InputFile] = {}
        has_failed_producer = False
        for source in sources:
            produced = self._get_produced_files(source.producers)
            self._validate_failure(group, source.output.group, produced.failed_number)
            has_failed_producer |= produced.failed_number is not None
            for file in _iter_matches(produced.files, task_input, source.path):
                files.setdefault(file.path, file)
        if name not in files:
            local_files = self._list_local_files(group, task_input, sources)
            files = _index_by_path(local_files) | files
        if not (files or has_failed_producer):
            description = f"input {format_path(task_input.path)}"
            if sources:
                raise PathRejectedError("input", f"{description} was produced by none of the task's predecessors")
            raise InputUnavailableError(f"{description} matches nothing in {format_path(task_input.base_directory)}")
        return ResolvedInput.from_files(name, files.values())

    def _list_local_files(self, group: str, task_input: Input, sources: Sequence[_Source]) -> list[InputFile]:
        """Return the user's own files among the matches of `task_input`, as they were at the first call."""
        if listing := self._pinned_listings.get((group, task_input)):
            return listing
        absolute_path = get_absolute_path(task_input)
        if sources and not task_input.is_glob:
            producer_numbers = [source.output.find_producer(source.path) for source in sources]
            if any(producer_numbers) or (0 in producer_numbers and self._is_recorded_output(absolute_path)):
                return []
            if file := self._local_inputs.pin_file(task_input):
                return [file]
            if not os.path.lexists(absolute_path):
                return []
        is_updated_in_place = bool(group) and task_input.path in self._catalog.plan.groups[group].outputs
        is_excluded = partial(self._is_output, task_input, sources, is_updated_in_place=is_updated_in_place)
        listing = self._local_inputs.list_files(task_input, is_excluded)
        if sources:  # whether a directory for a predecessor's outputs exists here must not affect the version
            listing = [file for file in listing if file.version != DIRECTORY_VERSION]
        return self._pinned_listings.setdefault((group, task_input), listing) if listing else listing

    def _is_output(
        self, task_input: Input, sources: Sequence[_Source], absolute_path: str, *, is_updated_in_place: bool
    ) -> bool:
        """Return whether a directory or glob input leaves out the local file or directory at `absolute_path`."""
        for output, *_ in sources:
            base_directory = output.base_directory if task_input.is_external else task_input.base_directory
            if output.find_producer(absolute_path.removeprefix(f"{base_directory}/")) is not None:
                return True
        return (
            not is_updated_in_place
            and self._graph.resembles_output(absolute_path)
            and self._is_recorded_output(absolute_path)
        )

    def _read_produced_files(self, producers: _Producers) -> _ProducedFiles:
        group, failed_number = producers.group, None
        files: dict[str, InputFile] = {}
        for number in producers.numbers:
            if (result := self._get_result(group, number)) == "unfinished":
                raise InputUnavailableError(
                    f"its input from {self._catalog.format_task_id(group, number)} is not ready"
                )
            if result == "failed":
                failed_number = number
            elif result == "done":
                manifest, producer = self._get_manifest(group, number), (group, number)
                for path, version, size, mode, _ in manifest.files:
                    local_path = f"{manifest.base_directory}/{path}"
                    files[path] = InputFile(path, version, size, mode, local_path, producer, path)
        return _ProducedFiles(sorted(files.values()), failed_number)

    def _validate_failure(self, group: str, producer_group: str, failed_number: int | None) -> None:
        if failed_number is not None and not self._graph.allows_failed_ancestors(group):
            task_id = self._catalog.format_task_id(producer_group, failed_number)
            raise PathRejectedError("input", f"its input from {task_id} is missing, since that task has not succeeded")


def _iter_matches(sorted_files: list[InputFile], task_input: Input, pattern: str) -> Iterator[InputFile]:
    """Yield the files at or below each match of `pattern`, with their paths in the attempt's directory."""
    prefix = get_fixed_prefix(pattern, is_glob=task_input.is_glob)
    for index in range(bisect_left(sorted_files, (prefix,)), len(sorted_files)):
        file = sorted_files[index]
        if not file.path.startswith(prefix):
            return
        if task_input.is_glob:
            match = next(filter(compile_glob(pattern).match, iter_ancestors(file.path)), None)
        else:
            match = pattern if pattern == "." or is_below(file.path, pattern) else None
        if match is not None and (task_input.destination or task_input.is_external):
            destination = task_input.get_destination(f"/{match}" if task_input.is_glob else "")
            yield file._replace(path=os.path.normpath(f"{destination}/{os.path.relpath(file.path, match)}"))
        elif match is not None:
            yield file


def _index_by_path(files: Sequence[InputFile]) -> dict[str, InputFile]:
    files_by_path: dict[str, InputFile] = {}
    for file in files:
        validate_same_destination(files_by_path.setdefault(file.path, file), file)
    return files_by_path


def validate_same_destination(file: InputFile, other: InputFile) -> None:
    """Raise PathRejectedError if `file` and `other`, which have the same `path`, differ."""
    if file.version != other.version:
        raise PathRejectedError(
            "input",
            f"input {format_path(file.path)} is both {format_path(file.local_path)} and "
            f"{format_path(other.local_path)}; give one of them another `path`",
        )
