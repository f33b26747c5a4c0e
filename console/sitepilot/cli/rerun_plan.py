"""Prints the plan of `resume` and `reload`, and asks for its confirmation."""

from sitepilot.cli.terminal import ask_yes_or_no, is_interactive, print_line
from sitepilot.plan_text import describe_discarded_work, describe_plan_size, format_plan_entry, iter_plan_notes
from sitepilot_engine.errors import RunStateError
from sitepilot_engine.formatting import format_count
from sitepilot_engine.model.reruns import PlanEntry, ResumePlan, StalePolicy

_MAX_LISTED_ENTRIES = 20  # except in a dry run


def print_dry_run(plan: ResumePlan, stale_policy: StalePolicy | None) -> None:
    _print_notes(plan)
    for entry in plan.entries:
        _print_entry(entry)
    print_line(describe_plan_size(plan) + (" Nothing was started." if plan.entries else ""))
    if plan.killed_count:
        print_line(f"{format_count(plan.killed_count, 'running task')} would be killed first.")
    if plan.at_most_once_count and not stale_policy:
        print_line(
            f"For {format_count(plan.at_most_once_count, 'task')} with `retries = 0`, that needs `--stale rerun`."
        )


def confirm_plan(plan: ResumePlan, stale_policy: StalePolicy | None, *, is_confirmed: bool) -> None:
    """Print the reruns of `plan`. Raise RunStateError if they need a confirmation that the user does not give."""
    _print_notes(plan)
    if reruns := [entry for entry in plan.entries if entry.is_rerun]:
        print_line("To run again:")
    for entry in reruns[:_MAX_LISTED_ENTRIES]:
        _print_entry(entry)
    if omitted_count := sum(entry.task_count for entry in reruns[_MAX_LISTED_ENTRIES:]):
        print_line(f"  and {format_count(omitted_count, 'more task')}: --dry-run lists every reason")
    plan.validate_stale_policy(stale_policy)
    if is_confirmed or stale_policy or not plan.needs_confirmation(is_interactive=is_interactive()):
        return
    print_line(describe_discarded_work(plan))
    if not ask_yes_or_no("Continue?"):
        raise RunStateError("Nothing was changed. Confirm with --yes, or keep stale results with `--stale keep`.")


def _print_notes(plan: ResumePlan) -> None:
    for note in iter_plan_notes(plan):
        print_line(note)


def _print_entry(entry: PlanEntry) -> None:
    print_line(f"  {format_plan_entry(entry)}")
