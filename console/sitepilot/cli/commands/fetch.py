"""The subcommand that downloads files which stayed on the sites."""

import sys
from pathlib import Path

import click

from sitepilot.cli.completion import complete_task
from sitepilot.cli.options import format_examples, run_option
from sitepilot.cli.terminal import print_error, print_line, prompt_user
from sitepilot_engine.formatting import format_size
from sitepilot_engine.model.selection import TaskSelection
lazy from sitepilot_engine.api.runs import open_run

_EXIT_INCOMPLETE = 1


@click.command("fetch", epilog=format_examples("fetch", "fetch align.17", "fetch --only align --where sample=S1"))
@click.argument("task_ids", metavar="[TASK]...", nargs=-1, shell_complete=complete_task)
@click.option("--only", "groups", metavar="GROUP", multiple=True, help="Only the tasks of this group.")
@click.option("--where", "conditions", metavar="NAME=VALUE", multiple=True, help="Only tasks with this parameter.")
@run_option
def fetch_files(
    task_ids: tuple[str, ...], groups: tuple[str, ...], conditions: tuple[str, ...], run_path: Path | None
) -> None:
    """Download site outputs, or the files of a failed attempt.

    With no TASK, it downloads the `site_outputs` of every done task. For a named task that is not done, it copies
    the directory of the last attempt into the run directory. The exit status is 1 if a file could not be downloaded.
    """
    if task_ids and (groups or conditions):
        raise click.UsageError("Give either TASK arguments, or --only and --where.")
    parameters = tuple(condition.partition("=")[::2] for condition in conditions)
    selection = TaskSelection(groups=groups, parameters=parameters)
    result_count = error_count = 0
    for result in open_run(run_path, prompt_user).fetch_files(task_ids, selection, _print_progress):
        (print_error if result.is_error else print_line)(result.text)
        result_count, error_count = result_count + 1, error_count + result.is_error
    if not result_count:
        print_line("There is nothing to fetch: no done task has site outputs that this machine lacks.")
    if error_count:
        sys.exit(_EXIT_INCOMPLETE)


def _print_progress(transferred_bytes: int, total_bytes: int) -> None:
    if transferred_bytes and sys.stderr.isatty():
        total = f" of {format_size(total_bytes)}" if total_bytes else ""
        click.echo(f"{format_size(transferred_bytes)}{total}\x1b[K\r", nl=False, err=True)
