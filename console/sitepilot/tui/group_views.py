"""The views that are organized by group: Resources and Stages."""

from sitepilot.tui.panes.resources import GroupUsageTable, TaskUsageTable
from sitepilot.tui.panes.stages import StageTable
from sitepilot.tui.panes.tasks import TaskStates
from sitepilot.tui.run_context import RunContext
from sitepilot.tui.views import View
from sitepilot.tui.widgets.text_pane import MessagePane


class ResourceView(View):
    def __init__(self, context: RunContext) -> None:
        self.context, self.task_table = context, TaskUsageTable(context)
        self._default_states: TaskStates = ()
        super().__init__(self.task_table, GroupUsageTable(context))

    def handle_tick(self, *, is_forced: bool = False) -> None:
        states: TaskStates = ("running",) if self.context.is_live else ()
        if states != self._default_states:
            self.task_table.states = self._default_states = states
            self.task_table.reset_rows()
        super().handle_tick(is_forced=is_forced)


class StageView(View):
    def __init__(self, context: RunContext) -> None:
        stage_table = StageTable(context)
        self.detail_pane = MessagePane(context, "Group", stage_table.describe_selected_stage, fits_content=True)
        super().__init__(stage_table, self.detail_pane)

    def sync_panes(self) -> None:
        self.detail_pane.redraw()

    def handle_tick(self, *, is_forced: bool = False) -> None:
        super().handle_tick(is_forced=is_forced)
        self.sync_panes()
