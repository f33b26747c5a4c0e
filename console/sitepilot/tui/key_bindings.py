"""The table of key commands, from which the bindings, the key bar, the help and the palette are generated."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from sitepilot.tui import inspection_actions, operator_actions
from sitepilot.tui.main_screen import MainScreen
from sitepilot.tui.operator_actions import ActionBuilder
from sitepilot.tui.panes.header import TAB_NAMES
from sitepilot.tui.panes.tasks import TaskTable
from sitepilot.tui.preconditions import (
    REQUIRES_ACTIVE_RUN,
    REQUIRES_ENGINE,
    REQUIRES_FAILED_TASK,
    REQUIRES_JOB_OR_TASK,
    REQUIRES_KILLABLE_TARGET,
    REQUIRES_LOG_PANE,
    REQUIRES_MARKABLE_TABLE,
    REQUIRES_MATCHES,
    REQUIRES_NO_ENGINE,
    REQUIRES_PENDING_LOGIN,
    REQUIRES_RETRIABLE_TARGET,
    REQUIRES_ROW,
    REQUIRES_RUN,
    REQUIRES_SITE,
    REQUIRES_SITE_OR_NODE,
    REQUIRES_STARTED_LOG,
    REQUIRES_TABLE,
    REQUIRES_TABLE_OR_LOG,
    REQUIRES_TASK,
    REQUIRES_TASK_TABLE,
    Precondition,
)
from sitepilot.tui.run_actions import RunAction, RunActions
from sitepilot.tui.widgets.pane import MAX_ROW_OFFSET
from sitepilot.tui.widgets.virtual_table import VirtualTable
from sitepilot_engine.formatting import sanitize_text


class CommandHost(Protocol):
    """The interface of the app that command handlers use."""

    main_screen: MainScreen

    async def start_action(self, build_action: ActionBuilder) -> None: ...

    def start_run_action(self, run_action: RunAction) -> None: ...

    async def request_exit(self) -> None: ...

    def open_palette(self) -> None: ...

    def copy_to_clipboard(self, text: str) -> None: ...

    def notify(self, message: str) -> None: ...


_KEY_LABELS = {
    "slash": "/",
    "colon": ":",
    "exclamation_mark": "!",
    "asterisk": "*",
    "question_mark": "?",
    "equals_sign": "=",
    "escape": "esc",
    "up": "↑",
    "down": "↓",
    "pagedown": "pgdn",
    "pageup": "pgup",
}


@dataclass(frozen=True)
class KeyCommand:
    name: str
    keys: str  # comma-separated Textual key names
    description: str
    handler: Callable[[CommandHost], Awaitable[object] | None]
    preconditions: tuple[Precondition, ...] = ()
    hint: str | Callable[[MainScreen], str] = ""  # label in the key bar; "" hides it

    @property
    def key_labels(self) -> list[str]:
        return [_KEY_LABELS.get(key, key).replace("ctrl+", "^") for key in self.keys.split(",")]

    def get_unmet_precondition(self, main_screen: MainScreen) -> str:
        return next(filter(None, (precondition(main_screen) for precondition in self.preconditions)), "")

    def get_hint_label(self, main_screen: MainScreen) -> str:
        return self.hint if isinstance(self.hint, str) else self.hint(main_screen)


def _make_action_command(
    name: str,
    key: str,
    description: str,
    build_action: ActionBuilder,
    *preconditions: Precondition,
    hint: str | Callable[[MainScreen], str],
) -> KeyCommand:
    return KeyCommand(
        name, key, description, lambda app: app.start_action(build_action), (REQUIRES_ENGINE, *preconditions), hint
    )


def _make_retry_handler(
    build_action: ActionBuilder, run_action: RunAction
) -> Callable[[CommandHost], Awaitable[None] | None]:
    """Return a handler that starts `build_action` on a live run, and otherwise `run_action`, which resumes it."""
    return lambda app: (
        app.start_action(build_action) if app.main_screen.context.is_live else app.start_run_action(run_action)
    )


def _make_run_command(
    name: str, key: str, description: str, run_action: RunAction, *preconditions: Precondition
) -> KeyCommand:
    return KeyCommand(name, key, description, lambda app: app.start_run_action(run_action), preconditions, name)


def _make_table_command(
    name: str,
    key: str,
    description: str,
    update_table: Callable[[Any], None],
    precondition: Precondition = REQUIRES_TABLE,
    hint: str = "",
) -> KeyCommand:
    return KeyCommand(name, key, description, lambda app: update_table(app.main_screen.pane), (precondition,), hint)


def _make_screen_command(
    name: str,
    key: str,
    description: str,
    handler: Callable[[MainScreen], Awaitable[object] | None],
    *preconditions: Precondition,
    hint: str = "",
) -> KeyCommand:
    return KeyCommand(name, key, description, lambda app: handler(app.main_screen), preconditions, hint)


def _make_view_command(name: str, key: str, description: str, hint: str = "") -> KeyCommand:
    return KeyCommand(name, key, description, lambda app: app.main_screen.show_view(name), hint=hint)


def _make_move_command(name: str, keys: str, description: str, row_count: int = 0, page_count: int = 0) -> KeyCommand:
    return KeyCommand(
        name,
        keys,
        description,
        lambda app: app.main_screen.pane.move_cursor(row_count + page_count * app.main_screen.pane.page_size),
    )


def _get_thaw_hint(main_screen: MainScreen) -> str:
    return (
        "thaw" if any(target.state in ("frozen", "probing") for target in main_screen.pane.summarize_targets()) else ""
    )


def _get_pause_hint(main_screen: MainScreen) -> str:
    return "unpause" if main_screen.context.status.state == "paused" else "pause"


def _get_stream_hint(main_screen: MainScreen) -> str:
    return "stderr" if (log_pane := main_screen.view.log_pane) and log_pane.stream == "out" else "stdout"


def _get_back_hint(main_screen: MainScreen) -> str:
    return "back" if len(main_screen.view_stack) > 1 or main_screen.view.is_zoomed else ""


def _get_open_hint(main_screen: MainScreen) -> str:
    return "" if main_screen.view_stack[-1] in ("site", "task") else "open"


def _get_pane_hint(main_screen: MainScreen) -> str:
    return "pane" if len(main_screen.view.panes) > 1 else ""


def _get_copy_hint(main_screen: MainScreen) -> str:
    return "copy note" if (target := main_screen.pane.get_target()) and target.state == "stuck" else ""


async def _open_selected_row(app: CommandHost) -> None:
    if target := app.main_screen.pane.get_target():
        await app.main_screen.open_target(target)


def _zoom_log_pane(app: CommandHost) -> None:
    if log_pane := (view := app.main_screen.view).log_pane:
        view.is_zoomed = True
        view.focus_pane(log_pane)


def _toggle_log_stream(app: CommandHost) -> None:
    if log_pane := app.main_screen.view.log_pane:
        log_pane.toggle_stream()


async def _filter_or_search(app: CommandHost) -> None:
    if isinstance(table := app.main_screen.pane, VirtualTable):
        app.main_screen.open_input_line(table)
    else:
        await inspection_actions.open_search_dialog(app.main_screen, searches_all=False)


def _get_filter_hint(main_screen: MainScreen) -> str:
    return "filter" if isinstance(main_screen.pane, VirtualTable) else "search"


def _copy_targets(app: CommandHost) -> None:
    app.copy_to_clipboard(
        "\n".join(sanitize_text(target.clipboard_text or target.name) for target in app.main_screen.pane.get_targets())
    )
    app.notify("Sent to the terminal's clipboard.")


_TAB_DESCRIPTIONS = (
    "Sites, active tasks, and output",
    "All tasks",
    "Failures, grouped by cause",
    "Scheduler jobs",
    "Throughput and scores over time",
    "Decisions, alerts and actions",
    "CPU and memory against requests",
    "Groups as a dependency graph",
)

COMMAND_SECTIONS: dict[str, tuple[KeyCommand, ...]] = {
    "Actions": (
        _make_action_command(
            "login",
            "L",
            "Log in to the sites that need it",
            operator_actions.build_login_action,
            REQUIRES_PENDING_LOGIN,
            hint="log in",
        ),
        _make_action_command(
            "freeze",
            "f",
            "Freeze a site or node",
            operator_actions.build_freeze_action,
            REQUIRES_SITE_OR_NODE,
            hint="freeze",
        ),
        _make_action_command(
            "thaw",
            "t",
            "Thaw a site or node",
            operator_actions.build_thaw_action,
            REQUIRES_SITE_OR_NODE,
            hint=_get_thaw_hint,
        ),
        _make_action_command(
            "slots",
            "equals_sign",
            "Set a site's slots",
            operator_actions.build_slots_action,
            REQUIRES_SITE,
            hint="slots",
        ),
        _make_action_command(
            "kill",
            "x",
            "Kill or requeue tasks or jobs",
            operator_actions.build_kill_action,
            REQUIRES_KILLABLE_TARGET,
            hint="kill",
        ),
        KeyCommand(
            "retry",
            "r",
            "Retry tasks, or those of a cause",
            _make_retry_handler(operator_actions.build_retry_action, RunActions.retry_selected_tasks),
            (REQUIRES_RETRIABLE_TARGET,),
            hint="retry",
        ),
        KeyCommand(
            "retry failed",
            "R",
            "Retry every failed task",
            _make_retry_handler(operator_actions.build_retry_failed_action, RunActions.retry_failed_tasks),
            (REQUIRES_FAILED_TASK,),
            hint="retry all",
        ),
        _make_action_command(
            "pause", "p", "Pause or unpause the run", operator_actions.build_pause_action, hint=_get_pause_hint
        ),
        _make_action_command(
            "retries", "e", "Set retries: off, on or a number", operator_actions.build_retries_action, hint="retries"
        ),
        _make_run_command("edit", "E", "Edit the run's file and apply it", RunActions.edit_run),
        _make_run_command("resume", "u", "Resume the run", RunActions.resume_run, REQUIRES_NO_ENGINE),
        KeyCommand(
            "cancel",
            "X",
            "Cancel the run",
            lambda app: app.start_action(operator_actions.build_cancel_action),
            (REQUIRES_ACTIVE_RUN,),
        ),
        _make_run_command(
            "delete", "D", "Delete the selected run", RunActions.delete_run, REQUIRES_RUN, REQUIRES_NO_ENGINE
        ),
    ),
    "Inspect": (
        KeyCommand("open", "enter", "Open the row", _open_selected_row, (REQUIRES_ROW,), _get_open_hint),
        KeyCommand(
            "back", "escape", "Unmark, unfilter or go back", lambda app: app.main_screen.go_back(), hint=_get_back_hint
        ),
        KeyCommand("log", "l", "Zoom in on the output", _zoom_log_pane, (REQUIRES_LOG_PANE,), "log"),
        KeyCommand(
            "stream", "o", "Toggle stderr and stdout", _toggle_log_stream, (REQUIRES_LOG_PANE,), _get_stream_hint
        ),
        KeyCommand(
            "zoom",
            "z",
            "Zoom the pane in or out",
            lambda app: app.main_screen.view.set_zoom(not app.main_screen.view.is_zoomed),
        ),
        KeyCommand("copy", "c", "Copy the name or the note", _copy_targets, (REQUIRES_ROW,), _get_copy_hint),
        _make_screen_command(
            "copy detail", "y", "Copy a path, command or error", inspection_actions.open_copy_dialog, REQUIRES_TASK
        ),
        _make_screen_command(
            "shell",
            "exclamation_mark",
            "Shell in the task's directory",
            inspection_actions.open_shell,
            REQUIRES_TASK,
            hint="shell",
        ),
        _make_screen_command(
            "describe",
            "i",
            "Job description, log and script",
            inspection_actions.describe_job,
            REQUIRES_JOB_OR_TASK,
            hint="job info",
        ),
    ),
    "Logs": (
        _make_screen_command(
            "search all",
            "F",
            "Search the logs of all tasks",
            partial(inspection_actions.open_search_dialog, searches_all=True),
        ),
        _make_screen_command(
            "next match",
            "n",
            "Next match",
            partial(inspection_actions.move_to_match, offset=1),
            REQUIRES_MATCHES,
            hint="next",
        ),
        _make_screen_command(
            "previous match",
            "N",
            "Previous match",
            partial(inspection_actions.move_to_match, offset=-1),
            REQUIRES_MATCHES,
            hint="previous",
        ),
        _make_screen_command(
            "pager", "P", "Open the log in $PAGER", inspection_actions.open_pager, REQUIRES_STARTED_LOG, hint="pager"
        ),
    ),
    "Tables": (
        KeyCommand(
            "filter",
            "slash",
            "Filter a table, or search a log",
            _filter_or_search,
            (REQUIRES_TABLE_OR_LOG,),
            _get_filter_hint,
        ),
        _make_table_command(
            "state", "v", "Cycle the state filter", TaskTable.cycle_state_filter, REQUIRES_TASK_TABLE, "state"
        ),
        _make_table_command(
            "mark", "space", "Mark, to act on several rows", VirtualTable.toggle_mark, REQUIRES_MARKABLE_TABLE, "mark"
        ),
        _make_table_command(
            "mark all", "asterisk", "Mark all filtered rows", VirtualTable.mark_all_rows, REQUIRES_MARKABLE_TABLE
        ),
        _make_table_command("sort", "s", "Sort by the next column", VirtualTable.cycle_sort_column, hint="sort"),
        _make_table_command(
            "reverse",
            "S",
            "Reverse the order",
            lambda table: table.sort_by(table.sort_column, is_reversed=not table.is_reversed),
        ),
    ),
    "Views": (
        _make_view_command("runs", "0", "All runs", "runs"),
        *(
            _make_view_command(tab, str(number), description)
            for number, (tab, description) in enumerate(zip(TAB_NAMES, _TAB_DESCRIPTIONS, strict=True), 1)
        ),
        _make_view_command("why", "w", "Diagnosis of the run", "why"),
        KeyCommand(
            "go",
            "colon",
            "Go to a view, site or task by name",
            lambda app: app.main_screen.open_input_line(None),
            hint="go to",
        ),
    ),
    "Navigation": (
        KeyCommand(
            "next pane", "tab", "Next pane", lambda app: app.main_screen.view.cycle_focus(1), hint=_get_pane_hint
        ),
        KeyCommand("previous pane", "shift+tab", "Previous pane", lambda app: app.main_screen.view.cycle_focus(-1)),
        _make_move_command("down", "down,j", "Down", row_count=1),
        _make_move_command("up", "up,k", "Up", row_count=-1),
        _make_move_command("page down", "pagedown,ctrl+f", "Page down", page_count=1),
        _make_move_command("page up", "pageup,ctrl+b", "Page up", page_count=-1),
        _make_move_command("top", "home,g", "To the top", row_count=-MAX_ROW_OFFSET),
        _make_move_command("bottom", "end,G", "To the end, and follow", row_count=MAX_ROW_OFFSET),
    ),
    "Console": (
        _make_view_command("help", "question_mark", "Show all keys"),
        KeyCommand("palette", "ctrl+p", "Search commands", lambda app: app.open_palette()),
        KeyCommand("quit", "q", "Quit", lambda app: app.request_exit()),
    ),
}
COMMANDS = {command.name: command for section in COMMAND_SECTIONS.values() for command in section}
