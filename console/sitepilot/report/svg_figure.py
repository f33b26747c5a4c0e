"""An SVG figure with axes and a legend. Its styles are inline, so it can be copied out of the page."""

import math
from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

from markupsafe import Markup

from sitepilot_engine.formatting import format_duration, sanitize_text

type Point = tuple[float, float]
type Rectangle = tuple[float, float, float, float]  # x, y, width and height
type LegendEntry = tuple[str, str]  # label and color

FOREGROUND_COLOR, MUTED_COLOR, GRID_COLOR = "#1f2933", "#616e7c", "#e4e7eb"

_DAY_SECONDS = 86400
_TICK_INTERVALS_SECONDS = (
    *(0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30),
    *(60, 120, 300, 600, 900, 1800),
    *(3600, 7200, 10800, 21600, 43200, _DAY_SECONDS),
)
_MIN_TICK_SPACING = 80
_CHARACTER_WIDTH = 7.4  # the average at the figure's font size
_LEGEND_ROW_HEIGHT = 22


class SvgFigure:
    """`left`, `right`, `top` and `bottom` bound the plot area. All coordinates are SVG user units."""

    def __init__(
        self, title: str, width: int, plot_height: float, *, left_margin: float = 56, legend: Sequence[LegendEntry] = ()
    ) -> None:
        self._svg = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "role": "img", "aria-label": title})
        self._svg.attrib |= {"font-family": "system-ui, sans-serif", "font-size": "13"}
        self.left, self.right = left_margin, width - 20
        self.plot_width = self.right - self.left
        self.top = self._draw_legend(legend) + 12
        self.bottom = self.top + plot_height
        self._svg.set("viewBox", f"0 0 {width} {self.bottom + 28:.0f}")

    def render_markup(self) -> Markup:
        return Markup(tostring(self._svg, encoding="unicode"))

    def scale_x(self, fraction: float) -> float:
        """Return the x coordinate at `fraction` of the plot area's width, from its left edge."""
        return self.left + self.plot_width * fraction

    def scale_y(self, fraction: float) -> float:
        """Return the y coordinate at `fraction` of the plot area's height, from its bottom edge."""
        return self.bottom - (self.bottom - self.top) * fraction

    def draw_text(
        self, x: float, y: float, text: str, *, anchor: str = "start", color: str = MUTED_COLOR, is_bold: bool = False
    ) -> None:
        """Draw `text`, centered vertically on `y`."""
        font_weight = 600 if is_bold else 400
        element = self._add_element("text", x=x, y=y + 4.5, text_anchor=anchor, fill=color, font_weight=font_weight)
        element.text = sanitize_text(text)

    def draw_rectangles(self, rectangles: Iterable[Rectangle], color: str, opacity: float = 1) -> None:
        """Draw `rectangles` as a single path element, which keeps the page small."""
        subpaths = (f"M{x:.1f} {y:.1f}h{width:.1f}v{height:.1f}h{-width:.1f}z" for x, y, width, height in rectangles)
        if path := "".join(subpaths):
            self._add_element("path", d=path, fill=color, fill_opacity=opacity)

    def draw_polygon(self, points: Iterable[Point], color: str) -> None:
        self._add_element("polygon", points=_format_points(points), fill=color)

    def draw_line(self, points: Iterable[Point], color: str, width: float = 1, dash_array: str = "none") -> None:
        style = {"fill": "none", "stroke": color, "stroke_linejoin": "round", "stroke_dasharray": dash_array}
        self._add_element("polyline", points=_format_points(points), stroke_width=width, **style)

    def draw_horizontal_line(self, y: float, color: str, dash_array: str = "none") -> None:
        self.draw_line([(self.left, y), (self.right, y)], color, dash_array=dash_array)

    def draw_count_axis(self, max_count: float) -> float:
        """Draw a y axis and grid that cover `max_count`, and return the count at the top of the axis."""
        min_interval = max(max_count / 5, 1)
        magnitude = 10 ** math.floor(math.log10(min_interval))
        interval = next(magnitude * factor for factor in (1, 2, 5, 10) if magnitude * factor >= min_interval)
        interval_count = max(math.ceil(max_count / interval - 1e-6), 1)
        for index in range(interval_count + 1):
            y = self.scale_y(index / interval_count)
            self.draw_horizontal_line(y, GRID_COLOR)
            self.draw_text(self.left - 8, y, _abbreviate_count(index * interval), anchor="end")
        return float(interval_count * interval)

    def draw_time_axis(self, duration_seconds: float) -> None:
        min_interval = duration_seconds / (self.plot_width / _MIN_TICK_SPACING)
        whole_days = _DAY_SECONDS * math.ceil(min_interval / _DAY_SECONDS)
        interval = next((seconds for seconds in _TICK_INTERVALS_SECONDS if seconds >= min_interval), whole_days)
        tick_times = (index * interval for index in range(int(duration_seconds / interval) + 1))
        self.draw_x_axis((seconds / duration_seconds, format_duration(seconds)) for seconds in tick_times)

    def draw_x_axis(self, ticks: Iterable[tuple[float, str]]) -> None:
        """Draw the x axis. Each of `ticks` is a fraction of the plot area's width and a label."""
        self.draw_horizontal_line(self.bottom, MUTED_COLOR)
        for fraction, label in ticks:
            x = self.scale_x(fraction)
            self.draw_line([(x, self.bottom), (x, self.bottom + 5)], MUTED_COLOR)
            self.draw_text(x, self.bottom + 16, label, anchor="middle")

    def _draw_legend(self, entries: Sequence[LegendEntry]) -> float:
        """Draw `entries` in as many rows as they need, and return the legend's height."""
        x, y = self.left, 10.0
        for full_label, color in entries:
            label = truncate_label(full_label)
            entry_width = 34 + _CHARACTER_WIDTH * len(label)
            if x + entry_width > self.right + 30:
                x, y = self.left, y + _LEGEND_ROW_HEIGHT
            self.draw_rectangles([(x, y - 6, 12, 12)], color)
            self.draw_text(x + 17, y, label, color=FOREGROUND_COLOR)
            x += entry_width
        return y + 12 if entries else 0

    def _add_element(self, tag: str, **attributes: float | str) -> Element:
        svg_attributes = {
            name.replace("_", "-"): value if isinstance(value, str) else f"{round(value, 2):g}"
            for name, value in attributes.items()
        }
        return SubElement(self._svg, tag, svg_attributes)


def truncate_label(label: str, max_length: int = 22) -> str:
    return label if len(label) <= max_length else f"{label[: max_length - 1]}…"


def _abbreviate_count(count: float) -> str:
    return f"{count / 1e6:g}M" if count >= 1e6 else f"{count / 1e3:g}k" if count >= 1e4 else f"{count:,.0f}"


def _format_points(points: Iterable[Point]) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
