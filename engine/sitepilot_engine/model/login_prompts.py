"""The prompts of an SSH login: a password, a one-time code, or the confirmation of a host key."""

from collections.abc import Callable

from msgspec import Struct, field


class LoginPrompt(Struct, frozen=True):
    text: str
    is_secret: bool = field(name="secret")  # whether the response must not be echoed


type PromptCallback = Callable[[LoginPrompt], str | None]  # returns None if no user can respond


def decline_prompt(prompt: LoginPrompt) -> None:
    """The PromptCallback of a process that has no user."""
