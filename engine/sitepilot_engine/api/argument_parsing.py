"""Parses the arguments of actions, in the same way for the command line and the console."""

from collections.abc import Iterator, Sequence
from typing import Literal

from sitepilot_engine.errors import InvalidActionError
lazy from sitepilot_engine.config import parallel_arguments, units

_MAX_RETRY_COUNT_DIGITS = 6


def parse_retry_count(text: str) -> int | Literal["on"]:
    """Parse an integer, "on" or "off", which means 0."""
    match text.strip().lower():
        case "on":
            return "on"
        case "off":
            return 0
        case digits if digits.isdecimal() and len(digits) <= _MAX_RETRY_COUNT_DIGITS:
            return int(digits)
    raise InvalidActionError(f'retries takes an integer from 0 to 999,999, "off" or "on", not "{text}".')


def expand_parallel_arguments(words: Sequence[str]) -> Iterator[str]:
    return parallel_arguments.expand_parallel_arguments(words)


def parse_duration_seconds(text: str) -> float:
    """Parse a duration in the syntax of the configuration files."""
    return units.parse_duration(text)
