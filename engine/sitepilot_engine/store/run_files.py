"""Opens the data model of a stored run."""

from functools import cache, partial
from pathlib import Path

from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.core.state.task_table import DONE, UNSUCCESSFUL
from sitepilot_engine.model.states import REMOVED
from sitepilot_engine.staging.input_resolver import ResultGetter, TaskResult
from sitepilot_engine.staging.run_files import RunFiles
from sitepilot_engine.store.reader import open_reader
from sitepilot_engine.store.records import read_task_states
from sitepilot_engine.store.run_directory import RunDirectory
from sitepilot_engine.store.run_registry import list_runs_started_in

_RESULTS: dict[int, TaskResult] = {DONE: "done", REMOVED: "removed", **dict.fromkeys(UNSUCCESSFUL, "failed")}


def open_run_files(run_directory: RunDirectory, catalog: Catalog, get_result: ResultGetter | None = None) -> RunFiles:
    """Without `get_result`, the tasks have the states that are stored now."""
    info = run_directory.read_info()
    list_other_runs = partial(_list_other_runs, run_directory.path, info.start_directory)
    return RunFiles(
        run_directory.path, info.id, catalog, get_result or _read_results(run_directory, catalog), list_other_runs
    )


def get_task_result(task_state: int) -> TaskResult:
    return _RESULTS.get(task_state, "unfinished")


def _read_results(run_directory: RunDirectory, catalog: Catalog) -> ResultGetter:
    @cache
    def read_states(group: str) -> bytearray:
        with open_reader(run_directory) as reader:
            return read_task_states(reader.database, group, catalog.count_tasks(group))

    return lambda group, number: get_task_result(read_states(group)[number - 1])


def _list_other_runs(run_path: Path, start_directory: str) -> list[Path]:
    return [other.path for other in list_runs_started_in(start_directory) if other.path != run_path]
