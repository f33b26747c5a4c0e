"""Writes messages to a site's workers and reads their journals, in one round trip."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, KeysView, Sequence
from itertools import batched
from shlex import quote
from typing import TypeGuard

from msgspec.structs import replace

from sitepilot_engine.core import events
from sitepilot_engine.model.command_result import CommandResult
from sitepilot_engine.model.login_prompts import PromptCallback
from sitepilot_engine.model.site_layout import (
    EXCLUDED_NODES_PATH,
    get_assignments_path,
    get_attempt_directory,
    get_control_path,
    get_job_directory,
)
from sitepilot_engine.site_io.fencing import FencingToken
from sitepilot_engine.site_io.messages import (
    AssignmentMessage,
    ControlMessage,
    ExcludedNodesMessage,
    Protocol1Message,
    RevocationMessage,
    WorkerMessage,
)
from sitepilot_engine.site_io.session import SiteSession, SiteUnusableError, format_write_error
from sitepilot_engine.staging.shell_scripts import chunk_arguments
from sitepilot_engine.worker import journal_parser, protocol, protocol_1

MAX_PATHS_PER_COMMAND = 2000


class WorkerClient:
    """Blocks on I/O, and is not thread-safe."""

    def __init__(self, session: SiteSession, fencing_token: FencingToken | None = None) -> None:
        self._session = session
        self._fencing_token = fencing_token or FencingToken()
        self._verified_token = ""
        self._journal_offsets: dict[int, int] = {}  # bytes read, by job id
        self._protocol_1_job_ids: set[int] = set()
        self._unwritten_messages: list[ControlMessage] = []  # sent again until they can be read back

    @property
    def tracked_job_ids(self) -> KeysView[int]:
        return self._journal_offsets.keys()

    @property
    def has_unwritten_messages(self) -> bool:
        return bool(self._unwritten_messages)

    def connect(self, prompt_user: PromptCallback) -> None:
        """Log in, verify the site's fencing token, and prepare the root directory."""
        self._session.connect(prompt_user)
        self._verified_token = self._fencing_token.verify_site_token(self._session)
        self._session.prepare_root_directory()

    def track_job(self, job_id: int, journal_offset: int = 0, *, uses_protocol_1: bool = False) -> None:
        self._journal_offsets[job_id] = journal_offset
        if uses_protocol_1:
            self._protocol_1_job_ids.add(job_id)

    def forget_job(self, job_id: int) -> None:
        self._journal_offsets.pop(job_id, None)

    def exchange_messages(
        self, messages: Sequence[WorkerMessage], polled_job_ids: Collection[int]
    ) -> list[events.Event]:
        """Write `messages`, read the journals of `polled_job_ids`, and return the resulting events.

        After a ConnectionFailure, the same call can be repeated and loses no record.
        """
        messages = [
            *(message for message in self._unwritten_messages if message.job_id in self.tracked_job_ids),
            *messages,
        ]
        offsets = {job_id: self._journal_offsets[job_id] for job_id in polled_job_ids}
        commands = [*_build_write_commands(messages), *self._build_poll_commands(offsets)]
        result = self._run_guarded_script("\n".join(commands))
        new_events = self._attribute_failures_to_full_disk(self._parse_journals(result.stdout, offsets))
        self._journal_offsets.update(offsets)  # only after the last call that can raise ConnectionFailure
        status_lines = set(result.stdout.partition(b"\x1e")[0].decode(errors="replace").splitlines())
        new_events += _parse_write_results(messages, status_lines, result.error_output)
        new_events += self._retain_unwritten_messages(messages, status_lines)
        return new_events

    def take_started_job_ids(self) -> list[int]:
        """Return the jobs whose workers have started since the last call. One may be lost if the connection fails."""
        return list(map(int, re.findall(r"(?m)^started/(\d+)$", self._run_guarded_script("sp_take_started_jobs").text)))

    def _run_guarded_script(self, script: str) -> CommandResult:
        """Run `script` if this engine still owns the root and can read it.

        Otherwise a deleted root or a failed file system would be indistinguishable from journals with no new records.
        """
        result = self._session.run_script(
            "files",
            f"if ! {self._fencing_token.build_renewal_command(self._verified_token)}; then echo fenced\n"
            f"elif ! sp_is_root_readable {protocol.get_worker_filename()}; then echo root_missing\n"
            f"else\n{script}\nfi",
        )
        if result.stdout == b"root_missing\n":
            raise SiteUnusableError(f"{self._session.root_directory} does not exist, or cannot be read")
        if result.stdout == b"fenced\n":
            raise SiteUnusableError(f"another engine has replaced the fencing token in {self._session.root_directory}")
        return result

    def _build_poll_commands(self, offsets: dict[int, int]) -> Iterator[str]:
        for job_ids in batched(offsets, MAX_PATHS_PER_COMMAND, strict=False):
            if not self._session.site.shared_files:
                yield f"sp_extract_results {' '.join(map(get_job_directory, job_ids))}"
            yield f"sp_poll_journals {' '.join(f'{job_id}={offsets[job_id]}' for job_id in job_ids)}"

    def _parse_journals(self, output: bytes, offsets: dict[int, int]) -> list[events.Event]:
        """Return the events in the poll's `output`, and advance `offsets` past them."""
        journal_events: list[events.Event] = []
        for job_id, lines in journal_parser.split_poll_output(output):
            if job_id in offsets:
                offsets[job_id] += len(lines)
                is_protocol_1 = job_id in self._protocol_1_job_ids
                parse_records = protocol_1.parse_records if is_protocol_1 else journal_parser.parse_records
                journal_events += parse_records(job_id, lines, self._session.clock_offset)
                journal_events.append(events.JournalRead(job_id, offsets[job_id]))
        return journal_events

    def _attribute_failures_to_full_disk(self, journal_events: list[events.Event]) -> list[events.Event]:
        """Set cause="full" on failures if a test write fails: a task on a full disk often cannot write its stderr."""
        has_failure = any(map(_is_unexplained_failure, journal_events))
        if not has_failure or not self._session.site.shared_files or self._session.can_write():
            return journal_events
        return [replace(event, cause="full") if _is_unexplained_failure(event) else event for event in journal_events]

    def _retain_unwritten_messages(
        self, messages: Sequence[WorkerMessage], status_lines: set[str]
    ) -> list[events.ControlWriteFailed]:
        """Keep the control messages that were not stored for the next exchange, and return one event per job."""
        distinct_messages = dict.fromkeys(message for message in messages if isinstance(message, ControlMessage))
        self._unwritten_messages = [
            message for message in distinct_messages if f"control_unwritten {message.job_id}" in status_lines
        ]
        return [
            events.ControlWriteFailed(job_id) for job_id in {message.job_id for message in self._unwritten_messages}
        ]


def _build_write_commands(messages: Sequence[WorkerMessage]) -> Iterator[str]:
    """Yield the sh for `messages`, with one append per job and file."""
    assignments_by_job: dict[int, list[AssignmentMessage]] = defaultdict(list)
    control_lines_by_job: dict[int, list[str]] = defaultdict(list)
    revoked_ids: dict[bool, list[int]] = defaultdict(list)  # by `is_job_finished`
    protocol_1_revoked_ids: dict[bool, list[int]] = defaultdict(list)
    for message in messages:
        match message:
            case AssignmentMessage():
                assignments_by_job[message.job_id].append(message)
            case ControlMessage():
                control_lines_by_job[message.job_id].append(message.line)
            case Protocol1Message():
                yield message.script
            case RevocationMessage(uses_protocol_1=True):
                protocol_1_revoked_ids[message.is_job_finished].append(message.attempt_id)
            case RevocationMessage():
                revoked_ids[message.is_job_finished].append(message.attempt_id)
            case ExcludedNodesMessage():
                yield protocol.build_write_command(EXCLUDED_NODES_PATH, "".join(f"{node}\n" for node in message.nodes))
    for is_job_finished, attempt_ids in protocol_1_revoked_ids.items():
        yield protocol_1.build_revocation_script(attempt_ids, has_worker_exited=is_job_finished)
    for is_job_finished, attempt_ids in revoked_ids.items():
        yield f"sp_revoke_assignments {int(is_job_finished)} {' '.join(map(str, attempt_ids))}"
    yield from _build_assignment_commands(assignments_by_job)
    for job_id, lines in control_lines_by_job.items():
        append_command = protocol.build_append_command(get_control_path(job_id), lines)
        yield f"{append_command} || echo control_unwritten {job_id}"


def _build_assignment_commands(assignments_by_job: dict[int, list[AssignmentMessage]]) -> Iterator[str]:
    all_assignments = [assignment for assignments in assignments_by_job.values() for assignment in assignments]
    directories = (get_attempt_directory(each.attempt_id) for each in all_assignments if not each.has_directory)
    yield "sp_has_directories=true"
    for paths in chunk_arguments(directories):  # -p costs a request to the file server for each path component
        yield f"mkdir {paths} 2>/dev/null || mkdir -p {paths} || sp_has_directories=false"
    subdirectories = (
        quote(f"{get_attempt_directory(each.attempt_id)}/{path}")
        for each in all_assignments
        for path in each.subdirectories
    )
    yield from (f"mkdir {paths} 2>/dev/null" for paths in chunk_arguments(subdirectories))  # or else the slot does
    for job_id, assignments in assignments_by_job.items():
        lines = (assignment.line for assignment in assignments)
        append_command = protocol.build_append_command(get_assignments_path(job_id), lines)
        yield f"$sp_has_directories && {append_command} || echo assignments_unwritten {job_id}"


def _parse_write_results(
    messages: Sequence[WorkerMessage], status_lines: set[str], error_output: str
) -> Iterator[events.Event]:
    for message in messages if status_lines else ():
        if isinstance(message, RevocationMessage):
            is_revoked = f"revoked {message.attempt_id}" in status_lines
            yield events.RevocationCompleted(message.attempt_id, is_revoked, message.is_job_finished)
        elif isinstance(message, AssignmentMessage) and f"assignments_unwritten {message.job_id}" in status_lines:
            yield events.AssignmentFailed(message.attempt_id, "site", format_write_error(error_output))


def _is_unexplained_failure(event: events.Event) -> TypeGuard[events.AttemptEnded]:
    return isinstance(event, events.AttemptEnded) and event.exit_code != 0 and not event.cause
