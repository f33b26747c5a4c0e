"""The `sitepilot` entry point: registers the subcommands, and converts exceptions to messages and exit codes."""

import gc
import io
import sys
from typing import override
lazy import sqlite3

import click

from sitepilot.cli.commands import control, export, fetch, inspection, query, run, sites
from sitepilot.cli.options import format_examples
from sitepilot.cli.terminal import is_interactive, print_error
from sitepilot_engine.errors import UsageError
lazy from sitepilot.tui.app import open_console
lazy from sitepilot_engine.api.run_summaries import find_latest_run
lazy from sitepilot_engine.model.status import ExitCode

_EXIT_INTERRUPTED = 130
_GC_THRESHOLD = 100_000  # allocations; at the default, the collector rescans a large catalog many times as it loads
_HELP_SECTIONS = frozendict(
    {
        "Set up": sites.SUBCOMMANDS,
        "Start": run.SUBCOMMANDS,
        "Query": (*query.SUBCOMMANDS, *inspection.SUBCOMMANDS),
        "Control": control.SUBCOMMANDS,
        "Import and export": (fetch.fetch_files, *export.SUBCOMMANDS),
    }
)


class _SubcommandGroup(click.Group):
    @override
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        name_width = max(map(len, self.commands))
        for title, commands in _HELP_SECTIONS.items():
            rows = [(f"{command.name:{name_width}}", command.get_short_help_str(80)) for command in commands]
            with formatter.section(title):
                formatter.write_dl(rows)

    @override
    def invoke(self, ctx: click.Context) -> object:
        gc.set_threshold(_GC_THRESHOLD)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click exits without a message
        except KeyboardInterrupt:
            print_error("")
            sys.exit(_EXIT_INTERRUPTED)
        except UsageError as error:
            print_error(f"sitepilot: {error}")
        except OSError as error:
            print_error(f"sitepilot: {error.filename}: {error.strerror}" if error.filename else f"sitepilot: {error}")
        except sqlite3.DatabaseError as error:
            print_error(f"sitepilot: The run's database cannot be used: {error}.")
        sys.exit(ExitCode.NOT_STARTED)


@click.group(
    "sitepilot",
    cls=_SubcommandGroup,
    invoke_without_command=True,
    commands=[command for commands in _HELP_SECTIONS.values() for command in commands],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=format_examples("demo", "init login.example.edu", "run tasks.toml", "why"),
)
@click.version_option(package_name="sitepilot", message="%(prog)s %(version)s")
@click.pass_context
def main(context: click.Context) -> None:
    """Finish a batch of commands on unreliable clusters: nothing lost, nothing run twice, and always a reason.

    With no command, on a terminal, it opens the console on the list of runs.
    """
    if context.invoked_subcommand:
        return
    if not (is_interactive() and sys.stdout.isatty() and (run := find_latest_run())):
        raise click.exceptions.NoArgsIsHelpError(context)
    open_console(run, owner=False, lists_runs=True)
