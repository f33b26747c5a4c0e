"""The conditions under which a key command is available, each with its error message."""

from collections.abc import Callable

from sitepilot.tui.inspection_actions import get_attempt_target, get_job_target, has_matches
from sitepilot.tui.main_screen import MainScreen
from sitepilot.tui.panes.tasks import TaskTable
from sitepilot.tui.run_context import RETRIABLE_STATES, ActionTarget, TargetKind
from sitepilot.tui.widgets.virtual_table import VirtualTable
from sitepilot_engine.model.states import UNFINISHED_STATES

type Precondition = Callable[[MainScreen], str]  # returns an error message, or "" if the precondition holds


def _require(predicate: Callable[[MainScreen], object], error_message: str) -> Precondition:
    return lambda main_screen: "" if predicate(main_screen) else error_message


def _require_target_kind(*kinds: TargetKind, error_message: str) -> Precondition:
    return _require(
        lambda main_screen: any(target.kind in kinds for target in main_screen.pane.summarize_targets()), error_message
    )


def _require_any_target(predicate: Callable[[ActionTarget], object], error_message: str) -> Precondition:
    return _require(lambda main_screen: any(map(predicate, main_screen.pane.summarize_targets())), error_message)


REQUIRES_ENGINE = _require(
    lambda main_screen: main_screen.context.is_live,
    "The engine is not running. Press u to resume the run.",
)
REQUIRES_NO_ENGINE = _require(lambda main_screen: not main_screen.context.is_live, "The run is live. X cancels it.")
REQUIRES_ACTIVE_RUN = _require(
    lambda main_screen: main_screen.context.is_live or main_screen.context.status.state != "finished",
    "The run has finished, so there is nothing to cancel.",
)
REQUIRES_RUN = _require_target_kind("run", error_message="Select a run first: 0 lists them.")
REQUIRES_SITE_OR_NODE = _require_target_kind("site", "node", error_message="Select a site or a node first.")
REQUIRES_SITE = _require_target_kind("site", error_message="Select a site first.")
REQUIRES_ROW = _require(lambda main_screen: main_screen.pane.get_target(), "Select a row first.")
REQUIRES_TABLE = _require(
    lambda main_screen: isinstance(main_screen.pane, VirtualTable), "Select a table first: tab focuses the next pane."
)
REQUIRES_MARKABLE_TABLE = _require(
    lambda main_screen: isinstance(main_screen.pane, VirtualTable) and main_screen.pane.is_markable,
    "These rows cannot be marked.",
)
REQUIRES_TASK_TABLE = _require(
    lambda main_screen: isinstance(main_screen.pane, TaskTable), "Select a task table first."
)
REQUIRES_LOG_PANE = _require(lambda main_screen: main_screen.view.log_pane, "This view shows no output.")
REQUIRES_TABLE_OR_LOG = _require(
    lambda main_screen: isinstance(main_screen.pane, VirtualTable) or main_screen.view.log_pane,
    "Select a table or a log first: tab focuses the next pane.",
)
REQUIRES_STARTED_LOG = _require(
    lambda main_screen: (pane := main_screen.view.log_pane) and pane.displayed_log and pane.displayed_log.attempt,
    "Select a task that has started.",
)
REQUIRES_MATCHES = _require(has_matches, "Search first: / in a log, or F for all tasks.")
REQUIRES_TASK = _require(get_attempt_target, "Select a task first.")
REQUIRES_JOB_OR_TASK = _require(get_job_target, "Select a job or a task first.")
REQUIRES_KILLABLE_TARGET = _require_any_target(
    lambda target: target.kind == "job" or (target.kind == "task" and target.state in UNFINISHED_STATES),
    "Select a job, or a task that has not ended.",
)
REQUIRES_RETRIABLE_TARGET = _require_any_target(
    lambda target: target.task_count if target.kind == "cause" else target.state in RETRIABLE_STATES,
    "Select a task that failed or was killed, or a cause with failed tasks.",
)
REQUIRES_FAILED_TASK = _require(lambda main_screen: main_screen.context.status.tasks["failed"], "No task has failed.")
REQUIRES_PENDING_LOGIN = _require(
    lambda main_screen: any(site.needs_login for site in main_screen.context.status.sites.values()),
    "No site needs a login.",
)
