"""Deletes runs from their sites and from this machine, for `sitepilot delete`."""

import shlex
import time
from pathlib import Path

from sitepilot_engine.api.cleanup import ConfirmDeletion, clean_locked_run
from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.errors import NotFoundError, RunStateError
from sitepilot_engine.model.login_prompts import PromptCallback
from sitepilot_engine.store.run_directory import RunDirectory
from sitepilot_engine.store.run_registry import find_run, list_known_runs, unregister_run


def find_run_path(name: str) -> Path:
    """Return the directory of the run whose directory or id is `name`."""
    if Path(name).exists():
        return find_run(Path(name)).path
    if name.isalnum() and (run_directories := list_known_runs(f"-{name}-*")):
        return run_directories[0].path
    raise NotFoundError(f'There is no run "{name}". `sitepilot runs` lists them.')


def list_inactive_run_paths(min_idle_seconds: float) -> list[Path]:
    """Return the known runs that have no engine and were last changed at least `min_idle_seconds` ago."""
    return [
        run_directory.path
        for run_directory in list_known_runs()
        if time.time() - run_directory.get_modification_time() >= min_idle_seconds
        and not run_directory.describe_lock_owner()
    ]


def delete_run(path: Path, prompt_user: PromptCallback, confirm_deletion: ConfirmDeletion | None) -> list[str]:
    """Delete the run in `path`, and return result lines. Downloaded outputs stay.

    The sites are cleaned first, as by `RunHandle.remove_site_directories`. If that raises UsageError, the run is kept.
    """
    run_directory = RunDirectory(path)
    run_id = run_directory.read_info().id
    with run_directory.acquire_lock():
        run_option = f" --run {shlex.quote(str(path))}"
        groups = Catalog.open(run_directory.catalog_directory).plan.groups.values()
        if any(group.outputs and Path(group.base_directory).resolve() == path.resolve() for group in groups):
            raise RunStateError(
                f"{path} also receives the run's outputs, so its files must be removed by hand. "
                f"`sitepilot clean{run_option}` removes those on the sites."
            )
        result_lines = clean_locked_run(run_directory, prompt_user, confirm_deletion, run_option, downloads_logs=False)
        run_directory.delete_files()
    unregister_run(run_id)
    return [*result_lines, f"Deleted the run {run_id} in {run_directory.path}."]
