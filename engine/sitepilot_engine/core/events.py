"""The inputs of the core. They name attempts and jobs by id, so that a late event for an ended one is dropped."""

from typing import Literal

from msgspec import Struct

from sitepilot_engine.model.batch_jobs import CancelMethod, EnclosingAllocation, JobReport, NodeType, SubmitError
from sitepilot_engine.model.reasons import Message

type TransferErrorKind = Literal["input", "output", "site"]
type WorkerReportType = Literal["paused", "alive", "error", "signalled", "exited", "allocated", "released"]
type EndCause = Literal["", "walltime", "idle", "kill", "prepare", "container", "lost", "full", "memory", "open-output"]


class SchedulerCapabilities(Struct, frozen=True):
    max_array_size: int = 1
    can_exclude: bool = False  # nodes, from a job
    can_depend: bool = False  # a job can wait for another to end
    max_walltimes: dict[str, float] = {}  # by queue; "" is the default queue
    arrays_always_restart: bool = False  # an array cannot be marked as not restartable
    node_types: dict[str, NodeType] = {}  # by queue; "" is the default queue
    allocation: EnclosingAllocation | None = None


class Tick(Struct, frozen=True):
    """The end of a batch of events. The core then evaluates domains, schedules tasks and checks its timers."""


class ResumedFromSuspend(Struct, frozen=True):
    """The engine's process was suspended, so the elapsed time counts towards no timeout."""


class SiteConnecting(Struct, frozen=True):
    site: str


class SiteConnected(Struct, frozen=True):
    site: str
    root_directory: str
    capabilities: SchedulerCapabilities


class SiteDisconnected(Struct, frozen=True):
    site: str
    reason: str
    needs_login: bool = False


class TransferFailed(Struct, frozen=True):
    """File transfers fail repeatedly, although the site is connected."""

    site: str
    reason: str


class PollCompleted(Struct, frozen=True):
    """Every journal record that the site's workers had written by `at` has been reported."""

    site: str
    at: float


class JobsSubmitted(Struct, frozen=True):
    job_ids: tuple[int, ...]
    scheduler_ids: tuple[str, ...]
    excluded_nodes: tuple[str, ...] = ()
    warning: str = ""  # what the scheduler printed although it accepted the jobs


class SubmissionFailed(Struct, frozen=True):
    job_ids: tuple[int, ...]
    error: SubmitError
    excluded_nodes: tuple[str, ...] = ()


class StatusQueryCompleted(Struct, frozen=True):
    site: str
    requested_at: float
    reports: list[JobReport]  # the queue, and the history of the jobs that have left it
    capabilities: SchedulerCapabilities | None = None  # if more is known than in SiteConnected


class StatusQueryFailed(Struct, frozen=True):
    site: str
    reason: str


class CancelCompleted(Struct, frozen=True):
    """The result of one cancel command. Only a later status query shows that the jobs have ended."""

    site: str
    job_ids: tuple[int, ...]
    method: CancelMethod
    error: str = ""  # empty if the scheduler acknowledged the command


class WorkerStarted(Struct, frozen=True):
    job_id: int
    at: float
    node: str


class WorkerReported(Struct, frozen=True):
    """A worker's journal record about itself.

    paused: it waits for a "resume" message. alive: the reply to a ping. error: it cannot run tasks on its node.
    signalled: its job is being terminated externally. exited: neither it nor any task process is alive.
    allocated: the job has `text` cores, more than it requested. released: the launcher of its node `text` has exited.
    """

    job_id: int
    at: float
    message_type: WorkerReportType
    text: str = ""


class JournalRead(Struct, frozen=True):
    job_id: int
    offset: int


class ControlWriteFailed(Struct, frozen=True):
    """A control message for the job's worker was not stored on the site. It is written again."""

    job_id: int


class AttemptStarted(Struct, frozen=True):
    attempt_id: int
    at: float


class AttemptEnded(Struct, frozen=True):
    attempt_id: int
    at: float
    exit_code: int
    cause: EndCause = ""  # overrides `exit_code`
    stderr: str = ""
    cpu_seconds: float | None = None
    max_rss_bytes: int | None = None


class UsageSampled(Struct, frozen=True):
    """The usage so far of a running attempt."""

    attempt_id: int
    at: float
    cpu_seconds: float | None
    max_rss_bytes: int | None
    idle_seconds: float = 0  # since it last used CPU or wrote anything; 0 until the worker considers it idle


class RevocationCompleted(Struct, frozen=True):
    attempt_id: int
    is_revoked: bool  # false: a worker holds the claim
    is_job_finished: bool  # copied from the command


class AssignmentFailed(Struct, frozen=True):
    attempt_id: int
    kind: TransferErrorKind
    reason: str


class SiteInputsChecked(Struct, frozen=True):
    site: str
    group: str
    missing_task_numbers: list[int]
    first_missing_path: str


class SiteInputMissing(Struct, frozen=True):
    """The attempt's assignment was not sent, because its site lacks `path`."""

    attempt_id: int
    path: str


class AssignmentDeferred(Struct, frozen=True):
    """The attempt was not sent to its job, because an input is unavailable. InputsAvailable follows."""

    attempt_id: int
    reason: str
    lost_producers: tuple[tuple[str, int], ...] = ()  # the group and number of each task whose output has no replica


class InputsAvailable(Struct, frozen=True):
    reason: str  # of the AssignmentDeferred events that it ends


class InputEdited(Struct, frozen=True):
    """A local input differs from the version that the engine has pinned."""

    path: str


class TransferProgressed(Struct, frozen=True):
    site: str
    direction: str  # "upload" or "download"
    transferred_bytes: int  # 0: the transfer has ended
    total_bytes: int  # 0: unknown


class OutputsStored(Struct, frozen=True):
    """A site holds replicas of a task's outputs."""

    site: str
    group: str
    task_number: int
    size: int


class CollectionCompleted(Struct, frozen=True):
    attempt_id: int
    error_kind: TransferErrorKind | None = None
    reason: str = ""
    has_checkpoint_advanced: bool = False  # since the checkpoint that the attempt started from


class CollectionBlocked(Struct, frozen=True):
    """An attempt's outputs cannot be written at their local destination. The download is retried."""

    attempt_id: int
    reason: str


class TasksVerified(Struct, frozen=True):
    group: str
    results: list[tuple[int, int, Message]]  # the request id, the task index, and what has changed or ""


class LocalDiskChanged(Struct, frozen=True):
    error: str  # empty once `source` can write again
    source: str = "store"  # or the name of a transfer thread


type Event = (
    Tick
    | ResumedFromSuspend
    | SiteConnecting
    | SiteConnected
    | SiteDisconnected
    | TransferFailed
    | PollCompleted
    | JobsSubmitted
    | SubmissionFailed
    | StatusQueryCompleted
    | StatusQueryFailed
    | CancelCompleted
    | WorkerStarted
    | WorkerReported
    | JournalRead
    | ControlWriteFailed
    | AttemptStarted
    | AttemptEnded
    | UsageSampled
    | RevocationCompleted
    | AssignmentFailed
    | AssignmentDeferred
    | InputsAvailable
    | InputEdited
    | OutputsStored
    | TransferProgressed
    | SiteInputsChecked
    | SiteInputMissing
    | CollectionCompleted
    | CollectionBlocked
    | TasksVerified
    | LocalDiskChanged
)
