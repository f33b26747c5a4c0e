"""A run's status. A running engine stores it several times a second, and after every action."""

from enum import IntEnum

from msgspec import Struct, field

from sitepilot_engine.model.plan import Policy
from sitepilot_engine.model.reasons import Diagnosis
from sitepilot_engine.model.states import RunState, SiteState, TaskState

_NO_DIAGNOSIS = Diagnosis("")


class ExitCode(IntEnum):
    ALL_DONE = 0
    TASKS_NOT_DONE = 1
    NOT_STARTED = 2
    WORK_REMAINING = 3


class NodeStatus(Struct, kw_only=True):
    state: SiteState
    reason: str
    running: int
    done: int
    failed: int


class SiteStatus(Struct, kw_only=True):
    state: SiteState
    score: float
    reason: str
    queued: int  # these four count attempts
    running: int
    done: int
    failed: int
    slots: int
    scheduler: str
    host: str
    advice: str = ""  # what to do next, if anything
    connected: bool = False
    stale_since: float | None = None  # the last contact, if it is unreachable
    needs_login: bool = False
    queued_work_seconds: float = field(default=0, name="alone_for")  # that its workers can do without the engine
    root_directory: str = field(default="", name="root")  # the run's directory on the site
    nodes: dict[str, NodeStatus] = {}
    diagnosis: Diagnosis = _NO_DIAGNOSIS  # `reason` and `advice` as codes; empty in a format-1 run


class GroupStatus(Struct, kw_only=True):
    tasks: dict[TaskState, int]
    reason: str  # why its waiting tasks wait
    median_duration: float | None = field(name="task_length")
    overdue_threshold: float | None = field(name="overdue_after")  # seconds

    def is_overdue(self, runtime_seconds: float) -> bool:
        return self.overdue_threshold is not None and runtime_seconds > self.overdue_threshold


class Status(Struct, kw_only=True):
    state: RunState
    policy: Policy
    tasks: dict[TaskState, int]
    sites: dict[str, SiteStatus]
    groups: dict[str, GroupStatus]
    reason: str  # what limits the run now, or how it ended
    advice: str
    started: float
    updated: float
    rate: float  # recently ended tasks per second
    remaining: float | None  # seconds; None while unknown
    exit_code: ExitCode | None = None  # of `sitepilot run`; None while an engine is running
    stuck_job_count: int = field(default=0, name="stuck")
    diagnosis: Diagnosis = _NO_DIAGNOSIS  # `reason` and `advice` as codes; empty in a format-1 run
