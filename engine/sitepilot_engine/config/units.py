"""Parses durations and sizes with units."""

import re

from sitepilot_engine.errors import ConfigError

_NUMBER_PATTERN = r"([0-9]{1,15}(?:\.[0-9]*)?|\.[0-9]+)"
_CLOCK_PATTERN = re.compile(r"(?:([0-9]{1,4})-)?([0-9]{1,6}):([0-5]?[0-9]):([0-5]?[0-9])")
_DURATION_TERM_PATTERN = re.compile(
    _NUMBER_PATTERN + r" *(d(?:ays?)?|h(?:ours?|rs?)?|m(?:inutes?|ins?)?|s(?:econds?|ecs?)?) *"
)
_SECONDS_PER_UNIT = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_SIZE_PATTERN = re.compile(_NUMBER_PATTERN + r" *([kmgt])(?:i?b)?")


def parse_duration(text: str) -> float:
    """Return `text` in seconds. "5" and "5:00" are rejected, because schedulers interpret them differently."""
    normalized_text = text.strip().lower()
    if normalized_text == "0":
        return 0.0
    if clock_match := _CLOCK_PATTERN.fullmatch(normalized_text):
        return float(
            sum(
                int(part or 0) * unit_seconds
                for part, unit_seconds in zip(clock_match.groups(), _SECONDS_PER_UNIT.values(), strict=True)
            )
        )
    if not normalized_text or _DURATION_TERM_PATTERN.sub("", normalized_text):
        raise ConfigError(f'"{text}" is not a duration. Write it like "90s", "30m", "1h30m", "2d" or "5:00:00".')
    return sum(
        float(number) * _SECONDS_PER_UNIT[unit[0]] for number, unit in _DURATION_TERM_PATTERN.findall(normalized_text)
    )


def parse_size(text: str) -> int:
    """Return `text` in bytes. Units are powers of 1024, as in the schedulers."""
    match = _SIZE_PATTERN.fullmatch(text.strip().lower())
    if not match or not float(match[1]):
        raise ConfigError(f'"{text}" is not a size. Write it like "500M", "4G" or "1.5T".')
    return round(float(match[1]) * (1024 << 10 * "kmgt".index(match[2])))
