"""Options, parameter types and help text that several subcommands share."""

from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Any, override

import click
lazy from click.shell_completion import CompletionItem

from sitepilot.cli.completion import complete_configured_site, complete_group, complete_run
lazy from sitepilot_engine.model.selection import TaskSelection

FILE_PATH = click.Path(path_type=Path, readable=False)  # the engine reports an unreadable file, with the fix


def format_examples(*command_lines: str) -> str:
    """Return a help epilog that lists `command_lines`, each prefixed with the program name."""
    # click does not rewrap a paragraph that starts with a backspace.
    return "\b\nExample:\n" + "\n".join(f"  sitepilot {line}" for line in command_lines)


class _RunPath(click.Path):
    """A directory that completes to the known runs, or to any directory if none matches."""

    @override
    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        known_runs = [CompletionItem(path) for path in complete_run(ctx, param, incomplete)]
        return known_runs or super().shell_complete(ctx, param, incomplete)


_create_run_option = partial(click.option, "--run", "run_path", type=_RunPath(file_okay=False, path_type=Path))
run_option = _create_run_option(
    metavar="RUN", help="The run's directory or id. Default: the latest run started from the current directory."
)
new_run_option = _create_run_option(
    metavar="DIR", help="The run directory to create. Default: one in the user's state directory."
)
site_option = click.option(
    "--site",
    "site_names",
    metavar="NAME",
    multiple=True,
    shell_complete=complete_configured_site,
    help="Use only this site; `local` is this machine. May be repeated.",
)


def _parse_conditions(
    _: click.Context, __: click.Parameter, conditions: tuple[str, ...]
) -> tuple[tuple[str, str], ...]:
    for condition in conditions:
        if "=" not in condition[1:]:
            raise click.BadParameter(f'"{condition}" is not of the form NAME=VALUE.')
    return tuple(condition.partition("=")[::2] for condition in conditions)


def selection_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add `--only` and `--where`. `command` receives them, with any `limit_option`, as the argument `selection`."""

    @click.option(
        "--only",
        "groups",
        metavar="GROUP",
        multiple=True,
        shell_complete=complete_group,
        help="Only the tasks of this group. May be repeated.",
    )
    @click.option(
        "--where",
        "parameters",
        metavar="NAME=VALUE",
        multiple=True,
        callback=_parse_conditions,
        help="Only the tasks with this parameter value. Repeat a NAME to accept several values.",
    )
    @wraps(command)
    def pass_selection(
        groups: tuple[str, ...], parameters: tuple[tuple[str, str], ...], limit: int | None = None, **arguments: Any
    ) -> None:
        command(selection=TaskSelection(groups=groups, parameters=parameters, limit=limit), **arguments)

    return pass_selection


limit_option = click.option(
    "--limit", type=click.IntRange(1, 10**9), metavar="N", help="Only the first N tasks of each selected group."
)
stale_option = click.option(
    "--stale",
    "stale_policy",
    type=click.Choice(("rerun", "keep")),
    help="Run stale tasks again, or keep their results, without confirmation. Default: rerun.",
)
yes_option = click.option("-y", "--yes", "is_confirmed", is_flag=True, help="Do not ask for confirmation.")
plan_option = click.option(
    "--dry-run", "is_dry_run", is_flag=True, help="Change nothing: show which tasks would run, and why."
)
