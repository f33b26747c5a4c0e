"""The outputs of the core: ids and values only. None is executed before the changes that led to it are stored."""

from typing import Literal

from msgspec import Struct

from sitepilot_engine.model.batch_jobs import CancelMethod, JobRequest, JobTemplate
from sitepilot_engine.model.plan import PinnedSpecification

type ControlMessageType = Literal["resume", "walltime", "kill", "keep_alive", "drain", "stop", "ping"]


class AttemptRef(Struct, frozen=True):
    """Identifies an attempt, and the task specification that it was started with."""

    id: int
    job_id: int
    group: str
    task_number: int
    pinned: PinnedSpecification | None  # None: the current catalog describes it
    copies_large_inputs: bool = False


class SubmitJobs(Struct, frozen=True, kw_only=True):
    """Submit one job, or one array with a member for each of `job_ids`."""

    site: str
    job_ids: tuple[int, ...]
    name: str
    template: JobTemplate
    request: JobRequest
    slot_count: int
    max_consecutive_failures: int
    excluded_nodes: tuple[str, ...]
    predecessor_scheduler_id: str
    assigned_nodes: tuple[tuple[str, ...], ...] = ()  # for each job, if the core chooses its nodes
    binds_cpus: bool = False  # no other job's slots are bound to the same CPUs


class AssignAttempt(Struct, frozen=True):
    """Upload the attempt's inputs, and add it to its job's queue."""

    site: str
    attempt: AttemptRef
    walltime: float | None
    min_remaining_walltime: float  # of the job, unless this is its first attempt
    idle_timeout: float | None = None


class RevokeAssignment(Struct, frozen=True):
    """Take the attempt's claim, unless a worker has. The reply is RevocationCompleted."""

    site: str
    attempt_id: int
    job_id: int
    is_job_finished: bool


class ControlWorker(Struct, frozen=True):
    """Send a control message to the job's worker.

    resume N: continue until N consecutive quick failures. walltime S: the job's limit is S seconds. kill A: kill
    attempt A. keep_alive S: stay for S seconds when idle. drain: start nothing more. stop: kill every attempt and
    exit. ping: append an "alive" record.
    """

    site: str
    job_id: int
    message_type: ControlMessageType
    argument: int = 0


class SetExcludedNodes(Struct, frozen=True):
    """Replace the list of nodes on which workers start nothing."""

    site: str
    nodes: tuple[str, ...]


class QueryJobStatus(Struct, frozen=True):
    site: str
    history_scheduler_ids: tuple[str, ...]  # jobs whose history is required if they have left the queue


class ReleaseJobs(Struct, frozen=True):
    """Let jobs start that were submitted on hold. It has no reply: a status query shows whether to repeat it."""

    site: str
    scheduler_ids: tuple[str, ...]


class CancelJobs(Struct, frozen=True):
    site: str
    scheduler_ids: tuple[str, ...]
    method: CancelMethod
    job_ids: tuple[int, ...] = ()  # parallel to scheduler_ids
    is_batched: bool = True  # false: one command for each job, so that one error or timeout affects no other


class CollectOutputs(Struct, frozen=True):
    """Download the outputs of an attempt that exited 0. The reply is CollectionCompleted."""

    site: str
    attempt: AttemptRef
    trust_exit_code: bool


class CollectCheckpoint(Struct, frozen=True):
    """Download the checkpoint of an attempt that did not succeed. The reply is CollectionCompleted."""

    site: str
    attempt: AttemptRef
    has_crashed: bool  # the command itself failed, so the checkpoint may be corrupt


class CheckSiteInputs(Struct, frozen=True):
    """Find which of the tasks lack a site input there. The reply is SiteInputsChecked."""

    site: str
    group: str
    task_numbers: list[int]


class CleanUpAttempt(Struct, frozen=True):
    """Delete the site's copies of a successful attempt's files."""

    site: str
    attempt_id: int


class PruneAttempt(Struct, frozen=True):
    """Delete the unchanged input copies, empty logs and empty directory of an attempt that has ended."""

    site: str
    attempt_id: int
    has_inputs: bool


type Command = (
    SubmitJobs
    | AssignAttempt
    | RevokeAssignment
    | ControlWorker
    | SetExcludedNodes
    | QueryJobStatus
    | ReleaseJobs
    | CancelJobs
    | CollectOutputs
    | CollectCheckpoint
    | CheckSiteInputs
    | CleanUpAttempt
    | PruneAttempt
)
