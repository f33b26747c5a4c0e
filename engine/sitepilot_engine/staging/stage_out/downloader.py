"""Downloads the files of many attempts to temporary local paths, in one tar stream."""

import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable

from msgspec import Struct, field

from sitepilot_engine.filesystem import start_writeback
from sitepilot_engine.staging import tar_stream
from sitepilot_engine.staging.manifests import MAX_COPIED_BYTES
from sitepilot_engine.staging.shell_scripts import IDLE_TIMEOUT_SECONDS, build_script, chunk_arguments, quote_word
from sitepilot_engine.staging.transfer_progress import TransferProgress
from sitepilot_engine.staging.transfer_types import TransferError, build_site_error, classify_disk_error, format_path
from sitepilot_engine.transport.interface import Transport
from sitepilot_engine.transport.stream import ScriptStream

FLUSH_INTERVAL_BYTES = 32 << 20


class DownloadRequest(Struct):
    """The files of one attempt. `files` and `logs` map absolute remote paths to local paths in existing directories."""

    archive_roots: list[str] = field(default_factory=list)  # arguments for tar that cover all of `files`
    files: dict[str, str] = field(default_factory=dict)
    logs: dict[str, str] = field(default_factory=dict)  # may grow during the download; stored with mode 0600


def download_files(
    transport: Transport,
    requests: dict[int, DownloadRequest],
    progress: TransferProgress,
    redirect_large_file: Callable[[str], str] = str,
    *,
    can_retry: bool = True,
) -> dict[int, TransferError]:
    """Download `requests`, keyed by attempt id, and return an error for each one that is incomplete.

    `redirect_large_file` maps the local path of a large file to the path that it is written to instead.
    """
    requests = {attempt_id: request for attempt_id, request in requests.items() if request.files or request.logs}
    if not requests:
        return {}
    with ScriptStream(transport, _build_archive_script(requests.values()), IDLE_TIMEOUT_SECONDS) as stream:
        stream.end_input()
        extractor = _ArchiveExtractor(requests, redirect_large_file)

        def read_chunk(size: int) -> bytes:
            progress.add_bytes(len(chunk := stream.read1(size)))
            return chunk

        try:
            extractor.extract_members(tar_stream.TarReader(read_chunk))
        except tar_stream.CorruptArchiveError:
            while stream.read1(tar_stream.CHUNK_SIZE):
                pass
        result = stream.finish()
    errors = extractor.errors
    if result.exit_code and (can_retry or len(requests) > 1):
        # tar pads a file that it cannot read completely, so the failed request is found by bisection.
        # A single request is retried too: on NFS, a file that was just closed can appear to change.
        remaining_requests = [
            (attempt_id, request) for attempt_id, request in requests.items() if attempt_id not in errors
        ]
        for half in (
            remaining_requests[: len(remaining_requests) // 2],
            remaining_requests[len(remaining_requests) // 2 :],
        ):
            errors |= download_files(transport, dict(half), progress, redirect_large_file, can_retry=False)
        return errors
    for name, targets in extractor.pending_members.items():
        for attempt_id, *_ in targets:
            errors.setdefault(attempt_id, build_site_error(f"send {format_path('/' + name)}", result))
    if result.exit_code:
        errors.setdefault(next(iter(requests)), build_site_error("send outputs", result))
    return errors


def _build_archive_script(requests: Iterable[DownloadRequest]) -> str:
    archive_roots: dict[str, None] = {}
    logs: list[str] = []
    for request in requests:
        archive_roots |= dict.fromkeys(request.archive_roots)
        logs += request.logs
    lines = [
        f"write_archive {chunk} || status=1"
        for chunk in chunk_arguments(quote_word(f".{path}") for path in archive_roots)
    ]
    lines += [f"write_archive {chunk}" for chunk in chunk_arguments(quote_word(f".{path}") for path in logs)]
    return build_script("stage_out/output_files", "", ["status=0", *lines, "exit $status"])


class _ArchiveExtractor:
    """Extracts only requested members, to the requested local paths. Member names never determine a destination."""

    def __init__(self, requests: dict[int, DownloadRequest], redirect_large_file: Callable[[str], str]) -> None:
        self._redirect_large_file = redirect_large_file
        self.errors: dict[int, TransferError] = {}
        self.pending_members: dict[str, list[tuple[int, str, int]]] = defaultdict(list)
        self._extracted_paths: dict[str, str] = {}
        for attempt_id, request in requests.items():
            for files, mode_mask in ((request.files, 0o777), (request.logs, 0o600)):
                for remote_path, local_path in files.items():
                    self.pending_members[remote_path[1:]].append((attempt_id, local_path, mode_mask))

    def extract_members(self, reader: tar_stream.TarReader) -> None:
        for member in reader.iter_members():
            targets = self.pending_members.get(member.name)
            hard_link_source = (
                self._extracted_paths.get(member.link_target) if member.type_flag == tar_stream.HARD_LINK_TYPE else None
            )
            if not targets or not (hard_link_source or member.type_flag == tar_stream.FILE_TYPE):
                continue
            for attempt_id, local_path, mode_mask in targets:
                try:
                    if hard_link_source:
                        shutil.copy2(hard_link_source, local_path)
                    elif attempt_id not in self.errors and local_path == targets[0][1]:
                        path = self._redirect_large_file(local_path) if member.size > MAX_COPIED_BYTES else local_path
                        _write_member(path, member, mode_mask, reader.iter_content())
                        hard_link_source = self._extracted_paths[member.name] = path
                    else:
                        self.errors.setdefault(attempt_id, self.errors[targets[0][0]])
                except OSError as error:
                    self.errors[attempt_id] = classify_disk_error(error)
            del self.pending_members[member.name]


def _write_member(path: str, member: tar_stream.TarMember, mode_mask: int, content: Iterable[memoryview]) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, member.mode & mode_mask | 0o600)
    try:
        unflushed_bytes = 0
        for chunk in content:
            unflushed_bytes += len(chunk)
            while chunk:
                chunk = chunk[os.write(descriptor, chunk) :]
            if unflushed_bytes > FLUSH_INTERVAL_BYTES:
                start_writeback(descriptor)
                unflushed_bytes = 0
        os.utime(descriptor, (member.mtime, member.mtime))
    finally:
        os.close(descriptor)
