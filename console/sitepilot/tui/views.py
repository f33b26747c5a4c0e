"""The views: the panes of each, and how a pane's content follows the selection in another."""

from textual.app import ComposeResult
from textual.containers import Vertical

from sitepilot.tui.panes.events import EventTable
from sitepilot.tui.panes.explanation import ExplanationPane
from sitepilot.tui.panes.failures import FailureTable
from sitepilot.tui.panes.jobs import JobTable, describe_job
from sitepilot.tui.panes.log import LogPane
from sitepilot.tui.panes.runs import RunTable
from sitepilot.tui.panes.sites import NodeTable, SiteTable
from sitepilot.tui.panes.tasks import ACTIVE_STATES, AttemptTable, GroupTable, TaskStates, TaskTable
from sitepilot.tui.panes.timeline import TimelinePane
from sitepilot.tui.run_context import ActionTarget, RunContext
from sitepilot.tui.widgets.pane import Pane
from sitepilot.tui.widgets.text_pane import MessagePane
from sitepilot_engine.formatting import format_count
from sitepilot_engine.model.row_filter import format_filter


class View(Vertical):
    """A vertical stack of panes, one of which has the focus."""

    def __init__(self, *panes: Pane) -> None:
        super().__init__()
        self.panes = panes
        self.pane = panes[0]  # the focused pane
        self.is_zoomed = False

    def compose(self) -> ComposeResult:
        yield from self.panes

    def sync_panes(self) -> None:
        """Update the dependent panes from the current selection."""

    def is_pane_visible(self, pane: Pane) -> bool:
        return True

    def on_pane_changed(self) -> None:
        if (focused := self.screen.focused) is not self.pane and isinstance(focused, Pane) and focused in self.panes:
            self.focus_pane(focused)  # a mouse click moved the focus
        self.sync_panes()

    def focus_pane(self, pane: Pane) -> None:
        self.pane = pane
        self.set_zoom(self.is_zoomed)
        self.screen.set_focus(pane, scroll_visible=False)

    def cycle_focus(self, offset: int) -> None:
        self.focus_pane(self.panes[(self.panes.index(self.pane) + offset) % len(self.panes)])

    def set_zoom(self, is_zoomed: bool) -> None:
        self.is_zoomed = is_zoomed
        for pane in self.panes:
            pane.display = pane is self.pane or (not is_zoomed and self.is_pane_visible(pane))
            pane.set_class(is_zoomed, "zoomed")

    @property
    def log_pane(self) -> LogPane | None:
        return next((pane for pane in self.panes if isinstance(pane, LogPane)), None)

    def handle_tick(self, *, is_forced: bool = False) -> None:
        for pane in self.panes:
            if pane.display:
                pane.reload() if is_forced else pane.handle_tick()


class DashboardView(View):
    def __init__(self, context: RunContext) -> None:
        self.context = context
        self.task_table, self.output_pane = TaskTable(context), LogPane(context, selects_automatically=True)
        self._set_default_states(self._get_relevant_states())
        super().__init__(SiteTable(context), self.task_table, self.output_pane)

    def _get_relevant_states(self) -> TaskStates:
        """Return the active states or, after the run has ended, the states of the tasks that are not done."""
        counts = self.context.status.tasks
        if self.context.is_live or any(counts[state] for state in ACTIVE_STATES):
            return ACTIVE_STATES
        return tuple(state for state in counts if counts[state] and state != "done")

    def _set_default_states(self, states: TaskStates) -> None:
        """With no `states` every task is done and listed, and the order by id needs no sort."""
        self.task_table.states = self._default_states = states
        self.task_table.default_order = "running_first" if states else "id"

    def handle_tick(self, *, is_forced: bool = False) -> None:
        if (states := self._get_relevant_states()) != self._default_states:
            self._set_default_states(states)
            self.task_table.reset_rows()
        super().handle_tick(is_forced=is_forced)

    def sync_panes(self) -> None:
        if self.pane is self.output_pane and (displayed_log := self.output_pane.displayed_log):
            # Pin the attempt while its log has the focus.
            self.output_pane.set_subject(
                ActionTarget("task", displayed_log.task.id, attempt_number=displayed_log.attempt_number)
            )
        elif self.pane is not self.output_pane:
            self.output_pane.set_subject(self.task_table.get_target() if self.pane is self.task_table else None)


class TaskListView(View):
    def __init__(self, context: RunContext) -> None:
        self.task_table, self.output_pane = TaskTable(context), LogPane(context)
        super().__init__(self.task_table, self.output_pane)

    def sync_panes(self) -> None:
        self.output_pane.set_subject(self.task_table.get_target())


class FilteredTaskListView(TaskListView):
    """The tasks of one failure cause, job or group."""

    def set_subject(self, target: ActionTarget) -> None:
        table = self.task_table
        table.marked_targets.clear()
        table.cause = target.name if target.kind == "cause" else ""
        table.states = ACTIVE_STATES if target.kind == "job" else ()
        match target.kind, target.name.partition("/"):
            case "job", (site, "/", scheduler_id):
                table.set_filter(format_filter(site=site, job=scheduler_id))
            case "job", _:  # the scheduler has not reported its id
                table.set_filter(format_filter(job=""))
            case "group", _:
                table.set_filter(format_filter(group=target.name))
            case _:
                table.set_filter("")

    def sync_panes(self) -> None:
        task = self.task_table.get_target()
        # A "cause" target selects the task's failed attempt.
        self.output_pane.set_subject(ActionTarget("cause", task.name) if task and self.task_table.cause else task)


class FailureListView(View):
    def __init__(self, context: RunContext) -> None:
        self.failure_table, self.output_pane = FailureTable(context), LogPane(context)
        self.detail_pane = MessagePane(context, "Cause", self._describe_selected_cause, fits_content=True)
        super().__init__(self.failure_table, self.detail_pane, self.output_pane)

    def _describe_selected_cause(self) -> str:
        if not (row := self.failure_table.selected_row):
            return ""
        attempt_summary = f"{format_count(row.attempt_count, 'attempt')} on {', '.join(row.sites)}"
        return f"{row.cause}\n{attempt_summary}; {format_count(row.failed_task_count, 'task')} failed permanently."

    def sync_panes(self) -> None:
        self.detail_pane.redraw()
        self.output_pane.set_subject(
            ActionTarget("cause", row.example_task_id) if (row := self.failure_table.selected_row) else None
        )


class JobListView(View):
    def __init__(self, context: RunContext) -> None:
        self.job_table = JobTable(context)
        self.detail_pane = MessagePane(context, "Job", self._describe_selected_job, fits_content=True)
        super().__init__(self.job_table, self.detail_pane)

    def _describe_selected_job(self) -> str:
        if not (job := self.job_table.selected_row):
            return ""
        return f"{job.name} on {job.site} is {job.state}.\n{describe_job(job, self.job_table.context)}"

    def sync_panes(self) -> None:
        self.detail_pane.redraw()


def _create_event_detail_pane(context: RunContext, event_table: EventTable) -> MessagePane:
    return MessagePane(
        context, "Details", lambda: event_table.selected_row.text if event_table.selected_row else ""
    ).add_class("short")


class EventListView(View):
    def __init__(self, context: RunContext) -> None:
        self.event_table = EventTable(context)
        self.detail_pane = _create_event_detail_pane(context, self.event_table)
        super().__init__(self.event_table, self.detail_pane)

    def sync_panes(self) -> None:
        self.detail_pane.redraw()


class RunListView(View):
    """The list of runs. The header and the actions follow its cursor."""

    def __init__(self, context: RunContext) -> None:
        self.run_table = RunTable(context)
        super().__init__(self.run_table)


class TimelineView(View):
    def __init__(self, context: RunContext) -> None:
        super().__init__(TimelinePane(context))


class RunDetailView(View):
    def __init__(self, context: RunContext) -> None:
        super().__init__(ExplanationPane(context), GroupTable(context))


class SiteDetailView(View):
    def __init__(self, context: RunContext) -> None:
        self.explanation_pane, self.node_table, self.event_table = (
            ExplanationPane(context),
            NodeTable(context),
            EventTable(context),
        )
        self.detail_pane = _create_event_detail_pane(context, self.event_table)
        super().__init__(self.explanation_pane, self.node_table, self.event_table, self.detail_pane)

    def is_pane_visible(self, pane: Pane) -> bool:
        return pane is not (
            self.explanation_pane if self.pane in (self.event_table, self.detail_pane) else self.detail_pane
        )

    def set_subject(self, target: ActionTarget) -> None:
        self.node_table.site = self.event_table.site = target.site
        self.event_table.title_text = f"Decisions on {target.site}"
        self.node_table.marked_targets.clear()
        self.node_table.set_filter(format_filter(node=target.name.partition("/")[2]) if target.kind == "node" else "")
        self.event_table.set_filter("")
        self.pane = self.node_table if target.kind == "node" else self.explanation_pane
        self.sync_panes()

    def sync_panes(self) -> None:
        self.detail_pane.redraw()
        node = self.node_table.get_target() if self.pane is self.node_table else None
        self.explanation_pane.set_subject(node or ActionTarget("site", self.node_table.site))


class TaskDetailView(View):
    def __init__(self, context: RunContext) -> None:
        self.explanation_pane, self.attempt_table, self.output_pane = (
            ExplanationPane(context),
            AttemptTable(context),
            LogPane(context),
        )
        super().__init__(self.explanation_pane, self.attempt_table, self.output_pane)

    def set_subject(self, target: ActionTarget) -> None:
        self.attempt_table.task_id = target.name
        self.attempt_table.set_filter("")
        self.explanation_pane.set_subject(target)
        self.pane = self.attempt_table
        self.sync_panes()

    def sync_panes(self) -> None:
        self.output_pane.set_subject(
            self.attempt_table.get_target() or ActionTarget("task", self.attempt_table.task_id)
        )
