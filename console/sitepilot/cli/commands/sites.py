"""Subcommands that add sites to the configuration and check them."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import click

from sitepilot.cli.options import FILE_PATH, format_examples, site_option
from sitepilot.cli.terminal import collapse_whitespace, colorize_state, print_error, print_line, prompt_user
from sitepilot_engine.model.scheduler_registry import SCHEDULERS
lazy from sitepilot_engine.api.argument_parsing import parse_duration_seconds
lazy from sitepilot_engine.api.sites import CheckStep, check_sites, initialize_site

_OUTCOME_WIDTH = 9
_STEP_NAME_WIDTH = 16

_wait_option = click.option(
    "--wait",
    "queue_timeout",
    metavar="TIME",
    default="2m",
    show_default=True,
    help="How long the test job may wait in the queue.",
)


class _CheckPrinter:
    """Prints the steps of a check under their site's name, and then the overall result."""

    def __init__(self) -> None:
        self._outcomes_by_site: dict[str, set[str]] = {}

    def print_step(self, site_name: str, step: CheckStep) -> None:
        if site_name not in self._outcomes_by_site:
            print_line(f"\n{site_name}")
        self._outcomes_by_site.setdefault(site_name, set()).add(step.outcome)
        outcome = colorize_state(step.outcome) + " " * (_OUTCOME_WIDTH - len(step.outcome))
        click.echo(f"  {outcome}{step.name:{_STEP_NAME_WIDTH}}{collapse_whitespace(step.message)}")
        if step.fix_hint:
            print_line(f"  {'':{_OUTCOME_WIDTH + _STEP_NAME_WIDTH}}{collapse_whitespace(step.fix_hint)}")

    def print_result(self, success_hint: str = "") -> int:
        """Print which sites are ready, followed by `success_hint` if all are, and return the exit code."""
        for outcome, label, exit_code in (("failed", "Not ready", 1), ("unknown", "Not known to be ready", 3)):
            if site_names := [name for name, outcomes in self._outcomes_by_site.items() if outcome in outcomes]:
                print_line(f"\n{label}: {', '.join(site_names)}.")
                return exit_code
        print_line(f"\nReady: {', '.join(self._outcomes_by_site)}. {success_hint}".rstrip())
        return 0


def _install_cleanup_handlers() -> None:
    """Make the first signal raise SystemExit, which starts the check's cleanup. Later ones do not interrupt that."""
    signal_numbers = [
        number
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) != signal.SIG_IGN
    ]

    def print_cleanup_notice(*_: object) -> None:
        with suppress(OSError, RuntimeError):  # RuntimeError: a reentrant write to stderr
            print_error("\nRemoving the check's jobs and directories from the sites...")

    def handle_first_signal(signal_number: int, _: object) -> None:
        for number in signal_numbers:
            signal.signal(number, print_cleanup_notice)
        print_cleanup_notice()
        sys.exit(128 + signal_number)

    for number in signal_numbers:
        signal.signal(number, handle_first_signal)


@click.command("check", epilog=format_examples("check tasks.toml", "check --site midway --wait 30m"))
@click.argument("config_paths", metavar="[FILE]...", nargs=-1, type=FILE_PATH)
@site_option
@_wait_option
def check_config(config_paths: tuple[Path, ...], site_names: tuple[str, ...], queue_timeout: str) -> None:
    """Validate the configuration, and run a test job on each site.

    Its jobs and directories are removed afterwards. With no FILE, it checks the sites in your sites.toml.

    Exit status: 0 ready; 1 a step failed; 2 invalid usage or configuration; 3 the job did not run within --wait.
    """
    timeout_seconds, printer = parse_duration_seconds(queue_timeout), _CheckPrinter()
    _install_cleanup_handlers()
    check_sites(config_paths, site_names, timeout_seconds, prompt_user, print_line, printer.print_step)
    sys.exit(printer.print_result())


@click.command(
    "init", epilog=format_examples("init midway", "init ada@login.example.edu --name campus --account abc-123")
)
@click.argument("host", required=False)
@click.option("--name", "site_name", help="The site's name. Default: derived from HOST.")
@click.option("--scheduler", type=click.Choice(SCHEDULERS), help="Default: detected.")
@click.option("--queue", help="Default: the scheduler's default queue.")
@click.option("--account", help="The account to which jobs are charged.")
@click.option("--workdir", metavar="DIR", help="Default: your scratch directory on the site, or ~/sitepilot.")
@click.option(
    "--ssh-config", metavar="FILE", type=click.Path(exists=True, dir_okay=False), help="Default: ~/.ssh/config."
)
@click.option("--transport", type=click.Choice(["auto", "paramiko", "openssh"]), help="openssh runs the ssh program.")
@_wait_option
def add_site(site_name: str | None, queue_timeout: str, **site_options: str | None) -> None:
    """Add a cluster to your sites.toml, and check it.

    It detects the scheduler, the queues and a work directory. HOST is an ssh destination; omit it if this machine is
    the login node. Existing content of the file is not changed. The exit status is that of `check`.
    """
    site_keys = {key: value for key, value in site_options.items() if value}
    local_path_keys = {"ssh_config"} if "host" in site_keys else {"ssh_config", "workdir"}
    for key in site_keys.keys() & local_path_keys:
        site_keys[key] = os.path.abspath(os.path.expanduser(site_keys[key]))
    timeout_seconds, printer = parse_duration_seconds(queue_timeout), _CheckPrinter()
    _install_cleanup_handlers()
    initialize_site(site_name, site_keys, timeout_seconds, prompt_user, print_line, printer.print_step)
    sys.exit(printer.print_result("`sitepilot run FILE` uses the sites in your sites.toml if FILE defines none."))


SUBCOMMANDS = (add_site, check_config)
