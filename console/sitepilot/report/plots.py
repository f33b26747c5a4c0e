"""The figures of the HTML report. Their size is independent of the number of attempts."""

import colorsys
import math
import operator
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, groupby, pairwise
from typing import NamedTuple

from markupsafe import Markup

from sitepilot.report.svg_figure import FOREGROUND_COLOR, GRID_COLOR, Rectangle, SvgFigure, truncate_label
from sitepilot_engine.formatting import format_count
from sitepilot_engine.model.history import TIME_STEP_COUNT, NodeHistory, RunHistory, SiteHistory
from sitepilot_engine.model.usage import ResourceUsage
from sitepilot_engine.model.views import SiteSample

_HALF_WIDTH, _FULL_WIDTH, _LABEL_WIDTH = 540, 1120, 170
_BACKGROUND_COLOR, _FAILURE_COLOR = "#f5f7fa", "#d62839"
_SITE_STATE_COLORS = frozendict(frozen="#f8cdd2", probing="#fde9b8")
_SITE_PALETTE = (  # red is reserved for failures
    *("#2b6cb0", "#f0a030", "#2a9d8f", "#8661c1", "#6cb8e6"),
    *("#8c6d46", "#9bbf3b", "#e08bc0", "#52606d", "#c9b458"),
)
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2

_MAX_TIMELINE_ROWS = 40  # divided among the sites
_TIMELINE_ROW_HEIGHT, _TIMELINE_BAR_HEIGHT = 20, 17
_SHADE_COUNT = 5

_BINS_PER_DECADE, _MIN_BIN_COUNT = 6, 24
_MIN_DURATION_SECONDS = 0.001
_MAJOR_TICKS = {0.001: "1ms", 0.01: "10ms", 0.1: "0.1s", 1: "1s", 10: "10s", 60: "1m", 600: "10m", 3600: "1h"}
_MAJOR_TICKS |= {6 * 3600: "6h", 86400: "1d", 7 * 86400: "7d"}
_MINOR_TICKS = {0.3: "0.3s", 3: "3s", 30: "30s", 180: "3m", 1800: "30m"}


class _TimelineRow(NamedTuple):
    label: str
    nodes: list[NodeHistory]


class _HistogramLayer(NamedTuple):
    label: str
    color: str
    sorted_seconds: list[float]


def assign_site_colors(history: RunHistory) -> dict[str, str]:
    return dict(
        zip(history.sites, chain(_SITE_PALETTE, map(_generate_color, range(1, len(history.sites)))), strict=False)
    )


def _generate_color(index: int) -> str:
    """Spread hues by the golden ratio, avoiding red. They are darker or lighter than those of `_SITE_PALETTE`."""
    hue = 0.1 + 0.75 * (index * _GOLDEN_RATIO % 1)
    channels = colorsys.hls_to_rgb(hue, 0.24 if index % 2 else 0.78, 0.7)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()


def _sum_series(series: Iterable[Sequence[float]]) -> list[float]:
    """Return the sum of `series` at each time step."""
    return [sum(values) for values in zip([0.0] * TIME_STEP_COUNT, *series, strict=True)]


def plot_done_tasks(history: RunHistory, task_count: int) -> Markup:
    cumulative_counts = {
        name: [0, *accumulate(_sum_series(node.done for node in site.nodes.values()))]
        for name, site in history.sites.items()
    }
    done_count = sum(counts[-1] for counts in cumulative_counts.values())
    target_count = task_count if done_count >= task_count / 5 else 0  # a distant target would flatten the plot
    return _plot_stacked_areas("Tasks done", history, cumulative_counts, target_count)


def plot_running_attempts(history: RunHistory) -> Markup:
    counts = {name: _sum_series(node.running for node in site.nodes.values()) for name, site in history.sites.items()}
    return _plot_stacked_areas("Attempts running", history, counts)


def _plot_stacked_areas(
    title: str, history: RunHistory, counts_by_site: dict[str, list[float]], target_count: int = 0
) -> Markup:
    """Plot one area per site against time, and a dashed line at `target_count` unless it is 0."""
    site_colors = assign_site_colors(history)
    figure = SvgFigure(title, _HALF_WIDTH, 220, legend=list(site_colors.items()))
    upper_edges = list(
        accumulate(counts_by_site.values(), lambda edge, counts: list(map(operator.add, edge, counts, strict=True)))
    )
    axis_max = figure.draw_count_axis(max(target_count, *upper_edges[-1]))
    for name, edge in reversed(list(zip(counts_by_site, upper_edges, strict=True))):
        if max(counts_by_site[name]) > 0:
            outline = (
                (figure.scale_x(index / (len(edge) - 1)), figure.scale_y(count / axis_max))
                for index, count in enumerate(edge)
            )
            corners = [(figure.left, figure.bottom), *outline, (figure.right, figure.bottom)]
            figure.draw_polygon(corners, site_colors[name])
    if target_count:
        y = figure.scale_y(target_count / axis_max)
        figure.draw_horizontal_line(y, FOREGROUND_COLOR, dash_array="4 4")
        figure.draw_text(figure.left + 6, y + 12, f"all {format_count(target_count, 'task')}", color=FOREGROUND_COLOR)
    figure.draw_time_axis(history.duration_seconds)
    return figure.render_markup()


def plot_timeline(history: RunHistory) -> Markup:
    """Plot the load and the failure rate of each node against time, grouped by site."""
    max_row_count = max(_MAX_TIMELINE_ROWS // len(history.sites), 2)
    rows_by_site = {name: _group_nodes(site, max_row_count) for name, site in history.sites.items() if site.nodes}
    plot_height = _TIMELINE_ROW_HEIGHT * sum(len(rows) + 1 for rows in rows_by_site.values()) + 6
    legend = [("busy; darker is busier", "#7b8794"), ("failure rate", _FAILURE_COLOR)]
    figure = SvgFigure("Timeline by site and node", _FULL_WIDTH, plot_height, left_margin=_LABEL_WIDTH, legend=legend)
    site_colors, y = assign_site_colors(history), figure.top
    for name, rows in rows_by_site.items():
        figure.draw_text(0, y + _TIMELINE_ROW_HEIGHT / 2, truncate_label(name), color=FOREGROUND_COLOR, is_bold=True)
        _draw_timeline_rows(figure, rows, y + _TIMELINE_ROW_HEIGHT, site_colors[name])
        y += _TIMELINE_ROW_HEIGHT * (len(rows) + 1)
    figure.draw_time_axis(history.duration_seconds)
    return figure.render_markup()


def _group_nodes(site: SiteHistory, max_row_count: int) -> list[_TimelineRow]:
    """Return a row for each node. Beyond `max_row_count`, the nodes with the fewest failures share the last row."""
    names = sorted(site.nodes, key=lambda name: (-sum(site.nodes[name].failed), name))
    separate_names = names if len(names) <= max_row_count else names[: max_row_count - 1]
    rows = [_TimelineRow(name or "no node", [site.nodes[name]]) for name in sorted(separate_names)]
    if other_nodes := [site.nodes[name] for name in names[len(separate_names) :]]:
        rows.append(_TimelineRow(format_count(len(other_nodes), "other node"), other_nodes))
    return rows


def _draw_timeline_rows(figure: SvgFigure, rows: list[_TimelineRow], top: float, color: str) -> None:
    """Draw one site's `rows` from `top`: the mean load per node as a shade, and the failure rate as a bar."""
    row_loads = [[count / len(row.nodes) for count in _sum_series(node.running for node in row.nodes)] for row in rows]
    peak_load = max(max(map(max, row_loads)), 1)
    rectangles_by_shade: defaultdict[int, list[Rectangle]] = defaultdict(list)
    failure_rectangles = []
    for index, (row, loads) in enumerate(zip(rows, row_loads, strict=True)):
        y = top + _TIMELINE_ROW_HEIGHT * index
        figure.draw_text(12, y + _TIMELINE_ROW_HEIGHT / 2 - 1, truncate_label(row.label, 20))
        figure.draw_rectangles([(figure.left, y, figure.plot_width, _TIMELINE_BAR_HEIGHT)], _BACKGROUND_COLOR)
        shades = [math.ceil(_SHADE_COUNT * load / peak_load - 1e-6) for load in loads]
        for shade, x, width in _iter_segments(figure, shades):
            rectangles_by_shade[shade].append((x, y, width, _TIMELINE_BAR_HEIGHT))
        heights = [math.ceil(rate * _TIMELINE_BAR_HEIGHT) for rate in _compute_failure_rates(row.nodes)]
        for height, x, width in _iter_segments(figure, heights):
            failure_rectangles.append((x, y + _TIMELINE_BAR_HEIGHT - height, width, height))
    for shade, rectangles in rectangles_by_shade.items():
        figure.draw_rectangles(rectangles, color, opacity=0.1 + 0.7 * shade / _SHADE_COUNT)
    figure.draw_rectangles(failure_rectangles, _FAILURE_COLOR)


def _compute_failure_rates(nodes: list[NodeHistory]) -> list[float]:
    """Return the failed share of the attempts that ran in each step or, if it is higher, of those that ended in it."""
    failing, running = _sum_series(node.failing for node in nodes), _sum_series(node.running for node in nodes)
    failed, done = _sum_series(node.failed for node in nodes), _sum_series(node.done for node in nodes)
    return [
        max(
            min(failing[step] / running[step], 1) if min(failing[step], running[step]) > 1e-6 else 0,
            failed[step] and failed[step] / (failed[step] + done[step]),
        )
        for step in range(TIME_STEP_COUNT)
    ]


def _iter_segments(figure: SvgFigure, levels: list[int]) -> Iterator[tuple[int, float, float]]:
    """Run-length encode `levels`, one per time step, and yield the level, x and width of each positive segment."""
    step_width, start_index = figure.plot_width / TIME_STEP_COUNT, 0
    for level, steps in groupby(levels):
        end_index = start_index + len(list(steps))
        if level > 0:
            start_x, end_x = round(start_index * step_width, 1), round(end_index * step_width, 1)
            yield level, figure.left + start_x, end_x - start_x
        start_index = end_index


def plot_scores(history: RunHistory, samples_by_site: dict[str, list[SiteSample]]) -> Markup:
    """Plot each site's score against time, on a background that marks when it was frozen or probing."""
    row_height, row_gap = (68, 20) if len(samples_by_site) <= 6 else (44, 14)
    plot_height, legend = row_height * len(samples_by_site), list(_SITE_STATE_COLORS.items())
    figure = SvgFigure("Scores and freezes", _FULL_WIDTH, plot_height, left_margin=_LABEL_WIDTH, legend=legend)
    site_colors = assign_site_colors(history)
    for index, (name, samples) in enumerate(samples_by_site.items()):
        top, height = figure.top + row_height * index, row_height - row_gap
        fractions = ((sample.timestamp - history.started_at) / history.duration_seconds for sample in samples)
        x_coordinates = [figure.scale_x(min(max(fraction, 0), 1)) for fraction in fractions]
        sample_ranges = list(zip(samples, pairwise([*x_coordinates, figure.right]), strict=True))
        figure.draw_rectangles([(figure.left, top, figure.plot_width, height)], _BACKGROUND_COLOR)
        for state, state_ranges in groupby(sample_ranges, lambda sample_range: sample_range[0].state):
            if color := _SITE_STATE_COLORS.get(state):
                start_x, *_, end_x = (x for _, x_range in state_ranges for x in x_range)
                figure.draw_rectangles([(start_x, top, max(end_x - start_x, 1), height)], color)
        for label, y, label_offset in (("1", top, 3), ("0", top + height, -3)):
            figure.draw_horizontal_line(y, GRID_COLOR)
            figure.draw_text(figure.left - 8, y + label_offset, label, anchor="end")
        points = ((x, top + height * (1 - sample.score)) for sample, x_range in sample_ranges for x in x_range)
        figure.draw_line(points, site_colors[name], width=2.2)
        figure.draw_text(0, top + height / 2, truncate_label(name, 18), color=FOREGROUND_COLOR, is_bold=True)
    figure.draw_time_axis(history.duration_seconds)
    return figure.render_markup()


def plot_run_times(history: RunHistory) -> Markup:
    layers = [
        _HistogramLayer(name, color, history.sites[name].success_durations)
        for name, color in assign_site_colors(history).items()
    ]
    failure_seconds = sorted(seconds for site in history.sites.values() for seconds in site.failure_durations)
    return _plot_histogram("Run times", [*layers, _HistogramLayer("failed or killed", _FAILURE_COLOR, failure_seconds)])


def plot_queue_waits(history: RunHistory) -> Markup:
    layers = [
        _HistogramLayer(name, color, history.sites[name].queue_wait_durations)
        for name, color in assign_site_colors(history).items()
    ]
    return _plot_histogram("Queue waits", layers)


def _plot_histogram(title: str, layers: list[_HistogramLayer]) -> Markup:
    """Plot the durations of `layers` as stacked bars on a logarithmic time axis."""
    layers = [layer for layer in layers if layer.sorted_seconds]
    figure = SvgFigure(title, _HALF_WIDTH, 200, legend=[(layer.label, layer.color) for layer in layers])
    min_exponent = _get_decade(min((layer.sorted_seconds[0] for layer in layers), default=1))
    decade_count = _get_decade(max((layer.sorted_seconds[-1] for layer in layers), default=1)) + 1 - min_exponent
    bin_count = max(decade_count * _BINS_PER_DECADE, _MIN_BIN_COUNT)
    bin_edges = [0, *(10 ** (min_exponent + decade_count * index / bin_count) for index in range(1, bin_count + 1))]
    layer_counts = [
        [end - start for start, end in pairwise(bisect_left(layer.sorted_seconds, edge) for edge in bin_edges)]
        for layer in layers
    ]
    axis_max = figure.draw_count_axis(max(map(sum, zip(*layer_counts, strict=True)), default=0))
    bin_width, stack_tops = figure.plot_width / bin_count, [figure.bottom] * bin_count
    for layer, counts in zip(layers, layer_counts, strict=True):
        rectangles = []
        for index, count in enumerate(counts):
            if count:
                height = max((figure.bottom - figure.top) * count / axis_max, 1)
                stack_tops[index] -= height
                rectangles.append((figure.left + index * bin_width + 0.5, stack_tops[index], bin_width - 1, height))
        figure.draw_rectangles(rectangles, layer.color)
    labels = _MAJOR_TICKS | _MINOR_TICKS if decade_count <= 3 else _MAJOR_TICKS
    ticks = (((math.log10(seconds) - min_exponent) / decade_count, label) for seconds, label in labels.items())
    figure.draw_x_axis((fraction, label) for fraction, label in ticks if 0 <= fraction <= 1)
    return figure.render_markup()


def plot_usage(usage: ResourceUsage) -> Markup:
    """Plot the histogram of `usage` on an axis from 0, with a vertical line at the request."""
    if not (used := usage.used):
        return Markup()
    width, height = 220, 22
    scale = (width - 2) / (max(used.maximum, usage.requested or 0) or 1)
    bin_width = scale * used.maximum / len(used.histogram)
    bars = (
        f"M{index * bin_width:.1f} {height}v-{max(height * size / max(used.histogram), 2):.1f}"
        f"h{max(bin_width, 1):.1f}V{height}z"
        for index, size in enumerate(used.histogram)
        if size
    )
    request_line = f"M{scale * usage.requested:.1f} 0h2v{height}h-2z" if usage.requested else ""
    return Markup(
        f'<svg class="histogram" viewBox="0 0 {width} {height}" role="img" aria-label="Usage against the request">'
        f'<path d="M0 0h{width}v{height}H0z" fill="{_BACKGROUND_COLOR}"/><path d="{"".join(bars)}" fill="#7b8794"/>'
        f'<path d="{request_line}" fill="{FOREGROUND_COLOR}"/></svg>'
    )


def _get_decade(seconds: float) -> int:
    """Return the base-10 exponent of `seconds`, which is first raised to `_MIN_DURATION_SECONDS`."""
    return math.floor(math.log10(max(seconds, _MIN_DURATION_SECONDS)))
