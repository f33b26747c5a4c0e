"""The states of tasks, attempts, jobs, sites and runs. Every string here is stored, and most are printed as JSON."""

from enum import Enum
from typing import Literal, get_args

type TaskState = Literal["waiting", "queued", "running", "done", "failed", "skipped", "cancelled"]
type SiteState = Literal["candidate", "probing", "frozen"]
type RunState = Literal["running", "paused", "finished", "stopped"]
type Blame = Literal["task", "node", "site", "operator"]
type StopReason = Literal["", "kill", "requeue", "relaunch", "cancel"]
type Outcome = Literal[
    "",  # the attempt is live
    "done",
    "exit",  # an exit code other than 0
    "output",  # exit 0, but a declared output is missing
    "idle",  # killed at its `idle_timeout`
    "input",  # an input is missing on the engine's machine
    "walltime",
    "memory",
    "shared_limit_exceeded",  # interrupted by the walltime or memory limit of a job that it shared
    "evicted",
    "lost",  # no exit record
    "refused",  # the scheduler rejected its job, or could never start it
    "setup",  # the site could not prepare for it
    "killed",
    "relaunched",
]
type AttributionRule = Literal[  # docs/decisions.md describes each
    "consecutive_failures",
    "frozen_domain",
    "all_nodes_frozen",
    "flaky_domain",
    "early_failure",
    "incident_confirmed",
    "repeated_on_healthy_site",
    "recurred_after_probe",
    "fails_everywhere",
    "outage_timeout",
    "overdue_domain",
    "slow_site",
    "overdue_attempt",
    "restart_loop",
]


class JobPhase(Enum):
    SUBMITTING = "submitting"
    QUEUED = "queued"
    HELD = "held"
    RUNNING = "running"
    TERMINATING = "terminating"
    STUCK = "stuck"  # still listed after every termination step
    FINISHED = "finished"


TASK_STATES: tuple[TaskState, ...] = get_args(TaskState.__value__)
UNFINISHED_STATES: tuple[TaskState, ...] = ("waiting", "queued", "running")
REMOVED = 7  # the state byte of a task that is no longer configured; the other stored bytes index TASK_STATES
STATE_BLOCK_SIZE = 4096  # tasks whose state bytes are stored in one row
