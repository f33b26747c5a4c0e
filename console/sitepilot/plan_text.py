"""The text of a `resume` or `reload` plan, for the command line and the console."""

from collections.abc import Iterator

from sitepilot_engine.formatting import format_count, sanitize_text
from sitepilot_engine.model.reruns import PlanEntry, ResumePlan


def iter_plan_notes(plan: ResumePlan) -> Iterator[str]:
    yield from plan.notes
    if plan.kept_count:
        yield f"Keeping the results of {format_count(plan.kept_count, 'stale task')}."


def format_plan_entry(entry: PlanEntry) -> str:
    omitted_count = entry.task_count - len(entry.task_ids)
    tasks = ", ".join(entry.task_ids) + (f" and {omitted_count:,} more" if omitted_count else "")
    return f"{tasks}: {' '.join(sanitize_text(entry.reason).split())}"


def describe_plan_size(plan: ResumePlan) -> str:
    """Return a sentence with the number of tasks that would run, and their estimated core-hours."""
    if not (task_count := sum(entry.task_count for entry in plan.entries)):
        return "No task would run."
    estimate = _format_core_hours(plan.core_hours)
    if plan.unestimated_count == task_count:
        estimate = "core-hours unknown until a task has succeeded"
    elif plan.unestimated_count:
        estimate += f", without {format_count(plan.unestimated_count, 'task')} whose group has no success yet"
    return f"Up to {format_count(task_count, 'task')} would run: {estimate}."


def describe_discarded_work(plan: ResumePlan) -> str:
    """Return a sentence about the done and running tasks that `plan` repeats, or "" if there are none."""
    effects = []
    if plan.repeated_count:
        core_hours = _format_core_hours(plan.repeated_core_hours)
        effects.append(f"repeats up to {format_count(plan.repeated_count, 'done task')} ({core_hours})")
    if plan.killed_count:
        effects.append(f"kills {format_count(plan.killed_count, 'running task')}")
    return f"This {' and '.join(effects)}." if effects else ""


def _format_core_hours(core_hours: float) -> str:
    if core_hours < 0.01:
        return "under 0.01 core-hours"
    return f"about {core_hours:,.{2 if core_hours < 10 else 0}f} core-hours"
