"""The data model of one run: the objects that the transfer threads of all its sites share."""

import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.catalog.producer_graph import ReaderSet
from sitepilot_engine.errors import NotFoundError
from sitepilot_engine.model.plan import Input
from sitepilot_engine.staging.digest_cache import DigestCache
from sitepilot_engine.staging.input_resolver import InputResolver, PinnedListings, ResultGetter
from sitepilot_engine.staging.local_inputs import LocalInputs
from sitepilot_engine.staging.manifests import DIRECTORY_VERSION, Manifest, OutputFile, Replica, get_lookup_path
from sitepilot_engine.staging.overwrite_policy import OverwritePolicy
from sitepilot_engine.staging.transfer_index import TransferIndex
from sitepilot_engine.staging.transfer_types import InputUnavailableError

MAX_EARLIER_RUN_COUNT = 8  # whose replicas are reused
_MISSING_VERSION = "missing"  # which no file has


class RunFiles:
    """Thread-safe. Each local input is pinned at the version that is first read, until `set_catalog`."""

    def __init__(
        self,
        run_path: Path,
        run_id: str,
        catalog: Catalog,
        get_result: ResultGetter,
        list_other_runs: Callable[[], Iterable[Path]] = list,
    ) -> None:
        self.run_path, self._run_id = run_path.absolute(), run_id
        self.index = TransferIndex(self.run_path)
        self.digests = DigestCache(self.index)
        self.get_result, self._list_other_runs = get_result, list_other_runs
        self.set_catalog(catalog)

    def set_catalog(self, catalog: Catalog, *, keeps_pins: bool = False) -> None:
        """Use `catalog` from now on, and release all pins unless `keeps_pins`."""
        self.catalog = catalog
        self.overwrite_policy = OverwritePolicy(self._run_id, catalog.create_protected_files(), self._list_other_runs)
        if not keeps_pins:
            self.local_inputs = LocalInputs(self.run_path, self.digests)
            self._pinned_listings: PinnedListings = {}
        self.resolver = InputResolver(
            catalog,
            self.index,
            self.local_inputs,
            self.get_result,
            self.get_manifest,
            self._is_recorded_output,
            self._pinned_listings,
        )

    def close(self) -> None:
        for index in (self.index, *self.__dict__.get("_earlier_indexes", ())):
            index.close()

    def get_manifest(self, group: str, number: int) -> Manifest:
        """Return the manifest of a done task. Format 1 stored none, so that of such a task comes from its files."""
        return self.index.get_manifest(group, number) or self._scan_outputs(group, number)

    def find_lost_outputs(self, manifest: Manifest) -> list[OutputFile]:
        """Return the files that are not where `retention` puts them, as far as is known without asking a site."""
        return [file for file in manifest.files if not self._is_stored(manifest, file)]

    def iter_earlier_replicas(self, version: str, path: str | None) -> Iterator[Replica]:
        """Like `TransferIndex.find_replicas`, for the latest other runs from the same directory."""
        for index in self._earlier_indexes:
            with suppress(sqlite3.Error):  # such as a run in format 1
                yield from index.find_replicas(version, path)

    def is_task_removed(self, task_id: str) -> bool:
        try:
            return self.get_result(*self.catalog.find_task(task_id)) == "removed"
        except NotFoundError:
            return False

    def find_replicas(self, file: OutputFile) -> list[Replica]:
        return self.index.find_replicas(file.version, get_lookup_path(file.path, file.size))

    def is_downloaded(self, manifest: Manifest, file: OutputFile) -> bool:
        return self.digests.has_version(f"{manifest.base_directory}/{file.path}", file.version, file.size)

    def list_only_copies(self, site: str) -> list[Replica]:
        """Return the replicas on `site` of the outputs that this machine lacks, except unneeded temporary ones."""
        only_copies, graph, has_pending_reader = [], self.catalog.producer_graph, cache(self._has_pending_reader)
        for group in self.catalog.plan.groups:
            records = self.index.iter_attempt_records(group)
            for number, manifest in {each.task_number: each.manifest for each in records if each.manifest}.items():
                for file in manifest.files:
                    if file.retention == "temporary" and not any(
                        map(has_pending_reader, graph.get_sets_with_producer(group, number))
                    ):
                        continue
                    replicas = [replica for replica in self.find_replicas(file) if replica.site == site]
                    if replicas and not self.is_downloaded(manifest, file):
                        only_copies.append(min(replicas, key=lambda replica: replica.path != file.path))
        return only_copies

    def _has_pending_reader(self, readers: ReaderSet) -> bool:
        numbers = self.catalog.producer_graph.get_reader_numbers(readers)
        return any(self.get_result(readers.group, number) not in ("done", "removed") for number in numbers)

    def _is_stored(self, manifest: Manifest, file: OutputFile) -> bool:
        if file.version == DIRECTORY_VERSION:
            return file.retention != "local" or os.path.isdir(f"{manifest.base_directory}/{file.path}")
        return bool(file.retention != "local" and self.find_replicas(file)) or self.is_downloaded(manifest, file)

    def _is_recorded_output(self, path: str) -> bool:
        """Return whether this run wrote the file at `path`, or another run wrote its present content."""
        directory, name = os.path.split(path)
        real_path = os.path.join(os.path.realpath(directory), name)
        if self.index.is_output_path(real_path):
            return True
        if not (self._earlier_indexes and os.path.isfile(path) and os.access(path, os.R_OK)):
            return False
        digest = bytes.fromhex(self.digests.get_version(path))
        return self.overwrite_policy.is_output_of_other_run(real_path, digest)

    def _scan_outputs(self, group: str, number: int) -> Manifest:
        base_directory = self.catalog.plan.groups[group].base_directory
        owned_paths = self.index.get_output_paths(self.catalog.format_task_id(group, number))
        files = []
        for output in self.catalog.get_outputs(group, number):
            try:
                matches = self.local_inputs.list_files(
                    Input(base_directory, output.path, output.is_glob), is_pinned=False
                )
            except InputUnavailableError:
                files.append(OutputFile(output.path, _MISSING_VERSION, 0, 0, "local"))
                continue
            files += [
                OutputFile(file.path, file.version, file.size, file.mode, "local")
                for file in matches
                if not owned_paths
                or file.version == DIRECTORY_VERSION
                or os.path.realpath(file.local_path) in owned_paths
            ]
        return Manifest("", base_directory, tuple(files))

    @cached_property
    def _earlier_indexes(self) -> list[TransferIndex]:
        paths = [path for path in self._list_other_runs() if (path / "staging.db").exists()]
        paths.sort(key=lambda path: (path / "staging.db").stat().st_mtime, reverse=True)
        return [TransferIndex(path, is_read_only=True) for path in paths[:MAX_EARLIER_RUN_COUNT]]
