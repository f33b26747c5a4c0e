"""The tables of tasks, of task groups, and of one task's attempts."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import NamedTuple, cast

from rich.segment import Segment

from sitepilot.tui.run_context import ActionTarget, RunContext
from sitepilot.tui.widgets.column_layout import Column
from sitepilot.tui.widgets.sparklines import render_progress_bar
from sitepilot.tui.widgets.styled_text import (
    BOLD,
    DIM,
    ERROR,
    PLAIN,
    WARNING,
    Line,
    format_age,
    make_badge,
    make_count_span,
    make_span,
)
from sitepilot.tui.widgets.virtual_table import InMemoryTable, VirtualTable
from sitepilot_engine.formatting import format_duration, format_time
from sitepilot_engine.model.states import TaskState
from sitepilot_engine.model.status import GroupStatus
from sitepilot_engine.model.views import AttemptView, Page, TaskOrder, TaskQuery, TaskView

type TaskStates = tuple[TaskState, ...]

ACTIVE_STATES: TaskStates = ("queued", "running")
_STATE_FILTER_CYCLE: TaskStates = ("running", "failed", "queued", "waiting", "done", "skipped", "cancelled")


def _format_elapsed(attempt: AttemptView, context: RunContext) -> str:
    """Format the runtime of `attempt` or, if it has not started, its time in the queue."""
    start_time = attempt.started_at or attempt.assigned_at
    return format_duration(attempt.ended_at - start_time) if attempt.ended_at else format_age(context.now - start_time)


def format_parameters(task: TaskView) -> str:
    return " ".join(f"{name}={value}" for name, value in task.params.items())


def _make_last_attempt_renderer(get_text: Callable[[AttemptView], str | None]) -> Callable[[TaskView], Segment]:
    return lambda task: make_span(get_text(task.attempts[-1]) or "" if task.attempts else "")


class TaskTable(VirtualTable[TaskView]):
    title_text = "Tasks"
    empty_message = "No matching tasks."
    states: TaskStates = ()
    cause = ""
    default_order: TaskOrder = "id"  # applies while no sort column is selected

    @cached_property
    def columns(self) -> Sequence[Column[TaskView]]:
        return self.build_columns()

    def build_columns(self) -> Sequence[Column[TaskView]]:
        return (
            Column("task", lambda task: make_span(task.id, BOLD), query_order="id"),
            Column("state", self._render_state, query_order="state"),
            Column("site", _make_last_attempt_renderer(lambda attempt: attempt.site), max_width=16, query_order="site"),
            Column("node", _make_last_attempt_renderer(lambda attempt: attempt.node), max_width=14),
            Column("job", _make_last_attempt_renderer(lambda attempt: attempt.scheduler_id), max_width=16),
            Column(
                "age",
                _make_last_attempt_renderer(lambda attempt: _format_elapsed(attempt, self.context)),
                is_right_aligned=True,
                query_order="duration",
            ),
            Column(
                "attempt", lambda task: make_span(str(len(task.attempts) or "")), is_right_aligned=True, hide_priority=1
            ),
            Column("detail", self._render_detail),
        )

    def _build_query(self) -> TaskQuery:
        return TaskQuery(
            states=self.states,
            text=self.filter_text,
            cause=self.cause,
            sort_order=cast(TaskOrder, self.sort_column.query_order) if self.sort_column else self.default_order,
            is_reversed=self.is_reversed,
        )

    def build_page_reader(self) -> Callable[[int, int], Page[TaskView]]:
        return partial(self.context.run_handle.list_tasks, self._build_query())

    def build_target_reader(self) -> Callable[[], Iterable[tuple[str, ActionTarget]]]:
        list_states = partial(self.context.run_handle.list_task_states, self._build_query())
        return lambda: ((task_id, ActionTarget("task", task_id, state)) for task_id, state in list_states())

    def cycle_state_filter(self) -> None:
        """Filter by the next state that has tasks; after the last state, remove the filter."""
        choices = [
            (),
            *(
                (state,)
                for state in _STATE_FILTER_CYCLE
                if self.context.status.tasks.get(state) or self.states == (state,)
            ),
        ]
        self.states = choices[(choices.index(self.states) + 1) % len(choices)] if self.states in choices else ()
        self.reset_rows()

    def render_title(self) -> Line:
        title, *other_segments = super().render_title()
        filter_label = "  ".join(filter(None, (" and ".join(self.states), self.cause)))
        return [title, make_span(f"  {filter_label}" if filter_label else ""), *other_segments]

    def _render_state(self, task: TaskView) -> Segment:
        group = self.context.status.groups.get(task.id) or self.context.status.groups.get(task.id.rpartition(".")[0])
        started_at = task.attempts[-1].started_at if task.attempts and task.state == "running" else None
        if started_at and group and group.is_overdue(self.context.now - started_at):
            return make_badge("overdue")
        return make_badge(task.state)

    def _render_detail(self, task: TaskView) -> Line:
        reason = task.attempts[-1].error if task.attempts and task.state != "done" else ""
        return [
            make_span(f"{reason}  " if reason else "", ERROR if task.state == "failed" else WARNING),
            make_span(format_parameters(task), DIM),
        ]

    def get_row_key(self, row: TaskView) -> str:
        return row.id

    def get_row_target(self, row: TaskView) -> ActionTarget:
        return ActionTarget("task", row.id, row.state)


class AttemptRow(NamedTuple):
    number: int
    task: TaskView
    attempt: AttemptView


def _render_outcome(row: AttemptRow) -> Segment:
    attempt = row.attempt
    if not attempt.outcome:
        return make_badge("running" if attempt.started_at else "queued")
    if attempt.outcome == "exit":
        return make_badge("failed", f"exit {attempt.exit_code}")
    return make_badge("done" if attempt.outcome == "done" else "failed", attempt.outcome)


def _render_blame(row: AttemptRow) -> Segment:
    has_failed = row.attempt.outcome not in ("", "done")
    return make_span(row.attempt.blame or "none" if has_failed else "", WARNING)


class AttemptTable(InMemoryTable[AttemptRow]):
    title_text = "Attempts"
    empty_message = "The task has not been assigned to a site."
    is_markable = False
    fits_content = True
    task_id = ""

    @cached_property
    def columns(self) -> Sequence[Column[AttemptRow]]:
        return (
            Column(
                "#",
                lambda row: make_span(str(row.number), BOLD),
                is_right_aligned=True,
                sort_key=lambda row: row.number,
            ),
            Column("outcome", _render_outcome),
            Column("fault", _render_blame),
            Column(
                "site", lambda row: make_span(row.attempt.site), max_width=16, sort_key=lambda row: row.attempt.site
            ),
            Column("node", lambda row: make_span(row.attempt.node or ""), max_width=14),
            Column("job", lambda row: make_span(row.attempt.scheduler_id or ""), max_width=16, hide_priority=1),
            Column(
                "started",
                lambda row: make_span(format_time(row.attempt.started_at) if row.attempt.started_at else ""),
                hide_priority=2,
            ),
            Column("time", lambda row: make_span(_format_elapsed(row.attempt, self.context)), is_right_aligned=True),
            Column("reason", lambda row: [make_span(row.attempt.reason), make_span(f"  {row.attempt.evidence}", DIM)]),
        )

    def fetch_rows(self) -> list[AttemptRow]:
        task = self.context.run_handle.get_task(self.task_id)
        return [AttemptRow(number, task, attempt) for number, attempt in enumerate(task.attempts, 1)][::-1]

    def get_row_key(self, row: AttemptRow) -> int:
        return row.attempt.id

    def get_row_target(self, row: AttemptRow) -> ActionTarget:
        return ActionTarget("task", row.task.id, row.task.state, attempt_number=row.number)


class GroupRow(NamedTuple):
    name: str
    group: GroupStatus


def _make_task_count_column(state: TaskState, hide_priority: int = 0) -> Column[GroupRow]:
    return Column(
        state,
        lambda row: make_count_span(row.group.tasks.get(state, 0), ERROR if state == "failed" else PLAIN),
        is_right_aligned=True,
        hide_priority=hide_priority,
        sort_key=lambda row: row.group.tasks.get(state, 0),
    )


class GroupTable(InMemoryTable[GroupRow]):
    title_text = "Groups"
    is_markable = False
    fits_content = True

    @cached_property
    def columns(self) -> Sequence[Column[GroupRow]]:
        return (
            Column("group", lambda row: make_span(row.name, BOLD), sort_key=lambda row: row.name),
            Column("progress", lambda row: render_progress_bar(row.group.tasks, 16), is_chart=True, hide_priority=3),
            _make_task_count_column("waiting"),
            _make_task_count_column("queued", hide_priority=2),
            _make_task_count_column("running"),
            _make_task_count_column("done"),
            _make_task_count_column("failed"),
            _make_task_count_column("skipped", hide_priority=1),
            Column(
                "median runtime",
                lambda row: make_span(format_duration(seconds) if (seconds := row.group.median_duration) else ""),
                is_right_aligned=True,
            ),
            Column("reason", lambda row: make_span(row.group.reason)),
        )

    def fetch_rows(self) -> list[GroupRow]:
        return list(map(GroupRow._make, self.context.status.groups.items()))

    def get_row_key(self, row: GroupRow) -> str:
        return row.name

    def get_row_target(self, row: GroupRow) -> ActionTarget:
        return ActionTarget("group", row.name)
