"""The user's known runs: a directory with a symlink to each, named by start time, run id and start directory."""

import os
import re
import time
import zlib
from contextlib import suppress
from pathlib import Path

from platformdirs import user_state_path

from sitepilot_engine.errors import NotFoundError, UsageError
from sitepilot_engine.store.records import RunInfo
from sitepilot_engine.store.run_directory import RunDirectory


def get_default_run_path(run_id: str) -> Path:
    return user_state_path("sitepilot") / "runs" / f"{time.strftime('%Y%m%d-%H%M%S')}-{run_id}"


def register_run(run_directory: RunDirectory, info: RunInfo) -> None:
    registry_directory = _get_registry_directory()
    registry_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    link_name = f"{info.started_at:017.6f}-{info.id}{_get_link_suffix(info.start_directory)}"
    (registry_directory / link_name).symlink_to(run_directory.path)


def unregister_run(run_id: str) -> None:
    for link in _get_registry_directory().glob(f"*-{run_id}-*"):
        if not (link / "run.db").exists():  # a copy of the run has the same id
            link.unlink()


def list_known_runs(link_suffix: str = "") -> list[RunDirectory]:
    """Return the existing runs whose symlink's name ends with `link_suffix`, newest first."""
    links = sorted(_get_registry_directory().glob(f"*{link_suffix}"), reverse=True)
    run_directories = map(RunDirectory, dict.fromkeys(link.readlink() for link in links if link.is_symlink()))
    return [run_directory for run_directory in run_directories if os.path.isfile(run_directory.database_path)]


def list_runs_started_in(start_directory: str) -> list[RunDirectory]:
    """Return the readable runs that were started from `start_directory`, newest first."""
    run_directories = []
    for run_directory in list_known_runs(_get_link_suffix(start_directory)):
        with suppress(UsageError):
            if run_directory.read_info().start_directory == start_directory:
                run_directories.append(run_directory)
    return run_directories


def find_run(path: Path | None) -> RunDirectory:
    """Return the run whose directory or id is `path` or, by default, the latest run of the current directory."""
    if path is not None:
        run_directory = _find_run_by_id(path) or RunDirectory(path)
        run_directory.get_format_version()
        return run_directory
    for run_directory in list_known_runs(_get_link_suffix(os.getcwd())):
        # An unreadable run raises an error here: skipping it would select an older run by mistake.
        if run_directory.read_info().start_directory == os.getcwd():
            return run_directory
    raise NotFoundError("No run was started from this directory. Name one with --run DIR; `sitepilot runs` lists them.")


def is_default_run(run_directory: RunDirectory) -> bool:
    """Return whether a command without `--run` selects `run_directory`."""
    try:
        return find_run(None).path.resolve() == run_directory.path.resolve()
    except UsageError:
        return False


def _find_run_by_id(path: Path) -> RunDirectory | None:
    """Accept an id alone, in a job name, or in a default directory's name. A run in `path` takes precedence."""
    match = re.fullmatch(r"(?:sp|\d{8}-\d{6}-)?([a-z0-9]{6})(?:-[0-9a-f]*)?", str(path))
    if not match or RunDirectory(path).database_path.exists():
        return None
    return next(iter(list_known_runs(f"-{match[1]}-????????")), None)


def _get_link_suffix(start_directory: str) -> str:
    return f"-{zlib.crc32(os.fsencode(start_directory)):08x}"


def _get_registry_directory() -> Path:
    return user_state_path("sitepilot") / "known"
