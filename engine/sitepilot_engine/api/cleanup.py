"""Removes a run's directories from its sites, for `sitepilot clean`."""

from collections.abc import Callable
from contextlib import ExitStack, closing

from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.errors import RunStateError
from sitepilot_engine.formatting import format_count
from sitepilot_engine.model.login_prompts import PromptCallback
from sitepilot_engine.site_io.fencing import FencingToken
from sitepilot_engine.site_io.session import SiteSession
from sitepilot_engine.staging.replica_store import ReplicaStore
from sitepilot_engine.staging.script_runner import ScriptRunner
from sitepilot_engine.staging.stage_out.log_collector import collect_all_logs
from sitepilot_engine.staging.stage_out.partial_downloads import remove_partial_downloads
from sitepilot_engine.staging.transfer_types import SiteOperationError
from sitepilot_engine.staging.uncollected_files import find_uncollected_files
from sitepilot_engine.store.reader import StoreReader, open_reader
from sitepilot_engine.store.run_directory import RunDirectory
from sitepilot_engine.store.run_files import open_run_files
from sitepilot_engine.transport.interface import ConnectionFailure

REMOVAL_TIMEOUT_SECONDS = 3600

type ConfirmDeletion = Callable[[list[str]], None]


def remove_site_directories(
    run_directory: RunDirectory, prompt_user: PromptCallback, confirm_deletion: ConfirmDeletion | None, run_option: str
) -> list[str]:
    """Return a result line for each site. See `RunHandle.remove_site_directories`."""
    run_directory.get_format_version()  # rejects an unreadable run before the lock file is written
    with run_directory.acquire_lock():
        return clean_locked_run(run_directory, prompt_user, confirm_deletion, run_option, downloads_logs=True)


def clean_locked_run(
    run_directory: RunDirectory,
    prompt_user: PromptCallback,
    confirm_deletion: ConfirmDeletion | None,
    run_option: str,
    *,
    downloads_logs: bool,
) -> list[str]:
    run_id = run_directory.read_info().id
    with ExitStack() as open_sessions:
        with open_reader(run_directory) as reader:
            _validate_run_is_idle(reader, run_option)
            used_sites, last_attempt_id = _find_used_sites(reader), reader.get_last_attempt_id()
            fencing_token = FencingToken.from_database(reader.database)
        catalog = Catalog.open(run_directory.catalog_directory)
        plan, files = catalog.plan, open_sessions.enter_context(closing(open_run_files(run_directory, catalog)))
        base_directories = {group.base_directory for group in plan.groups.values()}
        root_directories: dict[SiteSession, str] = {}
        uncollected_files: list[str] = []
        error_lines: list[str] = []
        for site in (site for site in plan.sites.values() if site.name in used_sites):
            session = open_sessions.enter_context(closing(SiteSession(site, run_id, run_directory.path)))
            try:
                root_directory = _find_root_directory(session, fencing_token, prompt_user)
                if root_directory and confirm_deletion:
                    paths = find_uncollected_files(ScriptRunner(session.transport, root_directory), base_directories)
                    store = ReplicaStore(site.name, session.transport, root_directory, files.index)
                    paths += sorted(
                        each.relative_path for each in store.verify_replicas(files.list_only_copies(site.name))
                    )
                    uncollected_files += (f"{site.host}:{root_directory}/{path}".removeprefix(":") for path in paths)
                root_directories[session] = root_directory
            except (ConnectionFailure, SiteOperationError) as error:
                error_lines.append(f"{site.name}: not cleaned: {error}")
        if uncollected_files and confirm_deletion:
            confirm_deletion(uncollected_files)
        remove_partial_downloads(run_directory.path)
        result_lines = []
        for session, root_directory in root_directories.items():
            name = session.site.name
            try:
                if root_directory and downloads_logs:
                    _download_logs(run_directory, session, root_directory)
                if root_directory:
                    _remove_root_directory(session)
            except ConnectionFailure as error:
                error_lines.append(f"{name}: not cleaned: {error}")
            else:
                result_lines.append(
                    f"{name}: removed {root_directory}" if root_directory else f"{name}: nothing to remove"
                )
                files.index.remove_site_replicas(name)
                run_directory.mark_cleaned(name, last_attempt_id)
    if error_lines:
        raise RunStateError("\n".join([*result_lines, *error_lines]))
    return result_lines


def _validate_run_is_idle(reader: StoreReader, run_option: str) -> None:
    job_count, attempt_count = len(reader.list_active_jobs()), reader.count_live_attempts()
    if job_count or attempt_count:
        raise RunStateError(
            f"The run still has {format_count(job_count, 'job')} and {format_count(attempt_count, 'attempt')} on its "
            f"sites, whose results have not been downloaded. `sitepilot resume{run_option}` collects them, and "
            f"`sitepilot cancel{run_option}` removes them."
        )


def _find_used_sites(reader: StoreReader) -> set[str]:
    """Return the sites that have had a job or a connection: either one creates the run's directory there."""
    sites = status.sites if (status := reader.read_status()) else {}
    return reader.find_sites_with_jobs() | {name for name, site in sites.items() if site.root_directory}


def _find_root_directory(session: SiteSession, fencing_token: FencingToken, prompt_user: PromptCallback) -> str:
    """Connect, and return the absolute path of the run's directory on the site, or "" if it does not exist."""
    session.connect(prompt_user)
    fencing_token.verify_site_token(session)
    result = session.run_script("files", 'cd "$sp_root" 2>/dev/null && pwd')
    return "" if result.exit_code else result.text.removesuffix("\n")


def _download_logs(run_directory: RunDirectory, session: SiteSession, root_directory: str) -> None:
    if transfer_error := collect_all_logs(session.transport, root_directory, run_directory.path):
        raise ConnectionFailure(transfer_error.reason)


def _remove_root_directory(session: SiteSession) -> None:
    result = session.run_script("files", 'cd / && chmod -R u+w "$sp_root"; rm -rf "$sp_root"', REMOVAL_TIMEOUT_SECONDS)
    if result.exit_code:
        raise ConnectionFailure(result.error_output)
