"""State shared by the whole console: the run's handle and status, and the targets of operator actions."""

import time
from dataclasses import dataclass
from typing import Literal

from sitepilot_engine.api.run_handle import RunHandle
from sitepilot_engine.model.status import Status

type TargetKind = Literal["run", "site", "node", "task", "job", "cause", "group"]

RETRIABLE_STATES = ("failed", "cancelled")


@dataclass
class RunContext:
    run_handle: RunHandle
    is_live: bool
    status: Status
    status_age: float | None = None  # seconds since the status last changed; None while it is current

    @property
    def now(self) -> float:
        """The current time, or the time of the last status if the engine is not running, so that ages stop growing."""
        return time.time() if self.is_live else self.status.updated


@dataclass(frozen=True, slots=True)
class ActionTarget:
    """A table row that a command can act on."""

    kind: TargetKind
    name: str  # a run's id, SITE, SITE/NODE, a task id, SITE/JOB, a failure cause or a group
    state: str = ""
    task_count: int = 0  # a job's active tasks, or the tasks that failed permanently with a cause
    attempt_number: int | None = None  # 1-based
    clipboard_text: str = ""  # copied instead of `name`, if set

    @property
    def site(self) -> str:
        return self.name.partition("/")[0]
