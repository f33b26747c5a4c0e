"""Operations on sites that need no run: `sitepilot check` and `sitepilot init`."""

from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.config.user_sites import UserSites, derive_site_name
from sitepilot_engine.errors import ConfigError
from sitepilot_engine.formatting import format_count
from sitepilot_engine.model.login_prompts import PromptCallback
from sitepilot_engine.model.reasons import render_message
from sitepilot_engine.preflight.results import CheckStep
from sitepilot_engine.transport.interface import ConnectionFailure
lazy from sitepilot_engine.preflight.discovery import discover_site
lazy from sitepilot_engine.preflight.runner import PreflightRunner, ShowStepCallback
lazy from sitepilot_engine.preflight.site_check import format_login_fix_hint
lazy from sitepilot_engine.site_io.session import SiteSession
lazy from sitepilot_engine.site_io.site_inputs import create_glob_expander

__all__ = ["CheckStep", "check_sites", "initialize_site", "list_site_names"]

type PrintCallback = Callable[[str], None]


def list_site_names(files: Sequence[Path]) -> list[str]:
    return list(Catalog.load_sites(files).plan.sites)


def check_sites(
    files: Sequence[Path],
    site_names: Sequence[str],
    timeout_seconds: float,
    prompt_user: PromptCallback,
    print_line: PrintCallback,
    report_step: ShowStepCallback,
) -> None:
    """Validate `files`, then check `site_names`, or all sites if empty. `timeout_seconds` limits the test job."""
    catalog = Catalog.load_sites(files, sites=site_names, expand_site_glob=create_glob_expander(prompt_user))
    sites = [site for name, site in catalog.plan.sites.items() if not site_names or name in site_names]
    task_count = sum(map(catalog.count_tasks, catalog.plan.groups))
    print_line(f"The files are valid: {format_count(task_count, 'task')} and {format_count(len(sites), 'site')}.")
    for note in filter(None, map(catalog.describe_unexpanded_group, catalog.plan.groups)):
        print_line(f"{render_message(note)}.")
    PreflightRunner(sites, catalog, prompt_user, report_step).run(timeout_seconds)


def initialize_site(
    name: str | None,
    explicit_keys: dict[str, Any],
    timeout_seconds: float,
    prompt_user: PromptCallback,
    print_line: PrintCallback,
    report_step: ShowStepCallback,
) -> None:
    """Add a site to the user's sites file, and check it. A site that is in the file already is only checked.

    `explicit_keys` are the site keys from the command line. They override those that are discovered on the host.
    """
    user_sites, host = UserSites(), explicit_keys.get("host", "")
    tables = user_sites.read_tables()
    name = name or next((name for name in tables if tables[name].get("host") == host), derive_site_name(host))
    if name in tables:
        for key, value in ({"host": ""} | explicit_keys).items():
            if tables[name].get(key, "") != value:
                raise ConfigError(
                    f'{user_sites.path} has a site "{name}" with another {key}. Edit it there, or give --name.'
                )
        print_line(f"{user_sites.path} has the site {name} already.")
        site = user_sites.resolve_site(name, tables[name])
        PreflightRunner([site], None, prompt_user, report_step).run(timeout_seconds)
        return
    login_site = user_sites.resolve_site(name, {"scheduler": "local"} | explicit_keys)
    with closing(SiteSession(login_site, "", Path())) as session:
        try:
            session.connect(prompt_user)
            discovery = discover_site(session, explicit_keys.get("scheduler"), explicit_keys.get("queue", ""))
        except ConnectionFailure as error:
            report_step(name, CheckStep("login", "failed", str(error), format_login_fix_hint(session.site)))
            return
        has_batch_keys = explicit_keys.keys() & {"queue", "account"}
        if has_batch_keys and discovery.scheduler == "local" and "scheduler" not in explicit_keys:
            raise ConfigError("No scheduler was found on the host for --queue or --account. Name it with --scheduler.")
        discovered_workdir = {"workdir": discovery.workdir} if discovery.workdir else {}
        file_transfer = {} if discovery.limits.has_shared_files else {"shared_files": False}
        table = {"scheduler": discovery.scheduler} | discovered_workdir | file_transfer | explicit_keys
        site = user_sites.resolve_site(name, table)
        added_text = user_sites.add_site(name, table, discovery.format_notes())
        print_line(f"Added to {user_sites.path}:\n\n{added_text.rstrip()}")
        runner = PreflightRunner([site], None, prompt_user, report_step, session.transport)
        runner.run(timeout_seconds)
    if learned_keys := runner.get_learned_keys(name):
        print_line(
            f"\nAlso added, so that the scheduler accepts such jobs: {user_sites.extend_last_site(learned_keys)}"
        )
