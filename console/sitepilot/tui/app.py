"""The Textual app: polls the status, dispatches key commands, and sends operator actions to the engine."""

import gc
import inspect
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar

from textual import events
from textual.app import App, SystemCommand
from textual.binding import Binding, BindingType
from textual.command import CommandPalette
from textual.notifications import SeverityLevel
from textual.screen import Screen
from textual.theme import Theme
from textual.worker import Worker

from sitepilot.tui import operator_actions
from sitepilot.tui.background_fetch import STALE_SECONDS, ApplyResult, BackgroundFetcher, run_in_thread
from sitepilot.tui.dialogs import Dialog
from sitepilot.tui.help import PERMANENT_HINTS, HelpPane, list_key_hints
from sitepilot.tui.key_bindings import COMMAND_SECTIONS, COMMANDS
from sitepilot.tui.login_prompts import relay_login_prompts
from sitepilot.tui.main_screen import MainScreen
from sitepilot.tui.operator_actions import ActionBuilder, ActionRunner, ExitChoice
from sitepilot.tui.panes.runs import RunTable
from sitepilot.tui.run_actions import RunAction, RunActions
from sitepilot.tui.run_context import RunContext
from sitepilot.tui.widgets.key_bar import KeyBar
from sitepilot.tui.widgets.virtual_table import VirtualTable
from sitepilot_engine.api.run_handle import RunHandle
from sitepilot_engine.errors import UsageError
from sitepilot_engine.formatting import sanitize_text

TICK_SECONDS = 1.0
POST_ACTION_POLL_SECONDS = 0.3  # delay of a second poll, since an action takes effect after its response

# Uses the terminal's ANSI palette and background.
THEME = Theme(
    name="terminal",
    ansi=True,
    primary="ansi_blue",
    secondary="ansi_cyan",
    warning="ansi_yellow",
    error="ansi_red",
    success="ansi_green",
    foreground="ansi_default",
    background="ansi_default",
    variables={
        "ansi-background": "ansi_default",
        "ansi-foreground": "ansi_default",
        "block-cursor-background": "ansi_default",
        "block-cursor-text-style": "reverse",
    },
)


def open_console(run_handle: RunHandle, *, owner: bool, lists_runs: bool = False) -> ExitChoice:
    """Display the run until the user exits. With `owner`, exiting an active run prompts to detach or cancel."""
    gc.freeze()  # a full collection over all imported objects would delay key handling
    app = ConsoleApp(run_handle, is_owner=owner, lists_runs=lists_runs)
    exit_choice = app.run()
    if app.run_actions.has_resumed_owned_run:
        return "resumed"
    # None means that the console crashed, which must not cancel the run.
    return exit_choice or ("detach" if owner and run_handle.is_engine_running() else "closed")


class ConsoleApp(App[ExitChoice]):
    TITLE = "sitepilot"
    CSS_PATH = "console.tcss"
    ENABLE_COMMAND_PALETTE = False  # the "palette" command binds its key
    ALLOW_SELECT = False
    VERTICAL_BREAKPOINTS = [(0, "-low"), (30, "-tall")]  # noqa: RUF012  Textual declares it for instances too
    # Priority bindings process keys strictly in the order typed.
    BINDINGS: ClassVar[list[BindingType]] = [
        *(Binding(command.keys, f"command({name!r})", priority=True) for name, command in COMMANDS.items()),
        Binding("ctrl+c", "interrupt", priority=True),
        Binding("ctrl+q", "command('quit')", priority=True),
    ]

    def __init__(self, run_handle: RunHandle, *, is_owner: bool, lists_runs: bool = False) -> None:
        super().__init__(ansi_color=True)  # otherwise NO_COLOR renders ANSI colours as black on black
        self.register_theme(THEME)
        self.theme = THEME.name
        self._lists_runs = lists_runs
        self.context = RunContext(run_handle, run_handle.is_engine_running(), run_handle.get_status())
        self.main_screen: MainScreen = MainScreen(
            self.context, KeyBar(lambda: list_key_hints(self.main_screen), PERMANENT_HINTS), HelpPane(self.context)
        )
        self.run_actions = RunActions(self, self.main_screen)
        self.run_actions.owned_run = run_handle if is_owner else None
        self.context.run_handle = self.run_actions.open_run(run_handle.path)
        self._run_action_worker: Worker[None] | None = None
        self._status_fetcher = BackgroundFetcher(self, partial(self.notify, severity="error"))
        self._status_changed_at = time.monotonic()
        self._has_notification = False
        self._exit_dialog: Dialog[ExitChoice] | None = None

    def get_default_screen(self) -> MainScreen:
        return self.main_screen

    def on_mount(self) -> None:
        self.set_interval(TICK_SECONDS, self._handle_tick)
        # Mount the other views one at a time after the first paint, to keep key latency low.
        for delay_tenths, name in enumerate(self.main_screen.view_factories, 4):
            self.set_timer(delay_tenths / 10, partial(self.main_screen.preload_view, name))
        self.run_worker(relay_login_prompts(self, self.context, self._accepts_commands))
        if self._lists_runs:
            self.main_screen.call_later(self.main_screen.show_view, "runs")

    def on_pane_changed(self) -> None:
        self._follow_selected_run()

    def _follow_selected_run(self) -> None:
        """Switch to the run under the cursor of the list of runs, unless a dialog is about the current run."""
        table = self.main_screen.pane
        if not isinstance(table, RunTable) or self.screen is not self.main_screen:
            return
        if (run := table.selected_row) and run.path != self.context.run_handle.path:
            with suppress(UsageError):  # it has been deleted, so the next fetch removes its row
                self.main_screen.switch_run(self.run_actions.open_run(run.path), run.is_live, run.status)
                self._status_changed_at = time.monotonic()

    def _accepts_commands(self) -> bool:
        return self.screen is self.main_screen and not self.main_screen.is_editing

    def _handle_tick(self) -> None:
        """Update the age labels here, because a fetch that hangs or fails triggers no redraw."""
        self._update_status_age()
        self.main_screen.header.redraw()
        for pane in self.main_screen.view.panes:
            if pane.get_stale_age() is not None:
                pane.redraw()
        if isinstance(self.main_screen.pane, RunTable):  # other runs change while the current one has ended
            self.main_screen.pane.handle_tick()
            self._follow_selected_run()
        self.poll_status()

    def _update_status_age(self) -> None:
        """A live engine stores its status every second, so an unchanged status means that it is unresponsive."""
        unchanged_seconds = time.monotonic() - self._status_changed_at
        if self.context.is_live and unchanged_seconds >= STALE_SECONDS:
            self.context.status_age = unchanged_seconds
        else:
            self.context.status_age = self._status_fetcher.get_stale_age(is_live=self.context.is_live)

    def poll_status(self, *, is_forced: bool = False) -> None:
        run_handle = self.context.run_handle
        if run_handle.path in self.run_actions.locked_paths:
            return

        def fetch_status() -> ApplyResult:
            is_live, status = run_handle.is_engine_running(), run_handle.get_status()

            def apply_status() -> None:
                if run_handle is not self.context.run_handle:
                    return
                has_ended, has_changed = self.context.is_live and not is_live, status != self.context.status
                self.context.is_live, self.context.status = is_live, status
                if has_changed:
                    self._status_changed_at = time.monotonic()
                self._update_status_age()
                if has_ended:
                    self._has_notification = False  # keeps the result of a cancel action visible
                    cause = "The run has finished" if status.state == "finished" else "The engine is not running"
                    self.notify(f"{cause}.", timeout=10)
                if is_live or has_changed or has_ended:
                    self.main_screen.handle_tick(is_forced=is_forced or has_ended)

            return apply_status

        self._status_fetcher.request_fetch(fetch_status)

    def notify(
        self,
        message: str,
        *,
        title: str = "",
        severity: SeverityLevel = "information",
        timeout: float | None = None,
        markup: bool = False,
    ) -> None:
        """Display `message` as plain text, replacing the previous notification."""
        self._dismiss_notification()
        self._has_notification = True
        super().notify(sanitize_text(message), title=title, severity=severity, timeout=timeout, markup=False)

    def _dismiss_notification(self) -> None:
        if self._has_notification:
            self._has_notification = False
            self.clear_notifications()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "command" or self._accepts_commands()

    async def action_command(self, name: str) -> None:
        command = COMMANDS[name]
        self._dismiss_notification()
        self._follow_selected_run()
        if unmet_precondition := command.get_unmet_precondition(self.main_screen):
            self.notify(unmet_precondition, severity="warning")
        elif inspect.isawaitable(result := command.handler(self)):
            await result
        self.main_screen.key_bar.redraw()

    async def on_click(self, event: events.Click) -> None:
        if (name := event.style.meta.get("command")) and self._accepts_commands():
            await self.action_command(name)

    def open_palette(self) -> None:
        self.push_screen(CommandPalette(placeholder="Search commands"))

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        for name, command in COMMANDS.items():
            if (
                command not in COMMAND_SECTIONS["Navigation"]
                and name != "palette"
                and not command.get_unmet_precondition(self.main_screen)
            ):
                title = f"{name.capitalize()}  ({command.key_labels[0]})"
                yield SystemCommand(title, command.description, partial(self.action_command, name))

    async def start_action(self, build_action: ActionBuilder) -> None:
        pane = self.main_screen.pane

        def start_runner(runner: ActionRunner | None) -> None:
            if runner:
                self.run_worker(self._run_action_in_thread(runner))
                if isinstance(pane, VirtualTable) and build_action in operator_actions.TARGETED_ACTIONS:
                    pane.clear_marks()

        runner_or_dialog = build_action(self.context, pane.get_targets())
        if isinstance(runner_or_dialog, Dialog):
            await self.push_screen(runner_or_dialog, start_runner)
        else:
            start_runner(runner_or_dialog)

    async def _run_action_in_thread(self, runner: ActionRunner) -> None:
        try:
            self.notify(await run_in_thread(partial(runner, self.context.run_handle)))
        except UsageError as error:
            self.notify(str(error), severity="error", timeout=10)
        self.poll_status(is_forced=True)
        self.set_timer(POST_ACTION_POLL_SECONDS, partial(self.poll_status, is_forced=True))

    def start_run_action(self, run_action: RunAction) -> None:
        async def run_and_notify() -> None:
            try:
                if message := await run_action(self.run_actions):
                    self.notify(message)
            except UsageError as error:
                self.notify(str(error), severity="error", timeout=10)
            self.poll_status(is_forced=True)

        if self._run_action_worker and not self._run_action_worker.is_finished:
            self.notify("The previous resume, edit or deletion is still in progress.", severity="warning")
        else:
            self._run_action_worker = self.run_worker(run_and_notify())

    async def request_exit(self) -> None:
        owned_run = self.run_actions.owned_run
        if owned_run and not self.run_actions.has_resumed_owned_run and owned_run.is_engine_running():
            if owned_run.path != self.context.run_handle.path:
                await self.run_actions.select_run(owned_run)
            self._exit_dialog = operator_actions.build_exit_dialog(self.context)
            await self.push_screen(self._exit_dialog, self._handle_exit_choice)
        else:
            self.exit("closed")

    def _handle_exit_choice(self, exit_choice: ExitChoice | None) -> None:
        if exit_choice:
            self.exit(exit_choice if self.context.is_live else "closed")

    async def action_interrupt(self) -> None:
        if self.screen is self._exit_dialog:
            self._handle_exit_choice("cancel")
        else:
            await self.request_exit()
