"""Subcommands that change a run, from any terminal or script."""

import sys
import time
from pathlib import Path

import click

from sitepilot.cli.completion import complete_domain, complete_run, complete_site, complete_task
from sitepilot.cli.options import (
    FILE_PATH,
    format_examples,
    plan_option,
    run_option,
    selection_options,
    stale_option,
    yes_option,
)
from sitepilot.cli.terminal import ask_yes_or_no, is_interactive, print_error, print_line, prompt_user
from sitepilot_engine.errors import InvalidActionError, NotFoundError, RunStateError, UsageError, suggest_nearest
from sitepilot_engine.formatting import format_count
from sitepilot_engine.model.states import TaskState
lazy from sitepilot.cli.rerun_plan import confirm_plan, print_dry_run
lazy from sitepilot.cli.task_selection import select_task_ids
lazy from sitepilot_engine.api.argument_parsing import parse_duration_seconds, parse_retry_count
lazy from sitepilot_engine.api.deletion import delete_run, find_run_path, list_inactive_run_paths
lazy from sitepilot_engine.api.run_handle import RunHandle
lazy from sitepilot_engine.api.runs import open_run
lazy from sitepilot_engine.model.actions import Action, Cancel, Freeze, Kill, Pause, Retry, SetRetries, SetSlots, Thaw
lazy from sitepilot_engine.model.reruns import StalePolicy
lazy from sitepilot_engine.model.selection import TaskSelection

_LOGIN_TIMEOUT_SECONDS = 60  # since the login request or the last prompt
_LOGIN_POLL_INTERVAL_SECONDS = 0.3
_STATUS_DELAY_SECONDS = 1  # how long the stored status may lag behind a request
_MAX_LISTED_FILES = 40

_domain_argument = click.argument("domain", metavar="SITE[/NODE]", shell_complete=complete_domain)
_site_argument = click.argument("site_name", metavar="SITE", shell_complete=complete_site)
_force_option = click.option(
    "--force", is_flag=True, help="Also make the scheduler purge a job that cannot be cancelled."
)
_force_deletion_option = click.option(
    "--force", is_flag=True, help="Delete without confirmation, even the only copy of a task's file."
)


def _apply_action(run_path: Path | None, action: Action) -> None:
    print_line(open_run(run_path, prompt_user).apply_action(action))


@click.command("freeze", epilog=format_examples("freeze midway --for 30m", "freeze midway/c054"))
@_domain_argument
@click.option("--for", "duration", metavar="TIME", help="Such as 90s, 30m or 2h. Default: until it is thawed.")
@run_option
def freeze_domain(domain: str, duration: str | None, run_path: Path | None) -> None:
    """Stop starting tasks on a site or node.

    Attempts that are running there continue.
    """
    _apply_action(run_path, Freeze(domain, None if duration is None else parse_duration_seconds(duration)))


@click.command("thaw", epilog=format_examples("thaw midway", "thaw midway/c054"))
@_domain_argument
@run_option
def thaw_domain(domain: str, run_path: Path | None) -> None:
    """Start tasks on a frozen site or node again."""
    _apply_action(run_path, Thaw(domain))


@click.command("retries", epilog=format_examples("retries 5", "retries off"))
@click.argument("retry_count", metavar="N|off|on")
@run_option
def set_retries(retry_count: str, run_path: Path | None) -> None:
    """Set how many times a failed task is retried.

    With `off`, no command starts twice. `on` restores the value in the run's configuration.
    """
    _apply_action(run_path, SetRetries(parse_retry_count(retry_count)))


@click.command("slots", epilog=format_examples("slots midway 200"))
@_site_argument
@click.argument("slot_count", metavar="N", type=click.IntRange(0, 10_000_000))
@run_option
def set_slots(site_name: str, slot_count: int, run_path: Path | None) -> None:
    """Set how many tasks a site runs concurrently."""
    _apply_action(run_path, SetSlots(site_name, slot_count))


@click.command("pause", epilog=format_examples("pause"))
@run_option
def pause_run(run_path: Path | None) -> None:
    """Stop starting tasks; running tasks continue."""
    _apply_action(run_path, Pause(True))


@click.command("unpause", epilog=format_examples("unpause"))
@run_option
def unpause_run(run_path: Path | None) -> None:
    """Start tasks again after a pause."""
    _apply_action(run_path, Pause(False))


@click.command("kill", epilog=format_examples("kill fit.17", "kill fit.17 --requeue", "kill 1759715.head --force"))
@click.argument("targets", metavar="[TASK|JOB]...", nargs=-1, shell_complete=complete_task)
@click.option("--requeue", is_flag=True, help="Run the tasks again.")
@_force_option
@run_option
@selection_options
def kill_targets(
    targets: tuple[str, ...], requeue: bool, force: bool, run_path: Path | None, selection: TaskSelection
) -> None:
    """Terminate tasks or jobs.

    A killed task is cancelled, and `resume` does not run it. JOB is a job's id, SITE/ID or its name.
    """
    if selection.is_subset:
        states: tuple[TaskState, ...] = (
            ("queued", "running") if requeue else ("waiting", "queued", "running", "skipped")
        )
        targets = select_task_ids(open_run(run_path), selection, targets, states)
    elif not targets:
        raise InvalidActionError("kill requires at least one TASK or JOB, or --only or --where.")
    _apply_action(run_path, Kill(targets, requeue=requeue, force=force))


@click.command("retry", epilog=format_examples("retry fit.17 fit.18", "retry --failed"))
@click.argument("task_ids", metavar="[TASK]...", nargs=-1, shell_complete=complete_task)
@click.option("--failed", "retry_failed", is_flag=True, help="Retry every failed task.")
@run_option
@selection_options
def retry_tasks(task_ids: tuple[str, ...], retry_failed: bool, run_path: Path | None, selection: TaskSelection) -> None:
    """Reset tasks that have ended, so that they run again."""
    if selection.is_subset:
        states: tuple[TaskState, ...] = ("failed",) if retry_failed else ("done", "failed", "cancelled")
        task_ids, retry_failed = select_task_ids(open_run(run_path), selection, task_ids, states), False
    elif not task_ids and not retry_failed:
        raise InvalidActionError("retry requires at least one TASK, or --failed, --only or --where.")
    _apply_action(run_path, Retry(task_ids, failed=retry_failed))


@click.command("reload", epilog=format_examples("reload", "reload --dry-run", "reload more-sites.toml"))
@click.argument("config_paths", metavar="[FILE]...", nargs=-1, type=FILE_PATH)
@stale_option
@yes_option
@plan_option
@run_option
def reload_run(
    config_paths: tuple[Path, ...],
    stale_policy: StalePolicy | None,
    is_confirmed: bool,
    is_dry_run: bool,
    run_path: Path | None,
) -> None:
    """Apply edited files to a live run.

    Tasks, inputs, resources, sites and the policy change under the rules of `resume`. FILEs replace the run's files.
    """
    run = open_run(run_path, prompt_user)
    plan = run.plan_reload(config_paths, stale_policy)
    if is_dry_run:
        print_dry_run(plan, stale_policy)
        return
    confirm_plan(plan, stale_policy, is_confirmed=is_confirmed)
    print_line(run.reload_files(config_paths, stale_policy))


@click.command("cancel", epilog=format_examples("cancel", "cancel --force"))
@_force_option
@run_option
def cancel_run(force: bool, run_path: Path | None) -> None:
    """Cancel all of the run's jobs, and stop the run.

    If a job cannot be cancelled, it is listed and the exit status is 1. A later `resume` runs the unfinished tasks.
    """
    run = open_run(run_path, prompt_user)
    print_line(run.apply_action(Cancel(force)))
    if run.list_jobs():
        sys.exit(1)


@click.command("login", epilog=format_examples("login midway"))
@_site_argument
@run_option
def log_in_to_site(site_name: str, run_path: Path | None) -> None:
    """Enter the password or one-time code that a live run needs.

    Credentials are not stored.
    """
    run = open_run(run_path, prompt_user)
    if site_name not in (sites := run.get_status().sites):
        raise NotFoundError(f'There is no site "{site_name}".{suggest_nearest(site_name, sites)}')
    if not run.is_engine_running():
        raise RunStateError(
            f"No engine is running. `sitepilot resume{run.get_run_option()}` starts one, and prompts for credentials."
        )
    if not is_interactive():
        raise InvalidActionError("login requires a terminal to prompt on.")
    run.request_login(site_name)
    if not _wait_for_login(run, site_name):
        print_error(f"Not logged in to {site_name}: {run.get_status().sites[site_name].reason}")
        sys.exit(1)
    print_line(f"Logged in to {site_name}.")


def _wait_for_login(run: RunHandle, site_name: str) -> bool:
    """Relay the site's login prompts to the user, and return whether the site connected."""
    last_prompt_at = time.monotonic()
    while run.is_engine_running() and (idle_seconds := time.monotonic() - last_prompt_at) < _LOGIN_TIMEOUT_SECONDS:
        time.sleep(_LOGIN_POLL_INTERVAL_SECONDS)
        site = run.get_status().sites[site_name]
        if login_prompt := run.list_login_prompts().get(site_name):
            run.answer_login_prompt(site_name, prompt_user(login_prompt))
            last_prompt_at = time.monotonic()
        elif site.connected:
            return True
        elif site.stale_since is not None and idle_seconds > _STATUS_DELAY_SECONDS:
            break
    return False


@click.command("clean", epilog=format_examples("clean", "clean --force"))
@_force_deletion_option
@run_option
def clean_sites(force: bool, run_path: Path | None) -> None:
    """Delete the run's directories on the sites.

    Logs are downloaded first. If a site has the only copy of a task's file, those files are listed for confirmation;
    without a terminal, nothing is deleted and the exit status is 2.
    """
    for line in open_run(run_path, prompt_user).remove_site_directories(None if force else _confirm_deletion):
        print_line(line)


@click.command("delete", epilog=format_examples("delete k7m2xq", "delete ~/runs/fit", "delete --older-than 30d"))
@click.argument("run_names", metavar="[RUN]...", nargs=-1, shell_complete=complete_run)
@click.option("--older-than", "min_age", metavar="TIME", help="Delete every run that has not changed for this long.")
@_force_deletion_option
def delete_runs(run_names: tuple[str, ...], min_age: str | None, force: bool) -> None:
    """Delete runs, here and on their sites.

    RUN is a run's id or directory. Downloaded outputs stay. A run is kept, and the exit status is 2, if it has an
    engine or jobs, if a site is unreachable, or if `clean` would refuse.
    """
    if bool(run_names) == (min_age is not None):
        raise InvalidActionError("delete requires either RUN arguments or --older-than.")
    paths = (
        map(find_run_path, run_names) if min_age is None else list_inactive_run_paths(parse_duration_seconds(min_age))
    )
    if not (unique_paths := dict.fromkeys(paths)):
        print_line(f"No run is older than {min_age}.")
    kept_count = 0
    for path in unique_paths:
        try:
            for line in delete_run(path, prompt_user, None if force else _confirm_deletion):
                print_line(line)
        except UsageError as error:
            print_error(f"{path}: {error}")
            kept_count += 1
    if kept_count:
        raise RunStateError(f"Could not delete {format_count(kept_count, 'run')}.")


def _confirm_deletion(paths: list[str]) -> None:
    """List `paths`, and raise RunStateError unless the user agrees to delete them."""
    print_error(f"The sites have the only copy of {format_count(len(paths), 'file')}:")
    for path in paths[:_MAX_LISTED_FILES]:
        print_error(f"  {path}")
    if len(paths) > _MAX_LISTED_FILES:
        print_error(f"  and {len(paths) - _MAX_LISTED_FILES:,} more")
    if not ask_yes_or_no("Delete them?"):
        raise RunStateError("Nothing was deleted. Copy the files that you need, then repeat the command with --force.")


SUBCOMMANDS = (
    freeze_domain,
    thaw_domain,
    set_retries,
    set_slots,
    pause_run,
    unpause_run,
    kill_targets,
    retry_tasks,
    reload_run,
    cancel_run,
    log_in_to_site,
    clean_sites,
    delete_runs,
)
