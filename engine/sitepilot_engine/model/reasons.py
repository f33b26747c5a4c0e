"""Reasons: a code with arguments, which the core produces and `render_message` turns into text."""

from collections.abc import Iterable
from shlex import quote
from string import Formatter
from typing import Any, override

from msgspec import Struct

from sitepilot_engine.formatting import format_count, format_duration, format_size
from sitepilot_engine.model.message_templates import TEMPLATES

type Message = Reason | str  # a str is external or stored text; "" is no message
type Argument = str | int | float | Reason | tuple[str | Reason, ...] | None


class Reason(Struct, frozen=True):
    code: str  # a key of TEMPLATES
    arguments: frozendict[str, Argument] = frozendict()


class Diagnosis(Struct, frozen=True):
    """What is happening, and what an operator can do about it."""

    reason: Message
    advice: Message = ""


def make_reason(code: str, /, **arguments: Argument) -> Reason:
    return Reason(code, frozendict(arguments))


def get_reason_code(message: Message) -> str:
    """Return the code of `message`, or "" if it is text."""
    return message.code if isinstance(message, Reason) else ""


def join_reasons(messages: Iterable[Message]) -> Message:
    """Return the non-empty `messages` as one, in order."""
    parts = tuple(filter(None, messages))
    return make_reason("list", parts=parts) if len(parts) > 1 else next(iter(parts), "")


def split_reasons(message: Message) -> tuple[Message, ...]:
    """Return the parts that `join_reasons` has joined, or `message` alone."""
    match message:
        case Reason("list", {"parts": tuple(parts)}):
            return parts
        case _:
            return (message,)


def render_message(message: Message, *, run_option: str = "") -> str:
    """Return the text of `message`. `run_option`, such as " --run DIR", is added to each command that it suggests."""
    if isinstance(message, str):
        return message
    return _MessageFormatter(run_option).render_argument(message)


class _MessageFormatter(Formatter):
    """Implements the format specifications that `message_templates.py` lists."""

    def __init__(self, run_option: str) -> None:
        self._run_option = run_option

    def render_argument(self, value: Argument, separator: str = "; ") -> str:
        if isinstance(value, Reason):
            return self.vformat(TEMPLATES[value.code], (), {"run": self._run_option, **value.arguments})
        if isinstance(value, tuple):
            return separator.join(map(self.render_argument, value))
        return str(value)

    @override
    def format_field(self, value: Any, format_spec: str) -> str:
        kind, _, parameter = format_spec.partition("=")
        match kind:
            case "":
                return self.render_argument(value)
            case "duration":
                return format_duration(value)
            case "size":
                return format_size(value)
            case "count":
                return format_count(value, parameter)
            case "shell":
                return quote(value)
            case "join":
                return self.render_argument(value, parameter)
            case "optional":
                return parameter.replace("%s", self.render_argument(value)) if value else ""
            case _:
                return format(value, format_spec)
