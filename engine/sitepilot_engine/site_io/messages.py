"""The messages in the queues of a site's threads. All are immutable values.

SiteDriver -> UploadThread -> ConnectionMonitor -> SchedulerThread is the route of a SubmitRequest, so that a job is
submitted only after its inputs and assignments are on the site.
"""

from msgspec import Struct

from sitepilot_engine.core.commands import AssignAttempt, AttemptRef, CheckSiteInputs
from sitepilot_engine.model.batch_jobs import JobRequest
from sitepilot_engine.staging.transfer_types import TransferSpec
from sitepilot_engine.worker import job_script, protocol
lazy from sitepilot_engine.staging.stage_in.prestaging import Prestaging


class AssignmentMessage(Struct, frozen=True):
    job_id: int
    attempt_id: int
    line: str
    staged_paths: tuple[str, ...] = ()  # uploaded files that `line` reads, relative to the root
    has_directory: bool = False  # whether the attempt's directory has been created
    subdirectories: tuple[str, ...] = ()  # to create in it, parents first


class ControlMessage(Struct, frozen=True):
    job_id: int
    line: str


class RevocationMessage(Struct, frozen=True):
    attempt_id: int
    is_job_finished: bool
    uses_protocol_1: bool = False


class Protocol1Message(Struct, frozen=True):
    """A control message for a worker of protocol 1, as the script that delivers it."""

    script: str


class ExcludedNodesMessage(Struct, frozen=True):
    nodes: tuple[str, ...]


# WorkerClient writes these to the site. Each is idempotent, so it is sent again after a connection failure.
type WorkerMessage = AssignmentMessage | ControlMessage | Protocol1Message | RevocationMessage | ExcludedNodesMessage


class TrackJob(Struct, frozen=True):
    """Start polling the job's journal."""

    job_id: int
    journal_offset: int = 0
    uses_protocol_1: bool = False


class ForgetJob(Struct, frozen=True):
    """Stop polling the job's journal."""

    job_id: int


class SetJobQueued(Struct, frozen=True):
    """Suspend the polls of a queued job's journal until its worker starts, or resume them."""

    job_id: int
    is_queued: bool


class SetPollHint(Struct, frozen=True):
    """The estimates from which the site's poll interval is computed."""

    task_duration_seconds: float = 0
    backlog_seconds: float = 0  # assigned work per slot that has not started


type PollingMessage = TrackJob | ForgetJob | SetJobQueued | SetPollHint


class SubmitRequest(Struct, frozen=True):
    """Submit one job, or one array with a member for each of `job_ids`."""

    job_ids: tuple[int, ...]
    settings: job_script.WorkerSettings
    request: JobRequest
    excluded_nodes: tuple[str, ...] = ()
    predecessor_scheduler_id: str = ""
    assigned_nodes: tuple[tuple[str, ...], ...] = ()
    archive_paths: tuple[str, ...] = ()  # what the scheduler must transfer if `shared_files` is false


class UploadRequest(Struct, frozen=True):
    """Upload the inputs of `transfer_spec`, then send the assignment for `command`."""

    command: AssignAttempt
    transfer_spec: TransferSpec
    allows_prestaging: bool = False


class SiteInputRequest(Struct, frozen=True):
    """Verify the site inputs of `attempt`, then forward `assignment`."""

    attempt: AttemptRef
    assignment: AssignmentMessage | UploadRequest


class CollectOutputsRequest(Struct, frozen=True):
    transfer_spec: TransferSpec
    allows_missing_outputs: bool
    retry_deadline: float  # monotonic time; a shared file system may show the outputs later than the end record
    retry_at: float = 0  # monotonic time; set after a path-specific local error


class CollectCheckpointRequest(Struct, frozen=True):
    transfer_spec: TransferSpec
    has_crashed: bool


class DeleteConsumedOutputsRequest(Struct, frozen=True):
    """Delete the temporary outputs of which `done_task` was the last reader."""

    done_task: tuple[str, int]


type MonitorMessage = WorkerMessage | PollingMessage | SubmitRequest
type UploadMessage = UploadRequest | SubmitRequest
type SiteInputMessage = CheckSiteInputs | SiteInputRequest | SubmitRequest
type VerifiedMessage = AssignmentMessage | UploadMessage
type DownloadMessage = CollectOutputsRequest | CollectCheckpointRequest


def build_assignment_message(
    command: AssignAttempt,
    transfer: TransferSpec,
    stage_in_command: str,
    staged_paths: tuple[str, ...] = (),
    prestaging: Prestaging | None = None,
) -> AssignmentMessage:
    line = protocol.format_assignment(
        transfer.attempt_id,
        transfer.task_id,
        transfer.task_spec,
        stage_in_command,
        command.walltime,
        command.min_remaining_walltime,
        command.idle_timeout,
        prestaging.format_test() if prestaging else "",
    )
    has_directory, subdirectories = (bool(prestaging.files), prestaging.directories) if prestaging else (False, ())
    return AssignmentMessage(
        command.attempt.job_id, transfer.attempt_id, line, staged_paths, has_directory, subdirectories
    )
