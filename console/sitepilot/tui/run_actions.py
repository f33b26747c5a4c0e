"""Actions on a whole run that take several steps: resume it, edit its files, and delete it."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from textual.app import App

from sitepilot.tui.background_fetch import run_in_thread
from sitepilot.tui.dialogs import ChoiceDialog, Dialog, DialogOption, InputDialog
from sitepilot.tui.external_programs import edit_file, run_with_terminal
from sitepilot.tui.main_screen import MainScreen
from sitepilot.tui.operator_actions import ActionRunner, make_retry_runner
from sitepilot.tui.plan_dialog import PlanDialog, validate_plan_is_confirmed
from sitepilot_engine.api.run_handle import RunHandle
from sitepilot_engine.api.run_summaries import find_latest_run
from sitepilot_engine.api.runs import open_run
from sitepilot_engine.errors import ConfigError, InvalidActionError, RunStateError
from sitepilot_engine.formatting import format_count
from sitepilot_engine.model.login_prompts import LoginPrompt
from sitepilot_engine.model.reruns import ResumeOptions
lazy from sitepilot_engine.api import deletion, launch

type RunAction = Callable[[RunActions], Awaitable[str]]

MAX_LISTED_FILES = 4
MAX_FILE_OPTIONS = 9  # each has a digit key


class RunActions:
    """Each public coroutine runs in a worker, returns a message or "" if it was cancelled, and may raise UsageError."""

    def __init__(self, app: App[Any], main_screen: MainScreen) -> None:
        self._app, self._main_screen, self._context = app, main_screen, main_screen.context
        self.locked_paths: set[Path] = set()  # runs whose lock the console holds, which would look like an engine
        self.owned_run: RunHandle | None = None  # the run whose first engine is a child of this process
        self.has_resumed_owned_run = False

    def open_run(self, path: Path) -> RunHandle:
        """Return a handle that shows its login prompts in dialogs."""
        return open_run(path, self._prompt_user)

    async def resume_run(self) -> str:
        return await self._resume(self._context.run_handle, "Resume", ResumeOptions())

    async def retry_failed_tasks(self) -> str:
        return await self._resume(
            self._context.run_handle, "Retry the failed tasks of", ResumeOptions(retry_failed=True)
        )

    async def retry_selected_tasks(self) -> str:
        retry_tasks = make_retry_runner(self._main_screen.pane.get_targets())
        return await self._resume(
            self._context.run_handle, "Retry the selection and resume", ResumeOptions(), retry_tasks
        )

    async def edit_run(self) -> str:
        run = self._context.run_handle
        if not (path := await self._choose_file(await run_in_thread(run.list_configuration_files))):
            return ""
        while True:
            run_with_terminal(self._app, partial(edit_file, path))
            try:
                if await run_in_thread(run.is_engine_running):
                    message = await self._reload(run)
                else:
                    message = await self._resume(run, "Resume", ResumeOptions())
            except (ConfigError, RunStateError) as error:
                if await self._confirm("The edit was not applied", str(error), "edit again", key="e"):
                    continue
                message = ""
            return message or f"{path.name} was not applied to the run."

    async def delete_run(self) -> str:
        run = self._context.run_handle
        if self.owned_run and self.owned_run.path == run.path:
            raise InvalidActionError("This console has started the run. Quit, then delete it from `sitepilot`.")
        run_id = (await run_in_thread(run.get_info)).id
        text = f"{run.path}\n\nDeletes its history and logs, and its files on the sites. Downloaded outputs stay."
        if not await self._confirm(f"Delete run {run_id}?", text, "delete"):
            return ""
        with self._mark_locked(run):
            await run_in_thread(partial(deletion.delete_run, run.path, self._prompt_user, self._confirm_deletion))
            if not (latest_run := await run_in_thread(find_latest_run)):
                self._app.exit("closed")
            elif self._context.run_handle.path == run.path:
                await self.select_run(latest_run)
        return f"Deleted run {run_id}."

    async def select_run(self, run: RunHandle) -> None:
        """Show the list of runs, with `run` as the console's current run."""
        is_live, status = await run_in_thread(lambda: (run.is_engine_running(), run.get_status()))
        await self._main_screen.mount_view("runs")
        self._main_screen.switch_run(self.open_run(run.path), is_live, status)
        await self._main_screen.show_view("runs")

    async def _resume(
        self, run: RunHandle, title: str, options: ResumeOptions, retry_tasks: ActionRunner | None = None
    ) -> str:
        run_id = (await run_in_thread(run.get_info)).id
        plan = await run_in_thread(partial(run.plan_resume, options))
        jobs = await run_in_thread(run.list_jobs)
        if not (plan.entries or plan.notes or retry_tasks or jobs):
            return "No task would run: nothing is unfinished or stale."
        summary = "The selected tasks run again. Apart from them:" if retry_tasks else ""
        if not (choice := await self._show_dialog(PlanDialog(f"{title} run {run_id}?", "resume", plan, summary))):
            return ""
        options = msgspec.structs.replace(options, stale_policy=None if choice == "apply" else choice)

        def start_engine() -> None:
            if retry_tasks:
                retry_tasks(run)
            run.prepare_resume(options, partial(validate_plan_is_confirmed, confirmed_plan=plan))
            launch.start_detached_engine(run)

        with self._mark_locked(run):
            await run_in_thread(start_engine)
        if self.owned_run and self.owned_run.path == run.path:
            self.has_resumed_owned_run = True
        return f"Resumed run {run_id}. It continues after the console closes."

    async def _reload(self, run: RunHandle) -> str:
        plan = await run_in_thread(run.plan_reload)
        if not (choice := await self._show_dialog(PlanDialog("Apply the edit to the live run?", "apply", plan))):
            return ""
        return await run_in_thread(partial(run.reload_files, (), None if choice == "apply" else choice))

    async def _choose_file(self, paths: list[Path]) -> Path | None:
        if not paths:
            raise InvalidActionError("The run has no file that can be read again, so there is nothing to edit.")
        if len(paths) == 1:
            return paths[0]
        options = [
            DialogOption(str(number), path.name, path) for number, path in enumerate(paths[:MAX_FILE_OPTIONS], 1)
        ]
        text = "\n".join(f"{option.key}  {option.result}" for option in options)
        return await self._show_dialog(ChoiceDialog("Edit which file?", text, options))

    @contextmanager
    def _mark_locked(self, run: RunHandle) -> Iterator[None]:
        self.locked_paths.add(run.path)
        try:
            yield
        finally:
            self.locked_paths.discard(run.path)

    async def _show_dialog[Result](self, dialog: Dialog[Result]) -> Result | None:
        self._app.clear_notifications()
        result: asyncio.Future[Result | None] = asyncio.get_running_loop().create_future()
        await self._app.push_screen(dialog, result.set_result)
        return await result

    async def _confirm(self, title: str, text: str, label: str, key: str = "y") -> bool:
        return bool(await self._show_dialog(ChoiceDialog(title, text, [DialogOption(key, label, True)])))

    # The remaining methods are callbacks of blocking calls, and run in their threads.

    def _await_on_ui_thread[Result](self, call: Callable[[], Awaitable[Result]]) -> Result:
        return self._app.call_from_thread(call)  # type: ignore[arg-type]  # its union type defeats inference

    def _prompt_user(self, prompt: LoginPrompt) -> str | None:
        async def show_prompt() -> str | None:
            return await self._show_dialog(InputDialog("Log in", prompt.text, "send", str, is_secret=prompt.is_secret))

        return self._await_on_ui_thread(show_prompt)

    def _confirm_deletion(self, paths: list[str]) -> None:
        title = f"The sites have the only copy of {format_count(len(paths), 'file')}"
        lines = paths[:MAX_LISTED_FILES]
        if len(paths) > MAX_LISTED_FILES:
            lines.append(f"and {len(paths) - MAX_LISTED_FILES:,} more")
        if not self._await_on_ui_thread(partial(self._confirm, title, "\n".join(lines), "delete them", "F")):
            raise RunStateError("Nothing was deleted.")
