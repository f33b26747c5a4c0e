"""What the core knows of one site, in one record for each subject."""

from collections import deque
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

from sitepilot_engine.core import thresholds
from sitepilot_engine.core.events import SchedulerCapabilities
from sitepilot_engine.core.state.job import Job
from sitepilot_engine.core.state.records import Attempt, FailureDomain
from sitepilot_engine.model.batch_jobs import QUIET_AFTER_SECONDS, QUIET_POLL_INTERVAL_SECONDS, JobRequest, JobTemplate
from sitepilot_engine.model.plan import DEFAULT_KILL_GRACE_SECONDS, Site
from sitepilot_engine.model.reasons import Message

type LimitedResource = Literal["walltime", "slots"]


@dataclass(slots=True)
class Connection:
    """Maintained by `run/connections.py`."""

    last_polled_at: float  # all that the site's workers had written by then has been handled
    connected_at: float = 0
    state: Literal["unused", "connecting", "up", "down", "needs login"] = "unused"
    error_message: str = ""
    root_directory: str = ""  # the run's directory on the site

    @property
    def is_up(self) -> bool:
        return self.state == "up"

    @property
    def is_unreachable(self) -> bool:
        return self.state in ("down", "needs login")


@dataclass(slots=True)
class SubmissionBackoff:
    """Maintained by `jobs/submission.py`."""

    pending_count: int = 0  # jobs whose submission has no reply yet
    max_array_size: int = 1
    is_array_size_final: bool = False  # a larger array was rejected; otherwise max_array_size grows again
    exclusion_retry_at: float | None = None  # until then, jobs exclude no nodes
    retry_at: float = 0
    backoff_seconds: float = 0
    error: Message = ""
    is_scheduler_down: bool = False
    last_warning: str = ""


class RequestLimit(Struct, frozen=True):
    """A bound on packing that `jobs/request_fallback.py` has learned. It is stored with the run."""

    resource: LimitedResource
    scope: JobRequest
    maximum: float
    learned_at: float
    expires_at: float | None

    def is_active_at(self, time: float) -> bool:
        return self.learned_at <= time and (self.expires_at is None or time < self.expires_at)


@dataclass(slots=True)
class StatusPolling:
    """Maintained by `jobs/status_polling.py`."""

    is_in_progress: bool = False
    completed_at: float = 0
    query_count: int = 0
    fast_query_count: int = 0  # consecutive queries that a job in an unknown state caused
    error_message: str = ""


@dataclass(slots=True)
class EvictionHistory:
    """Maintained by `health/restart_loops.py`."""

    job_ages: deque[float] = field(default_factory=lambda: deque(maxlen=9))  # seconds, at the latest evictions
    last_evicted_at: float = 0
    restart_period: float | None = None  # set while the site is in a restart loop
    lost_seconds: float = 0
    scheduler_reason: str = ""
    unattributed_attempts: deque[Attempt] = field(
        default_factory=lambda: deque(maxlen=thresholds.MAX_RETAINED_FAILURES)
    )


@dataclass(slots=True, eq=False)
class SiteModel:
    config: Site
    domain: FailureDomain
    connection: Connection
    slot_limit: int
    score: float
    initial_score: float
    capabilities: SchedulerCapabilities = field(default_factory=SchedulerCapabilities)
    submission: SubmissionBackoff = field(default_factory=SubmissionBackoff)
    polling: StatusPolling = field(default_factory=StatusPolling)
    evictions: EvictionHistory = field(default_factory=EvictionHistory)

    nodes: dict[str, FailureDomain] = field(default_factory=dict)
    group_domains: list[FailureDomain] = field(default_factory=list)
    excluded_nodes: tuple[str, ...] = ()  # the frozen nodes, as last sent to the site
    down_nodes: tuple[str, ...] = ()  # those with jobs of this run, in the latest status reply
    recent_attempts: deque[Attempt] = field(default_factory=lambda: deque(maxlen=thresholds.SCORE_WINDOW_ATTEMPTS))
    measured_queue_wait: float | None = None
    transfers: dict[str, tuple[int, int]] = field(default_factory=dict)  # transferred and total bytes, by direction
    blocked_collections: dict[int, Message] = field(default_factory=dict)  # the local error, by attempt id
    observed_walltime_limit: float | None = None  # the age at which the queue killed a job that requested no walltime
    request_limits: dict[tuple[LimitedResource, JobRequest], RequestLimit] = field(default_factory=dict)
    exclusive_queues: set[str] = field(default_factory=set)  # seen to allocate whole nodes
    operator_slot_limit: int | None = None
    stops_at: float | None = None  # when the run leaves the allocation that the engine runs in

    # Indexes of the live records, by id. `core/invariants.py` states what they must satisfy.
    jobs: dict[int, Job] = field(default_factory=dict)
    jobs_with_free_slots: dict[JobTemplate, dict[int, Job]] = field(default_factory=dict)  # may also hold full jobs
    paused_jobs: dict[int, Job] = field(default_factory=dict)  # their workers wait for a "resume" message
    watched_jobs: dict[int, Job] = field(default_factory=dict)  # indeterminate, missing or draining
    assigned_attempts: dict[int, Attempt] = field(default_factory=dict)
    used_slots: int = 0
    whole_node_slot_count: int = 0  # of the jobs that fill their nodes
    revoking_count: int = 0

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def is_batch(self) -> bool:
        return self.config.is_batch

    @property
    def free_slots(self) -> int:
        return self.slot_limit - self.used_slots

    @property
    def expected_queue_wait(self) -> float:
        if self.measured_queue_wait is not None:
            return self.measured_queue_wait
        return thresholds.DEFAULT_QUEUE_WAIT_SECONDS if self.is_batch else 0.1

    @property
    def file_grace(self) -> float:
        return self.config.file_grace if self.is_batch else min(self.config.file_grace, 1)

    @property
    def has_automatic_slot_limit(self) -> bool:
        return self.config.has_default_slots and self.operator_slot_limit is None

    @property
    def extra_kill_grace(self) -> float:
        """The seconds by which the site's `kill_grace` lengthens a worker's stop."""
        return max(0, self.config.kill_grace - DEFAULT_KILL_GRACE_SECONDS)

    def update_slot_limit(self) -> None:
        """Apply the operator's limit or `slots`. A default grows to use all of the nodes that the run holds."""
        if not self.has_automatic_slot_limit:
            self.slot_limit = self.config.slots if self.operator_slot_limit is None else self.operator_slot_limit
        elif allocation := self.capabilities.allocation:
            self.slot_limit = max(1, sum(allocation.cores_by_node.values()))
        else:
            self.slot_limit = max(self.config.slots, self.whole_node_slot_count)

    def get_control_latency(self, job: Job, now: float) -> float:
        """Return the extra seconds that the worker of `job` may take to read a control message, if it is quiet."""
        is_quiet = self.is_batch and now - (job.last_attempt_started_at or now) >= QUIET_AFTER_SECONDS - 1
        return 2 * QUIET_POLL_INTERVAL_SECONDS + 2 if is_quiet and job.attempts else 0

    def set_capabilities(self, capabilities: SchedulerCapabilities) -> None:
        self.capabilities, self.submission.max_array_size = capabilities, capabilities.max_array_size
        self.update_slot_limit()
        if capabilities.allocation and (ends_at := capabilities.allocation.ends_at) is not None:
            margin = thresholds.ALLOCATION_MARGIN_FRACTION * (ends_at - self.connection.last_polled_at)
            margin = min(
                max(margin, thresholds.MIN_ALLOCATION_MARGIN_SECONDS), thresholds.MAX_ALLOCATION_MARGIN_SECONDS
            )
            self.stops_at = self.stops_at or ends_at - margin - self.extra_kill_grace

    def get_node(self, name: str) -> FailureDomain:
        """Return the domain of node `name`, and create it on first use."""
        if name not in self.nodes:
            self.nodes[name] = FailureDomain(self.name, f"{self.name}/{name}", "node")
        return self.nodes[name]

    def is_only_node(self, name: str) -> bool:
        """Return whether `name` is the one node of a site with no scheduler. They freeze and thaw together."""
        return not self.is_batch and self.nodes.keys() == {name}

    def update_score(self) -> None:
        """Set `score` to the moving average of recent attempts without a site or node failure."""
        self.score = self.initial_score
        for attempt in self.recent_attempts:
            is_healthy = attempt.blame not in ("site", "node")
            self.score = self.score * thresholds.SCORE_DECAY + is_healthy * (1 - thresholds.SCORE_DECAY)
