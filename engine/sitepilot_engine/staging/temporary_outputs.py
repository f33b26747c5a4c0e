"""Deletes a temporary output from a site once every task that may read it is done."""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain

from sitepilot_engine.catalog.producer_graph import ReaderSet
from sitepilot_engine.staging.manifests import Replica, TaskKey
from sitepilot_engine.staging.replica_store import ReplicaStore
from sitepilot_engine.staging.run_files import RunFiles


class TemporaryOutputCleaner:
    """One instance per site. It is not thread-safe."""

    def __init__(self, store: ReplicaStore, files: RunFiles) -> None:
        self._store, self._files = store, files
        self._first_pending_indexes: dict[ReaderSet, int] = {}  # which keep the total work linear

    def delete_consumed_outputs(self, done_tasks: Iterable[TaskKey]) -> None:
        """Delete the temporary outputs for which one of `done_tasks` was the last reader."""
        graph, are_readers_done = self._files.catalog.producer_graph, cache(self._are_readers_done)
        reader_sets = {readers for task in done_tasks for readers in graph.get_sets_with_reader(*task)}
        producers = {
            (readers.producer_group, number)
            for readers in filter(are_readers_done, reader_sets)
            for number in graph.get_producer_numbers(readers)
        }
        consumed = [task for task in producers if all(map(are_readers_done, graph.get_sets_with_producer(*task)))]
        self._store.delete_replicas({replica for task in consumed for replica in self._iter_replicas(*task)})

    def _are_readers_done(self, readers: ReaderSet) -> bool:
        """Continue at the first task that was not done, and wrap around, since earlier ones may have been reset."""
        numbers, start = (
            self._files.catalog.producer_graph.get_reader_numbers(readers),
            self._first_pending_indexes.pop(readers, 0),
        )
        for index in chain(range(start, len(numbers)), range(min(start, len(numbers)))):
            if self._files.get_result(readers.group, numbers[index]) not in ("done", "removed"):
                self._first_pending_indexes[readers] = index
                return False
        return True

    def _iter_replicas(self, group: str, number: int) -> Iterator[Replica]:
        """Yield this site's replicas, except those that stand for an equal output under another path."""
        manifest = self._files.index.get_manifest(group, number)
        for file in manifest.files if manifest else ():
            if file.retention == "temporary":
                replicas = self._files.find_replicas(file)
                is_shared = any(replica.task_id and replica.path != file.path for replica in replicas)
                for replica in replicas:
                    if replica.site == self._store.site and (replica.path == file.path or not is_shared):
                        yield replica
