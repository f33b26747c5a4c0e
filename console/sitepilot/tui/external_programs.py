"""Lends the console's terminal to another program."""

import os
import signal
import subprocess
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import click
from textual.app import App

from sitepilot_engine.errors import InvalidActionError, UsageError


def run_with_terminal[Result](app: App[Any], call: Callable[[], Result]) -> Result:
    """Return `call()`, which may use the terminal. The console is suspended meanwhile, and Ctrl-C does not reach it."""
    with nullcontext() if app.is_headless else app.suspend():
        previous_handler = signal.signal(signal.SIGINT, lambda *_: None)  # a child would inherit SIG_IGN
        try:
            return call()
        except (UsageError, OSError) as error:  # `suspend` restores the screen only if its block does not raise
            error_message = str(error)
        finally:
            signal.signal(signal.SIGINT, previous_handler)
    raise UsageError(error_message)


def edit_file(path: Path) -> None:
    """Open `path` in $VISUAL or $EDITOR, and wait for its exit."""
    try:
        click.edit(filename=str(path))
    except click.ClickException as error:
        raise InvalidActionError(
            f"{error.message}. Nothing was applied. $VISUAL or $EDITOR names the editor."
        ) from None


def page_text(chunks: Iterable[str]) -> None:
    """Pipe `chunks` to $PAGER, and wait for its exit."""
    command = os.environ.get("PAGER") or "less"
    pager = subprocess.Popen(command, shell=True, stdin=subprocess.PIPE)
    try:
        with suppress(BrokenPipeError):  # the user has quit the pager
            for chunk in chunks:
                assert pager.stdin
                pager.stdin.write(chunk.encode())
                pager.stdin.flush()
    finally:
        pager.communicate()
    if pager.returncode in (126, 127):
        raise InvalidActionError(f'The pager "{command}" cannot be run. Set $PAGER to an installed one.')
