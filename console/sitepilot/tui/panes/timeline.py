"""Charts of the run's throughput, and of each site's score and running tasks, on one time axis."""

import operator
from bisect import bisect_left

from rich.segment import Segment

from sitepilot.tui.background_fetch import ApplyResult, FetchFunction
from sitepilot.tui.panes.sites import get_severity_rank
from sitepilot.tui.run_context import RunContext
from sitepilot.tui.widgets.sparklines import render_bar_chart, render_score_history, resample_history
from sitepilot.tui.widgets.styled_text import (
    BOLD,
    DIM,
    ERROR,
    INFO,
    SUCCESS,
    Line,
    fit_line,
    format_age,
    justify_line,
    make_span,
)
from sitepilot.tui.widgets.text_pane import TextPane
from sitepilot_engine.formatting import format_throughput, format_time
from sitepilot_engine.model.views import SiteSample

LABEL_WIDTH = 20
MIN_CHART_HEIGHT = 5
_FAILURE_CHARACTER = "▚"


class TimelinePane(TextPane):
    title_text = "Tasks done over time"

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._throughput: list[tuple[float, float]] = []
        self._failure_rates: list[float] = []  # in the intervals of `_throughput`
        self._samples: dict[str, list[SiteSample]] = {}

    def build_fetch(self) -> FetchFunction:
        run_handle, status, point_count = self.context.run_handle, self.context.status, self.size.width
        sites = sorted(status.sites, key=lambda name: get_severity_rank(status.sites[name]))

        def fetch() -> ApplyResult:
            throughput = run_handle.get_throughput(point_count // 3)
            failure_rates = [rate for _, rate in run_handle.get_throughput(point_count // 3, "failed")]
            samples = {site: run_handle.list_samples(site, point_count) for site in sites}

            def apply_result() -> None:
                self._throughput, self._failure_rates, self._samples = throughput, failure_rates, samples

            return apply_result

        return fetch

    def render_title(self) -> Line:
        legend = [make_span("  █ done", SUCCESS), make_span(f"  {_FAILURE_CHARACTER} failed attempts", ERROR)]
        return [*super().render_title(), *(legend if any(self._failure_rates) else ())]

    def render_text(self, width: int) -> list[Line]:
        chart_width = max(width - LABEL_WIDTH - 1, 1)
        start_time, end_time = self.context.status.started, self.context.now
        has_spacing = 2 * len(self._samples) + 2 * MIN_CHART_HEIGHT < self.page_size - len(self._samples)
        height = max(self.page_size - (2 + has_spacing) * len(self._samples) - 2, MIN_CHART_HEIGHT)
        axis = justify_line(
            [make_span(format_time(start_time), DIM)],
            [make_span(f"{format_time(end_time)}, +{format_age(end_time - start_time)}", DIM)],
            chart_width,
        )
        lines = [
            *self._render_throughput_chart(start_time, end_time, chart_width, height),
            _add_axis_label([], "└", [make_span("─" * chart_width, DIM)]),
        ]
        lines.append(_add_axis_label([], " ", axis))
        for site, samples in self._samples.items():
            history = resample_history(samples, start_time, end_time, chart_width)
            running = [sample.running if sample else 0 for sample in history]
            score_label = justify_line([make_span(f" {site}", BOLD)], [make_span(" score ", DIM)], LABEL_WIDTH)
            running_label = [make_span(f"running (max {max(running):,}) ", DIM)]
            lines += [[]] * has_spacing
            lines.append(_add_axis_label(score_label, "│", render_score_history(history)))
            lines.append(
                _add_axis_label(
                    running_label, "│", [make_span(render_bar_chart(running, max(running) * 8 / 7, 1)[0], INFO)]
                )
            )
        return lines

    def _render_throughput_chart(self, start_time: float, end_time: float, chart_width: int, height: int) -> list[Line]:
        times = [timestamp for timestamp, _ in self._throughput]
        indexes = [
            bisect_left(times, start_time + (end_time - start_time) * (step + 0.5) / chart_width)
            for step in range(chart_width)
        ]
        values = [self._throughput[min(index, len(times) - 1)][1] if times else 0 for index in indexes]
        failure_rates = self._failure_rates or [0]
        failure_values = [failure_rates[min(index, len(failure_rates) - 1)] for index in indexes]
        max_value = max(map(operator.add, values, failure_values, strict=True))
        scale = {
            row: [make_span(f"{format_throughput(max_value * (1 - row / height))} ", DIM)]
            for row in (0, height // 2)
            if max_value
        }
        return [
            _add_axis_label(scale.get(row, []), "┤" if row in scale else "│", line)
            for row, line in enumerate(_render_stacked_chart(values, failure_values, max_value, height))
        ]


def _render_stacked_chart(
    values: list[float], failure_values: list[float], max_value: float, height: int
) -> list[Line]:
    """Return the bars of `values`, with `failure_values` above them."""
    totals = list(map(operator.add, values, failure_values, strict=True))
    return [
        [_render_stacked_cell(block, total_block) for block, total_block in zip(blocks, total_blocks, strict=True)]
        for blocks, total_blocks in zip(
            render_bar_chart(values, max_value, height), render_bar_chart(totals, max_value, height), strict=True
        )
    ]


def _render_stacked_cell(block: str, total_block: str) -> Segment:
    """A cell has one colour, so it shows failures unless `block` fills more than half of it."""
    if block != total_block and block in " ▁▂▃▄":
        return make_span(_FAILURE_CHARACTER, ERROR)
    return make_span(total_block, SUCCESS)


def _add_axis_label(label: Line, axis_character: str, chart: Line) -> Line:
    return [*fit_line(label, LABEL_WIDTH, is_right_aligned=True), make_span(axis_character, DIM), *chart]
