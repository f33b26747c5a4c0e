"""Task groups, tasks, attempts and the failure domains that attempts run in. These records refer to each other."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from math import inf
from statistics import geometric_mean
from typing import Literal
from weakref import WeakValueDictionary

from sitepilot_engine.core import thresholds
from sitepilot_engine.core.state.limit_estimator import LimitEstimator
from sitepilot_engine.core.state.output_locations import OutputLocations
from sitepilot_engine.core.state.resource_variants import ResourceVariants
from sitepilot_engine.core.state.statistics import (
    DurationStatistics,
    FailureCounter,
    FailureRates,
    get_significant_failure_count,
)
from sitepilot_engine.core.state.task_table import READY, TaskTable
from sitepilot_engine.model.plan import Group, PinnedSpecification, Policy, Resource, ResourceRequirements
from sitepilot_engine.model.reasons import Message
from sitepilot_engine.model.states import AttributionRule, Blame, Outcome, SiteState, StopReason

# failing: repeated failures that could be the tasks'. faulty: failures that cannot be, such as rejected jobs.
type IncidentKind = Literal["failing", "faulty", "slow"]
type StartOrder = tuple[float, int]  # an attempt's start time and id

AMBIGUOUS_OUTCOMES = frozenset({"exit", "output", "idle"})  # other attempts show whether task or domain failed
SITE_FAULT_OUTCOMES = frozenset({"lost", "refused", "setup"})


class AttemptPhase(Enum):
    """`transitions.py` has the legal transitions. The store derives the phase from an attempt's columns."""

    CREATED = auto()  # in no index yet
    ASSIGNED = auto()  # sent to a job, and not known to have started
    RUNNING = auto()
    COLLECTING = auto()  # its process has exited, and its outputs or checkpoint are being downloaded
    ENDED = auto()  # it has an outcome
    REVOKED = auto()  # it never started, and is deleted from the store


@dataclass(slots=True, eq=False)
class TaskGroup:
    """The run-time state of one `[[tasks]]` entry."""

    config: Group
    policy: Policy  # `config.policy` with the operator's overrides
    table: TaskTable
    comparison_group: ComparisonGroup
    format_task_id: Callable[[int], str]  # from a task number
    active_tasks: dict[int, Task] = field(default_factory=dict)  # by index: tasks with a live attempt or failures
    # A failed task stays reachable while a domain holds one of its failures, whose blame can then still change.
    failed_tasks: WeakValueDictionary[int, Task] = field(default_factory=WeakValueDictionary)
    target_sites: dict[int, str] = field(default_factory=dict)  # by index: the destination of each stolen task
    copies_large_inputs: bool = False  # a task that failed with linked inputs has succeeded with copies
    output_locations: OutputLocations = field(default_factory=OutputLocations)
    # Each group whose outputs it may read, with a function from one of its task numbers to those of that group.
    list_input_producers: Callable[[], list[tuple[TaskGroup, Callable[[int], frozenset[int]]]]] = list
    revocable_successes: dict[int, Attempt] = field(default_factory=dict)  # by index: see `jobs/memory_kills.py`
    estimators: dict[Resource, LimitEstimator] = field(default_factory=dict)  # for the limits that may be "auto"
    variants: ResourceVariants | None = None  # set if its tasks differ in their resources

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def packable_count(self) -> int:
        """The number of ready tasks that can share a job with the next one."""
        return self.variants.count_ready_tasks() if self.variants else self.table.ready_count

    def get_task(self, index: int) -> Task:
        return self.active_tasks.get(index) or Task(self, index)

    def find_ready_task(self, *, from_end: bool = False) -> Task | None:
        if self.variants and not from_end:
            index = self.variants.find_ready_index()
        else:
            index = self.table.find_ready_index(from_end=from_end)
        return None if index is None else self.get_task(index)


@dataclass(slots=True, eq=False, weakref_slot=True)
class Task:
    """Created on demand, and retained only while the task has a live attempt or failures that still count."""

    group: TaskGroup
    index: int
    failures: list[Attempt] = field(default_factory=list)
    attempt: Attempt | None = None  # the live one
    is_closed: bool = False  # done, cancelled or reset: a change of blame no longer affects its state

    @property
    def name(self) -> str:
        return self.group.format_task_id(self.index + 1)

    @property
    def variant(self) -> int:
        """Equal for the tasks of a group that have equal resources."""
        return self.group.variants.by_task[self.index] if self.group.variants else 0

    def get_requirements(self, site_name: str) -> ResourceRequirements | None:
        """Return None if the task's group cannot use the site."""
        if variants := self.group.variants:
            return variants.get_requirements(self.index, site_name)
        return self.group.config.requirements.get(site_name)

    @property
    def may_reject_links(self) -> bool:
        """Whether a failure may be due to a linked input, which a program can refuse or try to modify."""
        return any(each.started_at is not None and each.outcome in ("exit", "setup") for each in self.failures)

    def get_limit_steps(self, site_name: str, resource: Resource) -> tuple[float, ...]:
        requirements = self.get_requirements(site_name)
        if requirements is None:
            return ()
        return requirements.walltime if resource == "walltime" else requirements.memory

    def count_failures(self, outcome: Outcome) -> int:
        return sum(failure.outcome == outcome and failure.is_counted for failure in self.failures)


@dataclass(slots=True, eq=False)
class Attempt:
    """One execution of a task. `store/schema.sql` describes the stored fields."""

    id: int
    task: Task
    site: str
    job_id: int
    generation: int
    assigned_at: float
    node: str = ""
    started_at: float | None = None  # None in an ended attempt means that the command never ran
    ended_at: float | None = None
    exit_code: int | None = None
    outcome: Outcome = ""
    pending_outcome: Outcome = ""
    reason: Message = ""
    blame: Blame | None = None
    rule_id: AttributionRule | None = None  # the rule that last changed `blame`
    evidence: tuple[Message, ...] = ()
    stderr: str = ""
    stop_reason: StopReason = ""
    is_counted: bool = True
    memory_limit: float | None = None
    walltime_limit: float | None = None
    cpu_seconds: float | None = None
    max_rss_bytes: int | None = None
    idle_since: float | None = None
    sampled_at: float | None = None  # when `cpu_seconds` was measured; None once it is final
    pinned: PinnedSpecification | None = None  # None: the current catalog describes it

    # The remaining fields are not stored.
    phase: AttemptPhase = AttemptPhase.CREATED
    domains: tuple[FailureDomain, ...] = ()  # the site, the group, then the node if known; empty in a restored failure
    incident: Incident | None = None
    pending_domain_count: int = 0  # domains that hold it among their consecutive failures, and so may have caused it
    is_reported_idle: bool = False
    is_revoking: bool = False  # a RevokeAssignment command has no reply yet
    is_claimed: bool = False  # a revocation failed, because a worker holds the claim
    is_claim_orphaned: bool = False  # that worker has exited
    assignment_error: str = ""  # why its assignment could not be delivered
    stop_requested_at: float = 0
    clock_offset: float = 0  # seconds to add to its node's clock, estimated at its start

    def get_limit(self, resource: Resource) -> float | None:
        return self.walltime_limit if resource == "walltime" else self.memory_limit

    @property
    def start_order(self) -> StartOrder:
        return (self.start_time, self.id)

    @property
    def start_time(self) -> float:
        """`started_at`, or the nearest known time if the command has not run."""
        return self.started_at or self.ended_at or self.assigned_at

    @property
    def duration(self) -> float:
        return self.ended_at - self.started_at if self.started_at is not None and self.ended_at is not None else 0

    @property
    def comparison_group(self) -> ComparisonGroup:
        return self.task.group.comparison_group

    @property
    def group_domain(self) -> FailureDomain:
        return self.comparison_group.domains[self.site]

    @property
    def subdomains(self) -> list[FailureDomain]:
        return [domain for domain in self.domains if domain.kind != "site"]

    @property
    def is_first(self) -> bool:
        """Whether no earlier attempt is evidence about the task. Failures in an incident are not."""
        return not any(
            failure.id < self.id and failure.outcome in AMBIGUOUS_OUTCOMES and not failure.incident
            for failure in self.task.failures
        )

    @property
    def is_known_active(self) -> bool:
        """Whether its latest usage sample showed CPU use or output growth."""
        return self.cpu_seconds is not None and self.idle_since is None

    def is_in_domain(self, domain: FailureDomain) -> bool:
        """Compare by name, which also works for a restored attempt, whose `domains` is empty."""
        return self.site == domain.site and (domain.kind != "node" or domain.name == f"{self.site}/{self.node}")


@dataclass(slots=True, eq=False)
class ComparisonGroup:
    """Tasks whose results are evidence about each other: one task group, or all the small groups together."""

    name: str
    has_similar_durations: bool
    durations: DurationStatistics = field(default_factory=DurationStatistics)
    domains: dict[str, FailureDomain] = field(default_factory=dict)  # by site
    has_succeeded: bool = False
    fails_everywhere: bool = False  # until the next success, its failures are no evidence against a site
    max_idle_seconds: float = 0  # for which an attempt was idle at its success
    idle_attempt_count: int = 0  # attempts that were idle for much longer
    rates: FailureRates = field(default_factory=FailureRates)  # in healthy domains
    early_rates: FailureRates = field(default_factory=FailureRates)  # the same, counting only early failures

    @property
    def significant_failure_count(self) -> int:
        """The number of consecutive failures that the tasks' own failure rate does not explain."""
        return get_significant_failure_count(self.rates.failure_rate)

    def get_expected_rate(self, failures: list[Attempt]) -> float:
        """Return the mean rate at which these tasks fail like each of `failures` in healthy domains."""
        if self.durations.median is None:
            return self.rates.failure_rate
        late_rates = self.rates - self.early_rates

        def get_rate(failure: Attempt) -> float:
            # While new tasks remain, more evidence is cheap, so the higher rate of all attempts applies.
            is_first_attempt = failure.is_first and not failure.task.group.table.counts[READY]
            rates = self.early_rates if self.is_early(failure) else late_rates
            return rates.get_rate(is_first_attempt=is_first_attempt)

        return geometric_mean(map(get_rate, failures))

    def record_result(self, attempt: Attempt, *, has_failed: bool) -> None:
        is_first = attempt.is_first
        self.rates.record_result(has_failed=has_failed, is_first_attempt=is_first)
        self.early_rates.record_result(has_failed=has_failed and self.is_early(attempt), is_first_attempt=is_first)

    def is_early(self, attempt: Attempt) -> bool:
        """Return whether `attempt` ended well before the median duration. With no median yet, every attempt has."""
        median = self.durations.median
        return median is None or attempt.duration < median * thresholds.EARLY_FAILURE_FRACTION


@dataclass(slots=True, eq=False)
class Incident:
    """The period from the failures that froze a domain to its next success."""

    kind: IncidentKind
    started_at: float
    last_failure_at: float
    failures: list[Attempt] = field(default_factory=list)
    comparison_groups: set[ComparisonGroup] = field(default_factory=set)  # of `failures`
    restored_probe_runtime: float = thresholds.MIN_HEALTHY_RUNTIME_SECONDS  # applies while `failures` is empty
    probe_count: int = 0
    is_confirmed: bool = False  # a task that failed in it has since succeeded
    were_all_sites_frozen: bool = False  # at its latest probe
    rejected_at: float = inf  # when such a probe succeeded, which suggests that consecutive bad tasks caused it


@dataclass(slots=True, eq=False)
class FailureDomain:
    """A unit that can be blamed and frozen: a site, one of its nodes, or a site for one comparison group."""

    site: str
    name: str
    kind: Literal["site", "node", "group"]
    state: SiteState = "candidate"
    reason: Message = ""  # why it is frozen or flaky
    frozen_until: float | None = None  # set by an operator
    is_throttled: bool = False  # it gets no new attempts until its newest ones show whether they fail too
    incident: Incident | None = None
    probe: Attempt | None = None
    live_count: int = 0
    running_attempts: dict[int, Attempt] = field(default_factory=dict)  # in start order
    running_first_ids: set[int] = field(default_factory=set)  # those that are their task's first attempt
    done_count: int = 0
    failed_count: int = 0

    consecutive_failures: deque[Attempt] = field(default_factory=deque)  # those that started after last_healthy_start
    last_healthy_start: StartOrder = (0, 0)
    last_successful_probe: StartOrder = (0, 0)

    rates: FailureRates = field(default_factory=FailureRates)
    early_failure_count: int = 0  # failures whose task then succeeded in a much longer attempt; one for an incident
    max_early_failure_seconds: float = 0  # in a site domain: of its recent failures that were not the tasks' own
    is_flaky: bool = False  # it has successes, but fails significantly more often than its peers
    task_blamed_failures: deque[Attempt] = field(default_factory=lambda: deque(maxlen=thresholds.MAX_RETAINED_FAILURES))

    durations: DurationStatistics = field(default_factory=lambda: DurationStatistics(window_size=9))
    last_success_start: StartOrder = (0, 0)
    # The remaining fields are used only in a group domain.
    recent_successes: deque[Attempt] = field(default_factory=lambda: deque(maxlen=thresholds.RECENT_SUCCESS_COUNT))
    slowdown: float = 1  # its durations over those of adjacent tasks on the fastest site
    measured_success_count: int = 0  # `durations.count` when `slowdown` was last updated
    last_assigned_index: int = -1
    consecutive_index_count: int = 0  # assignments of consecutive tasks, up to `last_assigned_index`

    @property
    def accepts_work(self) -> bool:
        """A probing node accepts work, because its probe is whichever attempt the scheduler puts there."""
        return self.frozen_until is None and (
            self.state == "candidate" or (self.kind, self.state) == ("node", "probing")
        )

    @property
    def effective_state(self) -> SiteState:
        return "frozen" if self.frozen_until is not None else self.state

    @property
    def first_attempts(self) -> FailureCounter:
        """Running attempts count as successes; otherwise a new domain would show only its quick failures."""
        return self.rates.first_attempts + FailureCounter(len(self.running_first_ids))


def record_duration(success: Attempt) -> None:
    """Add `success` to the duration statistics of its comparison group and its site."""
    comparison_group, domain, seconds = success.comparison_group, success.group_domain, success.duration
    comparison_group.durations.add_duration(seconds)
    if success.idle_since is not None:
        idle_seconds = success.start_time + seconds - success.idle_since
        comparison_group.max_idle_seconds = max(comparison_group.max_idle_seconds, idle_seconds)
    domain.durations.add_duration(seconds)
    domain.recent_successes.append(success)


def record_domain_results(attempt: Attempt, *, has_failed: bool) -> None:
    """Count `attempt` in the failure rates of each domain that it ran in."""
    is_first = attempt.is_first
    for domain in attempt.domains:
        domain.rates.record_result(has_failed=has_failed, is_first_attempt=is_first)
