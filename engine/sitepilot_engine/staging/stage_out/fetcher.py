"""Downloads files on request: outputs that stayed on a site, and the directory of a failed attempt."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from sitepilot_engine.filesystem import sync_paths
from sitepilot_engine.model.plan import Output
from sitepilot_engine.staging.manifests import MAX_COPIED_BYTES, OutputFile, Replica, is_digest
from sitepilot_engine.staging.path_patterns import InputMatcher
from sitepilot_engine.staging.replica_store import ReplicaStore
from sitepilot_engine.staging.run_files import RunFiles
from sitepilot_engine.staging.script_runner import ScriptRunner
from sitepilot_engine.staging.stage_out.downloader import DownloadRequest
from sitepilot_engine.staging.stage_out.output_commit import OutputCommit
from sitepilot_engine.staging.stage_out.output_listing import FILE_KIND, OutputLister
from sitepilot_engine.staging.stage_out.partial_downloads import ResumableDownloader
from sitepilot_engine.staging.transfer_progress import TransferProgress
from sitepilot_engine.staging.transfer_types import (
    PathRejectedError,
    TransferErrors,
    TransferFailure,
    TransferSpec,
    format_path,
    record_errors,
)

type TaskReplicas = tuple[TransferSpec, dict[OutputFile, Replica]]


def fetch_outputs(
    store: ReplicaStore, files: RunFiles, tasks: Sequence[TaskReplicas], progress: TransferProgress
) -> TransferErrors:
    """Download the replicas of `tasks` in one stream, under the rules for ordinary outputs.

    Return the errors by index in `tasks`. Each task gets all of its files or none.
    """
    errors: TransferErrors = {}
    commits: list[OutputCommit] = []
    requests: dict[int, tuple[int, DownloadRequest]] = {}  # each with the index of its task
    try:
        for index, (transfer, replicas) in enumerate(tasks):
            tag = f"fetch-{hashlib.blake2b(os.fsencode(transfer.task_id), digest_size=8).hexdigest()}"
            commits.append(commit := OutputCommit(transfer, files, InputMatcher(transfer.task_spec, set), tag))
            with record_errors(errors, index):
                commit.prepare_temporary_paths({file.path: FILE_KIND for file in replicas})
                for file, replica in replicas.items():  # two files may have one replica, so each has its own request
                    paths = {replica.absolute_path: commit.temporary_paths[file.path]}
                    requests[len(requests)] = index, DownloadRequest(list(paths), paths)
        downloader = ResumableDownloader(store, files.run_path, progress)
        for key, error in downloader.download_files({key: request for key, (_, request) in requests.items()}).items():
            errors.setdefault(requests[key][0], error)
        for index, (commit, (_, replicas)) in enumerate(zip(commits, tasks, strict=True)):
            if index not in errors:
                with record_errors(errors, index):
                    _verify_downloads(commit, replicas, store.site)
        _commit_downloads(files, {index: commit for index, commit in enumerate(commits) if index not in errors}, errors)
    finally:
        for commit in commits:
            commit.remove_temporary_paths()
    for index, (transfer, replicas) in enumerate(tasks):
        # The local copy must have the manifest's version, also where that is no digest.
        for file in () if index in errors else replicas:
            files.digests.add_downloaded_file(f"{transfer.base_directory}/{file.path}", file.version)
    files.digests.save()
    return errors


def _verify_downloads(commit: OutputCommit, expected_files: Iterable[OutputFile], site: str) -> None:
    commit.compute_digests()
    for file in expected_files:
        download = commit.downloaded_files[file.path]
        if download.size != file.size or (is_digest(file.version) and download.version != file.version):
            raise PathRejectedError("output", f"{format_path(file.path)} has been changed on {site}")


def _commit_downloads(files: RunFiles, commits: dict[int, OutputCommit], errors: TransferErrors) -> None:
    sync_paths([path for commit in commits.values() for path in commit.list_paths_to_flush()])
    with files.index.open_transaction() as database:
        for index, commit in commits.items():
            with record_errors(errors, index):
                commit.register_outputs(database)
                commit.commit_outputs()
    sync_paths({directory for commit in commits.values() for directory in commit.changed_directories})


def fetch_attempt_directory(
    store: ReplicaStore, files: RunFiles, transfer: TransferSpec, destination: Path, progress: TransferProgress
) -> int:
    """Download the attempt's regular files, except large inputs, into `destination`. Return their number."""
    lister = OutputLister(ScriptRunner(store.transport, store.root_directory))
    [listing] = lister.list_outputs([(transfer, [Output(".")])])
    entries = [path for path, kind in listing.outputs[Output(".")].items() if kind == FILE_KIND]
    input_paths = files.index.get_staged_paths(transfer.attempt_id) or set()
    statuses = store.stat_files([f"{listing.directory}/{path}" for path in entries if path in input_paths])
    paths = {}
    for path in entries:
        if not ((status := statuses.get(f"{listing.directory}/{path}")) and status.size > MAX_COPIED_BYTES):
            os.makedirs((destination / path).parent, exist_ok=True)
            paths[str(destination / path)] = f"{listing.directory}/{path}"
    _download_paths(ResumableDownloader(store, files.run_path, progress), paths)
    return len(paths)


def _download_paths(downloader: ResumableDownloader, paths: dict[str, str]) -> None:
    """`paths` maps local paths to remote ones, which need not be distinct."""
    requests = dict(enumerate(DownloadRequest([remote], {remote: local}) for local, remote in paths.items()))
    for error in downloader.download_files(requests).values():
        raise TransferFailure(error)
