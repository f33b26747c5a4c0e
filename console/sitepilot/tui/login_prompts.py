"""Displays the engine's login prompts and sends it the responses, which are never stored."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from textual.app import App

from sitepilot.tui.background_fetch import run_in_thread
from sitepilot.tui.dialogs import InputDialog
from sitepilot.tui.run_context import RunContext
from sitepilot_engine.errors import UsageError
from sitepilot_engine.model.login_prompts import LoginPrompt

POLL_INTERVAL_SECONDS = 1.0  # polling also signals to the engine that a user is present


async def _fetch_prompts(context: RunContext) -> dict[str, LoginPrompt]:
    with suppress(UsageError):  # the engine has exited, which the header shows
        if context.is_live:
            return await run_in_thread(context.run_handle.list_login_prompts)
    return {}


async def relay_login_prompts[Result](app: App[Result], context: RunContext, can_prompt: Callable[[], bool]) -> None:
    """Poll for login prompts, and show each in a dialog as soon as `can_prompt()` is true."""
    while True:
        prompts = await _fetch_prompts(context)
        if prompts and can_prompt():
            await _show_prompt(app, context, *next(iter(prompts.items())))
        else:
            await asyncio.sleep(POLL_INTERVAL_SECONDS)


async def _show_prompt[Result](app: App[Result], context: RunContext, site: str, prompt: LoginPrompt) -> None:
    dialog = InputDialog(f"Log in to {site}", prompt.text, "send", str, is_secret=prompt.is_secret)
    response: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
    await app.push_screen(dialog, response.set_result)
    is_pending = True
    while not (await asyncio.wait([response], timeout=POLL_INTERVAL_SECONDS))[0]:
        if (await _fetch_prompts(context)).get(site) != prompt:
            # Keep the dialog open, or the rest of a password would be interpreted as key commands.
            dialog.show_error("This prompt has expired. Press esc.")
            is_pending = False
    if is_pending:
        try:
            await run_in_thread(partial(context.run_handle.answer_login_prompt, site, response.result()))
        except UsageError as error:
            app.notify(str(error), severity="warning")
