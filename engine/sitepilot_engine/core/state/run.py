"""The root of the core's state, and the changes that have not been stored yet."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from sitepilot_engine.core.commands import Command
from sitepilot_engine.core.events import Event, SchedulerCapabilities
from sitepilot_engine.core.state.job import Job
from sitepilot_engine.core.state.records import Attempt, ComparisonGroup, FailureDomain, Task, TaskGroup
from sitepilot_engine.core.state.site import SiteModel
from sitepilot_engine.core.state.task_table import TableIndex
from sitepilot_engine.model.actions import OperatorSettings
from sitepilot_engine.model.batch_jobs import JobTemplate
from sitepilot_engine.model.plan import Policy
from sitepilot_engine.model.reasons import Message

type ShutdownReason = Literal["", "finished", "stopped_on_failure", "cancelled", "stalled", "allocation_ending"]
type LogKind = Literal["decision", "action", "alert"]


class LogEntry(NamedTuple):
    """One row of the run's event log."""

    at: float
    kind: LogKind
    site: str
    task: str
    message: Message


class TaskReset(NamedTuple):
    group: str
    task_number: int
    first_counted_attempt_id: int


@dataclass(slots=True)
class Changes:
    attempts: dict[int, Attempt] = field(default_factory=dict)
    revoked_attempt_ids: list[int] = field(default_factory=list)
    jobs: dict[int, Job] = field(default_factory=dict)
    task_resets: list[TaskReset] = field(default_factory=list)
    rerun_reasons: dict[tuple[str, int], Message] = field(default_factory=dict)  # by group and task number
    log_entries: list[LogEntry] = field(default_factory=list)
    request_responses: dict[str, str] = field(default_factory=dict)  # of applied actions, by request id


@dataclass(slots=True, eq=False)
class CoreState:
    now: float
    job_prefix: str
    generation: int  # of the catalog
    configured_policy: Policy
    policy: Policy  # with the operator's overrides
    settings: OperatorSettings
    sites: dict[str, SiteModel]
    groups: dict[str, TaskGroup]  # in scheduling order
    table_index: TableIndex
    comparison_groups: list[ComparisonGroup]
    next_attempt_id: int = 1
    next_job_id: int = 1
    is_interactive: bool = False  # an operator is watching, so the stall timeout does not apply
    verifies_results: bool = False  # false: a done task always runs again after a predecessor
    is_open: bool = False  # a client may add tasks, so the run does not end when it has none left
    is_offline: bool = False  # the engine applies one action, and starts no tasks

    attempts: dict[int, Attempt] = field(default_factory=dict)  # the live ones
    jobs: dict[int, Job] = field(default_factory=dict)  # the unfinished ones
    recently_finished_jobs: dict[tuple[str, int], float] = field(default_factory=dict)  # an older reply may list them
    suspect_domains: dict[FailureDomain, None] = field(default_factory=dict)  # frozen, or with consecutive failures
    stopping_attempts: dict[int, Attempt] = field(default_factory=dict)
    forced_attempts: list[Attempt] = field(default_factory=list)  # abandoned if their site is unreachable
    blocking_tasks: dict[Task, None] = field(default_factory=dict)  # failed, with keep_going = false
    held_tasks: dict[str, list[tuple[TaskGroup, int]]] = field(default_factory=dict)  # by why an input is unavailable
    removed_tasks: list[Task] = field(default_factory=list)  # no longer configured, but with a live attempt
    job_templates: dict[tuple[object, ...], JobTemplate] = field(default_factory=dict)  # a cache
    disk_errors: dict[str, str] = field(default_factory=dict)  # by LocalDiskChanged.source
    timers_checked_at: float = 0
    stalled_since: float | None = None
    is_stall_reported: bool = False
    shutdown_reason: ShutdownReason = ""
    shutdown_progress_at: float = 0  # the shutdown timeouts count from here

    deferred_events: deque[Event] = field(default_factory=deque)  # replies that need no I/O
    commands: list[Command] = field(default_factory=list)
    changes: Changes = field(default_factory=Changes)

    @property
    def disk_error(self) -> str:
        return next(iter(self.disk_errors.values()), "")

    @property
    def is_dispatch_blocked(self) -> bool:
        """Whether no attempt may start on any site."""
        return bool(
            self.settings.paused or self.blocking_tasks or self.shutdown_reason or self.disk_errors or self.is_offline
        )

    @property
    def has_unfinished_tasks(self) -> bool:
        return True in self.table_index.unfinished

    def iter_ready_groups(self) -> Iterator[TaskGroup]:
        return self.iter_groups(self.table_index.ready)

    def iter_unfinished_groups(self) -> Iterator[TaskGroup]:
        return self.iter_groups(self.table_index.unfinished)

    def iter_groups(self, flags: bytearray) -> Iterator[TaskGroup]:
        """Yield, in scheduling order, the groups that are marked in `flags`, an array of `table_index`."""
        return (self.groups[table.name] for table in self.table_index.iter_tables(flags))

    def iter_sibling_jobs(self, job: Job) -> Iterator[Job]:
        """Yield the unfinished jobs of the other nodes, if the scheduler's job has a worker on each."""
        first_id = job.id - job.array_index
        job_ids = range(first_id, first_id + job.template.worker_count) if job.template.worker_count > 1 else ()
        return (self.jobs[job_id] for job_id in job_ids if job_id != job.id and job_id in self.jobs)

    def set_capabilities(self, site: SiteModel, capabilities: SchedulerCapabilities) -> None:
        site.set_capabilities(capabilities)
        self.job_templates.clear()  # they depend on the node types

    def save_attempt(self, attempt: Attempt) -> None:
        self.changes.attempts[attempt.id] = attempt

    def save_job(self, job: Job) -> None:
        self.changes.jobs[job.id] = job

    def log(self, message: Message, *, site: str = "", task: str = "", kind: LogKind = "decision") -> None:
        self.changes.log_entries.append(LogEntry(self.now, kind, site, task, message))

    def is_candidate_site(self, site: SiteModel, group: TaskGroup) -> bool:
        return (
            site.connection.is_up
            and site.slot_limit > 0
            and site.domain.accepts_work
            and site.name in group.config.requirements
            and group.comparison_group.domains[site.name].accepts_work
        )

    def get_candidate_sites(self, group: TaskGroup) -> list[SiteModel]:
        return [site for site in self.sites.values() if self.is_candidate_site(site, group)]

    def estimate_task_duration(self, comparison_group: ComparisonGroup) -> float:
        """Return the median duration or, before the first success, the runtime of the oldest running attempt."""
        if comparison_group.durations.median is not None:
            return comparison_group.durations.median
        running = (domain.running_attempts for domain in comparison_group.domains.values())
        return max((self.now - next(iter(each.values())).start_time for each in running if each), default=0)
