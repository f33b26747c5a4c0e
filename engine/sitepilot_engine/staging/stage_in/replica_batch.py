"""Gives a site a replica of each file that a batch of attempts reads, and sends only those that it lacks."""

import hashlib
import os
from collections.abc import Iterable, Iterator

from sitepilot_engine.staging import tar_stream
from sitepilot_engine.staging.manifests import InputFile, Replica, get_lookup_path
from sitepilot_engine.staging.replica_store import ReplicaStore
from sitepilot_engine.staging.run_files import RunFiles
from sitepilot_engine.staging.shell_scripts import IDLE_TIMEOUT_SECONDS, build_script
from sitepilot_engine.staging.stage_in.input_bundle import InputBundle
from sitepilot_engine.staging.stage_in.input_sources import InputSources, Sources, build_interrupted_error
from sitepilot_engine.staging.transfer_progress import TransferProgress
from sitepilot_engine.staging.transfer_types import SiteOperationError, TransferError, TransferFailure, build_site_error
from sitepilot_engine.transport.stream import ScriptStream

type ReplicaKey = tuple[str, str | None, int]  # files with equal keys can share a replica


def get_replica_key(file: InputFile | Replica) -> ReplicaKey:
    return file.version, get_lookup_path(file.path, file.size), file.mode


class ReplicaBatch:
    """Call `prepare_replicas`, add any scripts to `bundle`, and then call `send_bundle`."""

    def __init__(self, store: ReplicaStore, files: RunFiles, sources: InputSources, progress: TransferProgress) -> None:
        self.bundle = InputBundle(store.site, store.root_directory)
        self._replicas: dict[ReplicaKey, Replica] = {}
        self.errors: dict[ReplicaKey, TransferError] = {}
        self._store, self._files, self._sources, self._progress = store, files, sources, progress
        self._bundled_sources: Sources = {}
        self._replicas_by_path: dict[tuple[ReplicaKey, str], Replica] = {}

    def get_replica(self, file: InputFile) -> Replica:
        """Prefer the producer's own replica, since an equal temporary output of another task may be deleted sooner."""
        key = get_replica_key(file)
        return (file.is_large and self._replicas_by_path.get((key, file.produced_path))) or self._replicas[key]

    def prepare_replicas(self, required_files: dict[ReplicaKey, InputFile]) -> None:
        """Give each key a replica or an error. Large files are sent now, and small ones are added to `bundle`."""
        index, store = self._files.index, self._store
        candidates = [replica for key in required_files for replica in index.find_replicas(*key[:2])]
        own_replicas = {
            each for each in candidates if (each.site, each.root_directory) == (store.site, store.root_directory)
        }
        self._add_replicas(store.verify_replicas(own_replicas).values())
        self._reuse_replicas(required_files.keys() - self._replicas.keys())
        sources, errors = self._sources.locate_files(
            [file for key, file in required_files.items() if key not in self._replicas]
        )
        self.errors |= {get_replica_key(file): error for file, error in errors.items()}
        self._progress.begin_transfer(sum(file.size for file in sources))
        for file, source in sources.items():
            if not file.is_large:
                self._bundled_sources[file] = source
                self._add_replicas([self.bundle.add_file(file)])
                continue
            try:
                self._send_large_file(file, source)
            except TransferFailure as failure:
                self.errors[get_replica_key(file)] = failure.transfer_error

    def send_bundle(self) -> TransferError | None:
        """Add the files that cannot be read to `errors`, and return the site's error if it rejects the bundle."""
        if not self.bundle:
            return None
        line = f"extract_bundle {self.bundle.site_directory}"
        script = build_script("stage_in/extract_inputs", self._store.root_directory, [line])
        written_replicas = []
        with ScriptStream(self._store.transport, script, IDLE_TIMEOUT_SECONDS) as stream:
            writer = tar_stream.TarWriter(stream.write)
            for file, content in self._sources.iter_small_contents(self._bundled_sources.copy()):
                written_replicas.append(replica := self._replicas[get_replica_key(file)])
                self.bundle.write_file(writer, replica, content)
                self._progress.add_bytes(file.size)
                del self._bundled_sources[file]
            self.bundle.write_scripts(writer)
            # Recorded before the site can accept the bundle, so that a crash causes no second upload.
            self._files.index.add_replicas(written_replicas)
            self.bundle.write_trailer(writer)
            result = stream.finish()
        self.errors |= {get_replica_key(file): build_interrupted_error(file) for file in self._bundled_sources}
        return build_site_error("store inputs", result) if result.exit_code else None

    def _add_replicas(self, replicas: Iterable[Replica]) -> None:
        for replica in replicas:
            key = get_replica_key(replica)
            self._replicas[key] = self._replicas_by_path[key, replica.path] = replica

    def _reuse_replicas(self, keys: set[ReplicaKey]) -> None:
        """Link the files that earlier runs left on the site into this run's root, where their `clean` spares them."""
        store = self._store
        candidates = {
            replica
            for key in keys
            for replica in self._files.iter_earlier_replicas(*key[:2])
            if replica.site == store.site and get_replica_key(replica) == key
        }
        originals = {get_replica_key(each): each for each in store.verify_replicas(candidates).values()}
        source_paths = {}
        for original in originals.values():
            name = hashlib.blake2b(os.fsencode(f"{original.root_directory}/{original.store_directory}"), digest_size=8)
            replica = original._replace(
                root_directory=store.root_directory, store_directory=f"inputs/reused/{name.hexdigest()}", task_id=""
            )
            source_paths[replica] = original.absolute_path
        linked_files = store.link_files({replica.absolute_path: path for replica, path in source_paths.items()})
        replicas = [
            replica for replica in source_paths if replica.matches_status(linked_files.get(replica.absolute_path))
        ]
        self._files.index.add_replicas(replicas)
        self._add_replicas(replicas)

    def _send_large_file(self, file: InputFile, source: Replica | None) -> None:
        """Continue after the bytes that an interrupted upload stored. If the result is damaged, start again."""
        offset = self._store.get_partial_size(file)
        try:
            replica = self._append_remainder(file, source, offset)
        except SiteOperationError:
            if not offset:
                raise
            replica = self._append_remainder(file, source, 0)
        self._files.index.add_replicas([replica])
        self._add_replicas([replica])

    def _append_remainder(self, file: InputFile, source: Replica | None, offset: int) -> Replica:
        self._progress.add_bytes(offset)
        self._store.append_chunks(file, offset, self._count_bytes(self._sources.iter_chunks(file, source, offset)))
        return self._store.commit_large_file(file, checks_digest=offset > 0)

    def _count_bytes(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            self._progress.add_bytes(len(chunk))
            yield chunk
