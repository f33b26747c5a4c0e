"""Read-only subcommands. They work with or without a running engine."""

import sys
import time
from collections.abc import Iterable
from pathlib import Path
lazy from itertools import batched

import click
lazy import msgspec

from sitepilot.cli.completion import complete_domain_or_task
from sitepilot.cli.formatting import format_headline, format_task_counts
from sitepilot.cli.options import format_examples, run_option, selection_options
from sitepilot.cli.tables import get_cell_width, print_table, stream_table
from sitepilot.cli.terminal import collapse_whitespace, print_error, print_json, print_line
from sitepilot.cli.usage_text import describe_oversized_requests, print_usage_table
from sitepilot_engine.errors import UsageError
from sitepilot_engine.formatting import format_duration
from sitepilot_engine.model.states import TASK_STATES, TaskState
lazy from sitepilot_engine.api.public_json import build_explanation_json, build_status_json
lazy from sitepilot_engine.api.runs import list_runs, open_run
lazy from sitepilot_engine.model.selection import TaskSelection
lazy from sitepilot_engine.model.status import SiteStatus, Status
lazy from sitepilot_engine.model.views import TaskQuery, TaskView

_JSON_BATCH_SIZE = 1000

_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.command("status", epilog=format_examples("status", "status --json | jq .tasks.failed"))
@_json_option
@run_option
def print_status(as_json: bool, run_path: Path | None) -> None:
    """Show the progress of the run and the state of its sites."""
    run = open_run(run_path)
    status = run.get_status()
    if as_json:
        print_json(build_status_json(status))
        return
    print_line(format_headline(status))
    print_line(f"Why: {status.reason}")
    if len(status.groups) > 1:
        print_line()
        _print_group_table(status)
    print_line()
    count_headers = ["SCORE", "SLOTS", "QUEUED", "RUNNING", "DONE", "FAILURES"]
    site_rows = (_format_site_row(name, site) for name, site in status.sites.items())
    print_table(["SITE", "STATE", *count_headers, "REASON"], site_rows, right_aligned=count_headers)
    if advice := run.render_advice(status.diagnosis.advice):
        print_line(f"\nNext: {advice}")


def _print_group_table(status: Status) -> None:
    count_headers = [state.upper() for state in TASK_STATES]
    rows = (
        [name, *(f"{group.tasks.get(state, 0):,}" for state in TASK_STATES)] for name, group in status.groups.items()
    )
    print_table(["GROUP", *count_headers], rows, right_aligned=count_headers)


def _format_site_row(name: str, site: SiteStatus) -> list[str]:
    counts = (f"{count:,}" for count in (site.slots, site.queued, site.running, site.done, site.failed))
    reason = site.reason
    if site.stale_since is not None:
        reason = f"(last contact {format_duration(time.time() - site.stale_since)} ago) {reason}"
    return [name, site.state, f"{site.score:.2f}", *counts, reason]


@click.command("tasks", epilog=format_examples("tasks --state failed", "tasks --json | jq -r '.[].id'"))
@_json_option
@click.option(
    "--state", "states", multiple=True, type=click.Choice(TASK_STATES), help="Filter by state. May be repeated."
)
@run_option
@selection_options
def print_tasks(as_json: bool, states: tuple[TaskState, ...], run_path: Path | None, selection: TaskSelection) -> None:
    """List the tasks, with their parameters and attempts."""
    run = open_run(run_path)
    tasks = run.iter_tasks(TaskQuery(states=states, selection=selection), checks_staleness=as_json)
    if as_json:
        _stream_json_array(tasks)
        return
    status = run.get_status()
    longest_ids = (f"{name}.{sum(group.tasks.values())}" for name, group in status.groups.items())
    widths = {
        "TASK": max(map(get_cell_width, ["TASK", *longest_ids])),
        "STATE": max(map(len, TASK_STATES)),
        "ATTEMPTS": len("ATTEMPTS"),
        "SITE": max(map(get_cell_width, ["SITE", *status.sites])),
        "TIME": len("59m59s"),
        "DETAIL": 0,
    }
    stream_table(list(widths), list(widths.values()), map(_format_task_row, tasks), right_aligned=("ATTEMPTS", "TIME"))


def _stream_json_array(tasks: Iterable[TaskView]) -> None:
    """Print `tasks` as a JSON array with one element per line, in bounded memory."""
    stdout, encoder = sys.stdout.buffer, msgspec.json.Encoder()
    separator = b"["  # written with the first batch, so that an invalid query prints nothing
    for batch in batched(tasks, _JSON_BATCH_SIZE, strict=False):
        stdout.write(separator + b",\n".join(map(encoder.encode, batch)))
        separator = b",\n"
    stdout.write(b"[]\n" if separator == b"[" else b"]\n")
    stdout.flush()


def _format_task_row(task: TaskView) -> list[str]:
    detail = " ".join(f"{name}={value}" for name, value in task.params.items())
    if not task.attempts:
        return [task.id, task.state, "0", "", "", collapse_whitespace(detail)]
    attempt = task.attempts[-1]
    duration = format_duration((attempt.ended_at or time.time()) - attempt.started_at) if attempt.started_at else ""
    if attempt.reason and task.state != "done":
        detail = f"{detail} ({attempt.error})"
    if attempt.idle_since is not None:
        detail = f"{detail} (idle for {format_duration(time.time() - attempt.idle_since)})"
    return [task.id, task.state, str(len(task.attempts)), attempt.site, duration, collapse_whitespace(detail)]


@click.command("usage", epilog=format_examples("usage", "usage --json | jq '.[].memory.suggested'"))
@_json_option
@run_option
def print_usage(as_json: bool, run_path: Path | None) -> None:
    """Compare the requested and used memory, cores and time of each group."""
    groups = open_run(run_path).list_group_usage()
    if as_json:
        print_json(msgspec.to_builtins(groups))
        return
    print_usage_table(groups)
    for advice in describe_oversized_requests(groups):
        print_line(f"\n{advice}")


@click.command("runs", epilog=format_examples("runs"))
@_json_option
def print_runs(as_json: bool) -> None:
    """List the known runs, newest first."""
    runs = []
    for run in list_runs():
        try:
            runs.append((str(run.path), run.get_info(), run.get_status()))
        except UsageError as error:
            print_error(str(error))
    if as_json:
        print_json(
            [
                {"run": path, **msgspec.to_builtins(info), "state": status.state, "tasks": status.tasks}
                for path, info, status in runs
            ]
        )
    elif runs:
        rows = []
        for path, info, status in runs:
            start_time = time.strftime("%F %R", time.localtime(info.started_at))
            rows.append([info.id, start_time, status.state, format_task_counts(status), info.start_directory, path])
        print_table(["ID", "STARTED", "STATE", "TASKS", "FROM", "RUN"], rows)
    else:
        print_line("There are no runs yet. `sitepilot demo` starts one.")


@click.command("why", epilog=format_examples("why", "why fit.17", "why midway", "why midway/c054"))
@click.argument("subject", required=False, metavar="[TASK | SITE]", shell_complete=complete_domain_or_task)
@_json_option
@run_option
def print_explanation(subject: str | None, as_json: bool, run_path: Path | None) -> None:
    """Explain the state of a task, a site or the run.

    It prints the reason, the evidence and the suggested action.
    """
    run = open_run(run_path)
    explanation = run.explain_state(subject)
    if as_json:
        print_json(build_explanation_json(explanation))
        return
    print_line(explanation.reason)
    for line in explanation.evidence:
        print_line(f"  - {collapse_whitespace(line)}")
    if advice := run.render_advice(explanation.suggestion):
        print_line(f"Next: {advice}")


SUBCOMMANDS = (print_status, print_tasks, print_explanation, print_usage, print_runs)
