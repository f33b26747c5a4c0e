"""Finds and reads a copy of each file that a site lacks: on this machine, or else on one of the run's sites."""

import hashlib
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial

from sitepilot_engine.staging import tar_stream
from sitepilot_engine.staging.manifests import InputFile, Replica, get_lookup_path, is_digest
from sitepilot_engine.staging.replica_store import ReplicaStore
from sitepilot_engine.staging.run_files import RunFiles
from sitepilot_engine.staging.transfer_types import (
    InputUnavailableError,
    SiteOperationError,
    TransferError,
    format_path,
)
from sitepilot_engine.transport.interface import ConnectionFailure

UNREACHABLE_REPLICA_TIMEOUT_SECONDS = 120  # after this, the files on a site count as lost
_SOURCE_RETRY_SECONDS = 5

type StoreOpener = Callable[[str], ReplicaStore | None]  # by site name; None while that site is not connected
type Sources = dict[InputFile, Replica | None]  # None: this machine


class InputSources:
    """It is not thread-safe."""

    def __init__(self, files: RunFiles, open_store: StoreOpener) -> None:
        self._files, self._open_store = files, open_store
        self._unreachable_since: dict[str, float] = {}  # monotonic time, by site

    def locate_files(self, files: Collection[InputFile]) -> tuple[Sources, dict[InputFile, TransferError]]:
        """Return a source or an error for each of `files`."""
        sources: Sources = {file: None for file in files if self._files.local_inputs.is_available(file)}
        candidates: dict[str, list[tuple[InputFile, Replica]]] = defaultdict(list)
        for file in files:
            if file not in sources:
                for replica in self._find_replicas(file):
                    candidates[replica.site].append((file, replica))
        unreachable_sites: dict[InputFile, str] = {}
        for site, pairs in candidates.items():
            pairs = [pair for pair in pairs if pair[0] not in sources]
            if (intact := self._verify_replicas(site, {replica for _, replica in pairs})) is None:
                unreachable_sites |= {file: site for file, _ in pairs}
            else:
                sources |= {file: intact[replica] for file, replica in pairs if replica in intact}
        errors = {file: self._build_error(file, unreachable_sites.get(file)) for file in files if file not in sources}
        return sources, errors

    def iter_small_contents(self, sources: Sources) -> Iterator[tuple[InputFile, bytes]]:
        """Yield those of the small files in `sources` that are read with the expected version."""
        remote_files: dict[str, dict[Replica, list[InputFile]]] = defaultdict(lambda: defaultdict(list))
        for file, replica in sources.items():
            if replica:
                remote_files[replica.site][replica].append(file)
            elif (content := self._files.local_inputs.read_content(file)) is not None:
                yield file, content
        for site, files_by_replica in remote_files.items():
            files_by_path = {replica.absolute_path: files for replica, files in files_by_replica.items()}
            with suppress(ConnectionFailure):
                for path, content in self._get_store(site).iter_small_contents(files_by_replica):
                    yield from ((file, content) for file in files_by_path.pop(path, ()) if _has_version(content, file))

    def iter_chunks(self, file: InputFile, replica: Replica | None, offset: int) -> Iterator[bytes]:
        """Yield the content of `file` from `offset`. Raise InputUnavailableError if it fails or changes meanwhile."""
        with suppress(ConnectionFailure, SiteOperationError, OSError):
            if replica:
                store = self._get_store(replica.site)
                yield from store.iter_chunks(replica.absolute_path, offset)
                if store.verify_replicas([replica]):
                    return
            else:
                with open(file.local_path, "rb", buffering=0) as stream:
                    stream.seek(offset)
                    yield from iter(partial(stream.read, tar_stream.CHUNK_SIZE), b"")
                if self._files.local_inputs.is_available(file):
                    return
        raise InputUnavailableError(build_interrupted_error(file).reason)

    def _find_replicas(self, file: InputFile) -> list[Replica]:
        path = get_lookup_path(file.produced_path or file.path, file.size)
        return self._files.index.find_replicas(file.version, path)

    def _get_store(self, site: str) -> ReplicaStore:
        if store := self._open_store(site):
            return store
        raise ConnectionFailure(f"{site} is not connected")

    def _verify_replicas(self, site: str, replicas: set[Replica]) -> dict[Replica, Replica] | None:
        """Like `ReplicaStore.verify_replicas`, but return None if `site` does not answer."""
        try:
            intact = self._get_store(site).verify_replicas(replicas)
        except ConnectionFailure, SiteOperationError:
            self._unreachable_since.setdefault(site, time.monotonic())
            return None
        self._unreachable_since.pop(site, None)
        return intact

    def _build_error(self, file: InputFile, unreachable_site: str | None) -> TransferError:
        now, name = time.monotonic(), format_path(file.produced_path or file.path)
        cause = "has no intact copy on this machine or a site"
        if site := unreachable_site:
            cause = f"is only on {site}, which is unreachable"
            deadline = self._unreachable_since[site] + UNREACHABLE_REPLICA_TIMEOUT_SECONDS
            if now < deadline and site in self._files.catalog.plan.sites:

                def is_resolved() -> bool:
                    can_retry = time.monotonic() > now + _SOURCE_RETRY_SECONDS and self._open_store(site) is not None
                    return can_retry or time.monotonic() >= deadline

                return TransferError("unavailable", f"an input {cause}", is_resolved=is_resolved)
        if file.producer:
            return TransferError("unavailable", f"input {name} {cause}", lost_producers=(file.producer,))
        return TransferError(
            "unavailable",
            f"input {name} is missing or has changed since it was first read; restore it, or stop and resume the run",
            is_resolved=partial(self._files.local_inputs.is_available, file),
        )


def build_interrupted_error(file: InputFile) -> TransferError:
    return TransferError("unavailable", f"input {format_path(file.path)} changed or vanished during its transfer")


def _has_version(content: bytes, file: InputFile) -> bool:
    is_complete = len(content) == file.size
    return is_complete and (not is_digest(file.version) or hashlib.sha256(content).hexdigest() == file.version)
