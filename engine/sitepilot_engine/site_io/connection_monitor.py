"""The thread that keeps a site connected, sends messages to its workers and schedules the polls of their journals."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from sitepilot_engine import clock
from sitepilot_engine.core import events
from sitepilot_engine.model.login_prompts import PromptCallback
from sitepilot_engine.model.site_layout import get_attempt_directory
from sitepilot_engine.site_io.fencing import FencingToken
from sitepilot_engine.site_io.messages import (
    AssignmentMessage,
    ForgetJob,
    MonitorMessage,
    SetJobQueued,
    SetPollHint,
    SubmitRequest,
    TrackJob,
    WorkerMessage,
)
from sitepilot_engine.site_io.poll_backoff import QueuedJobBackoff
from sitepilot_engine.site_io.queue_thread import EventCallback, QueueThread
from sitepilot_engine.site_io.session import SiteSession, SiteUnusableError
from sitepilot_engine.site_io.worker_client import WorkerClient
from sitepilot_engine.transport.interface import ConnectionFailure, LoginRequiredError, ShellTimeoutError

MIN_BATCH_POLL_INTERVAL_SECONDS = 0.1
MIN_HOST_POLL_INTERVAL_SECONDS = 0.02
BUSY_POLL_INTERVAL_SECONDS = 0.25
MAX_POLL_INTERVAL_SECONDS = 2
MAX_JOURNAL_READS_PER_SECOND = 2000
MIN_RECONNECT_BACKOFF_SECONDS = 0.5
MAX_RECONNECT_BACKOFF_SECONDS = 60

logger = logging.getLogger(__name__)


class ConnectionMonitor(QueueThread[MonitorMessage]):
    def __init__(
        self,
        session: SiteSession,
        fencing_token: FencingToken,
        report_events: EventCallback,
        prompt_user: PromptCallback,
        get_capabilities: Callable[[], events.SchedulerCapabilities],
        forward_submissions: Callable[[Sequence[SubmitRequest]], None],
    ) -> None:
        super().__init__(f"{session.site.name} connection", report_events)
        self.connected_event = threading.Event()
        self._reconnect_event = threading.Event()
        self._session, self._site = session, session.site
        self._client = WorkerClient(session, fencing_token)
        self._prompt_user = prompt_user
        self._get_capabilities = get_capabilities
        self._forward_submissions = forward_submissions
        self._pending_messages: list[WorkerMessage] = []
        self._pending_submissions: list[SubmitRequest] = []
        self._archive_paths: dict[int, list[str]] = defaultdict(list)  # by job id, if `shared_files` is false
        self._queued_job_backoff = QueuedJobBackoff()
        self._poll_hint = SetPollHint()
        self._last_poll_at = self._last_record_at = self._last_control_at = 0.0  # monotonic times

    def request_reconnect(self) -> None:
        """End the thread's backoff, or its wait for the user after a LoginRequiredError. Any thread may call this."""
        self._reconnect_event.set()

    def close(self) -> None:
        super().close()
        self.request_reconnect()

    def _run_loop(self) -> None:
        backoff_seconds = MIN_RECONNECT_BACKOFF_SECONDS
        while not self.is_closed:
            try:
                if not self.connected_event.is_set():
                    self._connect()
                self._receive_messages(0)
                if not (self._pending_messages or self._pending_submissions):
                    self._receive_messages(self._get_poll_delay())
                self._exchange_messages()
                backoff_seconds = MIN_RECONNECT_BACKOFF_SECONDS
            except ConnectionFailure as error:
                growth_factor = 1.2 if self.connected_event.is_set() else 1.6
                self._handle_connection_failure(error, backoff_seconds)
                backoff_seconds = min(MAX_RECONNECT_BACKOFF_SECONDS, backoff_seconds * growth_factor)

    def _connect(self) -> None:
        self._client.connect(self._prompt_user)
        capabilities = self._get_capabilities()
        self._report_events([events.SiteConnected(self._site.name, self._session.root_directory, capabilities)])
        self.connected_event.set()

    def _handle_connection_failure(self, error: ConnectionFailure, backoff_seconds: float) -> None:
        """Report `error`, and wait until the next connection attempt is due."""
        was_connected = self.connected_event.is_set()
        self.connected_event.clear()
        if self.is_closed:
            return
        logger.warning("connection to %s failed: %r", self._site.name, error)
        # A new login may prompt the user, so a connection that may still be alive is tried once more first.
        if not was_connected and not isinstance(error, SiteUnusableError | ShellTimeoutError):
            self._session.close()
        self._reconnect_event.clear()
        needs_login = isinstance(error, LoginRequiredError)
        reason = str(error) if needs_login or isinstance(error, SiteUnusableError) else f"unreachable: {error}"
        self._report_events([events.SiteDisconnected(self._site.name, reason, needs_login)])
        if not self.is_closed:  # `close` may have set the event just before it was cleared
            self._reconnect_event.wait(None if needs_login else backoff_seconds)

    def _receive_messages(self, timeout_seconds: float) -> None:
        """Apply the queued polling messages, and add the others to those that await an exchange."""
        for message in self._take_messages(timeout_seconds):
            match message:
                case TrackJob():
                    self._client.track_job(
                        message.job_id, message.journal_offset, uses_protocol_1=message.uses_protocol_1
                    )
                case ForgetJob():
                    self._client.forget_job(message.job_id)
                    self._queued_job_backoff.forget_job(message.job_id)
                    self._archive_paths.pop(message.job_id, None)
                case SetJobQueued():
                    self._queued_job_backoff.set_queued(message.job_id, time.monotonic(), is_queued=message.is_queued)
                case SetPollHint():
                    self._poll_hint = message
                case SubmitRequest():
                    self._pending_submissions.append(message)
                case AssignmentMessage() if not self._site.shared_files:
                    attempt_directory = get_attempt_directory(message.attempt_id)
                    self._archive_paths[message.job_id] += [attempt_directory, *message.staged_paths]
                    self._pending_messages.append(message)
                case _:
                    self._pending_messages.append(message)

    def _exchange_messages(self) -> None:
        """Send the pending messages, poll the journals that are due, and then forward the pending submissions."""
        messages, submissions = self._pending_messages, self._pending_submissions
        has_control = bool(submissions) or not all(isinstance(message, AssignmentMessage) for message in messages)
        # Each poll causes assignments, so an assignment that caused a poll would make this a busy loop.
        is_polling = has_control or not messages or self._get_poll_delay() <= 0
        requested_at, job_ids = clock.get_time(), []
        if is_polling:
            self._last_poll_at = time.monotonic()
            if self._queued_job_backoff.is_listing_due(self._last_poll_at):
                self._queued_job_backoff.record_listing(self._client.take_started_job_ids(), self._last_poll_at)
            job_ids = self._queued_job_backoff.select_due_jobs(self._client.tracked_job_ids)
        has_control |= self._client.has_unwritten_messages
        # A submission needs an exchange too, since that verifies the fencing token.
        new_events = self._client.exchange_messages(messages, job_ids) if has_control or messages or job_ids else []
        self._pending_messages, self._pending_submissions = [], []
        if any(isinstance(event, events.JournalRead) for event in new_events):
            self._last_record_at = self._last_poll_at
        if has_control and not self._client.has_unwritten_messages:
            self._last_control_at = self._last_poll_at
        if is_polling:
            new_events.append(events.PollCompleted(self._site.name, requested_at))
        if new_events:
            self._report_events(new_events)
        self._forward_submissions(
            [
                replace(submission, archive_paths=tuple(self._archive_paths.pop(submission.job_ids[0], ())))
                for submission in submissions
            ]
        )

    def _get_poll_delay(self) -> float:
        """Return the seconds until the next poll. The interval is short after activity, and long for long tasks."""
        now, job_count = time.monotonic(), len(self._client.tracked_job_ids)
        min_interval = max(
            MIN_BATCH_POLL_INTERVAL_SECONDS if self._site.is_batch else MIN_HOST_POLL_INTERVAL_SECONDS,
            job_count / MAX_JOURNAL_READS_PER_SECOND,
        )
        workload_interval = max(
            self._poll_hint.task_duration_seconds / 100,
            (now - self._last_record_at) / 25,
            min(self._poll_hint.backlog_seconds / 4, BUSY_POLL_INTERVAL_SECONDS),
        )
        interval = max(min_interval, min(workload_interval, (now - self._last_control_at) / 2))
        if not job_count or interval > MAX_POLL_INTERVAL_SECONDS:
            interval = MAX_POLL_INTERVAL_SECONDS
        return self._last_poll_at + interval - now
