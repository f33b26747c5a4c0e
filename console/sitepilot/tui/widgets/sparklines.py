"""Progress bars and charts made of Unicode block characters."""

from bisect import bisect_right
from collections.abc import Sequence

from sitepilot.tui.widgets.styled_text import Line, get_state_style, make_span
from sitepilot_engine.model.states import TaskState
from sitepilot_engine.model.views import SiteSample

_BLOCK_CHARACTERS = " ▁▂▃▄▅▆▇█"
_PROGRESS_CHARACTERS = {"done": "█", "failed": "▚", "skipped": "▚", "running": "▒", "waiting": "░"}


def get_block_character(fraction: float) -> str:
    """Return the block character that fills `fraction` of a cell's height."""
    return _BLOCK_CHARACTERS[max(min(round(fraction * 8), 8), 0)]


def render_progress_bar(tasks: dict[TaskState, int], width: int) -> Line:
    """Render the counts in `tasks`. Failed and unfinished tasks get at least one cell, however few they are."""
    total = sum(tasks.values()) or 1
    unsuccessful_count = sum(tasks.get(state, 0) for state in ("failed", "skipped", "cancelled"))
    counts = {"done": tasks.get("done", 0), "failed" if tasks.get("failed") else "skipped": unsuccessful_count}
    counts["running"] = tasks.get("running", 0)
    counts["waiting"] = total - sum(counts.values())
    cell_counts = {state: max(width * count // total, state != "done") for state, count in counts.items() if count}
    cell_counts[max(cell_counts, key=counts.__getitem__)] += width - sum(cell_counts.values())
    return [
        make_span(_PROGRESS_CHARACTERS[state] * count, get_state_style(state)) for state, count in cell_counts.items()
    ]


def resample_history(
    samples: Sequence[SiteSample], start_time: float, end_time: float, width: int
) -> list[SiteSample | None]:
    """Return the latest sample at the end of each of `width` equal intervals, or None before the first sample."""
    times = [sample.timestamp for sample in samples]
    indexes = (bisect_right(times, start_time + (end_time - start_time) * (step + 1) / width) for step in range(width))
    return [samples[index - 1] if index else None for index in indexes]


def render_score_history(samples: Sequence[SiteSample | None]) -> Line:
    """Scale scores to 1/8 to 7/8 of a cell, so that 0 is visible and 1 does not touch the row above."""
    return [
        make_span(get_block_character((1 + 6 * sample.score) / 8), get_state_style(sample.state))
        if sample
        else make_span(" ")
        for sample in samples
    ]


def render_bar_chart(values: Sequence[float], max_value: float, height: int) -> list[str]:
    """Return the chart's rows from top to bottom. Every non-zero value is visible."""
    heights = [max(value / max_value * height, 1 / 8) if value else 0 for value in values]
    return ["".join(get_block_character(bar_height - row) for bar_height in heights) for row in reversed(range(height))]
