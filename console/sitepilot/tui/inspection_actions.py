"""The key commands that search and page logs, describe a job, open a shell, and copy an attempt's details."""

import codecs
import subprocess
from collections.abc import Callable, Coroutine, Iterator
from functools import partial, wraps
from itertools import islice
from typing import Concatenate

from textual.containers import Vertical
from textual.content import Content

from sitepilot.tui.background_fetch import run_in_thread
from sitepilot.tui.dialogs import ChoiceDialog, DialogOption, InputDialog
from sitepilot.tui.external_programs import page_text, run_with_terminal
from sitepilot.tui.inspection_views import JobDetailView, MatchListView
from sitepilot.tui.main_screen import MainScreen
from sitepilot.tui.panes.log_buffer import LogReader
from sitepilot.tui.panes.log_search import MAX_MATCH_COUNT, LogSearch
from sitepilot.tui.run_context import ActionTarget
from sitepilot.tui.widgets.key_bar import KeyHint
from sitepilot_engine.errors import UsageError
from sitepilot_engine.formatting import sanitize_text
from sitepilot_engine.model.inspection import LogPattern
from sitepilot_engine.model.views import LogStream, TaskQuery

_PAGER_CHUNK_BYTES = 1 << 20
_PROGRESS_TIMEOUT_SECONDS = 600
_SSH_ERROR_EXIT_CODE = 255


def get_attempt_target(screen: MainScreen) -> ActionTarget | None:
    """Return the selected task, with the attempt that the view's log shows. With no selected task, that log's task."""
    target = screen.pane.get_target()
    task_target = target if target and target.kind == "task" else None
    log = screen.view.log_pane.displayed_log if screen.view.log_pane else None
    if not log or (task_target and (task_target.attempt_number or task_target.name != log.task.id)):
        return task_target
    return ActionTarget("task", log.task.id, attempt_number=log.attempt_number or None)


def get_job_target(screen: MainScreen) -> ActionTarget | None:
    target = screen.pane.get_target()
    return target if target and target.kind == "job" else get_attempt_target(screen)


def _run_in_background[**Parameters](
    action: Callable[Concatenate[MainScreen, Parameters], Coroutine[None, None, None]],
) -> Callable[Concatenate[MainScreen, Parameters], None]:
    """Make `action` a worker that shows its error and replaces the previous one, so that keys are still handled."""

    @wraps(action)
    def start_worker(screen: MainScreen, /, *arguments: Parameters.args, **options: Parameters.kwargs) -> None:
        async def run_action() -> None:
            try:
                await action(screen, *arguments, **options)
            except UsageError as error:
                screen.notify(str(error), severity="error", timeout=10)

        screen.run_worker(run_action(), group="inspection", exclusive=True)

    return start_worker


class SearchDialog(InputDialog[tuple[str, bool]]):
    """Its result is the pattern, and whether to search the logs of all tasks."""

    def __init__(self, stream: LogStream, task_id: str, *, searches_all: bool) -> None:
        text = "A pattern of `grep -E`. One in lower case ignores case."
        super().__init__("", text, "search", lambda pattern: (pattern, self._searches_all))
        self._stream, self._task_id, self._searches_all = stream, task_id, searches_all
        self.title_text = self._format_title()
        if task_id:
            self._hints = [self._hints[0], KeyHint("tab", "one task or all", "tab"), *self._hints[1:]]

    def _format_title(self) -> str:
        return f"Search the std{self._stream} of {'all tasks' if self._searches_all else self._task_id}"

    def handle_key_name(self, key: str) -> None:
        if key == "tab" and self._task_id:
            self._searches_all = not self._searches_all
            self.query_one(Vertical).border_title = Content(self._format_title())
        else:
            super().handle_key_name(key)


async def open_search_dialog(screen: MainScreen, *, searches_all: bool) -> None:
    log_pane = screen.view.log_pane
    log, stream = (log_pane.displayed_log, log_pane.stream) if log_pane else (None, "err")
    target = ActionTarget("task", log.task.id, attempt_number=log.attempt_number) if log and log.attempt else None

    def start_search(result: tuple[str, bool] | None) -> None:
        if result and result[0]:
            _search_logs(screen, result[0], stream, None if result[1] else target)

    dialog = SearchDialog(stream, target.name if target else "", searches_all=searches_all or not target)
    await screen.app.push_screen(dialog, start_search)


@_run_in_background
async def _search_logs(screen: MainScreen, pattern_text: str, stream: LogStream, target: ActionTarget | None) -> None:
    """Search the log of `target` or, for None, the latest log of every task."""
    run, log_pane, site_errors = screen.context.run_handle, screen.view.log_pane, list[str]()
    pattern = LogPattern(pattern_text, ignores_case=pattern_text == pattern_text.lower())

    def find_matches() -> LogSearch:
        tasks = [run.get_task(target.name)] if target else run.iter_tasks(TaskQuery())
        attempt_number = target.attempt_number if target else None
        matches = run.get_inspector().search_logs(tasks, stream, pattern, site_errors.append, attempt_number)
        return LogSearch(pattern_text, list(islice(matches, MAX_MATCH_COUNT)))

    screen.notify("Searching…", timeout=_PROGRESS_TIMEOUT_SECONDS)
    search = await run_in_thread(find_matches)
    screen.app.clear_notifications()
    if site_errors or not search.matches:
        screen.notify("\n".join(site_errors) or f'No line of std{stream} matches "{pattern_text}".', severity="warning")
    if search.matches and target and log_pane:
        log_pane.set_search(search)
    elif search.matches and isinstance(view := await screen.mount_view("matches"), MatchListView):
        view.set_search(search)
        await screen.show_view("matches")


def has_matches(screen: MainScreen) -> bool:
    return isinstance(screen.view, MatchListView) or bool(screen.view.log_pane and screen.view.log_pane.search)


def move_to_match(screen: MainScreen, offset: int) -> None:
    """Move by `offset` matches, and wrap around at either end."""
    if (log_pane := screen.view.log_pane) and log_pane.search:
        log_pane.move_to_match(offset)
    elif isinstance(screen.view, MatchListView) and (table := screen.view.match_table).total_count:
        table.move_cursor((table.cursor_index + offset) % table.total_count - table.cursor_index)


@_run_in_background
async def open_pager(screen: MainScreen) -> None:
    if (log_pane := screen.view.log_pane) and (log := log_pane.displayed_log):
        read_log = partial(screen.context.run_handle.read_log, log.task.id, log.attempt_number or None, log_pane.stream)
        await run_in_thread(partial(read_log, 0, 1))  # reports an unreachable site while the console is still shown
        run_with_terminal(screen.app, partial(page_text, _iter_log_text(read_log)))


def _iter_log_text(read_log: LogReader) -> Iterator[str]:
    decoder, offset = codecs.getincrementaldecoder("utf-8")(errors="replace"), 0
    while True:
        chunk = read_log(offset, _PAGER_CHUNK_BYTES)
        yield sanitize_text(decoder.decode(chunk.data))
        if len(chunk.data) < _PAGER_CHUNK_BYTES:
            return
        offset = chunk.end_offset


@_run_in_background
async def open_shell(screen: MainScreen) -> None:
    if target := get_attempt_target(screen):
        run = screen.context.run_handle
        command = await run_in_thread(
            lambda: run.get_inspector().build_shell_command(target.name, target.attempt_number)
        )
        exit_code = run_with_terminal(screen.app, partial(subprocess.call, command))
        if exit_code == _SSH_ERROR_EXIT_CODE:
            raise UsageError(f"ssh failed. `sitepilot shell {target.name}{run.get_run_option()}` shows its message.")


@_run_in_background
async def describe_job(screen: MainScreen) -> None:
    if not (target := get_job_target(screen)):
        return
    screen.notify("Querying the site…", timeout=_PROGRESS_TIMEOUT_SECONDS)
    inspector = await run_in_thread(screen.context.run_handle.get_inspector)
    sections = await run_in_thread(
        partial(inspector.describe_job, target.name)
        if target.kind == "job"
        else partial(inspector.describe_attempt_job, target.name, target.attempt_number)
    )
    screen.app.clear_notifications()
    if isinstance(view := await screen.mount_view("job"), JobDetailView):
        view.detail_pane.set_sections(target.name, sections)
        await screen.show_view("job")


async def open_copy_dialog(screen: MainScreen) -> None:
    """The dialog opens before the details are read, so that no key typed ahead is taken for a command."""

    def copy_choice(field_name: str | None) -> None:
        if field_name and target:
            _copy_detail(screen, target, field_name)

    if target := get_attempt_target(screen):
        options = [DialogOption(name[0], name, name) for name in ("path", "command", "error")]
        text = "The path of its directory on the site, its whole command, or its error with the end of stderr."
        await screen.app.push_screen(ChoiceDialog(f"Copy from {target.name}", text, options), copy_choice)


@_run_in_background
async def _copy_detail(screen: MainScreen, target: ActionTarget, field_name: str) -> None:
    run = screen.context.run_handle
    details = await run_in_thread(lambda: run.get_inspector().get_attempt_details(target.name, target.attempt_number))
    if not (text := {"path": details.directory, "command": details.command, "error": details.error}[field_name]):
        raise UsageError(f"{target.name} has no {field_name}.")
    screen.app.copy_to_clipboard(sanitize_text(text))
    screen.notify(f"Sent the {field_name} to the terminal's clipboard.")
