"""Requests to a scheduler and its replies, independent of the scheduler."""

from collections.abc import Collection
from typing import Literal, Self

from msgspec import Struct, field
from msgspec.structs import replace

from sitepilot_engine.model.plan import Pairs

WORKER_PROTOCOL = 2  # raise it after a release if the engine and a released worker become incompatible
QUIET_AFTER_SECONDS = 30  # a batch worker whose slots have all been busy for this long reads its files less often
QUIET_POLL_INTERVAL_SECONDS = 5  # it then opens one file in each interval, and `control` at least in every second one

type TerminationCause = Literal[
    "", "exited", "killed", "walltime", "memory", "disk", "preempted", "cancelled", "node", "launch"
]
type NodeSize = tuple[int, int | None]  # cores and memory
type CancelMethod = Literal["cancel", "signal", "force"]


class JobRequest(Struct, frozen=True, kw_only=True):
    """One job's resources. `gpus` and `memory` are for each node. None leaves a limit to the queue."""

    queue: str = ""
    account: str = ""
    directives: tuple[str, ...] = ()
    nodes: int = 1
    ranks: int = 0  # MPI processes, divided evenly among the nodes; 0 for a job without MPI
    cores: int = 1  # for each rank or, without ranks, for each node
    gpus: int = 0
    walltime: float | None = None
    memory: int | None = None
    restarts: bool = True  # false: the scheduler must not restart the job

    @property
    def ranks_per_node(self) -> int:
        """The ranks on the fullest node, or 1 without ranks."""
        return -(-self.ranks // self.nodes) or 1

    @property
    def cores_per_node(self) -> int:
        return self.cores * self.ranks_per_node

    @property
    def total_cores(self) -> int:
        return self.cores * (self.ranks or self.nodes)

    def omit_resources(self, names: Collection[str]) -> Self:
        """Return this request without those of "gpus" and "memory" that are in `names`."""
        return replace(
            self, gpus=0 if "gpus" in names else self.gpus, memory=None if "memory" in names else self.memory
        )


class JobTemplate(Struct, frozen=True, cache_hash=True):
    """Only attempts with equal templates share a job."""

    request: JobRequest  # for one attempt
    setup: str
    env: Pairs
    is_packed: bool = field(name="shared")  # false: each slot of the job runs one attempt
    fills_node: bool = False  # the job is allocated whole nodes, and so has as many slots as fit on one
    worker_count: int = 1  # above 1, the scheduler's job spans that many nodes, and the core has a job for each
    slot_weight: int = 1  # the site's slots that one attempt uses


class JobReport(Struct, frozen=True, kw_only=True):
    """One job or array member, as the scheduler lists it."""

    scheduler_id: str
    name: str
    array_index: int = 0
    # unschedulable: it can never start as submitted. failed_held: stopped permanently (see `termination_cause`), but
    # listed until it is cancelled. other: suspended, exiting or unknown, and so treated as alive.
    state: Literal["queued", "held", "unschedulable", "running", "failed_held", "other", "ended"]
    raw_state: str = ""  # the scheduler's own name for the state
    reason: str = ""  # why it waits, ended or was last restarted, including the scheduler's own text
    node: str = ""
    termination_cause: TerminationCause = ""  # node: its node failed. launch: it could not be executed
    walltime: float | None = None  # the limit in force
    start_count: int = 0  # 0 if the scheduler does not report it
    overlaps_downtime: bool = False  # it is queued because its walltime reaches into planned maintenance
    awaits_release: bool = False  # it was submitted with `Submission.is_held`, and cannot have started
    down_node: str = ""  # one of its nodes that the scheduler cannot reach


class SubmitError(Struct, frozen=True):
    # full: a limit on queued jobs was reached. down: the server is unreachable. refused: the request was rejected.
    # No job exists after any of those. indeterminate: the job may exist.
    kind: Literal["full", "down", "refused", "indeterminate"]
    reason: str


class NodeType(Struct, frozen=True):
    """The most common node of a queue."""

    cores: int
    memory: int | None = None
    gpus: int = 0
    is_exclusive: bool = False  # a job is allocated whole nodes, whatever it requests


class EnclosingAllocation(Struct, frozen=True):
    """The batch job that the engine runs in."""

    cores_by_node: dict[str, int]
    ends_at: float | None = None


class SchedulerQueue(Struct, frozen=True, kw_only=True):
    name: str
    default: bool = False
    max_walltime: float | None = None


class SchedulerLimits(Struct, frozen=True, kw_only=True):
    dialect: str = ""  # such as "OpenPBS 23.06.06"; empty if the scheduler did not respond
    queues: tuple[SchedulerQueue, ...] = ()
    node_cores: int | None = None  # of the commonest node
    node_memory: int | None = None
    node_sizes: tuple[NodeSize, ...] = ()  # of each kind of node in the queue; empty unless all are known
    has_shared_files: bool = True  # false: no listed node shares a file system with the login node
    node_types: dict[str, NodeType] = {}  # by queue; "" is the default queue
    allocation: EnclosingAllocation | None = None
    notes: tuple[str, ...] = ()  # what the adapter chose for this site, which `init` writes as comments
