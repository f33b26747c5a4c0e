"""The thread that removes the files of finished attempts, so that a slow removal delays no transfer."""

import logging
import sqlite3
import threading
from collections.abc import Collection
from functools import cached_property

from sitepilot_engine.core.commands import CleanUpAttempt, PruneAttempt
from sitepilot_engine.site_io.messages import DeleteConsumedOutputsRequest
from sitepilot_engine.site_io.queue_thread import EventCallback, QueueThread
from sitepilot_engine.site_io.session import SiteSession
from sitepilot_engine.site_io.transfer_threads import FilesGetter, open_replica_store
from sitepilot_engine.staging.attempt_cleanup import delete_attempt_files, list_known_paths, prune_attempt_files
from sitepilot_engine.staging.script_runner import ScriptRunner
from sitepilot_engine.staging.transfer_types import SiteOperationError
from sitepilot_engine.transport.interface import ConnectionFailure
lazy from sitepilot_engine.staging.temporary_outputs import TemporaryOutputCleaner

BATCH_INTERVAL_SECONDS = 1  # a batch costs a few processes on the login node, whatever its size

logger = logging.getLogger(__name__)

type CleanupMessage = CleanUpAttempt | PruneAttempt | DeleteConsumedOutputsRequest


class CleanupThread(QueueThread[CleanupMessage]):
    def __init__(
        self,
        session: SiteSession,
        get_files: FilesGetter,
        report_events: EventCallback,
        connected_event: threading.Event,
    ) -> None:
        super().__init__(f"{session.site.name} cleanup", report_events)
        self._session, self._get_files, self._connected_event = session, get_files, connected_event
        self._flush_event = threading.Event()

    @cached_property
    def _script_runner(self) -> ScriptRunner:
        return ScriptRunner(self._session.transport, self._session.root_directory)

    @cached_property
    def _temporary_output_cleaner(self) -> TemporaryOutputCleaner:
        files = self._get_files()
        return TemporaryOutputCleaner(open_replica_store(self._session, files), files)

    def flush(self) -> None:
        """Stop waiting between batches, and stop retrying: the engine is about to exit."""
        self._flush_event.set()

    def close(self) -> None:
        super().close()
        self.flush()

    def _run_loop(self) -> None:
        messages: list[CleanupMessage] = []
        while not self.is_closed:
            messages += self._take_messages(0 if messages else None)
            if self._remove_files(messages) or self._flush_event.is_set():
                messages = []
            self._flush_event.wait(BATCH_INTERVAL_SECONDS)

    def _get_input_paths(self, command: PruneAttempt) -> Collection[str]:
        return (command.has_inputs and self._get_files().index.get_staged_paths(command.attempt_id)) or ()

    def _remove_files(self, messages: list[CleanupMessage]) -> bool:
        """Return False if `messages` must be retried."""
        if not self._connected_event.is_set():
            return False
        try:
            if known_paths := {
                message.attempt_id: list_known_paths(self._get_files().index.get_attempt_record(message.attempt_id))
                for message in messages
                if isinstance(message, CleanUpAttempt)
            }:
                delete_attempt_files(self._script_runner, known_paths)
            if input_paths := {
                message.attempt_id: self._get_input_paths(message)
                for message in messages
                if isinstance(message, PruneAttempt)
            }:
                prune_attempt_files(self._script_runner, input_paths)
            if tasks := [
                message.done_task for message in messages if isinstance(message, DeleteConsumedOutputsRequest)
            ]:
                self._temporary_output_cleaner.delete_consumed_outputs(tasks)
        except (ConnectionFailure, SiteOperationError, sqlite3.OperationalError) as error:
            logger.info("%s: retrying %d messages: %s", self.name, len(messages), error)
            return False
        return True
