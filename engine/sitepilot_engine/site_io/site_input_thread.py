"""The thread that verifies site inputs: a group's at the first login, and each attempt's before its assignment."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property

from sitepilot_engine.core import events
from sitepilot_engine.core.commands import CheckSiteInputs
from sitepilot_engine.site_io.messages import SiteInputMessage, SiteInputRequest, SubmitRequest, VerifiedMessage
from sitepilot_engine.site_io.queue_thread import EventCallback
from sitepilot_engine.site_io.session import SiteSession
from sitepilot_engine.site_io.transfer_threads import FilesGetter, TransferThread
from sitepilot_engine.staging.transfer_types import DISK_ERRORS, classify_disk_error
lazy from sitepilot_engine.site_io.site_inputs import SiteInputReader, find_missing_path
lazy from sitepilot_engine.staging.site_files import SiteInputVersions, record_versions


class SiteInputThread(TransferThread[SiteInputMessage]):
    """Forwards each assignment whose site inputs exist, and each submission after the assignments before it."""

    direction = "site inputs"
    preserves_order = True

    def __init__(
        self,
        session: SiteSession,
        get_files: FilesGetter,
        report_events: EventCallback,
        connected_event: threading.Event,
        forward_messages: Callable[[Sequence[VerifiedMessage]], None],
    ) -> None:
        super().__init__(session, get_files, report_events, connected_event)
        self._forward_messages = forward_messages

    @cached_property
    def _reader(self) -> SiteInputReader:
        return SiteInputReader.from_session(self._session)

    def _transfer_batch(self, messages: list[SiteInputMessage]) -> list[SiteInputMessage]:
        versions = self._read_versions([message for message in messages if isinstance(message, SiteInputRequest)])
        try:
            record_versions(self._get_files().run_path, versions)
        except DISK_ERRORS as error:
            self._record_disk_error([classify_disk_error(error)])
            return messages
        new_events: list[events.Event] = []
        verified_messages: list[VerifiedMessage] = []
        for message in messages:
            if isinstance(message, CheckSiteInputs):
                new_events.append(self._check_group(message))
            elif isinstance(message, SubmitRequest):
                verified_messages.append(message)
            elif missing_path := find_missing_path(versions[message.attempt.id]):
                new_events.append(events.SiteInputMissing(message.attempt.id, missing_path))
            else:
                verified_messages.append(message.assignment)
        self._report_events(new_events)
        self._forward_messages(verified_messages)
        return []

    def _read_versions(self, requests: list[SiteInputRequest]) -> dict[int, SiteInputVersions]:
        """Return the versions by attempt id."""
        attempts_by_group = defaultdict(list)
        for request in requests:
            attempts_by_group[request.attempt.group].append(request.attempt)
        return {
            attempt.id: versions
            for group, attempts in attempts_by_group.items()
            for attempt, (_, versions) in zip(
                attempts,
                self._reader.iter_versions(
                    self._get_files().catalog, group, [attempt.task_number for attempt in attempts]
                ),
                strict=True,
            )
        }

    def _check_group(self, command: CheckSiteInputs) -> events.SiteInputsChecked:
        missing_numbers, first_missing_path = [], ""
        for number, versions in self._reader.iter_versions(
            self._get_files().catalog, command.group, command.task_numbers
        ):
            if missing_path := find_missing_path(versions):
                missing_numbers.append(number)
                first_missing_path = first_missing_path or missing_path
        return events.SiteInputsChecked(command.site, command.group, missing_numbers, first_missing_path)
