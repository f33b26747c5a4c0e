"""Downloads the stdout and stderr logs of attempts into the run directory."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from sitepilot_engine.filesystem import create_private_directory, sync_paths
from sitepilot_engine.staging.script_runner import ScriptRunner
from sitepilot_engine.staging.stage_out.downloader import DownloadRequest, download_files
from sitepilot_engine.staging.stage_out.log_paths import get_local_log_path
from sitepilot_engine.staging.stage_out.output_listing import OutputLister
from sitepilot_engine.staging.transfer_progress import TransferProgress
from sitepilot_engine.staging.transfer_types import DISK_ERRORS, SiteOperationError, TransferError, classify_disk_error
from sitepilot_engine.transport.interface import Transport

_PARTIAL_SUFFIX = ".part"


def collect_all_logs(transport: Transport, root_directory: str, run_path: Path) -> TransferError | None:
    """Download every log that remains on the site. Return the first error if some were not downloaded."""
    first_error = None
    try:
        for log_paths in OutputLister(ScriptRunner(transport, root_directory)).list_all_logs():
            requests = {
                index: DownloadRequest(logs=prepare_log_destinations(root_directory, run_path, [log_path]))
                for index, log_path in enumerate(log_paths)
            }
            try:
                errors = download_files(transport, requests, TransferProgress())
                partial_paths = list_partial_logs(request for index, request in requests.items() if index not in errors)
                sync_paths(partial_paths)
                sync_paths(commit_logs(partial_paths))
            finally:
                remove_partial_logs(requests.values())
            first_error = first_error or next(iter(errors.values()), None)
    except SiteOperationError as failure:
        return failure.transfer_error
    except DISK_ERRORS as error:
        return classify_disk_error(error)
    return first_error


def prepare_log_destinations(root_directory: str, run_path: Path, log_paths: Iterable[str]) -> dict[str, str]:
    """Map the absolute path of each of `log_paths`, which are relative to the root, to a temporary local path."""
    destinations = {}
    for log_path in log_paths:
        attempt_id, _, stream = log_path.rpartition("/")[2].partition(".")
        if attempt_id.isdecimal():
            destination = get_local_log_path(run_path.absolute(), int(attempt_id), "out" if stream == "out" else "err")
            create_private_directory(destination.parent)
            destinations[f"{os.path.normpath(root_directory)}/{log_path}"] = f"{destination}{_PARTIAL_SUFFIX}"
    return destinations


def list_partial_logs(requests: Iterable[DownloadRequest]) -> list[str]:
    return [path for request in requests for path in request.logs.values()]


def commit_logs(partial_paths: Sequence[str]) -> set[str]:
    """Give the flushed downloads their final names, and return the directories to flush."""
    for path in partial_paths:
        os.replace(path, path.removesuffix(_PARTIAL_SUFFIX))
    shards = set(map(os.path.dirname, partial_paths))
    return {str(ancestor) for shard in shards for ancestor in Path(shard, "_").parents[:3]}


def remove_partial_logs(requests: Iterable[DownloadRequest]) -> None:
    for path in list_partial_logs(requests):
        with suppress(OSError):
            os.unlink(path)
