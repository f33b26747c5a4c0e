"""A job: one unit that a scheduler queues, and whose worker runs attempts."""

from dataclasses import dataclass, field
from math import inf
from typing import Literal

from sitepilot_engine.core import thresholds
from sitepilot_engine.core.state.records import Attempt
from sitepilot_engine.model.batch_jobs import WORKER_PROTOCOL, CancelMethod, JobTemplate, TerminationCause
from sitepilot_engine.model.reasons import Message
from sitepilot_engine.model.states import JobPhase, Outcome

type WorkerState = Literal["", "up", "signalled", "exited"]  # empty until the worker's first journal record
type TerminationStep = Literal["", "notified", "cancel", "signal", "force"]
type AttemptResult = tuple[Outcome, Message]


@dataclass(slots=True)
class Heartbeat:
    """The pings of a job with overdue attempts."""

    requested_at: float | None = None
    replied_at: float = -inf
    latency: float = 0  # of the last reply
    resumed_at: float = -inf  # from a suspension


@dataclass(slots=True, eq=False)
class Job:
    """`store/schema.sql` describes the stored fields, and `transitions.py` the phases."""

    id: int
    site: str
    name: str
    array_index: int
    template: JobTemplate
    slot_count: int
    submitted_at: float
    scheduler_id: str = ""
    phase: JobPhase = JobPhase.SUBMITTING
    reason: Message = ""
    node: str = ""
    started_at: float | None = None
    ended_at: float | None = None
    walltime_limit: float | None = None
    predecessor_id: int | None = None  # it starts after that job, and uses no slots until then
    worker_state: WorkerState = ""
    signalled_at: float | None = None
    started_attempt_count: int = 0  # by its current worker
    is_draining: bool = False  # it gets no more attempts
    termination_step: TerminationStep = ""  # set exactly in the phases TERMINATING and STUCK
    step_started_at: float | None = None
    is_forced: bool = False
    journal_offset: int = 0
    protocol_version: int = WORKER_PROTOCOL  # a worker with an older version gets no new attempts
    allocated_cores: int = 0  # 0 on a plain host
    assigned_nodes: tuple[str, ...] = ()  # of the allocation that the engine runs in
    is_released: bool = False  # its worker's launcher has exited, although the scheduler's job may continue

    # The remaining fields are not stored.
    attempts: dict[int, Attempt] = field(default_factory=dict)  # assigned or running
    used_slots: int = 0
    successor: Job | None = None
    max_consecutive_failures: int = 0  # its worker pauses after this many quick failures
    idle_since: float | None = None
    last_attempt_started_at: float = 0
    excluded_nodes: tuple[str, ...] = ()
    heartbeat: Heartbeat | None = None

    # Exit detection
    reports_valid_from: float = 0  # a status query that was sent earlier does not show its current state
    indeterminate_since: float | None = None  # its submission had no clear reply
    missing_since: float | None = None  # the scheduler does not report it as running
    missing_count: int = 0  # reports of that; MISSING_CONFIRMATIONS of them confirm it
    reported_start_count: int = 0  # the maximum so far, since a scheduler's count can decrease
    is_requeued: bool = False
    is_failed_held: bool = False  # the scheduler has stopped it permanently, but lists it until it is cancelled
    never_ran: bool = False  # confirmed by the scheduler; with file transfer, this replaces claims
    cancel_if_queued: bool = False  # with file transfer, this replaces revocation
    termination_cause: TerminationCause = ""
    unstarted_result: AttemptResult | None = None  # for the attempts that it never started

    # Termination
    step_deadline: float = 0
    is_cancel_pending: bool = False  # a CancelJobs command has no reply yet
    cancel_errors: dict[CancelMethod, str] = field(default_factory=dict)  # by method sent; "" if it was acknowledged
    is_urgent: bool = False  # an operator or a task is waiting for its termination

    # Out-of-memory kills
    revocable_successes: list[Attempt] = field(default_factory=list)  # until `termination_cause` is known
    has_attributed_memory_kill: bool = False

    @property
    def has_free_slot(self) -> bool:
        return len(self.attempts) < self.slot_count

    @property
    def report_key(self) -> tuple[str, int]:
        """The name and array index under which the scheduler lists it."""
        return self.name, self.array_index // self.template.worker_count

    @property
    def is_cancel_sent(self) -> bool:
        """Whether its termination has gone beyond a message to its worker."""
        return self.termination_step not in ("", "notified")

    def count_used_slots(self) -> int:
        uses_slots = self.predecessor_id is None and self.phase is not JobPhase.STUCK
        return min(self.slot_count, len(self.attempts)) * self.template.slot_weight if uses_slots else 0

    def is_new_at(self, time: float) -> bool:
        """Return whether the job had nearly its full walltime left at `time`."""
        return self.started_at is None or time - self.started_at <= thresholds.NEW_JOB_SECONDS
