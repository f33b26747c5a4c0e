"""The tables of sites and of one site's nodes."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from rich.segment import Segment

from sitepilot.tui.run_context import ActionTarget
from sitepilot.tui.widgets.column_layout import Column
from sitepilot.tui.widgets.sparklines import render_score_history, resample_history
from sitepilot.tui.widgets.styled_text import (
    BOLD,
    DIM,
    ERROR,
    SUCCESS,
    WARNING,
    Line,
    format_age,
    make_badge,
    make_count_span,
    make_span,
)
from sitepilot.tui.widgets.virtual_table import InMemoryTable
from sitepilot_engine.model.reasons import get_reason_code
from sitepilot_engine.model.status import NodeStatus, SiteStatus
from sitepilot_engine.model.views import SiteSample

HISTORY_SAMPLE_COUNT = 60
_CONDITIONS_BY_SEVERITY = (
    "needs login",
    "restart loop",
    "stuck",
    "stale",
    "frozen",
    "probing",
    "degraded",
    "candidate",
)
_CONDITIONS_BY_REASON_CODE = {"restart_loop": "restart loop", "jobs_stuck": "stuck"}


class SiteRow(NamedTuple):
    name: str
    site: SiteStatus
    samples: list[SiteSample]


def get_site_condition(site: SiteStatus) -> str:
    """Return the site's state or, if it has a problem that its state does not show, that problem."""
    if site.needs_login:
        return "needs login"
    if site.stale_since is not None:
        return "stale"
    if site.state != "candidate" or not site.advice:
        return site.state
    return _CONDITIONS_BY_REASON_CODE.get(get_reason_code(site.diagnosis.reason), "degraded")


def make_site_badge(site: SiteStatus, now: float) -> Segment:
    condition = get_site_condition(site)
    if condition == "stale" and site.stale_since is not None:
        return make_badge(condition, f"stale {format_age(now - site.stale_since)}")
    return make_badge(condition)


def get_severity_rank(site: SiteStatus) -> int:
    return _CONDITIONS_BY_SEVERITY.index(get_site_condition(site))


def _render_score(row: SiteRow) -> Segment:
    score = row.site.score
    return make_span(f"{score:.2f}", SUCCESS if score >= 0.8 else WARNING if score >= 0.4 else ERROR)


class SiteTable(InMemoryTable[SiteRow]):
    title_text = "Sites"
    fits_content = True

    @cached_property
    def columns(self) -> Sequence[Column[SiteRow]]:
        return (
            Column("site", lambda row: make_span(row.name, BOLD), sort_key=lambda row: row.name),
            Column(
                "state",
                lambda row: make_site_badge(row.site, self.context.now),
                sort_key=lambda row: get_severity_rank(row.site),
            ),
            Column("score", _render_score, is_right_aligned=True, sort_key=lambda row: row.site.score),
            Column("history", self._render_history, is_chart=True),
            Column("running", lambda row: make_span(f"{row.site.running:,}/{row.site.slots:,}"), is_right_aligned=True),
            Column("queued", lambda row: make_count_span(row.site.queued), is_right_aligned=True, hide_priority=3),
            Column(
                "done",
                lambda row: make_count_span(row.site.done),
                is_right_aligned=True,
                hide_priority=2,
                sort_key=lambda row: row.site.done,
            ),
            Column(
                "failures", lambda row: make_count_span(row.site.failed, ERROR), is_right_aligned=True, hide_priority=1
            ),
            Column("scheduler", lambda row: make_span(row.site.scheduler, DIM), hide_priority=4),
            Column("host", lambda row: make_span(row.site.host, DIM), hide_priority=5),
            Column("reason", lambda row: make_span(row.site.reason.removeprefix(f"{row.site.state}: "))),
        )

    def fetch_rows(self) -> list[SiteRow]:
        sites = self.context.status.sites
        rows = [
            SiteRow(name, site, self.context.run_handle.list_samples(name, HISTORY_SAMPLE_COUNT))
            for name, site in sites.items()
        ]
        return sorted(rows, key=lambda row: get_severity_rank(row.site))

    def render_title(self) -> Line:
        counts = Counter(map(get_site_condition, self.context.status.sites.values()))
        line = super().render_title()
        for condition in _CONDITIONS_BY_SEVERITY:
            if condition != "candidate" and counts[condition]:
                line += [make_span("  "), make_badge(condition, f"{counts[condition]:,} {condition}")]
        return line

    def _render_history(self, row: SiteRow) -> Line:
        width = 8 if self.size.width < 110 else 20
        return render_score_history(resample_history(row.samples, self.context.status.started, self.context.now, width))

    def get_row_key(self, row: SiteRow) -> str:
        return row.name

    def get_row_target(self, row: SiteRow) -> ActionTarget:
        return ActionTarget("site", row.name, row.site.state)


class NodeRow(NamedTuple):
    name: str
    node: NodeStatus


class NodeTable(InMemoryTable[NodeRow]):
    title_text = "Nodes"
    empty_message = "No task has started on this site."
    fits_content = True
    site = ""

    @cached_property
    def columns(self) -> Sequence[Column[NodeRow]]:
        return (
            Column("node", lambda row: make_span(row.name, BOLD), sort_key=lambda row: row.name),
            Column("state", lambda row: make_badge(row.node.state)),
            Column(
                "running",
                lambda row: make_count_span(row.node.running),
                is_right_aligned=True,
                sort_key=lambda row: row.node.running,
            ),
            Column(
                "done",
                lambda row: make_count_span(row.node.done),
                is_right_aligned=True,
                sort_key=lambda row: row.node.done,
            ),
            Column(
                "failures",
                lambda row: make_count_span(row.node.failed, ERROR),
                is_right_aligned=True,
                sort_key=lambda row: row.node.failed,
            ),
            Column("reason", lambda row: make_span(row.node.reason)),
        )

    def fetch_rows(self) -> list[NodeRow]:
        site = self.context.status.sites.get(self.site)
        rows = map(NodeRow._make, site.nodes.items() if site else ())
        return sorted(rows, key=lambda row: (row.node.state == "candidate", not row.node.reason, row.name))

    def get_row_key(self, row: NodeRow) -> str:
        return row.name

    def get_row_target(self, row: NodeRow) -> ActionTarget:
        return ActionTarget("node", f"{self.site}/{row.name}", row.node.state)
