"""The console's only screen: the header, a stack of views, the input line and the key bar."""

from collections.abc import Callable, Mapping, Sequence

from textual import events
from textual.app import ComposeResult
from textual.containers import Container, Horizontal
from textual.screen import Screen
from textual.suggester import SuggestFromList
from textual.widgets import Input, Label

from sitepilot.tui import views
from sitepilot.tui.background_fetch import run_in_thread
from sitepilot.tui.group_views import ResourceView, StageView
from sitepilot.tui.inspection_views import JobDetailView, MatchListView
from sitepilot.tui.panes.header import TAB_NAMES, HeaderPane
from sitepilot.tui.run_context import ActionTarget, RunContext
from sitepilot.tui.widgets.key_bar import KeyBar
from sitepilot.tui.widgets.pane import Pane
from sitepilot.tui.widgets.virtual_table import VirtualTable
from sitepilot_engine.api.run_handle import RunHandle
from sitepilot_engine.errors import NotFoundError, UsageError, suggest_nearest
from sitepilot_engine.model.status import Status

_DETAIL_VIEW_BY_KIND = {
    "run": "overview",
    "site": "site",
    "node": "site",
    "task": "task",
    "job": "filtered tasks",
    "cause": "filtered tasks",
    "group": "filtered tasks",
}


class MainScreen(Screen[None]):
    AUTO_FOCUS = ""

    def __init__(self, context: RunContext, key_bar: KeyBar, help_pane: Pane) -> None:
        super().__init__()
        self.context, self.key_bar, self.header = context, key_bar, HeaderPane(context)
        self.input_line = Input(select_on_focus=False, compact=True)
        self.input_line.cursor_blink = False
        self._input_prefix = Label(markup=False)
        self._input_row = Horizontal(self._input_prefix, self.input_line, id="input-line")
        self._filtered_table: VirtualTable[object] | None = None
        self._view_container = Container(id="view-container")
        self.view_factories: Mapping[str, Callable[[RunContext], views.View]] = {
            "overview": views.DashboardView,
            "runs": views.RunListView,
            "tasks": views.TaskListView,
            "failures": views.FailureListView,
            "jobs": views.JobListView,
            "timeline": views.TimelineView,
            "events": views.EventListView,
            "resources": ResourceView,
            "stages": StageView,
            "why": views.RunDetailView,
            "site": views.SiteDetailView,
            "task": views.TaskDetailView,
            "filtered tasks": views.FilteredTaskListView,
            "matches": MatchListView,
            "job": JobDetailView,
            "help": lambda _: views.View(help_pane),
        }
        self._views: dict[str, views.View] = {"overview": views.DashboardView(context)}
        self.view_stack: Sequence[str] = ["overview"]

    @property
    def view(self) -> views.View:
        return self._views[self.view_stack[-1]]

    @property
    def pane(self) -> Pane:
        return self.view.pane

    @property
    def is_editing(self) -> bool:
        return self.focused is self.input_line

    def compose(self) -> ComposeResult:
        yield self.header
        with self._view_container:
            yield self.view
        yield self._input_row
        yield self.key_bar

    def on_mount(self) -> None:
        self.view.focus_pane(self.pane)

    def handle_tick(self, *, is_forced: bool = False) -> None:
        self.header.redraw()
        self.key_bar.redraw()
        self.view.handle_tick(is_forced=is_forced)

    async def preload_view(self, name: str) -> None:
        """Mount the view `name` ahead of use. Its timer may fire before this screen is composed, or during exit."""
        if self._view_container.is_attached:
            await self.mount_view(name)

    async def mount_view(self, name: str) -> views.View:
        """Return the view `name`, mounting it first if necessary. A hidden view fetches no data."""
        if (view := self._views.get(name)) is None:
            self._views[name] = view = self.view_factories[name](self.context)
            view.display = False
            await self._view_container.mount(view)
        return view

    def switch_run(self, run_handle: RunHandle, is_live: bool, status: Status) -> None:
        """Display another run. The views of the previous run are discarded, so the list of runs becomes current."""
        context = self.context
        context.run_handle, context.is_live, context.status, context.status_age = run_handle, is_live, status, None
        self.view_stack = ["runs"]
        for name in self._views.keys() - {"runs", "help"}:
            self._views.pop(name).remove()
        self.header.redraw()
        self.key_bar.redraw()

    async def show_view(self, name: str, target: ActionTarget | None = None) -> None:
        """Display the view `name` for `target`. A tab replaces `view_stack`; any other view is pushed onto it."""
        view = await self.mount_view(name)
        if target and isinstance(view, views.SiteDetailView | views.TaskDetailView | views.FilteredTaskListView):
            view.set_subject(target)
        if isinstance(view, views.RunListView):
            view.run_table.select_current_run()
        view.is_zoomed = False
        self._set_view_stack(
            [name]
            if name in (*TAB_NAMES, "runs")
            else [*(view_name for view_name in self.view_stack if view_name != name), name]
        )

    def _set_view_stack(self, view_stack: Sequence[str]) -> None:
        self.view_stack, self.header.active_tab = view_stack, view_stack[0]
        self.view.display = True
        self.view.focus_pane(self.pane)
        for view in self._views.values():
            view.display = view is self.view
        self.handle_tick(is_forced=True)

    async def open_target(self, target: ActionTarget) -> None:
        await self.show_view(_DETAIL_VIEW_BY_KIND[target.kind], target)

    async def go_back(self) -> None:
        """Undo the first that applies: marks, a filter, the zoom, a pushed view, the tab, the pane focus."""
        if self.pane.undo_last_change():
            return
        if self.view.is_zoomed:
            self.view.set_zoom(False)
        elif len(self.view_stack) > 1:
            self._set_view_stack(self.view_stack[:-1])
        elif self.view_stack[0] != TAB_NAMES[0]:
            await self.show_view(TAB_NAMES[0])
        else:
            self.view.focus_pane(self.view.panes[0])

    def open_input_line(self, filtered_table: VirtualTable[object] | None) -> None:
        """Read a filter for `filtered_table` or, if it is None, the name of a view, site or task to open."""
        self._filtered_table = filtered_table
        self._input_prefix.update("/" if filtered_table else ":")
        self.input_line.placeholder = (
            "text, name=value, a|b or !text; all terms must match" if filtered_table else "a view, site or task"
        )
        names = [*self.context.status.sites, *TAB_NAMES, *self.context.status.groups]
        self.input_line.suggester = None if filtered_table else SuggestFromList(names)
        with self.input_line.prevent(Input.Changed):
            self.input_line.value = filtered_table.filter_text if filtered_table else ""
        self.input_line.cursor_position = len(self.input_line.value)
        self._input_row.display, self.key_bar.display = True, False
        self.set_focus(self.input_line, scroll_visible=False)

    def _close_input_line(self) -> None:
        self.view.focus_pane(self.pane)
        self._input_row.display, self.key_bar.display = False, True

    def on_descendant_blur(self, event: events.DescendantBlur) -> None:
        if event.widget is self.input_line and not self.is_editing:
            self._input_row.display, self.key_bar.display = False, True

    def key_escape(self) -> None:
        if self.is_editing:
            if self._filtered_table:
                self._filtered_table.set_filter("")
            self._close_input_line()

    def key_tab(self, event: events.Key) -> None:
        """Accept the suggested completion, instead of moving the focus."""
        if self.is_editing:
            event.stop()
            self.input_line.action_end()
            self.input_line.action_cursor_right()

    def on_input_changed(self, event: Input.Changed) -> None:
        if self._filtered_table:
            self._filtered_table.set_filter(event.value.strip())

    async def on_input_submitted(self, event: Input.Submitted) -> None:
        self._close_input_line()
        if not self._filtered_table and (name := event.value.strip()):
            try:
                await self._navigate_by_name(name)
            except UsageError as error:
                self.notify(str(error), severity="warning")

    async def _navigate_by_name(self, name: str) -> None:
        sites, (site, slash, _) = self.context.status.sites, name.partition("/")
        if site in sites:
            await run_in_thread(lambda: self.context.run_handle.explain_state(name))  # raises for an unknown node
            return await self.open_target(ActionTarget("node" if slash else "site", name))
        if name.lower() in (view_names := (*TAB_NAMES, "runs", "why", "help")):
            return await self.show_view(name.lower())
        try:
            task = await run_in_thread(lambda: self.context.run_handle.get_task(name))
        except UsageError:
            if "." not in name and (hint := suggest_nearest(site, [*sites, *view_names])):
                raise NotFoundError(f'There is no view, site or task "{name}".{hint}') from None
            raise
        return await self.open_target(ActionTarget("task", task.id, task.state))

    def on_pane_changed(self) -> None:
        self.key_bar.redraw()

    async def on_virtual_table_opened(self) -> None:
        await self.app.run_action("command('open')")
