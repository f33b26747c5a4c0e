"""The table of the run's active scheduler jobs."""

from collections.abc import Sequence
from functools import cached_property

from sitepilot.tui.run_context import ActionTarget, RunContext
from sitepilot.tui.widgets.column_layout import Column
from sitepilot.tui.widgets.styled_text import (
    BOLD,
    DIM,
    ERROR,
    PLAIN,
    format_age,
    make_badge,
    make_count_span,
    make_span,
)
from sitepilot.tui.widgets.virtual_table import InMemoryTable
from sitepilot_engine.model.views import JobView

_LEADING_STATES = ("stuck", "terminating", "held", "running")
_STEP_DESCRIPTIONS = {  # what each termination step does, and what follows if the job does not end
    "notified": ("worker told to exit", "cancel request"),
    "cancel": ("cancel request issued", "SIGKILL request"),
    "signal": ("SIGKILL request issued", "report as stuck"),
    "force": ("forced deletion issued", "report as stuck"),
}


def describe_job(job: JobView, context: RunContext) -> str:
    """Return the progress of a terminating `job`, and otherwise its reason."""
    if job.state != "terminating" or job.termination_step not in _STEP_DESCRIPTIONS:
        return job.reason
    if (site := context.status.sites.get(job.site)) and not site.connected:
        return f"termination waits for the connection to {job.site}"
    step, next_step = _STEP_DESCRIPTIONS[job.termination_step]
    if job.is_forced and job.termination_step == "signal":
        step, next_step = "force requested", "forced deletion"
    age = f" {format_age(context.now - job.step_started_at)} ago" if job.step_started_at else ""
    return f"{step}{age}; next: {next_step}"


class JobTable(InMemoryTable[JobView]):
    title_text = "Jobs"
    empty_message = "The run has no active jobs."

    @cached_property
    def columns(self) -> Sequence[Column[JobView]]:
        return (
            Column("job", lambda job: make_span(job.scheduler_id or "?", BOLD)),
            Column("state", lambda job: make_badge(job.state), sort_key=lambda job: job.state),
            Column("site", lambda job: make_span(job.site), max_width=16, sort_key=lambda job: job.site),
            Column("node", lambda job: make_span(job.node), max_width=14, sort_key=lambda job: job.node),
            Column(
                "tasks",
                lambda job: make_count_span(job.attempt_count),
                is_right_aligned=True,
                sort_key=lambda job: job.attempt_count,
            ),
            Column(
                "age",
                lambda job: make_span(self._format_job_age(job)),
                is_right_aligned=True,
                sort_key=lambda job: -(job.started_at or job.submitted_at),
            ),
            Column("name", lambda job: make_span(job.name, DIM), max_width=32, hide_priority=1),
            Column(
                "reason",
                lambda job: make_span(describe_job(job, self.context), ERROR if job.state == "stuck" else PLAIN),
            ),
        )

    def _format_job_age(self, job: JobView) -> str:
        return format_age(self.context.now - (job.started_at or job.submitted_at))

    def fetch_rows(self) -> list[JobView]:
        return sorted(
            self.context.run_handle.list_jobs(), key=lambda job: [job.state != state for state in _LEADING_STATES]
        )

    def get_row_key(self, row: JobView) -> tuple[str, str, str]:
        return row.site, row.name, row.scheduler_id

    def get_row_target(self, row: JobView) -> ActionTarget:
        name = f"{row.site}/{row.scheduler_id}" if row.scheduler_id else row.name
        return ActionTarget(
            "job",
            name,
            row.state,
            row.attempt_count,
            clipboard_text=row.reason if row.state == "stuck" else row.scheduler_id,
        )
