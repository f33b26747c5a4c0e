"""The results of queries. Encoded field names are public JSON.

Text that came from a task or a site is not sanitized: the code that displays it must do that.
"""

from typing import Literal

from msgspec import Struct, field

from sitepilot_engine.errors import NotFoundError
from sitepilot_engine.formatting import format_count
from sitepilot_engine.model.plan import Value
from sitepilot_engine.model.reasons import Message, render_message
from sitepilot_engine.model.selection import TaskSelection
from sitepilot_engine.model.states import AttributionRule, Blame, SiteState, TaskState
from sitepilot_engine.model.usage import compute_busy_cores

type LogStream = Literal["out", "err"]
type TaskOrder = Literal["id", "state", "site", "age", "duration", "running_first", "cores", "memory"]


class AttemptView(Struct, kw_only=True):
    id: int
    task_id: str = field(name="task")
    site: str
    node: str | None
    scheduler_id: str | None = field(name="job")
    exit_code: int | None
    outcome: str  # empty while the attempt is live
    blame: Blame | None
    rule_id: AttributionRule | None = None  # the rule that last changed `blame`
    reason: str
    evidence: str
    stderr_line: str = ""  # the last one, if it failed and `reason` does not contain it
    assigned_at: float = field(name="offered")
    started_at: float | None = field(name="started")
    ended_at: float | None = field(name="ended")
    cpu_seconds: float | None = None  # so far, if it is running
    max_rss_bytes: int | None = None
    sampled_at: float | None = None  # when `cpu_seconds` was measured; None once it is final
    idle_since: float | None = None  # set while it runs, but uses no CPU and writes nothing
    requested_cores: int | None = None
    requested_memory_bytes: int | None = None
    requested_walltime_seconds: float | None = None

    @property
    def error(self) -> str:
        return f"{self.reason}: {self.stderr_line}" if self.reason and self.stderr_line else self.reason

    @property
    def busy_cores(self) -> float | None:
        """The CPU time divided by the time over which it was measured."""
        measured_at = self.sampled_at or self.ended_at
        if self.started_at is None or measured_at is None:
            return None
        return compute_busy_cores(self.cpu_seconds, measured_at - self.started_at)


class TaskView(Struct, kw_only=True):
    id: str
    state: TaskState
    params: dict[str, Value]
    attempts: list[AttemptView]  # oldest first
    stale: bool | None = False  # done, but `resume` would run it again; None if unknown. Only some queries check it

    @property
    def last_started_attempt(self) -> AttemptView | None:
        return next((attempt for attempt in reversed(self.attempts) if attempt.started_at), None)

    def get_attempt(self, attempt_number: int | None) -> AttemptView | None:
        """Return the attempt with the 1-based `attempt_number` or, for None, the last one that started."""
        if attempt_number is None:
            return self.last_started_attempt
        if not 1 <= attempt_number <= len(self.attempts):
            attempt_count = format_count(len(self.attempts), "attempt")
            raise NotFoundError(f"{self.id} has had {attempt_count}, so there is no attempt {attempt_number}.")
        return self.attempts[attempt_number - 1]


class TaskQuery(Struct, frozen=True, kw_only=True):
    states: tuple[TaskState, ...] = ()  # empty selects every state
    text: str = ""  # a filter, as `row_filter.py` defines it
    cause: str = ""  # selects the tasks of the FailureView with this `cause`
    selection: TaskSelection = TaskSelection()  # its `limit` is ignored
    sort_order: TaskOrder = "id"
    is_reversed: bool = False


class Page[Row](Struct):
    rows: list[Row]
    total_count: int = field(name="total")


class JobView(Struct, kw_only=True):
    site: str
    scheduler_id: str = field(name="id")  # empty until the scheduler has reported it
    name: str
    state: str  # the value of a JobPhase
    reason: str  # the scheduler's; for a stuck job, the message for the administrator
    node: str
    attempt_count: int = field(name="attempts")  # queued or running in the job
    submitted_at: float = field(name="submitted")
    started_at: float | None = field(name="started")
    termination_step: str = ""  # the latest, as `core/state/job.py` names it
    step_started_at: float | None = None
    is_forced: bool = False


class FailureView(Struct, kw_only=True):
    """Failed attempts whose messages are equal apart from numbers and parameter values."""

    cause: str
    blame: Blame | None
    attempt_count: int = field(name="attempts")
    failed_task_count: int = field(name="failed_tasks")  # failed tasks whose last failure had this cause
    sites: list[str]
    example_task_id: str = field(name="example")
    last_failed_at: float = field(name="last")


class EventView(Struct, kw_only=True):
    id: int
    timestamp: float = field(name="at")
    kind: Literal["decision", "action", "alert"]
    site: str
    task_id: str = field(name="task")
    text: str


class SiteSample(Struct, kw_only=True):
    timestamp: float = field(name="at")
    state: SiteState
    score: float
    queued: int  # these four count attempts; `done` and `failed` are cumulative
    running: int
    done: int
    failed: int


class Explanation(Struct, kw_only=True):
    reason: str
    evidence: list[str]
    suggestion: Message  # what to do next, as data, so that its commands can be rendered with `--run`

    @property
    def advice(self) -> str:
        return render_message(self.suggestion)


class RunOverview(Struct, kw_only=True):
    task_count: int
    site_names: list[str]  # the sites that the tasks can use
    directory_notes: list[str]  # the working directory of each command list on each remote site


class LogChunk(Struct, kw_only=True):
    data: bytes
    end_offset: int  # of the first byte after `data`
    is_complete: bool  # the attempt has ended, and `data` reaches the end of its log
    is_tail_only: bool = False  # the site is unreachable, so `data` is the stderr tail from the store
