"""The dialog that shows the plan of a resume or a reload, and asks for its confirmation."""

from typing import Literal

from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.widgets import Static

from sitepilot.plan_text import describe_discarded_work, describe_plan_size, format_plan_entry, iter_plan_notes
from sitepilot.tui.dialogs import ChoiceDialog, DialogOption
from sitepilot_engine.errors import RunStateError
from sitepilot_engine.formatting import format_count, sanitize_text
from sitepilot_engine.model.reruns import ResumePlan, StalePolicy

type PlanChoice = StalePolicy | Literal["apply"]  # "apply": the plan has no stale task, so it needs no policy


class PlanDialog(ChoiceDialog[PlanChoice]):
    AUTO_FOCUS = "VerticalScroll"
    DEFAULT_CSS = """
    PlanDialog VerticalScroll {
        height: auto;
        max-height: 10;
        margin-bottom: 1;
        scrollbar-size-vertical: 1;
        scrollbar-background: ansi_default;
        scrollbar-color: ansi_blue;
    }
    """

    def __init__(self, title: str, confirm_label: str, plan: ResumePlan, summary: str = "") -> None:
        sentences = [summary, describe_plan_size(plan), describe_discarded_work(plan)]
        if plan.at_most_once_count:
            sentences.append(f"{format_count(plan.at_most_once_count, 'task')} with `retries = 0` would start again.")
        options: list[DialogOption[PlanChoice]] = [DialogOption("y", confirm_label, "apply")]
        if any(_count_discarded_work(plan)):
            options = [DialogOption("y", confirm_label, "rerun"), DialogOption("k", "keep stale results", "keep")]
        super().__init__(title, "\n".join(filter(None, sentences)), options)
        self._details = sanitize_text("\n".join([*iter_plan_notes(plan), *map(format_plan_entry, plan.entries)]))

    def compose_fields(self) -> ComposeResult:
        if self._details:
            details = Static(self._details, markup=False)
            details.styles.margin = (0, 1)
            yield VerticalScroll(details)


def validate_plan_is_confirmed(plan: ResumePlan, confirmed_plan: ResumePlan) -> None:
    """Raise RunStateError if `plan` discards the work of more tasks than `confirmed_plan`, which the dialog showed."""
    if sum(_count_discarded_work(plan)) > sum(_count_discarded_work(confirmed_plan)):
        raise RunStateError("More tasks became stale while the dialog was open, so nothing was started. Try again.")


def _count_discarded_work(plan: ResumePlan) -> tuple[int, int, int]:
    return plan.repeated_count, plan.killed_count, plan.at_most_once_count
