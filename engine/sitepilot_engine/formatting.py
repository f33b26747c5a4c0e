"""Formats durations, times, sizes, counts and untrusted text for display."""

import re
import time

_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)?|[ -/]*[0-~])?")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def format_duration(seconds: float) -> str:
    if seconds < 9.95:
        return f"{max(seconds, 0):.1f}".removesuffix(".0") + "s"
    total_seconds = round(seconds)
    for size, unit, part_size, part_unit in ((86400, "d", 3600, "h"), (3600, "h", 60, "m"), (60, "m", 1, "s")):
        if total_seconds >= size:
            part = total_seconds % size // part_size
            return f"{total_seconds // size}{unit}" + (f"{part:02d}{part_unit}" if part else "")
    return f"{total_seconds}s"


def format_estimate(seconds: float) -> str:
    """Format `seconds`, rounded to a step that grows with the value."""
    step = 5 if seconds < 120 else 60 if seconds < 7200 else 1800 if seconds < 86400 else 3600
    return format_duration(max(round(seconds / step), 1) * step)


def format_time(timestamp: float) -> str:
    is_recent = abs(time.time() - timestamp) < 12 * 3600
    return time.strftime("%H:%M:%S" if is_recent else "%d %b %H:%M", time.localtime(timestamp))


def format_throughput(per_second: float) -> str:
    for seconds, unit in ((1, "s"), (60, "min"), (3600, "h")):
        if (value := per_second * seconds) >= 1 or unit == "h":
            break
    return f"{value:,.0f}/{unit}" if value >= 10 else f"{value:.1f}/{unit}"


def format_size(byte_count: float) -> str:
    for unit in ("B", "K", "M", "G"):
        if byte_count < 1024:
            return f"{byte_count:.4g}{unit}"
        byte_count /= 1024
    return f"{byte_count:.4g}T"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def sanitize_text(text: str) -> str:
    """Remove terminal control sequences from `text`. A line redrawn with carriage returns keeps its last state."""
    if text.isprintable():
        return text
    lines = (line.rstrip("\r").rpartition("\r")[2] for line in _ESCAPE.sub("", text).split("\n"))
    return _CONTROL.sub("", "\n".join(lines))


def get_last_line(text: str, max_length: int = 200) -> str:
    """Return the last line of `text`. One that exceeds `max_length` loses words from its middle."""
    line = text.rstrip().rpartition("\n")[2]
    if not line.isprintable():
        line = sanitize_text(text).rstrip().rpartition("\n")[2]
    if len(line := line.strip()) <= max_length:
        return line
    head, tail = line[: max_length // 2], line[len(line) - max_length // 2 + 3 :]
    return f"{head.rsplit(' ', 1)[0]} … {tail.split(' ', 1)[-1]}"


def get_additional_stderr_line(stderr_tail: str, reason: str) -> str:
    """Return the last line of `stderr_tail`, or "" if `reason` contains it already."""
    last_line = get_last_line(stderr_tail)
    return "" if last_line.removeprefix("sitepilot: ") in reason else last_line
