"""Subcommands that start a run, resume it, or open the console on it."""

import sys
from collections.abc import Iterator
from contextlib import nullcontext, redirect_stdout
from functools import partial
from pathlib import Path
lazy import textwrap

import click

from sitepilot.cli.completion import complete_group
from sitepilot.cli.inline_commands import ParallelSyntaxCommand, resolve_file_arguments
from sitepilot.cli.options import (
    FILE_PATH,
    format_examples,
    limit_option,
    new_run_option,
    plan_option,
    run_option,
    selection_options,
    site_option,
    stale_option,
    yes_option,
)
from sitepilot.cli.terminal import is_interactive, print_error, print_line, prompt_user
from sitepilot_engine.errors import InvalidActionError
from sitepilot_engine.formatting import format_count
lazy from sitepilot.cli.foreground import run_in_foreground
lazy from sitepilot.cli.ordered_output import print_output_in_order
lazy from sitepilot.cli.rerun_plan import confirm_plan, print_dry_run
lazy from sitepilot.cli.summary import print_final_summary
lazy from sitepilot.tui.app import open_console
lazy from sitepilot_engine.api.argument_parsing import parse_duration_seconds
lazy from sitepilot_engine.api.dry_run import GroupPreview, preview_groups
lazy from sitepilot_engine.api.launch import start_detached_engine
lazy from sitepilot_engine.api.run_handle import RunHandle
lazy from sitepilot_engine.api.runs import create_run, open_run, select_run_path, validate_no_duplicate_run
lazy from sitepilot_engine.model.actions import SetSlots
lazy from sitepilot_engine.model.reruns import ResumeOptions, StalePolicy
lazy from sitepilot_engine.model.selection import TaskSelection
lazy from sitepilot_engine.model.status import ExitCode

_headless_option = click.option(
    "--headless", "is_headless", is_flag=True, help="Show progress lines instead of the console."
)


_detach_option = click.option(
    "--detach", "is_detached", is_flag=True, help="Start the engine in the background, and print the run's id."
)


@click.command(
    "run",
    cls=ParallelSyntaxCommand,
    epilog=format_examples(
        "run tasks.toml", "run sites.toml fit.toml --headless", "run commands.txt", "run 'gzip {}' ::: *.csv"
    ),
)
@click.argument(
    "words", metavar="FILE... | COMMAND ::: ARGUMENT...", nargs=-1, required=True, type=click.Path(readable=False)
)
@_headless_option
@_detach_option
@click.option("-j", "--jobs", "slot_count", type=click.IntRange(1, 10_000_000), metavar="N", help="Slots on each site.")
@click.option("-k", "--keep-order", "keeps_order", is_flag=True, help="Print each task's stdout, in task order.")
@new_run_option
@site_option
@click.option(
    "--retries",
    "retry_count",
    type=click.IntRange(0, 999_999),
    metavar="N",
    help="How many times a failed task is retried. Overrides the configuration.",
)
@click.option(
    "--dry-run", "is_dry_run", is_flag=True, help="Start nothing: show task counts, sample commands and job scripts."
)
@limit_option
@selection_options
def start_run(
    words: tuple[str, ...],
    is_headless: bool,
    is_detached: bool,
    slot_count: int | None,
    keeps_order: bool,
    run_path: Path | None,
    site_names: tuple[str, ...],
    retry_count: int | None,
    is_dry_run: bool,
    selection: TaskSelection,
) -> None:
    """Start a run.

    TOML files are merged in order. Any other FILE is a list of commands, one per line; `-` is stdin.
    COMMAND runs once for each combination of arguments, as in GNU parallel.
    --limit, --only and --where run a subset and its predecessors; a later `resume` runs the rest.

    Exit status: 0 every task done; 1 some task not done; 2 invalid usage, nothing started; 3 stopped with work left.
    """
    if keeps_order and is_detached:
        raise InvalidActionError("--keep-order prints while the run is in the foreground. Remove it or --detach.")
    with resolve_file_arguments(words) as config_paths:
        if is_dry_run:
            previews = preview_groups(config_paths, site_names, retry_count, prompt_user, selection)
            print_line("\n".join(_iter_preview_lines(previews)))
            return
        if not run_path:
            validate_no_duplicate_run(config_paths, site_names, prompt_user)
        run = create_run(config_paths, run_path, site_names, retry_count, prompt_user, selection)
    if slot_count:
        for site_name in run.get_overview().site_names:
            run.apply_action(SetSlots(site_name, slot_count))
    with print_output_in_order(run) if keeps_order else nullcontext():
        exit_code = _start_engine(run, is_headless=is_headless or keeps_order, is_detached=is_detached)
    sys.exit(exit_code)


def _start_engine(run: RunHandle, *, is_headless: bool, is_detached: bool) -> int:
    if not is_detached:
        return run_in_foreground(run, is_headless=is_headless)
    start_detached_engine(run)
    print_line(run.get_info().id)
    return 0


def _iter_preview_lines(groups: list[GroupPreview]) -> Iterator[str]:
    first_group_by_script: dict[tuple[str, str], str] = {}
    for group in groups:
        predecessors = f", after {', '.join(group.after)}" if group.after else ""
        yield f"{group.name}: {format_count(group.task_count, 'task')}{predecessors}"
        if group.expansion_note:
            yield f"  {group.expansion_note}. The pattern stands for each match."
        for task_id, command in group.commands.items():
            yield f"  {task_id}: " + command.strip().replace("\n", "\n      ")
        for note in group.directory_notes:
            yield f"  {note}"
        if group.has_uncollected_files:
            yield "  It declares no `outputs`, so any files that it writes stay on the site."
        for site_name, script in group.job_scripts.items():
            first_group = first_group_by_script.setdefault((site_name, script), group.name)
            if first_group == group.name:
                yield f"\n  Job script on {site_name}:\n{textwrap.indent(script.rstrip(), '    ')}"
            else:
                yield f"  Job script on {site_name}: the same as for {first_group}."
        yield ""
    yield f"{format_count(sum(group.task_count for group in groups), 'task')} in total. Nothing was started."


@click.command("demo", epilog=format_examples("demo", "demo --headless"))
@_headless_option
@new_run_option
def start_demo(is_headless: bool, run_path: Path | None) -> None:
    """Run a sample on four local sites, three of them faulty."""
    config_path = Path(__file__).parents[2] / "sample_sites.toml"
    run = create_run([config_path], run_path, (), None)
    sys.exit(run_in_foreground(run, is_headless=is_headless))


@click.command(
    "resume",
    epilog=format_examples("resume", "resume --dry-run", "resume --failed", "resume --site midway --redo merge"),
)
@click.argument("config_paths", metavar="[FILE]...", nargs=-1, type=FILE_PATH)
@_headless_option
@_detach_option
@run_option
@site_option
@click.option("--failed", "retry_failed", is_flag=True, help="Reset the failed tasks, so that they run again.")
@click.option(
    "--redo", "redo_groups", metavar="GROUP", multiple=True, shell_complete=complete_group, help="Run a group again."
)
@click.option("--no-reload", "skips_reload", is_flag=True, help="Use the run's stored configuration, not its files.")
@stale_option
@yes_option
@plan_option
@limit_option
@selection_options
def resume_run(
    config_paths: tuple[Path, ...],
    is_headless: bool,
    is_detached: bool,
    run_path: Path | None,
    site_names: tuple[str, ...],
    retry_failed: bool,
    redo_groups: tuple[str, ...],
    skips_reload: bool,
    stale_policy: StalePolicy | None,
    is_confirmed: bool,
    is_dry_run: bool,
    selection: TaskSelection,
) -> None:
    """Continue a run, and rerun what has changed.

    It reads the run's files again and adopts its jobs. A task whose command, inputs or outputs have changed is stale,
    and runs again. FILEs replace the run's files; without --run, they select the latest run that was started from them.
    The exit status is that of `run`.
    """
    if config_paths and skips_reload:
        raise InvalidActionError("--no-reload reads no files. Remove either that option or the FILE arguments.")
    is_run_explicit = run_path is not None
    if config_paths and not is_run_explicit:
        run_path = select_run_path(config_paths)
    run = open_run(run_path, prompt_user)
    options = ResumeOptions(
        files=config_paths,
        sites=site_names,
        reloads_files=not skips_reload,
        stale_policy=stale_policy,
        retry_failed=retry_failed,
        redo_groups=redo_groups,
        selection=selection,
        is_run_explicit=is_run_explicit,
    )
    if is_dry_run:
        print_dry_run(run.plan_resume(options), stale_policy)
        return
    with redirect_stdout(sys.stderr) if is_detached else nullcontext():  # stdout then has only the run's id
        run.prepare_resume(options, partial(confirm_plan, stale_policy=stale_policy, is_confirmed=is_confirmed))
    sys.exit(_start_engine(run, is_headless=is_headless, is_detached=is_detached))


@click.command("wait", epilog=format_examples("wait", "wait --run k7m2xq --timeout 2h"))
@click.option("--timeout", metavar="TIME", help="Such as 90s or 2h. After it, the run continues, and this exits 3.")
@run_option
def wait_for_run(timeout: str | None, run_path: Path | None) -> None:
    """Wait for a run to end, and exit as `run` would."""
    run = open_run(run_path)
    try:
        status = run.wait_for_end(None if timeout is None else parse_duration_seconds(timeout))
    except TimeoutError as error:
        print_error(f"sitepilot: {error}")
        sys.exit(ExitCode.WORK_REMAINING)
    print_final_summary(run)
    sys.exit(status.exit_code)


@click.command("attach", epilog=format_examples("attach", "attach --run ~/runs/fit"))
@run_option
def attach_console(run_path: Path | None) -> None:
    """Open the console on a run.

    Closing the console never stops the run. If the run has ended, the key `u` resumes it.
    """
    run = open_run(run_path)
    if not (is_interactive() and sys.stdout.isatty()):
        raise InvalidActionError("The console requires a terminal. `sitepilot status` works without one.")
    open_console(run, owner=False)


SUBCOMMANDS = (start_run, resume_run, wait_for_run, attach_console, start_demo)
