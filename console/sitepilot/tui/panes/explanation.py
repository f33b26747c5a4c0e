"""The pane that shows the output of `sitepilot why`."""

from sitepilot.tui.advice import render_key_advice
from sitepilot.tui.background_fetch import ApplyResult, FetchFunction
from sitepilot.tui.panes.sites import make_site_badge
from sitepilot.tui.panes.tasks import format_parameters
from sitepilot.tui.run_context import ActionTarget
from sitepilot.tui.widgets.styled_text import BOLD, DIM, INFO, Line, make_badge, make_span, wrap_text
from sitepilot.tui.widgets.text_pane import TextPane
from sitepilot_engine.formatting import format_count
from sitepilot_engine.model.views import Explanation, TaskView


class ExplanationPane(TextPane):
    """Displays the reason, advice and evidence for the state of the run, a site, a node or a task."""

    fits_content = True
    title_text = "Diagnosis"
    _subject: ActionTarget | None = None
    _explanation: Explanation | None = None
    _task_view: TaskView | None = None

    def set_subject(self, subject: ActionTarget) -> None:
        if not self._subject or subject.name != self._subject.name:
            self.title_text = f"{subject.kind.title()} {subject.name}"
            self._subject, self._explanation, self._task_view, self._top_row = subject, None, None, 0
            self.reload()

    def get_target(self) -> ActionTarget | None:
        if task := self._task_view:
            return ActionTarget("task", task.id, task.state)
        if (
            self._subject
            and self._subject.kind == "site"
            and (site := self.context.status.sites.get(self._subject.name))
        ):
            return ActionTarget("site", self._subject.name, site.state)
        return self._subject

    def build_fetch(self) -> FetchFunction:
        subject, run_handle = self._subject, self.context.run_handle

        def fetch() -> ApplyResult:
            explanation = run_handle.explain_state(subject.name if subject else None, brief=True)
            task = run_handle.get_task(subject.name) if subject and subject.kind == "task" else None

            def apply_result() -> None:
                if subject is self._subject:
                    self._explanation, self._task_view = explanation, task

            return apply_result

        return fetch

    def render_title(self) -> Line:
        line = [*super().render_title(), make_span("  ")]
        if task := self._task_view:
            return [*line, make_badge(task.state), make_span(f"  {format_parameters(task)}".rstrip(), DIM)]
        if self._subject and (site := self.context.status.sites.get(self._subject.name)):
            summary = f"  score {site.score:.2f}  {format_count(site.slots, 'slot')}  {site.scheduler} {site.host}"
            return [*line, make_site_badge(site, self.context.now), make_span(summary.rstrip(), DIM)]
        return line[:-1]

    def render_text(self, width: int) -> list[Line]:
        if not (explanation := self._explanation):
            return []
        advice = render_key_advice(explanation.suggestion, is_live=self.context.is_live)
        evidence = [line for fact in explanation.evidence for line in wrap_text(fact, width, prefix=" · ")]
        return [
            *wrap_text(explanation.reason, width, BOLD, " "),
            *wrap_text(advice, width, INFO, " → "),
            *evidence,
        ]
