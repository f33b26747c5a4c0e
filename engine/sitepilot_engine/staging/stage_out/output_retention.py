"""Keeps outputs on the site that produced them, as replicas at a stable path."""

from collections.abc import Sequence
from typing import NamedTuple

from sitepilot_engine.model.plan import Retention
from sitepilot_engine.model.site_layout import get_output_store_directory
from sitepilot_engine.staging.manifests import MAX_COPIED_BYTES, OutputFile, Replica, get_permissions
from sitepilot_engine.staging.replica_store import ReplicaStore
from sitepilot_engine.staging.run_files import RunFiles
from sitepilot_engine.staging.transfer_types import TransferError, TransferSpec, format_path

MAX_DIGESTED_BYTES = 64 << 20  # of a file that is not downloaded


class RetentionRequest(NamedTuple):
    transfer: TransferSpec
    source_path: str  # absolute, on the site
    path: str  # relative to the attempt's directory
    retention: Retention
    downloaded_file: OutputFile | None  # for a "local" output


class RetainedOutput(NamedTuple):
    attempt_id: int
    file: OutputFile
    replica: Replica


def retain_outputs(
    store: ReplicaStore, files: RunFiles, requests: Sequence[RetentionRequest], errors: dict[int, TransferError]
) -> list[RetainedOutput]:
    """Link the files of `requests` into the site's store. The caller records the replicas with their manifests.

    A failure is added to `errors`, unless the output has been downloaded.
    """
    requests_by_path = _assign_store_paths(store, files, requests, errors)
    statuses = store.link_files({path: request.source_path for path, request in requests_by_path.items()})
    large_paths = [path for path, status in statuses.items() if status.size > MAX_COPIED_BYTES]
    statuses |= store.protect_files({path: requests_by_path[path].source_path for path in large_paths})
    digests = store.compute_digests(
        {
            path: status.size
            for path, status in statuses.items()
            if status.size <= MAX_DIGESTED_BYTES and not requests_by_path[path].downloaded_file
        }
    )
    retained_outputs = []
    for path, request in requests_by_path.items():
        transfer, file, status = request.transfer, request.downloaded_file, statuses.get(path)
        if status and not file:
            version = digests.get(path, f"{transfer.attempt_id}-{status.size}-{status.mtime}")
            file = OutputFile(request.path, version, status.size, get_permissions(status.mode), request.retention)
        if status and file and file.size == status.size:
            location = file.path, store.site, store.root_directory, get_output_store_directory(transfer.base_directory)
            replica = Replica(file.version, *location, file.size, status.mtime, file.mode, transfer.task_id)
            retained_outputs.append(RetainedOutput(transfer.attempt_id, file, replica))
        elif not file:
            error = TransferError("site", f"the site could not store output {format_path(request.path)}")
            errors.setdefault(transfer.attempt_id, error)
    return retained_outputs


def _assign_store_paths(
    store: ReplicaStore, files: RunFiles, requests: Sequence[RetentionRequest], errors: dict[int, TransferError]
) -> dict[str, RetentionRequest]:
    """Return `requests` by absolute destination, except those whose path belongs to another task."""
    requests_by_path: dict[str, RetentionRequest] = {}
    replaced_replicas = []
    for request in requests:
        transfer = request.transfer
        store_directory = get_output_store_directory(transfer.base_directory)
        destination = f"{store.root_directory}/{store_directory}/{request.path}"
        replicas = files.index.find_output_replicas(request.path, store_directory)
        owners = [each.task_id for each in replicas if not files.is_task_removed(each.task_id)]
        if earlier_request := requests_by_path.get(destination):
            owners.append(earlier_request.transfer.task_id)
        if not (other_owner := next((owner for owner in owners if owner != transfer.task_id), None)):
            requests_by_path[destination] = request
            replaced_replicas += [replica for replica in replicas if replica.site == store.site]
        elif not request.downloaded_file:
            errors[transfer.attempt_id] = TransferError("output", format_owner_conflict(request.path, other_owner))
    files.index.remove_replicas(replaced_replicas)
    return requests_by_path


def format_owner_conflict(path: str, task_id: str) -> str:
    return f"output {format_path(path)} conflicts with the output of task {task_id}; make `outputs` unique per task"
