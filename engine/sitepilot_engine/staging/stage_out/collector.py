"""Downloads outputs, logs and checkpoints from a site, and deletes the files of finished attempts there."""

import hashlib
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache, partial

from msgspec import Struct, field

from sitepilot_engine.filesystem import create_private_directory, sync_paths
from sitepilot_engine.model.plan import Output, Retention
from sitepilot_engine.staging import checkpoints
from sitepilot_engine.staging.manifests import DIRECTORY_VERSION, Manifest, OutputFile, Replica, get_permissions
from sitepilot_engine.staging.path_patterns import InputMatcher, get_parent, select_root_paths
from sitepilot_engine.staging.replica_store import ReplicaStore
from sitepilot_engine.staging.run_files import RunFiles
from sitepilot_engine.staging.script_runner import ScriptRunner
from sitepilot_engine.staging.stage_out import log_collector
from sitepilot_engine.staging.stage_out.downloader import DownloadRequest
from sitepilot_engine.staging.stage_out.output_commit import OutputCommit
from sitepilot_engine.staging.stage_out.output_listing import (
    FILE_KIND,
    OutputLister,
    OutputListing,
    normalize_outputs,
)
from sitepilot_engine.staging.stage_out.output_retention import RetentionRequest, retain_outputs
from sitepilot_engine.staging.stage_out.partial_downloads import ResumableDownloader
from sitepilot_engine.staging.stage_out.preexisting_outputs import find_unwritten_outputs
from sitepilot_engine.staging.transfer_progress import TransferProgress
from sitepilot_engine.staging.transfer_types import (
    TransferError,
    TransferErrors,
    TransferSpec,
    format_path,
    record_errors,
)

MAX_PATHS_IN_MESSAGE = 8
_DISK_BLOCK_BYTES = 4096


class _CollectedAttempt(Struct):
    transfer: TransferSpec
    listing: OutputListing
    input_matcher: InputMatcher
    request: DownloadRequest = field(default_factory=DownloadRequest)
    commit: OutputCommit | None = None
    retentions: dict[str, Retention] = field(default_factory=dict)  # of the files that it wrote
    outputs: dict[str, OutputFile] = field(default_factory=dict)  # those of them whose version is known
    replicas: list[Replica] = field(default_factory=list)

    @property
    def id(self) -> int:
        return self.transfer.attempt_id


class OutputCollector:
    """One instance per site. It is not thread-safe."""

    def __init__(
        self,
        store: ReplicaStore,
        files: RunFiles,
        has_disk_space: Callable[[], bool] = lambda: True,
        progress: TransferProgress | None = None,
    ) -> None:
        self.retained_sizes: dict[int, int] = {}  # by attempt id: what the last `collect_outputs` left on the site
        self._store, self._files, self._run_path = store, files, files.run_path
        self._has_disk_space, self._progress = has_disk_space, progress or TransferProgress()
        self._script_runner = ScriptRunner(store.transport, store.root_directory)
        self._lister = OutputLister(self._script_runner)
        self._run_tag = hashlib.blake2b(os.fsencode(self._run_path), digest_size=4).hexdigest()

    def collect_outputs(
        self, transfers: Sequence[TransferSpec], *, allow_missing_outputs: Collection[int] = ()
    ) -> dict[int, TransferError | None]:
        """Download the logs and local outputs of `transfers`, and store their manifests. It can be repeated.

        Return, by attempt id, the error, or None if the files are durably stored.
        """
        errors: TransferErrors = {}
        attempts: list[_CollectedAttempt] = []
        with record_errors(errors, *(transfer.attempt_id for transfer in transfers)):
            try:
                for transfer, listing in self._list_complete_attempts(transfers, allow_missing_outputs, errors):
                    attempts.append(attempt := _CollectedAttempt(transfer, listing, self._match_inputs(transfer)))
                    with record_errors(errors, transfer.attempt_id):
                        self._prepare_download(attempt)
                for run_step in (self._check_links, self._download_files, self._retain_outputs, self._commit_attempts):
                    run_step([attempt for attempt in attempts if attempt.id not in errors], errors)
            finally:
                for attempt in attempts:
                    if attempt.commit:
                        attempt.commit.remove_temporary_paths()
                log_collector.remove_partial_logs(attempt.request for attempt in attempts)
        self.retained_sizes = {each.id: sum(replica.size for replica in each.replicas) for each in attempts}
        return {transfer.attempt_id: errors.get(transfer.attempt_id) for transfer in transfers}

    def collect_checkpoint(self, transfer: TransferSpec, *, has_crashed: bool) -> bool | TransferError:
        """Download the checkpoint of an unsuccessful attempt, and return whether it advanced."""
        errors: TransferErrors = {}
        with record_errors(errors, transfer.attempt_id):
            if (has_advanced := checkpoints.get_recorded_advance(self._run_path, transfer)) is not None:
                return has_advanced
            declared_outputs = normalize_outputs(map(Output, transfer.task_spec.checkpoint))
            [listing] = self._lister.list_outputs([(transfer, declared_outputs)])
            entries = listing.get_validated_entries()
            generation = checkpoints.create_generation_directory(self._run_path, transfer)
            for path, kind in entries.items():
                create_private_directory((generation / path).parent if kind == FILE_KIND else generation / path)
            files = {path: str(generation / path) for path, kind in entries.items() if kind == FILE_KIND}
            request = _build_download_request(listing.directory, entries, files)
            errors |= self._run_download({transfer.attempt_id: request})
            if not errors:
                sizes = {path: os.path.getsize(local_path) for path, local_path in files.items()}
                errors |= self._find_truncated_files([(transfer.attempt_id, listing, sizes)])
            if not errors:
                return checkpoints.select_checkpoint(
                    self._run_path, transfer, [output.path for output in declared_outputs], has_crashed=has_crashed
                )
        return errors[transfer.attempt_id]

    def _list_complete_attempts(
        self, transfers: Sequence[TransferSpec], allow_missing_outputs: Collection[int], errors: TransferErrors
    ) -> list[tuple[TransferSpec, OutputListing]]:
        """Return the attempts that wrote all their outputs, with their listings. Add the others to `errors`."""
        expected_outputs = []
        for transfer in transfers:
            with record_errors(errors, transfer.attempt_id):
                expected_outputs.append((transfer, normalize_outputs(transfer.task_spec.outputs)))
        complete, incomplete = [], []
        for (transfer, _), listing in zip(expected_outputs, self._lister.list_outputs(expected_outputs), strict=True):
            if transfer.attempt_id not in allow_missing_outputs and (
                missing_paths := _find_missing_outputs(listing, self._match_inputs(transfer))
            ):
                incomplete.append((transfer, missing_paths))
            else:
                complete.append((transfer, listing))
        if incomplete:
            new_files = self._lister.sample_new_files([transfer for transfer, _ in incomplete])
            for (transfer, missing_paths), files in zip(incomplete, new_files, strict=True):
                input_matcher = self._match_inputs(transfer)
                errors[transfer.attempt_id] = _build_missing_output_error(
                    missing_paths, [path for path in files if not input_matcher.is_input(path)]
                )
        in_existing_directory = [
            (transfer, listing)
            for transfer, listing in complete
            if transfer.task_spec.directory
            and transfer.task_spec.outputs
            and transfer.attempt_id not in allow_missing_outputs
        ]
        errors |= find_unwritten_outputs(self._script_runner, in_existing_directory)
        return [(transfer, listing) for transfer, listing in complete if transfer.attempt_id not in errors]

    def _match_inputs(self, transfer: TransferSpec) -> InputMatcher:
        return InputMatcher(transfer.task_spec, partial(self._files.index.get_staged_paths, transfer.attempt_id))

    def _prepare_download(self, attempt: _CollectedAttempt) -> None:
        transfer, listing = attempt.transfer, attempt.listing
        entries, retentions = listing.get_validated_entries(), listing.get_retentions()
        parents = set(map(get_parent, entries))
        for path, kind in entries.items():
            if attempt.input_matcher.is_protected(path):
                continue
            if kind == FILE_KIND:
                attempt.retentions[path] = retentions[path]
            elif path not in parents:
                attempt.outputs[path] = OutputFile(path, DIRECTORY_VERSION, 0, 0, retentions[path])
        if transfer.task_spec.directory and self._lister.is_same_directory(listing.directory, transfer.base_directory):
            for path in attempt.retentions:
                status = os.stat(local_path := f"{transfer.base_directory}/{path}")
                version = self._files.digests.get_version(local_path, status)
                attempt.outputs[path] = OutputFile(
                    path, version, status.st_size, get_permissions(status.st_mode), "local"
                )
        elif entries := {path: kind for path, kind in entries.items() if retentions[path] == "local"}:
            attempt.commit = OutputCommit(transfer, self._files, attempt.input_matcher, self._run_tag)
            attempt.commit.prepare_temporary_paths(entries)
            attempt.request = _build_download_request(listing.directory, entries, attempt.commit.temporary_paths)
        root_directory = self._store.root_directory
        attempt.request.logs = log_collector.prepare_log_destinations(root_directory, self._run_path, listing.log_paths)

    def _check_links(self, attempts: list[_CollectedAttempt], errors: TransferErrors) -> None:
        """Reject each attempt with a linked input that some task has modified."""
        links = {
            attempt.id: self._files.index.get_linked_replicas(attempt.id)
            for attempt in attempts
            if attempt.transfer.task_spec.inputs
        }
        modified = self._store.find_modified_replicas({replica for replicas in links.values() for replica in replicas})
        reason = "a task modified a read-only input that this one read; declare that input with `writable = true`"
        for attempt_id, replicas in links.items():
            if not modified.isdisjoint(replicas):
                errors[attempt_id] = TransferError("site", reason, is_final=True)

    def _run_download(self, requests: dict[int, DownloadRequest]) -> TransferErrors:
        self._progress.begin_transfer()
        try:
            return ResumableDownloader(self._store, self._run_path, self._progress).download_files(requests)
        finally:
            self._progress.end_transfer()

    def _download_files(self, attempts: list[_CollectedAttempt], errors: TransferErrors) -> None:
        errors |= self._run_download({attempt.id: attempt.request for attempt in attempts})
        for attempt in attempts:
            if attempt.commit and attempt.id not in errors:
                attempt.commit.compute_digests()
                downloaded_files = attempt.commit.downloaded_files.items()
                attempt.outputs |= {path: file for path, file in downloaded_files if path in attempt.retentions}

    def _retain_outputs(self, attempts: list[_CollectedAttempt], errors: TransferErrors) -> None:
        """Keep the outputs that are not downloaded on the site, and the others if a later task may read them."""
        requests = []
        for attempt in attempts:
            transfer = attempt.transfer
            if not transfer.task_spec.directory:
                has_consumers = self._files.catalog.producer_graph.has_consumers(transfer.group_name)
                requests += [
                    RetentionRequest(
                        transfer, f"{attempt.listing.directory}/{path}", path, retention, attempt.outputs.get(path)
                    )
                    for path, retention in attempt.retentions.items()
                    if has_consumers or retention != "local"
                ]
        attempts_by_id = {attempt.id: attempt for attempt in attempts}
        for attempt_id, file, replica in retain_outputs(self._store, self._files, requests, errors):
            attempts_by_id[attempt_id].outputs[file.path] = file
            attempts_by_id[attempt_id].replicas.append(replica)
        errors |= self._find_truncated_files(
            (each.id, each.listing, {path: file.size for path, file in each.outputs.items() if path in each.retentions})
            for each in attempts
            if each.commit or each.replicas
        )

    def _find_truncated_files(self, attempts: Iterable[tuple[int, OutputListing, dict[str, int]]]) -> TransferErrors:
        """Return an error for each attempt, given with its files' sizes, whose file a full disk may have truncated.

        Many programs exit 0 after a failed write, which leaves a size that is a multiple of the block size.
        Such a size counts as truncated if the attempt's write probe failed, or if the disk is full now.
        """
        errors, has_disk_space = {}, cache(self._has_disk_space)
        for attempt_id, listing, sizes in attempts:
            path = next((path for path, size in sizes.items() if size % _DISK_BLOCK_BYTES == 0), None)
            if path is not None and (listing.has_write_probe_failed or not has_disk_space()):
                reason = f"output {format_path(path)} appears to be truncated: the disk or quota is full"
                errors[attempt_id] = TransferError("site", reason, is_final=True)
        return errors

    def _commit_attempts(self, attempts: list[_CollectedAttempt], errors: TransferErrors) -> None:
        """Flush the downloads and rename them. The transaction keeps another site from writing the same path."""
        index, log_paths = self._files.index, log_collector.list_partial_logs(attempt.request for attempt in attempts)
        commits = [attempt.commit for attempt in attempts if attempt.commit]
        sync_paths(log_paths + [path for each in commits for path in each.list_paths_to_flush()])
        changed_directories = log_collector.commit_logs(log_paths)
        with index.open_transaction() as database:
            for attempt in attempts:
                transfer = attempt.transfer
                with record_errors(errors, transfer.attempt_id):
                    if commit := attempt.commit:
                        commit.register_outputs(database)
                        commit.commit_outputs()
                        if not transfer.task_spec.directory:
                            commit.remove_stale_outputs(database)
                        changed_directories |= commit.changed_directories
                    manifest = Manifest(self._store.site, transfer.base_directory, tuple(attempt.outputs.values()))
                    index.add_manifest(attempt.id, transfer.task_key, manifest)
                    index.add_replicas(attempt.replicas)
            self._files.digests.save()
        sync_paths(changed_directories)


def _build_download_request(directory: str, entries: Collection[str], files: dict[str, str]) -> DownloadRequest:
    directory = directory.rstrip("/")
    archive_roots = [f"{directory}/{path}".removesuffix("/.") for path in select_root_paths(entries)]
    return DownloadRequest(archive_roots, {f"{directory}/{path}": local_path for path, local_path in files.items()})


def _find_missing_outputs(listing: OutputListing, input_matcher: InputMatcher) -> list[str]:
    """Return the outputs with no match. A glob that matches only the task's inputs counts as missing."""
    return [
        output.path
        for output, entries in listing.outputs.items()
        if not entries or (output.is_glob and all(map(input_matcher.is_input, entries)))
    ]


def _build_missing_output_error(missing_paths: list[str], new_files: list[str]) -> TransferError:
    subject = (
        f"output {_format_paths(missing_paths)} is"
        if len(missing_paths) == 1
        else f"outputs {_format_paths(missing_paths)} are"
    )
    return TransferError("output", f"{subject} missing; the task wrote {_format_paths(new_files) or 'no files'}")


def _format_paths(paths: list[str]) -> str:
    return ", ".join(map(format_path, paths[:MAX_PATHS_IN_MESSAGE])) + (
        " and more" if len(paths) > MAX_PATHS_IN_MESSAGE else ""
    )
