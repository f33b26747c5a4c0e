"""The pane that displays and follows an attempt's stderr or stdout."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from sitepilot.tui.background_fetch import STALE_SECONDS, ApplyResult, BackgroundFetcher, FetchFunction
from sitepilot.tui.panes.log_buffer import LogBuffer, LogReader
from sitepilot.tui.panes.log_search import LogSearch
from sitepilot.tui.run_context import ActionTarget, RunContext
from sitepilot.tui.widgets.pane import MAX_ROW_OFFSET, Pane
from sitepilot.tui.widgets.styled_text import BOLD, DIM, ERROR, PLAIN, SELECTED, WARNING, Line, make_span, wrap_text
from sitepilot_engine.api.run_handle import RunHandle
from sitepilot_engine.errors import UsageError
from sitepilot_engine.formatting import format_size
from sitepilot_engine.model.inspection import LogMatch
from sitepilot_engine.model.views import AttemptView, TaskQuery, TaskView

type ReadPosition = Literal["first", "previous", "next", "latest", "match"]

_MATCH_CONTEXT_BYTES = 4096  # read before a match

_READ_METHODS: dict[ReadPosition, Callable[[LogBuffer, LogReader], LogBuffer]] = {
    "first": lambda _, read_log: LogBuffer.read_at(read_log, 0),
    "previous": LogBuffer.read_previous,
    "next": LogBuffer.read_next,
    "latest": LogBuffer.read_latest,
}


@dataclass(frozen=True)
class LogSelection:
    task: TaskView
    attempt_number: int  # 0 if no attempt has started
    selection_reason: str = ""  # set if the task was selected automatically

    @property
    def attempt(self) -> AttemptView | None:
        return self.task.attempts[self.attempt_number - 1] if self.attempt_number else None

    def is_same_attempt(self, other: LogSelection | None) -> bool:
        return other is not None and (self.task.id, self.attempt_number) == (other.task.id, other.attempt_number)


def _select_log(
    run_handle: RunHandle, subject: ActionTarget | None, previous_log: LogSelection | None
) -> LogSelection | None:
    """Select the log of `subject`, else of the newest failure, else of a running task, else of a done task."""
    if subject:
        return _select_attempt(
            run_handle.get_task(subject.name), subject.attempt_number, prefers_failure=subject.kind == "cause"
        )
    if failed_task_id := run_handle.find_last_failed_task_id():
        return _select_attempt(
            run_handle.get_task(failed_task_id), prefers_failure=True, selection_reason="newest failure"
        )
    if (
        previous_log
        and previous_log.selection_reason
        and (task := run_handle.get_task(previous_log.task.id)).state == "running"
    ):
        return _select_attempt(task, selection_reason=previous_log.selection_reason)
    for state in ("running", "done"):
        for task in run_handle.list_tasks(TaskQuery(states=(state,), sort_order="age"), 0, 1).rows:
            return _select_attempt(task, selection_reason=state)
    return None


def _select_attempt(
    task: TaskView, attempt_number: int | None = None, *, prefers_failure: bool = False, selection_reason: str = ""
) -> LogSelection:
    """Select `attempt_number`, else the last failed attempt if `prefers_failure`, else the last started one."""
    numbered_attempts = list(enumerate(task.attempts, 1))
    failed_numbers = [number for number, attempt in numbered_attempts if attempt.blame not in (None, "", "operator")]
    started_numbers = [number for number, attempt in numbered_attempts if attempt.started_at or attempt.outcome]
    default_number = max(failed_numbers if prefers_failure and failed_numbers else started_numbers, default=0)
    return LogSelection(task, min(attempt_number or default_number, len(task.attempts)), selection_reason)


class LogPane(Pane):
    def __init__(self, context: RunContext, *, selects_automatically: bool = False) -> None:
        super().__init__(context)
        self.stream: Literal["out", "err"] = "err"
        self.displayed_log: LogSelection | None = None
        self.search: LogSearch | None = None  # in the displayed log
        self._match: LogMatch | None = None  # may precede the selection of its log
        self._match_index, self._match_rows = 0, range(0)
        self._selects_automatically = selects_automatically
        self._subject: ActionTarget | None = None
        self._buffer: LogBuffer | None = None
        self._rows: list[str] = []
        self._top_row: int | None = None  # None while following the end of the log
        self._max_end_offset = 0
        self._read_error = ""
        self._read_at = 0.0  # monotonic time of the last successful read
        self._request_version = 0  # incremented when the buffer changes, to discard outdated results
        # One fetcher per site, so that an unreachable site blocks only its own logs.
        self._fetchers_by_site: dict[str, BackgroundFetcher] = defaultdict(
            lambda: BackgroundFetcher(self, self._handle_fetch_error)
        )

    def set_subject(self, subject: ActionTarget | None) -> None:
        if subject != self._subject:
            self._subject = subject
            self.reload()

    def toggle_stream(self) -> None:
        self.stream = "out" if self.stream == "err" else "err"
        self._match = None
        self._reset_buffer()
        self._request_read("latest")
        self.redraw()

    def set_search(self, search: LogSearch) -> None:
        """Show the first match of `search`, unless the pane has moved on to another log."""
        if self._is_displayed(search.matches[0]):
            self.search, self._match_index = search, 0
            self.move_to_match(0)
            self.post_message(self.Changed())

    def move_to_match(self, offset: int) -> None:
        if self.search:
            self._match_index = (self._match_index + offset) % len(self.search.matches)
            self._match = self.search.matches[self._match_index]
            self._scroll_to_match()

    def show_match(self, match: LogMatch) -> None:
        """Scroll to `match` and highlight it, as soon as its attempt is displayed."""
        if self.stream != match.log.stream:
            self.stream = match.log.stream
            self._reset_buffer()
        self.search, self._match = None, match
        if self._is_displayed(match):
            self._scroll_to_match()

    def _is_displayed(self, match: LogMatch) -> bool:
        attempt = self.displayed_log.attempt if self.displayed_log else None
        return attempt is not None and (attempt.id, self.stream) == (match.log.attempt_id, match.log.stream)

    def _scroll_to_match(self) -> None:
        self._request_version += 1
        self._request_read("match")

    def _update_match_rows(self) -> None:
        buffer, match = self._buffer, self._match
        self._match_rows = buffer.find_line_rows(match.offset, self._text_width) if buffer and match else range(0)

    def get_target(self) -> ActionTarget | None:
        selection = self.displayed_log
        return ActionTarget("task", selection.task.id, selection.task.state) if selection else None

    def build_fetch(self) -> FetchFunction:
        subject, previous_log = self._subject, self.displayed_log

        def fetch() -> ApplyResult:
            has_log = subject or self._selects_automatically
            selection = _select_log(self.context.run_handle, subject, previous_log) if has_log else None
            return partial(self._apply_selection, selection)

        return fetch

    def _apply_selection(self, displayed_log: LogSelection | None) -> None:
        previous_log, self.displayed_log = self.displayed_log, displayed_log
        if not (displayed_log and displayed_log.is_same_attempt(previous_log)):
            self._reset_buffer()
            if self._match and not self._is_displayed(self._match):
                self._match = None
            self._request_read("match" if self._match else "latest")
        elif displayed_log.attempt and self._fetchers_by_site[displayed_log.attempt.site].is_ready:
            self._prefetch_near_viewport()

    def _reset_buffer(self) -> None:
        self._request_version += 1
        self.search, self._match_rows = None, range(0)
        self._buffer, self._rows, self._top_row, self._max_end_offset, self._read_error = None, [], None, 0, ""

    def _prefetch_near_viewport(self) -> None:
        """Request the adjacent chunk if the viewport is near either end of the buffer."""
        buffer = self._buffer
        if buffer and self._top_row is not None and self._top_row < self.page_size and buffer.start_offset:
            self._request_read("previous")
        elif buffer and buffer.is_complete and not (buffer.is_tail_only and self.context.is_live):
            return
        elif self._top_row is None:
            self._request_read("latest")
        elif self._top_row + 2 * self.page_size > len(self._rows):
            self._request_read("next")

    def _request_read(self, position: ReadPosition) -> None:
        if not self.displayed_log or not self.displayed_log.attempt:
            return
        read_log = partial(
            self.context.run_handle.read_log, self.displayed_log.task.id, self.displayed_log.attempt_number, self.stream
        )
        old_buffer, request_version = self._buffer, self._request_version
        match_offset = max(self._match.offset - _MATCH_CONTEXT_BYTES, 0) if self._match else 0

        def fetch() -> ApplyResult:
            try:
                result: LogBuffer | str = (
                    LogBuffer.read_at(read_log, match_offset)
                    if position == "match"
                    else _READ_METHODS[position](old_buffer or LogBuffer(), read_log)
                )
            except UsageError as error:
                result = str(error)
            return lambda: (
                self._apply_read_result(position, result) if request_version == self._request_version else None
            )

        self._fetchers_by_site[self.displayed_log.attempt.site].request_fetch(fetch)

    def _apply_read_result(self, position: ReadPosition, result: LogBuffer | str) -> None:
        self._read_error = result if isinstance(result, str) else ""
        if isinstance(result, LogBuffer):
            self._read_at = time.monotonic()
        if isinstance(result, LogBuffer) and (result != self._buffer or position == "match"):
            self._request_version += 1
            self._max_end_offset = max(self._max_end_offset, result.end_offset)
            self._buffer = result.keep_head() if position == "previous" else result.keep_tail()
            previous_row_count, self._rows = len(self._rows), self._buffer.wrap_rows(self._text_width)
            self._update_match_rows()
            if position == "match":
                self._top_row = max(self._match_rows.start - self.page_size // 3, 0)
            elif self._top_row is not None and position in ("previous", "next"):
                # Keep the same text on screen when rows are added or dropped above it.
                untrimmed_row_count = len(result.wrap_rows(self._text_width))
                self._top_row += (
                    untrimmed_row_count - previous_row_count
                    if position == "previous"
                    else len(self._rows) - untrimmed_row_count
                )
            if position != "latest":
                self._prefetch_near_viewport()  # the viewport may have moved during the read
        self.redraw()

    @property
    def _text_width(self) -> int:
        return max(self.size.width - 2, 2)

    def move_cursor(self, row_offset: int) -> None:
        if not self._buffer:
            return
        max_top_row = max(len(self._rows) - self.page_size, 0)
        top_row = max(min((max_top_row if self._top_row is None else self._top_row) + row_offset, max_top_row), 0)
        if row_offset == -MAX_ROW_OFFSET and self._buffer.start_offset:
            self._request_version += 1
            self._top_row = 0
            self._request_read("first")
        elif row_offset == MAX_ROW_OFFSET or (
            row_offset > 0 and top_row == max_top_row and self._buffer.end_offset >= self._max_end_offset
        ):
            self._top_row = None
            self._prefetch_near_viewport()
        else:
            self._top_row = top_row
            self._prefetch_near_viewport()
        self.redraw()

    def undo_last_change(self) -> bool:
        was_scrolled = self._top_row is not None or self.search is not None
        self.search, self._match, self._match_rows = None, None, range(0)
        self.move_cursor(MAX_ROW_OFFSET)
        return was_scrolled

    def on_resize(self) -> None:
        self._rows = self._buffer.wrap_rows(self._text_width) if self._buffer else []
        self._update_match_rows()

    def render_title(self) -> Line:
        self.title_text = f"Std{self.stream}"
        if not (displayed_log := self.displayed_log):
            return super().render_title()
        location = (
            f"  attempt {displayed_log.attempt_number} on {displayed_log.attempt.site}" if displayed_log.attempt else ""
        )
        selection_reason = f"  ({displayed_log.selection_reason})" if displayed_log.selection_reason else ""
        return [
            *super().render_title(),
            make_span(f"  {displayed_log.task.id}", BOLD),
            make_span(location),
            make_span(selection_reason, DIM),
            make_span(f"  {self.search.label}" if self.search else "", WARNING),
        ]

    def get_stale_age(self) -> float | None:
        buffer, age_seconds = self._buffer, time.monotonic() - self._read_at
        is_following = buffer and not buffer.is_complete and self._top_row is None and self.context.is_live
        if is_following and (self._read_error or age_seconds >= STALE_SECONDS):
            return age_seconds
        return super().get_stale_age()

    def get_status_text(self) -> str:
        if not self._buffer:
            return ""
        if self._buffer.is_tail_only:
            return "site unreachable: last lines only"
        if self.search:
            return f"match {self._match_index + 1:,} of {len(self.search.matches):,}"
        if self._top_row is not None:
            offset = self._buffer.start_offset + len(self._buffer.data) * self._top_row // max(len(self._rows), 1)
            return f"at {format_size(offset)}" if offset else "top"
        return format_size(self._buffer.end_offset) + ("" if self._buffer.is_complete else ", following")

    def render_body(self, width: int, height: int) -> list[Line]:
        attempt = self.displayed_log.attempt if self.displayed_log else None
        if not attempt:
            return [[make_span(" The task has not started." if self.displayed_log else " No task to show.", DIM)]]
        footer = wrap_text(self._read_error, width - 1, WARNING, " ")
        if attempt.outcome not in ("", "done") and self._top_row is None:
            footer += wrap_text(attempt.reason, width - 1, ERROR, " ✗ ")
        footer = footer[: max(height // 2, 1)]
        if not self._rows:
            placeholder = f" No output on std{self.stream}." if self._buffer else f" Loading from {attempt.site}…"
            return footer if self._read_error else [[make_span(placeholder, DIM)], *footer]
        text_height = height - len(footer)
        top_row = max(len(self._rows) - text_height if self._top_row is None else self._top_row, 0)
        rows = enumerate(self._rows[top_row : top_row + text_height], top_row)
        return [
            *([make_span(f" {row}", SELECTED if index in self._match_rows else PLAIN)] for index, row in rows),
            *footer,
        ]
