"""The summaries that are printed when a run starts, ends or is detached."""

import shlex
from itertools import islice

from sitepilot.cli.formatting import format_headline, format_task_counts
from sitepilot.cli.terminal import collapse_whitespace, print_line
from sitepilot.cli.usage_text import describe_oversized_requests
from sitepilot_engine.api.run_handle import RunHandle
from sitepilot_engine.formatting import format_count, format_duration
from sitepilot_engine.model.status import Status
from sitepilot_engine.model.views import FailureView, JobView

_MAX_LISTED_ITEMS = 5
_CAUSE_INDENT = " " * 9


def print_start_summary(run: RunHandle) -> None:
    overview = run.get_overview()
    site_names = ", ".join(overview.site_names)
    print_line(f"{format_count(overview.task_count, 'task')} on {site_names}. Run directory: {run.path}")
    for note in overview.directory_notes:
        print_line(note)


def print_final_summary(run: RunHandle) -> None:
    status, jobs, failures = run.get_status(), run.list_jobs(), run.list_failures()
    print_line(f"\n{format_headline(status)}")
    if status.state != "finished" or jobs:
        print_line(f"Why: {status.reason}")
    task_failures = [failure for failure in failures if failure.failed_task_count]
    _print_causes(run, "Failed tasks, by cause:", task_failures)
    if (interrupted_count := status.tasks["failed"] - sum(failure.failed_task_count for failure in failures)) > 0:
        print_line(f"\n{format_count(interrupted_count, 'task')} failed: interrupted, with no retry allowed.")
    attempt_failures = [failure for failure in failures if not failure.failed_task_count]
    _print_causes(run, "Failed attempts that did not fail their task:", attempt_failures)
    _print_remaining_jobs(jobs, status)
    print_line()
    _print_replaced_files(run)
    for usage_advice in islice(describe_oversized_requests(run.list_group_usage()), _MAX_LISTED_ITEMS):
        print_line(usage_advice)
    if outputs_hint := run.describe_uncollected_files():
        print_line(outputs_hint)
    if task_failures:
        task_id = task_failures[0].example_task_id
        if inputs_hint := run.describe_undeclared_inputs(task_id):
            print_line(inputs_hint)
        print_line(f"`sitepilot why {shlex.quote(task_id)}{run.get_run_option()}` explains a failure.")
    advice = run.render_advice(status.diagnosis.advice)
    print_line(f"Next: {advice or f'`sitepilot report{run.get_run_option()}` writes an HTML report.'}")


def print_detach_summary(run: RunHandle) -> None:
    status = run.get_status()
    print_line(f"Detached at {format_task_counts(status)}. The run continues in the background.")
    remote_sites = {name: site for name, site in status.sites.items() if site.host}
    for name, site in remote_sites.items():
        if site.queued_work_seconds:
            duration = format_duration(site.queued_work_seconds)
            print_line(f"If this machine sleeps, {name} has queued work for about {duration}.")
        else:
            print_line(f"If this machine sleeps, {name} finishes its assigned tasks, and then waits.")
    if not remote_sites:
        print_line("If this machine sleeps, the run is suspended: it has no remote site.")
    run_option = run.get_run_option()
    print_line(
        f"`sitepilot attach{run_option}` opens the console, `sitepilot status{run_option}` shows progress, "
        f"`sitepilot cancel{run_option}` stops the run."
    )


def _print_causes(run: RunHandle, title: str, failures: list[FailureView]) -> None:
    if failures:
        print_line(f"\n{title}")
    for failure in failures[:_MAX_LISTED_ITEMS]:
        attribution = f"attributed to the {failure.blame}" if failure.blame else "not attributed"
        print_line(f"{failure.failed_task_count or failure.attempt_count:>7,}  {collapse_whitespace(failure.cause)}")
        print_line(f"{_CAUSE_INDENT}on {', '.join(failure.sites)}; {attribution}; such as {failure.example_task_id}")
    if (omitted_count := len(failures) - _MAX_LISTED_ITEMS) > 0:
        omitted_causes = format_count(omitted_count, "more cause")
        print_line(f"{_CAUSE_INDENT}and {omitted_causes}: see `sitepilot report{run.get_run_option()}`")


def _print_remaining_jobs(jobs: list[JobView], status: Status) -> None:
    for job in jobs:
        if job.state == "stuck":
            print_line(f"\nJob {job.scheduler_id} on {job.site} is stuck. {job.reason}")
    job_ids = [f"{job.site}/{job.scheduler_id or job.name}" for job in jobs if job.state != "stuck"]
    if job_ids and status.state != "finished":
        job_list = _format_list(job_ids)
        print_line(f"\n{format_count(len(job_ids), 'job')} may still be on the sites: {job_list}.")


def _print_replaced_files(run: RunHandle) -> None:
    for backup_directory, paths in run.list_replaced_files().items():
        path_list = _format_list(list(map(str, paths)))
        print_line(f"Outputs replaced {format_count(len(paths), 'file')} that no run had produced ({path_list}).")
        print_line(f"The previous content was moved to {backup_directory}")


def _format_list(items: list[str]) -> str:
    """Return the first `_MAX_LISTED_ITEMS` of `items` on one line, followed by the number omitted."""
    omitted_count = len(items) - _MAX_LISTED_ITEMS
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return collapse_whitespace(", ".join(items[:_MAX_LISTED_ITEMS])) + suffix
