"""The states of the user's known runs, for a list that is refreshed often."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sitepilot_engine.api.run_handle import RunHandle
from sitepilot_engine.errors import UsageError
from sitepilot_engine.model.status import Status
from sitepilot_engine.store.records import RunInfo
from sitepilot_engine.store.run_directory import RunDirectory
from sitepilot_engine.store.run_registry import list_known_runs


@dataclass(frozen=True, slots=True)
class RunSummary:
    path: Path
    info: RunInfo
    status: Status
    is_live: bool
    modified_at: float
    file_names: list[str]  # of the configuration files


def find_latest_run() -> RunHandle | None:
    """Return the newest known run that is readable."""
    for run in map(RunHandle, list_known_runs()):
        with suppress(UsageError):
            run.get_status()
            return run
    return None


class RunSummaryReader:
    """Reads a run again only if it is live or has changed."""

    def __init__(self) -> None:
        self._summaries: dict[Path, RunSummary] = {}

    def list_summaries(self, first_path: Path) -> list[RunSummary]:
        """Return the run in `first_path` and then the other known runs, newest first. Unreadable runs are omitted."""
        summaries = {}
        for run_directory in (RunDirectory(first_path), *list_known_runs()):
            with suppress(UsageError, FileNotFoundError):  # the run may be deleted while it is read
                if (real_path := run_directory.path.resolve()) not in summaries:
                    summaries[real_path] = self._read_summary(run_directory)
        self._summaries = {summary.path: summary for summary in summaries.values()}
        return list(summaries.values())

    def _read_summary(self, run_directory: RunDirectory) -> RunSummary:
        run = RunHandle(run_directory)
        is_live, modified_at = run.is_engine_running(), run_directory.get_modification_time()
        cached = self._summaries.get(run.path)
        if cached and not is_live and not cached.is_live and cached.modified_at == modified_at:
            return cached
        file_names = [path.name for path in run.list_configuration_files()]
        return RunSummary(run.path, run.get_info(), run.get_status(), is_live, modified_at, file_names)
