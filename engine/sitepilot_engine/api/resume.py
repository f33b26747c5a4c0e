"""Plans and prepares `resume` and `reload`: reads the run's files again, and resets the tasks that must run again."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from sitepilot_engine.api.catalog_changes import describe_catalog_changes
from sitepilot_engine.api.rpc_client import send_request
from sitepilot_engine.api.site_client import SiteClient
from sitepilot_engine.api.site_input_changes import SiteInputChanges, open_client_reader, open_login_reader
from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.catalog.selection import validate_selection
from sitepilot_engine.core.tasks.verification import apply_resets
from sitepilot_engine.errors import ConfigError, NotFoundError, RunStateError, suggest_nearest
from sitepilot_engine.model.login_prompts import PromptCallback
from sitepilot_engine.model.plan import Site
from sitepilot_engine.model.reruns import ResumeOptions, ResumePlan, StalePolicy, TaskResets
from sitepilot_engine.model.rpc_messages import ReloadRequest
from sitepilot_engine.queries.rerun_planner import plan_reruns
from sitepilot_engine.runtime.event_loop import Engine
from sitepilot_engine.runtime.reload import load_live_catalog
from sitepilot_engine.site_io.session import SiteSession, get_root_template
from sitepilot_engine.site_io.site_inputs import create_glob_expander
from sitepilot_engine.store.reader import open_reader
from sitepilot_engine.store.run_directory import RunDirectory
from sitepilot_engine.store.task_results import replace_stored_catalog
from sitepilot_engine.store.writer import save_selection
from sitepilot_engine.transport.interface import ConnectionFailure
lazy from sitepilot_engine.api.run_selection import validate_files_match_run

type ConfirmPlan = Callable[[ResumePlan], None]  # raises to abort

_LOCATION_KEYS = ("host", "scheduler", "workdir", "shared_files")  # they determine where a site's jobs and files are


def plan_resume(
    run_directory: RunDirectory, options: ResumeOptions, prompt_user: PromptCallback, run_option: str
) -> ResumePlan:
    run_directory.get_format_version()
    previous = Catalog.open(run_directory.catalog_directory)
    return _build_resume_plan(run_directory, previous, options, prompt_user, run_option)[1]


def prepare_resume(
    run_directory: RunDirectory,
    options: ResumeOptions,
    confirm_plan: ConfirmPlan | None,
    prompt_user: PromptCallback,
    run_option: str,
) -> ResumePlan:
    run_directory.get_format_version()  # rejects an unreadable run before the lock file is written
    with run_directory.acquire_lock():
        previous = Catalog.open(run_directory.catalog_directory)
        catalog, plan, resets, site_changes = _build_resume_plan(
            run_directory, previous, options, prompt_user, run_option
        )
        site_changes.validate_stale_policy(options.stale_policy)
        if confirm_plan:
            confirm_plan(plan)
        plan.validate_stale_policy(options.stale_policy)
        if options.stale_policy == "keep":
            site_changes.accept_new_mtimes()
        if catalog is not previous:
            replace_stored_catalog(run_directory, previous, catalog)
        save_selection(run_directory.database_path, options.selection)
        if resets:
            engine = Engine(run_directory, is_offline=True)
            apply_resets(engine.state, resets)
            engine.close()
        return plan


def plan_reload(client: SiteClient, files: Sequence[Path], stale_policy: StalePolicy | None) -> ResumePlan:
    run_directory = client.run_directory
    previous = Catalog.open(run_directory.catalog_directory)
    catalog = load_live_catalog(previous, _build_reload_request(files, stale_policy))
    with open_reader(run_directory) as reader:
        options = ResumeOptions(stale_policy=stale_policy, selection=reader.read_selection())
    site_changes = SiteInputChanges(run_directory, catalog, partial(open_client_reader, client))
    plan, _ = plan_reruns(run_directory, previous, catalog, options, site_changes.reasons)
    plan.notes = [
        *_describe_unread_files(previous, files),
        *describe_catalog_changes(previous, catalog),
        *site_changes.notes,
    ]
    return plan


def reload_files(client: SiteClient, files: Sequence[Path], stale_policy: StalePolicy | None) -> str | None:
    """Return the engine's response, or None if no engine is running."""
    run_directory, request = client.run_directory, _build_reload_request(files, stale_policy)
    if not run_directory.describe_lock_owner():
        return None
    catalog = Catalog.open(run_directory.catalog_directory)  # a task with edited `site_inputs` is stale in any case
    site_changes = SiteInputChanges(run_directory, catalog, partial(open_client_reader, client))
    site_changes.validate_stale_policy(stale_policy)
    request.changed_site_inputs = tuple((*key, location) for key, location in site_changes.locations.items())
    if not (response := send_request(run_directory, request)):
        return None
    if stale_policy == "keep":
        site_changes.accept_new_mtimes()
    return response.text


def _build_reload_request(files: Sequence[Path], stale_policy: StalePolicy | None) -> ReloadRequest:
    for file in files:
        if file.exists() and not file.is_file():
            raise ConfigError(f"{file} is not a regular file, so the run's engine cannot read it. Save it as one.")
    return ReloadRequest(tuple(map(os.path.abspath, files)), os.getcwd(), stale_policy)


def _build_resume_plan(
    run_directory: RunDirectory, previous: Catalog, options: ResumeOptions, prompt_user: PromptCallback, run_option: str
) -> tuple[Catalog, ResumePlan, TaskResets, SiteInputChanges]:
    catalog = _load_next_catalog(previous, options, prompt_user)
    if options.files and not options.is_run_explicit:
        validate_files_match_run(run_directory, options.files, previous, catalog)
    for group in options.redo_groups:
        if group not in catalog.plan.groups:
            raise NotFoundError(f'--redo: there is no group "{group}".{suggest_nearest(group, catalog.plan.groups)}')
    validate_selection(catalog, options.selection)
    notes = list(_describe_unread_files(previous, options.files)) if options.reloads_files else []
    if catalog is not previous:
        notes += describe_catalog_changes(previous, catalog)
        notes += _check_moved_sites(run_directory, previous, catalog, prompt_user, run_option)
    site_changes = SiteInputChanges(run_directory, catalog, partial(open_login_reader, run_directory, prompt_user))
    plan, resets = plan_reruns(run_directory, previous, catalog, options, site_changes.reasons)
    plan.notes = notes + site_changes.notes
    return catalog, plan, resets, site_changes


def _load_next_catalog(previous: Catalog, options: ResumeOptions, prompt_user: PromptCallback) -> Catalog:
    expand_site_glob = create_glob_expander(prompt_user)
    if options.files or (options.sites and not options.reloads_files):
        return Catalog.load(
            options.files, sites=options.sites, previous_catalog=previous, expand_site_glob=expand_site_glob
        )
    try:
        return previous.reload_files(options.sites, expand_site_glob) if options.reloads_files else previous
    except ConfigError as error:
        raise ConfigError(f"{error} With --no-reload, the run continues with its stored configuration.") from None


def _describe_unread_files(catalog: Catalog, files: Sequence[Path]) -> Iterator[str]:
    if files:
        return
    if not catalog.current_files:
        yield "This run has no list of its files, so it keeps its stored configuration. Name the files to apply edits."
    for file in catalog.current_files:
        if not file.is_available:
            contents = "tasks" if file.has_tasks else "settings"
            yield f"{file.path} cannot be read again, so the run keeps its stored {contents}."


def _check_moved_sites(
    run_directory: RunDirectory, previous: Catalog, current: Catalog, prompt_user: PromptCallback, run_option: str
) -> Iterator[str]:
    """Yield a note for each idle site that has moved. Raise RunStateError if an active site's jobs would be lost.

    An active site may change only its `host`, to another login node that sees the same files.
    """
    with open_reader(run_directory) as reader:
        active_sites, used_sites = reader.find_active_sites(), reader.find_sites_with_started_attempts()
    for name in sorted(active_sites | used_sites):
        old_site, new_site = previous.plan.sites[name], current.plan.sites[name]
        changed_keys = [key for key in _LOCATION_KEYS if getattr(old_site, key) != getattr(new_site, key)]
        if name not in active_sites:
            if "host" in changed_keys or "workdir" in changed_keys:
                root_directory = get_root_template(old_site, run_directory.read_info().id, run_directory.path)
                location = f"{old_site.host}:{root_directory}" if old_site.host else root_directory
                yield f"{name} has moved. The run's files in {location} stay there, for you to remove."
            continue
        if changed_keys == ["host"]:
            error_message = _check_new_host(run_directory, new_site, prompt_user)
        else:
            error_message = "they cannot move" if changed_keys else ""
        if error_message:
            raise RunStateError(
                f"sites.{name}.{changed_keys[-1]} has changed, but the run still has jobs there, and {error_message}. "
                f"Give the new site another name, or remove the jobs first with `sitepilot cancel{run_option}`."
            )


def _check_new_host(run_directory: RunDirectory, site: Site, prompt_user: PromptCallback) -> str:
    """Return why the run's files are not accessible from `site.host`, or "" if they are."""
    with closing(SiteSession(site, run_directory.read_info().id, run_directory.path)) as session:
        try:
            session.connect(prompt_user)
            has_worker_script = session.run_script("files", 'ls "$sp_root"/worker*.sh').exit_code == 0
        except ConnectionFailure as error:
            return f"the new host is unreachable ({error})"
    return "" if has_worker_script else "the new host does not see their files"
