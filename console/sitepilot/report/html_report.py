"""Renders a run as one self-contained HTML page."""

import base64
import hashlib
import time
from pathlib import Path

import jinja2
from markupsafe import Markup

from sitepilot.report import plots, tables
from sitepilot.usage_formatting import USAGE_HEADERS, format_quantity, format_usage_cells
from sitepilot_engine.api.run_handle import RunHandle
from sitepilot_engine.formatting import format_count, format_duration, sanitize_text

_MAX_SCORE_SAMPLES = 400  # per site


def render_html_report(run: RunHandle) -> str:
    status = run.get_status()
    history = run.get_history(status)
    task_count = sum(status.tasks.values())
    samples_by_site = {name: run.list_samples(name, _MAX_SCORE_SAMPLES) for name in history.sites}
    failures = run.list_failures()
    script = Path(__file__).with_name("search.js").read_text()
    return _load_template().render(
        run=run.get_info(),
        start_time=time.strftime("%F %R %Z", time.localtime(status.started)),
        status=status,
        task_count=task_count,
        history=history,
        allocated_core_seconds=sum(site.allocated_core_seconds for site in history.sites.values()),
        used_core_seconds=sum(site.used_core_seconds for site in history.sites.values()),
        wasted_core_seconds=sum(site.wasted_core_seconds for site in history.sites.values()),
        site_colors=plots.assign_site_colors(history),
        failures=failures,
        max_cause_count=tables.MAX_CAUSE_COUNT,
        failed_tasks=tables.select_failed_tasks(run, failures),
        slowest_tasks=tables.select_slowest_tasks(run),
        groups=tables.select_groups(run, status, history),
        script=Markup(script),
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        done_tasks_figure=plots.plot_done_tasks(history, task_count),
        running_attempts_figure=plots.plot_running_attempts(history),
        timeline_figure=plots.plot_timeline(history),
        scores_figure=plots.plot_scores(history, samples_by_site),
        run_times_figure=plots.plot_run_times(history),
        queue_waits_figure=plots.plot_queue_waits(history),
    )


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, finalize=_format_value
    )
    environment.filters |= {
        "duration": format_duration,
        "plural": format_count,
        "core_hours": _format_core_hours,
        "median": _format_median_duration,
        "percent": _format_percentage,
    }
    environment.globals |= {
        "usage_headers": USAGE_HEADERS,
        "format_usage_cells": format_usage_cells,
        "format_quantity": format_quantity,
        "plot_usage": plots.plot_usage,
    }
    return environment.from_string(Path(__file__).with_name("page.html").read_text())


def _format_value(value: object) -> object:
    """Add thousands separators to an integer, and sanitize a string."""
    # The type test is exact because a figure is Markup, a subclass of str, and would be escaped after sanitizing.
    if type(value) is str:
        return sanitize_text(value)
    return f"{value:,}" if type(value) is int else value


def _format_core_hours(core_seconds: float) -> str:
    core_hours = core_seconds / 3600
    if 0 < core_hours < 0.001:
        return "<0.001"
    return f"{core_hours:,.0f}" if core_hours >= 100 else f"{core_hours:.3g}"


def _format_percentage(part: float, total: float) -> str:
    return f"{100 * min(max(part / (total or 1), 0), 1):.1f}%"


def _format_median_duration(sorted_seconds: list[float]) -> str:
    return format_duration(sorted_seconds[len(sorted_seconds) // 2]) if sorted_seconds else ""
