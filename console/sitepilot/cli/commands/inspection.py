"""The subcommands that look at attempts on their sites: `logs` and `shell`."""

import os
import signal
import sys
import time
from collections.abc import Iterable
from pathlib import Path
lazy import codecs

import click

from sitepilot.cli.completion import complete_task
from sitepilot.cli.options import format_examples, run_option, selection_options
from sitepilot.cli.terminal import print_error, print_line, prompt_user
from sitepilot_engine.errors import InvalidActionError, RunStateError
from sitepilot_engine.formatting import sanitize_text
from sitepilot_engine.model.states import UNFINISHED_STATES
lazy from sitepilot_engine.api.run_handle import RunHandle
lazy from sitepilot_engine.api.runs import open_run
lazy from sitepilot_engine.model.inspection import LogMatch, LogPattern
lazy from sitepilot_engine.model.selection import TaskSelection
lazy from sitepilot_engine.model.views import LogStream, TaskQuery

_FOLLOW_INTERVAL_SECONDS = 0.5
_EXIT_NO_MATCH = 1

_attempt_option = click.option(
    "--attempt",
    "attempt_number",
    type=click.IntRange(1),
    metavar="N",
    help="The attempt number, from 1. Default: the latest attempt that started.",
)


@click.command(
    "logs",
    epilog=format_examples(
        "logs fit.17", "logs fit.17 --follow", "logs --all --stdout", "logs --only fit --grep 'NaN|singular'"
    ),
)
@click.argument("task_id", metavar="[TASK]", required=False, shell_complete=complete_task)
@click.option("--all", "selects_all", is_flag=True, help="Every task that has started, in task order.")
@click.option("--grep", "pattern", metavar="PATTERN", help="Only the lines that match this pattern of `grep -E`.")
@click.option("-i", "--ignore-case", "ignores_case", is_flag=True, help="Ignore case in PATTERN.")
@_attempt_option
@click.option("--stdout", "use_stdout", is_flag=True, help="Print stdout instead of stderr.")
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the attempt ends.")
@run_option
@selection_options
def print_logs(
    task_id: str | None,
    selects_all: bool,
    pattern: str | None,
    ignores_case: bool,
    attempt_number: int | None,
    use_stdout: bool,
    follow: bool,
    run_path: Path | None,
    selection: TaskSelection,
) -> None:
    """Print or search the stderr or stdout of tasks.

    A pipe or a file receives the exact bytes. On a terminal, control characters are removed.
    With --grep, each line starts with its task, and the exit status is 1 if no line matches.
    """
    if bool(task_id) == (selects_all or selection.is_subset):
        raise InvalidActionError("logs requires either a TASK, or --all, --only or --where.")
    if not task_id and (follow or attempt_number):
        raise InvalidActionError("--follow and --attempt require a TASK.")
    if follow and pattern is not None:
        raise InvalidActionError("--grep cannot be combined with --follow. Pipe the output to grep instead.")
    if ignores_case and pattern is None:
        raise InvalidActionError("--ignore-case requires --grep.")
    run, site_errors, exit_code = open_run(run_path, prompt_user), list[str](), 0
    stream: LogStream = "out" if use_stdout else "err"
    tasks = [run.get_task(task_id)] if task_id else run.iter_tasks(TaskQuery(selection=selection))
    if pattern is not None:
        log_pattern = LogPattern(pattern, ignores_case)
        matches = run.get_inspector().search_logs(tasks, stream, log_pattern, site_errors.append, attempt_number)
        exit_code = 0 if _print_matches(matches) else _EXIT_NO_MATCH
    elif task_id:
        attempt_number = attempt_number or _find_last_started_attempt(run, task_id, wait_for_start=follow)
        if not _print_log(run, task_id, attempt_number, stream, follow=follow) and sys.stdout.isatty():
            print_error("stdout is empty." if use_stdout else "stderr is empty. --stdout prints the other stream.")
    else:
        for log, head, has_more in run.get_inspector().iter_log_heads(tasks, stream, site_errors.append):
            print_error(f"==> {log.task_id} <==")
            if has_more:
                _print_log(run, log.task_id, log.attempt_number, stream)
            elif head and sys.stdout.isatty():
                print_line(head.decode(errors="replace").removesuffix("\n"))
            else:
                click.echo(head, nl=False)
    if site_errors:
        raise RunStateError("\n".join(site_errors))
    sys.exit(exit_code)


def _print_matches(matches: Iterable[LogMatch]) -> bool:
    """Return whether there was any match."""
    has_match, is_terminal = False, sys.stdout.isatty()
    for match in matches:
        has_match = True
        line = sanitize_text(match.line.decode(errors="replace")).encode() if is_terminal else match.line
        click.echo(f"{match.log.task_id}: ".encode() + line)
    return has_match


def _print_log(run: RunHandle, task_id: str, attempt_number: int, stream: LogStream, *, follow: bool = False) -> int:
    """Return the number of bytes printed."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    offset = 0
    while True:
        may_grow = follow and run.is_engine_running()  # checked before the read, so one read follows the engine's exit
        chunk = run.read_log(task_id, attempt_number, stream, offset)
        click.echo(sanitize_text(decoder.decode(chunk.data)) if sys.stdout.isatty() else chunk.data, nl=False)
        offset = chunk.end_offset
        if chunk.is_tail_only:
            print_error(
                "sitepilot: The log cannot be read from its site. These are the last lines, stored with the run."
            )
        if chunk.is_complete or not (chunk.data or may_grow):
            return offset
        if not chunk.data:
            time.sleep(_FOLLOW_INTERVAL_SECONDS)


def _find_last_started_attempt(run: RunHandle, task_id: str, *, wait_for_start: bool) -> int:
    """Return the 1-based number of the task's last started attempt. Raise RunStateError if there is none."""
    while True:
        may_start = wait_for_start and run.is_engine_running()
        task = run.get_task(task_id)
        if attempt := task.last_started_attempt:
            return task.attempts.index(attempt) + 1
        if not (may_start and task.state in UNFINISHED_STATES):
            raise RunStateError(
                f"{task_id} is {task.state} and has not started. "
                f"`sitepilot why {task_id}{run.get_run_option()}` gives the reason."
            )
        time.sleep(_FOLLOW_INTERVAL_SECONDS)


@click.command("shell", epilog=format_examples("shell fit.17", "shell fit.17 --attempt 1"))
@click.argument("task_id", metavar="TASK", shell_complete=complete_task)
@_attempt_option
@run_option
def open_shell(task_id: str, attempt_number: int | None, run_path: Path | None) -> None:
    """Open a shell in a task's directory on its site.

    It runs on the login node, with the attempt's `setup` and `env` applied. The exit status is the shell's.
    """
    command = open_run(run_path).get_inspector().build_shell_command(task_id, attempt_number)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the shell would inherit that
    os.execvp(command[0], command)


SUBCOMMANDS = (print_logs, open_shell)
