"""The threads that upload and download a site's files, so that no transfer delays a poll or a control message."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from msgspec.structs import replace

from sitepilot_engine.core import events
from sitepilot_engine.site_io.messages import (
    AssignmentMessage,
    CollectCheckpointRequest,
    CollectOutputsRequest,
    DownloadMessage,
    SubmitRequest,
    UploadMessage,
    UploadRequest,
    build_assignment_message,
)
from sitepilot_engine.site_io.queue_thread import EventCallback, QueueThread
from sitepilot_engine.site_io.session import SiteSession
from sitepilot_engine.staging.transfer_progress import TransferProgress
from sitepilot_engine.staging.transfer_types import TransferError, TransferSpec, format_path
from sitepilot_engine.transport.interface import ConnectionFailure
lazy from sitepilot_engine.staging.replica_store import ReplicaStore
lazy from sitepilot_engine.staging.run_files import RunFiles
lazy from sitepilot_engine.staging.stage_in.uploader import InputUploader
lazy from sitepilot_engine.staging.stage_out.collector import OutputCollector

RETRY_INTERVAL_SECONDS = 1
BLOCKED_RETRY_SECONDS = 3
SITE_ERROR_GRACE_SECONDS = 30  # extends `retry_deadline` if the site fails to send outputs
MAX_BATCH_SIZE = 1000
REPORTED_FAILURE_COUNT = 5  # consecutive; fewer may be a lost connection, which ConnectionMonitor reports
MAX_REPORTED_EDIT_COUNT = 5  # for one batch
_CLOSE_CHECK_SECONDS = 0.1

type FilesGetter = Callable[[], RunFiles]
type SiteConnector = Callable[[str], SiteSession | None]  # by name; None while the site is not connected

logger = logging.getLogger(__name__)


def open_replica_store(session: SiteSession, files: RunFiles) -> ReplicaStore:
    return ReplicaStore(session.site.name, session.transport, session.root_directory, files.index)


class TransferThread[Message](QueueThread[Message]):
    """Processes messages in batches while the site is connected, and retries those that fail."""

    direction: str  # the suffix of the thread's name
    preserves_order = False  # if true, no message is processed while an earlier one awaits a retry

    def __init__(
        self,
        session: SiteSession,
        get_files: FilesGetter,
        report_events: EventCallback,
        connected_event: threading.Event,
    ) -> None:
        super().__init__(f"{session.site.name} {self.direction}", report_events)
        self._session, self._get_files, self._connected_event = session, get_files, connected_event
        self._progress = TransferProgress(self._report_progress)
        self._disk_error = ""  # of the current pass over the messages
        self._consecutive_failures = 0

    def _run_loop(self) -> None:
        messages: list[Message] = []
        while not self.is_closed:
            messages += self._take_messages(RETRY_INTERVAL_SECONDS if messages or self._check_waits() else None)
            previous_error, self._disk_error = self._disk_error, ""
            messages = self._transfer_batches(messages)
            if self._disk_error != previous_error:
                self._report_events([events.LocalDiskChanged(self._disk_error, self.name)])

    def _check_waits(self) -> bool:
        """Report the waits that have ended, and return whether any remains."""
        return False

    def _report_progress(self, transferred_bytes: int, total_bytes: int) -> None:
        site_name = self._session.site.name
        self._report_events([events.TransferProgressed(site_name, self.direction, transferred_bytes, total_bytes)])

    def _transfer_batches(self, messages: list[Message]) -> list[Message]:
        """Return the messages to retry, in their original order."""
        retry_messages: list[Message] = []
        for start in range(0, len(messages), MAX_BATCH_SIZE):
            if (retry_messages and self.preserves_order) or not self._wait_until_connected():
                return retry_messages + messages[start:]
            batch = messages[start : start + MAX_BATCH_SIZE]
            try:
                retry_messages += self._transfer_batch(batch)
                self._consecutive_failures = 0
            except ConnectionFailure as error:
                self._consecutive_failures += 1
                if self._consecutive_failures <= REPORTED_FAILURE_COUNT:
                    logger.warning("%s: retrying a batch of %d messages: %s", self.name, len(batch), error)
                if self._consecutive_failures == REPORTED_FAILURE_COUNT:
                    self._report_events([events.TransferFailed(self._session.site.name, str(error))])
                retry_messages += batch
        return retry_messages

    def _transfer_batch(self, messages: list[Message]) -> list[Message]:
        """Process `messages`, and return those to retry."""
        raise NotImplementedError

    def _wait_until_connected(self) -> bool:
        """Return False if the thread is closed first."""
        while not self.is_closed and not self._connected_event.wait(_CLOSE_CHECK_SECONDS):
            pass
        return not self.is_closed

    def _record_disk_error(self, results: Iterable[object]) -> bool:
        """Record the first local disk error among `results`, and return whether there is one."""
        for result in results:
            if isinstance(result, TransferError) and result.kind == "disk":
                self._disk_error = result.reason
                return True
        return False


class UploadThread(TransferThread[UploadMessage]):
    """Forwards each assignment after its inputs are uploaded, and each submission after the assignments before it."""

    direction = "upload"
    preserves_order = True

    def __init__(
        self,
        session: SiteSession,
        get_files: FilesGetter,
        report_events: EventCallback,
        connected_event: threading.Event,
        forward_messages: Callable[[Sequence[AssignmentMessage | SubmitRequest]], None],
        connect_site: SiteConnector,
    ) -> None:
        super().__init__(session, get_files, report_events, connected_event)
        self._forward_messages, self._connect_site = forward_messages, connect_site
        self._source_stores: dict[str, ReplicaStore] = {}
        self._waits: dict[str, tuple[TransferSpec, TransferError]] = {}  # one of the deferred attempts, by reason
        self._waits_checked_at = 0.0

    @cached_property
    def _uploader(self) -> InputUploader:
        return InputUploader(
            open_replica_store(self._session, self._get_files()),
            self._get_files(),
            self._get_source_store,
            self._progress,
        )

    def _get_source_store(self, site_name: str) -> ReplicaStore | None:
        if not (session := self._connect_site(site_name)):
            return None
        if site_name not in self._source_stores:
            self._source_stores[site_name] = open_replica_store(session, self._get_files())
        return self._source_stores[site_name]

    def _check_waits(self) -> bool:
        if self._waits and time.monotonic() - self._waits_checked_at >= RETRY_INTERVAL_SECONDS:
            for reason in [reason for reason, wait in self._waits.items() if self._uploader.is_wait_over(*wait)]:
                del self._waits[reason]
                self._report_events([events.InputsAvailable(reason)])
            self._waits_checked_at = time.monotonic()
        return bool(self._waits)

    def _transfer_batch(self, messages: list[UploadMessage]) -> list[UploadMessage]:
        transfers = [message.transfer_spec for message in messages if isinstance(message, UploadRequest)]
        results = self._uploader.upload_inputs(transfers) if transfers else {}
        if transfers and (paths := self._uploader.edited_paths):
            self._report_events([events.InputEdited(format_path(path)) for path in paths[:MAX_REPORTED_EDIT_COUNT]])
        if self._record_disk_error(results.values()):
            return messages
        short_transfers = [
            message.transfer_spec
            for message in messages
            if isinstance(message, UploadRequest)
            and message.allows_prestaging
            and isinstance(results[message.transfer_spec.attempt_id], str)
        ]
        prestagings = self._uploader.prestage_inputs(short_transfers) if short_transfers else {}
        ready_messages: list[AssignmentMessage | SubmitRequest] = []
        for message in messages:
            if isinstance(message, SubmitRequest):
                ready_messages.append(message)
                continue
            transfer = message.transfer_spec
            if isinstance(result := results[transfer.attempt_id], str):
                staged_paths = tuple(self._uploader.get_staged_paths(transfer.attempt_id))
                prestaging = prestagings.get(transfer.attempt_id)
                ready_messages.append(
                    build_assignment_message(message.command, transfer, result, staged_paths, prestaging)
                )
            elif result.kind == "unavailable":
                self._waits[result.reason] = transfer, result
                self._report_events(
                    [events.AssignmentDeferred(transfer.attempt_id, result.reason, result.lost_producers)]
                )
            else:
                kind: events.TransferErrorKind = "site" if result.kind == "site" else "input"
                self._report_events([events.AssignmentFailed(transfer.attempt_id, kind, result.reason)])
        self._forward_messages(ready_messages)
        return []


class DownloadThread(TransferThread[DownloadMessage]):
    direction = "download"

    @cached_property
    def _collector(self) -> OutputCollector:
        store = open_replica_store(self._session, self._get_files())
        return OutputCollector(store, self._get_files(), self._session.can_write, self._progress)

    def _transfer_batch(self, messages: list[DownloadMessage]) -> list[DownloadMessage]:
        retry_messages = self._collect_outputs(
            [message for message in messages if isinstance(message, CollectOutputsRequest)]
        )
        for message in messages:
            if isinstance(message, CollectCheckpointRequest) and not self._collect_checkpoint(message):
                retry_messages.append(message)
        return retry_messages

    def _collect_checkpoint(self, request: CollectCheckpointRequest) -> bool:
        """Return False if a local disk error requires a retry."""
        result = self._collector.collect_checkpoint(request.transfer_spec, has_crashed=request.has_crashed)
        if self._record_disk_error([result]):
            return False
        attempt_id = request.transfer_spec.attempt_id
        self._report_events([events.CollectionCompleted(attempt_id, has_checkpoint_advanced=result is True)])
        return True

    def _collect_outputs(self, requests: list[CollectOutputsRequest]) -> list[DownloadMessage]:
        """Collect the `requests` that are due, and return those to retry."""
        now = time.monotonic()
        retry_requests: list[DownloadMessage] = [request for request in requests if request.retry_at > now]
        if not (due_requests := [request for request in requests if request.retry_at <= now]):
            return retry_requests
        errors = self._collector.collect_outputs(
            [request.transfer_spec for request in due_requests],
            allow_missing_outputs={
                request.transfer_spec.attempt_id
                for request in due_requests
                if request.allows_missing_outputs and now >= request.retry_deadline
            },
        )
        new_events: list[events.Event] = []
        for request in due_requests:
            attempt_id = request.transfer_spec.attempt_id
            if (error := errors[attempt_id]) is None:
                if size := self._collector.retained_sizes[attempt_id]:
                    new_events.append(
                        events.OutputsStored(self._session.site.name, *request.transfer_spec.task_key, size)
                    )
                new_events.append(events.CollectionCompleted(attempt_id))
            elif error.is_path_specific:
                new_events.append(events.CollectionBlocked(attempt_id, error.reason))
                retry_requests.append(replace(request, retry_at=time.monotonic() + BLOCKED_RETRY_SECONDS))
            elif error.kind == "disk":
                self._disk_error = error.reason
                retry_requests.append(request)
            elif _is_retryable(request, error, now):
                retry_requests.append(request)
            else:
                kind: events.TransferErrorKind = "site" if error.kind == "site" else "output"
                new_events.append(events.CollectionCompleted(attempt_id, kind, error.reason))
        self._report_events(new_events)
        return retry_requests


def _is_retryable(request: CollectOutputsRequest, error: TransferError, now: float) -> bool:
    grace_seconds = SITE_ERROR_GRACE_SECONDS if error.kind == "site" else 0
    return not error.is_final and now < request.retry_deadline + grace_seconds
