"""The public `Run`: every query and action of the command line. Each method raises UsageError as the command would."""

import os
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal, NoReturn

from sitepilot.cli.terminal import prompt_user
from sitepilot_engine.api import runs
from sitepilot_engine.api.argument_parsing import parse_retry_count
from sitepilot_engine.api.launch import start_detached_engine
from sitepilot_engine.api.run_handle import RunHandle
from sitepilot_engine.errors import InvalidActionError, RunStateError
from sitepilot_engine.model import actions
from sitepilot_engine.model.reruns import ResumeOptions, ResumePlan, StalePolicy
from sitepilot_engine.model.selection import TaskSelection
from sitepilot_engine.model.states import TASK_STATES, TaskState
from sitepilot_engine.model.status import Status
from sitepilot_engine.model.usage import GroupUsage
from sitepilot_engine.model.views import EventView, Explanation, FailureView, JobView, TaskQuery, TaskView
lazy from sitepilot.report.files import write_report_file
lazy from sitepilot_engine.api.deletion import delete_run
lazy from sitepilot_engine.api.fetch import FetchResult

type StrPath = str | os.PathLike[str]
type Names = str | Iterable[str]


def start_run(
    files: StrPath | Iterable[StrPath],
    *,
    sites: Names = (),
    run: StrPath | None = None,
    retries: int | None = None,
    only: Names = (),
    where: Mapping[str, object] | None = None,
    limit: int | None = None,
) -> Run:
    """Start a run of `files` in the background, like `sitepilot run --detach`. It outlives this process."""
    paths, site_names = convert_paths(files), convert_names(sites)
    if run is None:
        runs.validate_no_duplicate_run(paths, site_names)
    selection = _build_selection(only, where, limit)
    handle = runs.create_run(paths, Path(run) if run else None, site_names, retries, prompt_user, selection)
    start_detached_engine(handle)
    return open_run(handle.path)


def open_run(run: StrPath | None = None) -> Run:
    """Open the run with this id or directory or, by default, the latest one started from the current directory."""
    return Run(runs.open_run(Path(run) if run else None, prompt_user))


def list_runs() -> list[Run]:
    """Return the user's runs, newest first."""
    return [Run(handle) for handle in runs.list_runs()]


class Run:
    """A stored run, with or without a live engine. Actions return the confirmation that the command line prints."""

    def __init__(self, handle: RunHandle) -> None:
        self._handle = handle
        self.id, self.path = handle.get_info().id, handle.path
        weakref.finalize(self, handle.close)

    def __repr__(self) -> str:
        return f"<sitepilot.Run {self.id} in {self.path}>"

    def close(self) -> None:
        """Close the connections that `read_log` has opened while no engine was running."""
        self._handle.close()

    def get_status(self) -> Status:
        return self._handle.get_status()

    def wait(self, timeout: float | None = None) -> Status:
        """Return the status once no engine is running. Raise TimeoutError after `timeout` seconds."""
        return self._handle.wait_for_end(timeout)

    def get_task(self, task: str) -> TaskView:
        return self._handle.get_task(task)

    def list_tasks(
        self, state: TaskState | None = None, *, only: Names = (), where: Mapping[str, object] | None = None
    ) -> list[TaskView]:
        if state and state not in TASK_STATES:
            raise InvalidActionError(f'There is no task state "{state}". The states are: {", ".join(TASK_STATES)}.')
        query = TaskQuery(states=(state,) if state else (), selection=_build_selection(only, where, None))
        return list(self._handle.iter_tasks(query))

    def list_jobs(self) -> list[JobView]:
        return self._handle.list_jobs()

    def list_failures(self) -> list[FailureView]:
        return self._handle.list_failures()

    def list_events(self, *, site: str = "", limit: int = 500) -> list[EventView]:
        """Return the latest entries of the event log, newest first."""
        return self._handle.list_events(site, limit)

    def list_usage(self, *groups: str) -> list[GroupUsage]:
        return self._handle.list_group_usage(groups)

    def explain(self, name: str | None = None) -> Explanation:
        """Explain the site, node, group or task `name`, or the run, like `sitepilot why`."""
        return self._handle.explain_state(name)

    def read_log(self, task: str, stream: Literal["stdout", "stderr"] = "stderr", attempt: int | None = None) -> str:
        if stream not in ("stdout", "stderr"):
            raise InvalidActionError(f'stream is "stdout" or "stderr", not "{stream}".')
        chunks = self._handle.iter_log(task, "out" if stream == "stdout" else "err", attempt)
        return b"".join(chunks).decode(errors="replace")

    def write_report(self, path: StrPath) -> None:
        """Write the HTML report or, if `path` ends in .csv, the attempts."""
        write_report_file(self._handle, Path(path))

    def fetch(self, *tasks: str, only: Names = (), where: Mapping[str, object] | None = None) -> list[FetchResult]:
        """Download the files that `tasks` or, with none, the selected tasks have left on their sites."""
        return list(self._handle.fetch_files(tasks, _build_selection(only, where, None), lambda *_: None))

    def freeze_site(self, site: str, *, seconds: float | None = None) -> str:
        """Stop starting tasks on `site`, which may be SITE/NODE."""
        return self._handle.apply_action(actions.Freeze(site, seconds))

    def thaw_site(self, site: str) -> str:
        return self._handle.apply_action(actions.Thaw(site))

    def set_retries(self, retries: int | Literal["on", "off"]) -> str:
        return self._handle.apply_action(actions.SetRetries(parse_retry_count(str(retries))))

    def set_slots(self, site: str, slots: int) -> str:
        return self._handle.apply_action(actions.SetSlots(site, slots))

    def pause(self) -> str:
        return self._handle.apply_action(actions.Pause(True))

    def unpause(self) -> str:
        return self._handle.apply_action(actions.Pause(False))

    def kill(self, *targets: str, requeue: bool = False, force: bool = False) -> str:
        return self._handle.apply_action(actions.Kill(targets, requeue=requeue, force=force))

    def retry(self, *tasks: str, failed: bool = False) -> str:
        return self._handle.apply_action(actions.Retry(tasks, failed=failed))

    def cancel(self, *, force: bool = False) -> str:
        return self._handle.apply_action(actions.Cancel(force))

    def reload(self, files: StrPath | Iterable[StrPath] = (), *, stale: StalePolicy | None = None) -> str:
        """Apply edited files to the live run, like `sitepilot reload --yes`."""
        return self._handle.reload_files(convert_paths(files), stale)

    def resume(
        self,
        files: StrPath | Iterable[StrPath] = (),
        *,
        sites: Names = (),
        failed: bool = False,
        redo: Names = (),
        stale: StalePolicy | None = None,
        dry_run: bool = False,
    ) -> ResumePlan:
        """Continue in the background, like `sitepilot resume --detach --yes`, and return which tasks run and why."""
        options = ResumeOptions(
            files=convert_paths(files),
            sites=convert_names(sites),
            retry_failed=failed,
            redo_groups=convert_names(redo),
            stale_policy=stale,
        )
        if dry_run:
            return self._handle.plan_resume(options)
        plan = self._handle.prepare_resume(options)
        start_detached_engine(self._handle)
        return plan

    def clean(self, *, force: bool = False) -> list[str]:
        """Delete the run's directories on the sites. Only `force` deletes the only copy of a task's file."""
        return self._handle.remove_site_directories(None if force else _refuse_deletion)

    def delete(self, *, force: bool = False) -> list[str]:
        """Like `clean`, and then delete the run itself."""
        self.close()
        return delete_run(self.path, prompt_user, None if force else _refuse_deletion)


def convert_paths(files: StrPath | Iterable[StrPath]) -> tuple[Path, ...]:
    return (Path(files),) if isinstance(files, str | os.PathLike) else tuple(map(Path, files))


def convert_names(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _build_selection(only: Names, where: Mapping[str, object] | None, limit: int | None) -> TaskSelection:
    parameters = tuple((name, str(value)) for name, value in (where or {}).items())
    return TaskSelection(groups=convert_names(only), parameters=parameters, limit=limit)


def _refuse_deletion(paths: list[str]) -> NoReturn:
    raise RunStateError(f"The sites have the only copy of files such as {paths[0]}. Copy them, then pass force=True.")
