"""Progress displays of a headless run: timestamped lines for a log, or a live bar for a terminal."""

import time
from typing import override
lazy import textwrap

lazy from rich.console import Console, Group
lazy from rich.live import Live
lazy from rich.progress_bar import ProgressBar
lazy from rich.text import Text

from sitepilot.cli.formatting import count_unfinished_tasks, format_progress, format_task_counts
from sitepilot.cli.terminal import collapse_whitespace, print_line
from sitepilot_engine.api.run_handle import RunHandle
from sitepilot_engine.model.status import Status

_MAX_EVENTS_READ = 1000  # per refresh
_MAX_EVENTS_PRINTED = 20  # per refresh
_MAX_REASON_LENGTH = 160
# The interval between progress lines is a fraction of the elapsed time, within these bounds.
_LINE_INTERVAL_FRACTION = 0.2
_MIN_LINE_INTERVAL_SECONDS = 2.0
_MAX_LINE_INTERVAL_SECONDS = 600.0


def _format_reason(status: Status) -> str:
    reason = collapse_whitespace(status.reason)
    return textwrap.shorten(reason, _MAX_REASON_LENGTH, placeholder=" ... (see `sitepilot why`)")


def _format_advice(status: Status) -> str:
    is_active = status.state in ("running", "paused")
    return f"Next: {collapse_whitespace(status.advice)}" if status.advice and is_active else ""


class ProgressLog:
    """Prints each new event, and progress lines at increasing intervals."""

    refresh_interval_seconds = 1.0

    def __init__(self, run: RunHandle) -> None:
        self._run = run
        self._last_event_id = max((event.id for event in run.list_events(limit=1)), default=0)
        self._started_at = self._last_line_at = time.monotonic()
        self._last_task_counts = ""
        self._printed_advice: set[str] = set()

    def refresh(self) -> None:
        self._print_new_events()
        self._show_progress(self._run.get_status())

    def suspend(self) -> None:
        """Print the pending events, and release the terminal until the next `refresh`."""
        self._print_new_events()

    def _print_line(self, line: str) -> None:
        print_line(line)

    def _print_with_timestamp(self, timestamp: float, text: str) -> None:
        self._print_line(f"{time.strftime('%T', time.localtime(timestamp))} {collapse_whitespace(text)}")

    def _print_new_events(self) -> None:
        events = self._run.list_events(after_id=self._last_event_id, limit=_MAX_EVENTS_READ)[::-1]
        if not events:
            return
        # In a burst, alerts have the highest priority, and events about a single task the lowest.
        selected = sorted(events, key=lambda event: (event.kind != "alert", bool(event.task_id)))[:_MAX_EVENTS_PRINTED]
        for event in sorted(selected, key=lambda event: event.id):
            subject = event.task_id or event.site
            text = event.text if subject in event.text else f"{subject}: {event.text}"
            self._print_with_timestamp(event.timestamp, f"ALERT {text}" if event.kind == "alert" else text)
        newest = events[-1]
        if omitted_count := newest.id - self._last_event_id - len(selected):
            self._print_with_timestamp(newest.timestamp, f"and {omitted_count:,} more events: see `sitepilot attach`")
        self._last_event_id = newest.id

    def _show_progress(self, status: Status) -> None:
        now, task_counts = time.monotonic(), format_task_counts(status)
        interval_seconds = _MAX_LINE_INTERVAL_SECONDS
        if task_counts != self._last_task_counts:
            scaled_seconds = (now - self._started_at) * _LINE_INTERVAL_FRACTION
            interval_seconds = min(max(scaled_seconds, _MIN_LINE_INTERVAL_SECONDS), _MAX_LINE_INTERVAL_SECONDS)
        if now - self._last_line_at < interval_seconds:
            return
        self._last_line_at, self._last_task_counts = now, task_counts
        self._print_with_timestamp(time.time(), f"{format_progress(status)} | {_format_reason(status)}")
        if (advice := _format_advice(status)) and advice not in self._printed_advice:
            self._printed_advice.add(advice)
            self._print_with_timestamp(time.time(), advice)


class LiveProgressDisplay(ProgressLog):
    """Prints each new event above a progress bar that is redrawn on every refresh."""

    refresh_interval_seconds = 0.25

    def __init__(self, run: RunHandle) -> None:
        super().__init__(run)
        self._live = Live(console=Console(), auto_refresh=False, transient=True)

    @override
    def suspend(self) -> None:
        super().suspend()
        self._live.stop()

    @override
    def _print_line(self, line: str) -> None:
        self._live.console.print(Text(line), soft_wrap=True)

    @override
    def _show_progress(self, status: Status) -> None:
        task_count = sum(status.tasks.values())
        color = "yellow" if status.tasks["failed"] else "green"
        self._live.update(
            Group(
                ProgressBar(task_count, task_count - count_unfinished_tasks(status), complete_style=color),
                Text(f"\n{format_progress(status)}"),
                Text(_format_reason(status), style="dim"),
                Text(_format_advice(status), style="dim"),
            )
        )
        self._live.start()
        self._live.refresh()
