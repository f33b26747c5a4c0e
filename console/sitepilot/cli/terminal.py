"""Terminal output and prompts. Escape sequences and control characters are removed from all printed text."""

import os
import sys
from contextlib import suppress
lazy import getpass

import click
lazy import msgspec

from sitepilot_engine.formatting import sanitize_text
lazy from sitepilot_engine.model.login_prompts import LoginPrompt

_STATE_COLORS = frozendict(
    **dict.fromkeys(("done", "candidate", "finished", "ok"), "green"),
    **dict.fromkeys(("probing", "paused", "stopped", "skipped", "cancelled", "warning", "unknown"), "yellow"),
    **dict.fromkeys(("failed", "frozen"), "red"),
    running="cyan",
)


def print_line(text: str = "") -> None:
    click.echo(sanitize_text(text))


def print_error(text: str) -> None:
    click.echo(sanitize_text(text), err=True)


def print_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value), indent=2))


def collapse_whitespace(text: str) -> str:
    """Return `text` sanitized and on a single line."""
    return " ".join(sanitize_text(text).split())


def is_color_enabled() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR")


def colorize_state(state: str) -> str:
    """Return `state` in its ANSI color, or unchanged if it has none or color is disabled."""
    return click.style(state, fg=_STATE_COLORS[state]) if state in _STATE_COLORS and is_color_enabled() else state


def is_interactive() -> bool:
    """Return whether stdin and stderr are a terminal, and this process is in its foreground process group."""
    with suppress(OSError):
        return os.isatty(0) and os.isatty(2) and os.tcgetpgrp(0) == os.getpgrp()
    return False


def read_line(prompt: str) -> str | None:
    """Write `prompt` to stderr and return one line of stdin, or None at end of file."""
    click.echo(prompt, nl=False, err=True)
    line = sys.stdin.readline()
    return line.rstrip("\n") if line else None


def ask_yes_or_no(question: str) -> bool:
    """Return whether the user answers yes. Without a terminal, the answer is no."""
    response = read_line(f"{question} [y/N] ") if is_interactive() else None
    return (response or "").strip().lower() in ("y", "yes")


def prompt_user(login_prompt: LoginPrompt) -> str | None:
    """Return the user's response to `login_prompt`, or None at end of file or without a terminal."""
    if not is_interactive():
        return None
    prompt = sanitize_text(login_prompt.text).rstrip() + " "
    with suppress(EOFError):
        return getpass.getpass(prompt) if login_prompt.is_secret else read_line(prompt)
    return None
