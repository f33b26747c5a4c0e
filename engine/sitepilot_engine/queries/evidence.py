"""Formats the sentences that the explanations of runs, sites and tasks have in common."""

from sitepilot_engine.formatting import format_time, get_additional_stderr_line, get_last_line
from sitepilot_engine.model.views import EventView

MAX_EVIDENCE_ITEMS = 5  # of each kind, in one explanation

_FAILED_COMMAND_PREFIX = "sitepilot: failed command: "  # worker/sh/strict.sh writes this line before the stderr tail


def format_sentence(statement: str, reason: str = "") -> str:
    """Return "STATEMENT: REASON", or only `statement` if `reason` is empty, with final punctuation."""
    text = f"{statement}: {reason}" if reason else statement
    return text if text.endswith((".", "?", "!")) else f"{text}."


def format_events(newest_first: list[EventView]) -> list[str]:
    """Return a line for each event, oldest first."""
    return [f"{format_time(event.timestamp)} {event.text}" for event in reversed(newest_first)]


def describe_stderr(stderr_tail: str, reason: str) -> list[str]:
    """Return what `stderr_tail` adds to a failure's `reason`: the command that failed, and the last line."""
    lines = []
    if stderr_tail.startswith(_FAILED_COMMAND_PREFIX):
        failed_command, _, stderr_tail = stderr_tail.removeprefix(_FAILED_COMMAND_PREFIX).partition("\n")
        lines.append(f"The command that failed: {get_last_line(failed_command)}")
        lines.append("If it may fail, write it as `{ COMMAND || true; }`, or set `strict_shell = false`.")
    if last_line := get_additional_stderr_line(stderr_tail, reason):
        lines.append(f"Its stderr ends: {last_line}")
    return lines
