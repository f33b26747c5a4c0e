"""Error messages that both SSH clients use."""

import shlex
from collections.abc import Sequence

from sitepilot_engine import formatting
from sitepilot_engine.transport.interface import LoginRequiredError


def format_output_tail(text: str) -> str:
    """Return the last 300 characters of the program output `text` as one sanitized line."""
    return " ".join(formatting.sanitize_text(text).split())[-300:]


def is_affirmative(response: str | None) -> bool:
    return (response or "").strip().lower() in ("y", "yes")


def build_unanswered_prompt_error(host: str, prompt_text: str) -> LoginRequiredError:
    return LoginRequiredError(
        f'{host} needs a login: no response to the prompt "{formatting.get_last_line(prompt_text)}"'
    )


def build_unknown_key_error(host: str, ssh_command: Sequence[str]) -> LoginRequiredError:
    return LoginRequiredError(
        f"the host key of {host} is not known. Run `{shlex.join([*ssh_command, host])}` once, "
        "and accept the key if its fingerprint is the one that the site publishes."
    )


def build_changed_key_error(host: str, removal_command: str) -> LoginRequiredError:
    return LoginRequiredError(
        f"the host key of {host} has changed, which may indicate a man-in-the-middle attack. "
        f"If its administrators confirm the change, remove the old key with `{removal_command}`."
    )
