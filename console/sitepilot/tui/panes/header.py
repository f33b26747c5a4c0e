"""The header above every view: tabs, progress, task counts and the run's diagnosis."""

from sitepilot.tui.advice import render_key_advice
from sitepilot.tui.panes.sites import get_site_condition
from sitepilot.tui.run_context import RunContext
from sitepilot.tui.widgets.pane import LineWidget, format_stale_label, make_clickable
from sitepilot.tui.widgets.sparklines import render_progress_bar
from sitepilot.tui.widgets.styled_text import (
    ACCENT,
    BOLD,
    CRITICAL,
    DIM,
    ERROR,
    INFO,
    PLAIN,
    SELECTED,
    WARNING,
    Line,
    format_age,
    get_line_width,
    justify_line,
    make_badge,
    make_span,
    wrap_text,
)
from sitepilot_engine.formatting import format_count, format_estimate, format_throughput
from sitepilot_engine.model.states import TaskState

TAB_NAMES = ("overview", "tasks", "failures", "jobs", "timeline", "events", "resources", "stages")
_MIN_WIDE_TABS_WIDTH = 98  # a narrower header omits the program's name and the tabs' padding
_COUNTED_STATES: tuple[TaskState, ...] = ("running", "failed", "queued", "waiting", "skipped", "cancelled")


class HeaderPane(LineWidget):
    def __init__(self, context: RunContext) -> None:
        super().__init__()
        self.context = context
        self.active_tab = TAB_NAMES[0]

    def render_rows(self, width: int, height: int) -> list[Line]:
        return [
            self._render_tabs(width),
            self._render_progress(width),
            self._render_counts(width),
            *self._render_diagnosis(width, height - 3),
        ]

    def _render_tabs(self, width: int) -> Line:
        line = [make_span(" sitepilot ", ACCENT)] if width >= _MIN_WIDE_TABS_WIDTH else []
        padding = " " if line else ""
        for number, tab in enumerate(TAB_NAMES, 1):
            key_style, name_style = (SELECTED, SELECTED) if tab == self.active_tab else (DIM, PLAIN)
            label = [make_span(f"{padding}{number} ", key_style), make_span(tab.title() + padding, name_style)]
            line += make_clickable(label if padding else [make_span(" "), *label], tab)
        run_name = [make_span(f"{self.context.run_handle.path.name} ", DIM)]
        return justify_line(line, run_name, width) if get_line_width(line + run_name) < width else line

    def _render_progress(self, width: int) -> Line:
        status = self.context.status
        summary = [
            make_span(f"  {status.tasks.get('done', 0):,}", BOLD),
            make_span(f" of {sum(status.tasks.values()):,} done"),
        ]
        if self.context.status_age is not None:
            summary += [make_span(" "), *format_stale_label(self.context.status_age)]
        elif self.context.is_live and status.state == "running":
            estimate = "ETA unknown" if status.remaining is None else f"about {format_estimate(status.remaining)} left"
            summary += [
                make_span(f"  {format_throughput(status.rate)}" if status.rate else ""),
                make_span(f"  {estimate}"),
            ]
        state = status.state if self.context.is_live or status.state == "finished" else "stopped"
        prefix = [
            make_span(" "),
            make_badge("failed" if state == "finished" and status.tasks["failed"] else state, state),
            make_span(f" {format_age(self.context.now - status.started):<6} ", DIM),
        ]
        # Round down to a multiple of 6, so that the bar's width is stable while the numbers change.
        bar_width = (width - get_line_width(prefix + summary) - 1) // 6 * 6
        return [*prefix, *render_progress_bar(status.tasks, max(bar_width, 6)), *summary]

    def _render_counts(self, width: int) -> Line:
        status, line = self.context.status, [make_span(" ")]
        if status.stuck_job_count:
            line += make_clickable(
                [make_badge("stuck", f"{format_count(status.stuck_job_count, 'stuck job')}  ")], "jobs"
            )
        line += [
            make_badge(state, f"{task_count:,} {state}  ")
            for state in _COUNTED_STATES
            if (task_count := status.tasks.get(state))
        ]
        if not self.context.is_live:
            return justify_line(line, [make_span("engine not running ", WARNING)], width)
        retries = status.policy.retries
        return justify_line(
            line,
            make_clickable([make_span(f" retries {retries or 'off'} ", DIM if retries else WARNING)], "retries"),
            width,
        )

    def _render_diagnosis(self, width: int, height: int) -> list[Line]:
        status = self.context.status
        has_alert = status.stuck_job_count or any(
            get_site_condition(site) in ("needs login", "restart loop") for site in status.sites.values()
        )
        reason = wrap_text(
            status.reason, width - 1, CRITICAL if has_alert else ERROR if status.tasks["failed"] else PLAIN, " "
        )
        advice_text = render_key_advice(status.diagnosis.advice, is_live=self.context.is_live)
        advice = wrap_text(advice_text, width - 1, INFO, " → ")
        max_reason_lines = max(height - bool(advice), 1)
        if len(reason) > max_reason_lines:
            reason[max_reason_lines - 1].append(make_span("…"))
        lines = [*reason[:max_reason_lines], *advice][: max(height, 1)]
        if len(lines) < len(reason) + len(advice):
            lines[-1] = justify_line(lines[-1], [make_span(" w", ACCENT), make_span(" more ", DIM)], width)
        return [make_clickable(line, "why") for line in lines]
