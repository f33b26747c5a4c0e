"""Creates, finds and opens runs."""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from sitepilot_engine.api.run_handle import RunHandle
from sitepilot_engine.errors import RunStateError, UsageError
from sitepilot_engine.store.records import RunInfo
from sitepilot_engine.store.run_directory import RESERVED_NAMES, RunDirectory
from sitepilot_engine.store.run_registry import find_run, get_default_run_path, list_known_runs, register_run
lazy from sitepilot_engine.api.run_selection import find_run_for_files
lazy from sitepilot_engine.catalog.catalog import Catalog
lazy from sitepilot_engine.catalog.selection import validate_selection
lazy from sitepilot_engine.model.job_names import generate_run_id
lazy from sitepilot_engine.model.login_prompts import PromptCallback
lazy from sitepilot_engine.model.selection import TaskSelection
lazy from sitepilot_engine.site_io.site_inputs import create_glob_expander
lazy from sitepilot_engine.store.writer import create_database, save_selection

_MAX_RUN_PATH_BYTES = 480  # SQLite opens no file whose path is longer than 512 bytes


def open_run(path: Path | None, prompt_user: PromptCallback | None = None) -> RunHandle:
    """Open the run in `path` or, if it is None, the latest run that was started from the current directory."""
    return RunHandle(find_run(path), prompt_user)


def list_runs() -> list[RunHandle]:
    """Return the user's known runs, newest first."""
    return [RunHandle(run_directory) for run_directory in list_known_runs()]


def select_run_path(files: Sequence[Path]) -> Path:
    """Return the path of the run that `resume FILE...` continues when it has no `--run`."""
    return find_run_for_files(files).path


def create_run(
    files: Sequence[Path],
    path: Path | None,
    sites: Sequence[str],
    retries: int | None,
    prompt_user: PromptCallback | None = None,
    selection: TaskSelection | None = None,
) -> RunHandle:
    """Store a new run of `files` in `path`, or in the user's state directory. No engine is started."""
    expand_site_glob = create_glob_expander(prompt_user)
    return store_new_run(
        path, lambda: Catalog.load(files, sites=sites, retries=retries, expand_site_glob=expand_site_glob), selection
    )


def store_new_run(
    path: Path | None, load_catalog: Callable[[], Catalog], selection: TaskSelection | None = None
) -> RunHandle:
    run_id = generate_run_id()
    run_directory = RunDirectory(path or get_default_run_path(run_id))
    _validate_new_run_directory(run_directory)
    catalog = load_catalog()
    if selection:
        validate_selection(catalog, selection)
    run_directory.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not any(run_directory.path.iterdir()):
        run_directory.path.chmod(0o700)
    with run_directory.acquire_lock():
        _validate_new_run_directory(run_directory)  # another process may have created a run meanwhile
        run_directory.catalog_directory.mkdir(mode=0o700, exist_ok=True)
        catalog.save(run_directory.catalog_directory)
        info = RunInfo(run_id, os.getcwd(), time.time())
        register_run(run_directory, info)
        create_database(run_directory.database_path, info)
        if selection and selection.is_subset:
            save_selection(run_directory.database_path, selection)
    return RunHandle(run_directory)


def validate_no_duplicate_run(
    files: Sequence[Path], sites: Sequence[str], prompt_user: PromptCallback | None = None
) -> None:
    """Raise RunStateError if the current directory's latest run is active and has the same tasks as `files`.

    Otherwise, repeating `sitepilot run` after a detach or a crash would run each command twice, concurrently.
    """
    try:
        run_directory = find_run(None)
        latest_run = RunHandle(run_directory)
        is_engine_running = latest_run.is_engine_running()
        is_active = is_engine_running or bool(latest_run.list_jobs())
    except UsageError:
        return
    if not is_active or not all(map(Path.is_file, files)):  # a pipe can be read only once
        return
    catalog = Catalog.load(files, sites=sites, expand_site_glob=create_glob_expander(prompt_user))
    if catalog.has_same_tasks(Catalog.open(run_directory.catalog_directory)):
        state, subcommand = ("is running", "attach") if is_engine_running else ("has active jobs for", "resume")
        raise RunStateError(
            f"The latest run from this directory {state} the same tasks. `sitepilot {subcommand}` returns to it, and "
            "`sitepilot cancel` stops it. To run them twice, give the new run a directory with --run."
        )


def _validate_new_run_directory(run_directory: RunDirectory) -> None:
    path = run_directory.path
    if run_directory.database_path.exists():
        lock_note = f", and {owner} is running it" if (owner := run_directory.describe_lock_owner()) else ""
        raise RunStateError(
            f"{path} holds a run already{lock_note}. Continue it with `sitepilot resume --run {path}`, "
            "or name another directory."
        )
    if path.exists() and not path.is_dir():
        raise RunStateError(f"{path} is not a directory. --run names the directory that stores the run.")
    if len(bytes(path.resolve())) > _MAX_RUN_PATH_BYTES:
        raise RunStateError(f"{path} is too long: name a directory whose path has at most {_MAX_RUN_PATH_BYTES} bytes.")
    conflicts = [name for name in RESERVED_NAMES if (path / name).exists()]
    has_only_empty_lock = conflicts == ["lock"] and not run_directory.lock_path.stat().st_size
    is_partly_created = has_only_empty_lock or run_directory.read_last_lock_owner() is not None
    if conflicts and not is_partly_created:
        raise RunStateError(
            f'{path} holds "{conflicts[0]}", a name that is reserved for the run. Name a new directory.'
        )
