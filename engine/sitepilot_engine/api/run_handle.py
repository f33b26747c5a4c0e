"""The queries and actions on one run. They work whether or not its engine is running."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, compress, count, islice
from pathlib import Path
from typing import Literal
lazy import shlex

from sitepilot_engine.errors import RunStateError, UsageError
from sitepilot_engine.model.login_prompts import LoginPrompt, PromptCallback, decline_prompt
from sitepilot_engine.model.reasons import Message, make_reason, render_message
from sitepilot_engine.model.selection import TaskSelection
from sitepilot_engine.model.status import Status
from sitepilot_engine.queries.cache import TimedCache
from sitepilot_engine.queries.current_status import add_failure_cause, build_initial_status, normalize_status
from sitepilot_engine.store.reader import open_reader
from sitepilot_engine.store.records import RunInfo
from sitepilot_engine.store.run_directory import RunDirectory
from sitepilot_engine.store.run_registry import is_default_run
lazy from sitepilot_engine.api import actions, cleanup, resume
lazy from sitepilot_engine.api.fetch import FetchResult, fetch_task_files
lazy from sitepilot_engine.api.inspector import Inspector
lazy from sitepilot_engine.api.log_reader import read_log_chunk
lazy from sitepilot_engine.api.rpc_client import send_optional_request, send_request, wait_for_engine_exit
lazy from sitepilot_engine.api.site_client import SiteClient
lazy from sitepilot_engine.api.stale_tasks import STALE, describe_stale_task, find_stale_tasks
lazy from sitepilot_engine.catalog.catalog import Catalog
lazy from sitepilot_engine.catalog.selection import match_tasks, validate_selection
lazy from sitepilot_engine.model.actions import Action
lazy from sitepilot_engine.model.history import RunHistory
lazy from sitepilot_engine.model.reruns import ResumeOptions, ResumePlan, StalePolicy
lazy from sitepilot_engine.model.rpc_messages import AnswerPromptRequest, ListPromptsRequest, LoginRequest
lazy from sitepilot_engine.model.selection import TaskMask
lazy from sitepilot_engine.model.states import TaskState
lazy from sitepilot_engine.model.usage import AttemptUsage, GroupUsage
lazy from sitepilot_engine.model.views import (
    EventView,
    Explanation,
    FailureView,
    JobView,
    LogChunk,
    LogStream,
    Page,
    RunOverview,
    SiteSample,
    TaskQuery,
    TaskView,
)
lazy from sitepilot_engine.queries.explanations import build_explanation
lazy from sitepilot_engine.queries.failure_groups import FailureGroup, describe_main_cause, group_failures
lazy from sitepilot_engine.queries.time_series import compute_run_history, compute_throughput, downsample_evenly
lazy from sitepilot_engine.queries.undeclared_inputs import suggest_undeclared_input
lazy from sitepilot_engine.queries.usage import summarize_group_usage
lazy from sitepilot_engine.staging.overwrite_policy import get_backup_directory
lazy from sitepilot_engine.store.task_filter import build_task_mask, select_tasks
lazy from sitepilot_engine.store.task_reader import TaskReader
lazy from sitepilot_engine.store.text_filter import build_text_mask
lazy from sitepilot_engine.store.usage_reader import sample_attempt_usage

_MAX_TASK_NUMBER_DIGITS = 9
_LOG_CHUNK_BYTES = 1 << 20


class RunHandle:
    """Thread-safe: each call opens its own database connection.

    `prompt_user` responds to login prompts when a call connects to a site without an engine.
    """

    def __init__(self, run_directory: RunDirectory, prompt_user: PromptCallback | None = None) -> None:
        self.path = run_directory.path
        self.engine_log_path = run_directory.engine_log_path
        self._run_directory = run_directory
        self._prompt_user = prompt_user or decline_prompt
        self._cached_catalog: tuple[int, Catalog] | None = None  # with the modification time of its directory
        self._failure_cache: TimedCache[list[tuple[FailureView, FailureGroup]]] = TimedCache()
        self._cause_mask_cache: TimedCache[TaskMask] = TimedCache()
        self._text_mask_cache: TimedCache[TaskMask] = TimedCache()
        self._site_client: SiteClient | None = None  # created on first use, because it is slow to import
        self._site_client_lock = threading.Lock()

    def close(self) -> None:
        """Close the connections that reading logs has opened. The handle stays usable."""
        if self._site_client:
            self._site_client.close()

    # The run

    def get_info(self) -> RunInfo:
        return self._run_directory.read_info()

    def is_engine_running(self) -> bool:
        return self._run_directory.describe_lock_owner() is not None

    def get_status(self) -> Status:
        is_engine_running = self.is_engine_running()  # first, because an engine stores its final status before it exits
        with open_reader(self._run_directory) as reader:
            status = reader.read_status() or build_initial_status(self._get_catalog(), self.get_info().started_at)
            normalize_status(status, is_engine_running=is_engine_running)
            add_failure_cause(status, lambda: describe_main_cause(TaskReader(reader, self._get_catalog())))
        return status

    def wait_for_end(self, timeout_seconds: float | None) -> Status:
        """Return the status once no engine is running. Raise TimeoutError after `timeout_seconds`."""
        wait_for_engine_exit(self._run_directory, timeout_seconds)
        return self.get_status()

    def get_overview(self) -> RunOverview:
        catalog = self._get_catalog()
        return RunOverview(
            task_count=sum(map(catalog.count_current_tasks, catalog.plan.groups)),
            site_names=list(catalog.get_used_sites()),
            directory_notes=list(chain.from_iterable(map(catalog.describe_remote_directories, catalog.plan.groups))),
        )

    def get_group_predecessors(self) -> dict[str, tuple[str, ...]]:
        """Return the `after` of each group, in topological order."""
        return {name: group.after for name, group in self._get_catalog().plan.groups.items()}

    def list_jobs(self) -> list[JobView]:
        """Return the jobs that are not finished."""
        with open_reader(self._run_directory) as reader:
            return reader.list_active_jobs()

    def list_events(self, site: str = "", limit: int = 500, after_id: int = 0) -> list[EventView]:
        """Return the events whose id is above `after_id`, newest first."""
        with open_reader(self._run_directory) as reader:
            return reader.list_events(site=site, after_id=after_id, limit=limit)

    def list_samples(self, site: str, max_point_count: int) -> list[SiteSample]:
        """Return evenly spaced samples of `site`, oldest first, including the latest."""
        with open_reader(self._run_directory) as reader:
            return downsample_evenly(reader.list_samples(site), max_point_count)

    def get_throughput(
        self, point_count: int, outcome: Literal["done", "failed"] = "done"
    ) -> list[tuple[float, float]]:
        """Return the end time and the attempts per second with `outcome` in each of `point_count` equal intervals."""
        status = self.get_status()
        with open_reader(self._run_directory) as reader:
            return compute_throughput(reader, status, point_count, outcome)

    def get_history(self, status: Status) -> RunHistory:
        """Return the history up to the time of `status`."""
        with open_reader(self._run_directory) as reader:
            return compute_run_history(reader, status)

    def list_replaced_files(self) -> dict[Path, list[Path]]:
        """Return, by backup directory, the relative paths of the user's files that outputs have replaced."""
        run_id, groups = self.get_info().id, self._get_catalog().plan.groups.values()
        replaced_files = {}
        for directory in sorted({get_backup_directory(group.base_directory, run_id) for group in groups}):
            if paths := [parent / name for parent, _, names in directory.walk() for name in names]:
                replaced_files[directory] = sorted(path.relative_to(directory) for path in paths)
        return replaced_files

    # Tasks

    def get_task(self, task_id: str) -> TaskView:
        with self._open_task_reader() as reader:
            return reader.get_task(reader.find_task_key(task_id))

    def list_tasks(self, query: TaskQuery, offset: int, limit: int) -> Page[TaskView]:
        with self._open_task_reader() as reader:
            keys, total_count = select_tasks(reader, query, self._build_filters(reader, query), offset)
            return Page(list(reader.iter_tasks(islice(keys, limit))), total_count)

    def iter_tasks(self, query: TaskQuery, *, checks_staleness: bool = False) -> Iterator[TaskView]:
        """Stream the tasks of `query` from one read transaction. `checks_staleness` reads the run's files."""
        stale_mask = self.find_stale_tasks() if checks_staleness else {}
        with self._open_task_reader() as reader:
            keys, _ = select_tasks(reader, query, self._build_filters(reader, query), 0)
            staleness_by_id = {
                reader.catalog.format_task_id(group, number): flags[number - 1] == STALE or None
                for group, flags in stale_mask.items()
                for number in compress(count(1), flags)
            }
            for task in reader.iter_tasks(keys):
                task.stale = task.state == "done" and staleness_by_id.get(task.id, False)
                yield task

    def find_stale_tasks(self) -> TaskMask:
        """See `stale_tasks.find_stale_tasks`. It reads the run's files and may log in, so it can take seconds."""
        return find_stale_tasks(self._get_site_client(), self._get_catalog())

    def list_task_states(self, query: TaskQuery) -> list[tuple[str, TaskState]]:
        """Return the id and state of each task of `query`, without reading its parameters or attempts."""
        with self._open_task_reader() as reader:
            keys, _ = select_tasks(reader, query, self._build_filters(reader, query), 0)
            format_task_id = reader.catalog.format_task_id
            return [(format_task_id(*key), state) for key in keys if (state := reader.get_task_state(*key))]

    def list_parameter_names(self) -> list[str]:
        catalog = self._get_catalog()
        groups = filter(catalog.count_tasks, catalog.plan.groups)
        return list(dict.fromkeys(name for group in groups for name in catalog.get_parameters(group, 1)))

    def complete_task_id(self, prefix: str, limit: int) -> list[str]:
        """Return the task ids that start with `prefix`: at most `limit` of each group, in numeric order."""
        catalog = self._get_catalog()
        task_ids: list[str] = []
        for group in catalog.plan.groups:
            numbers = islice(_iter_numbers_starting_with(prefix.removeprefix(f"{group}.")), limit)
            task_count = catalog.count_tasks(group)
            task_ids += (catalog.format_task_id(group, number) for number in numbers if number <= task_count)
        return [task_id for task_id in task_ids if task_id.startswith(prefix)]

    def list_failures(self) -> list[FailureView]:
        with self._open_task_reader() as reader:
            return [view for view, _ in self._get_failure_groups(reader)]

    def find_last_failed_task_id(self) -> str | None:
        with self._open_task_reader() as reader:
            keys = (key for key in reader.list_recently_failed_tasks() if reader.get_task_state(*key))
            return next((reader.catalog.format_task_id(*key) for key in keys), None)

    def read_log(
        self, task_id: str, attempt_number: int | None, stream: LogStream, offset: int, limit: int = _LOG_CHUNK_BYTES
    ) -> LogChunk:
        """Read at most `limit` bytes from `offset`, which is relative to the end if it is negative.

        `attempt_number` counts from 1 within the task. None selects the last attempt that started.
        """
        attempt = self.get_task(task_id).get_attempt(attempt_number)
        if attempt is None or attempt.started_at is None:
            return LogChunk(data=b"", end_offset=0, is_complete=bool(attempt and attempt.outcome))
        try:
            return read_log_chunk(self._get_site_client(), attempt, stream, offset, limit)
        except UsageError:
            with open_reader(self._run_directory) as reader:
                stderr_tail = reader.read_stderr_tail(attempt.id).encode()
            if stream == "out" or offset > 0 or not stderr_tail:
                raise
            return LogChunk(data=stderr_tail, end_offset=len(stderr_tail), is_complete=True, is_tail_only=True)

    def iter_log(self, task_id: str, stream: LogStream, attempt_number: int | None = None) -> Iterator[bytes]:
        """Yield all that the attempt has written so far."""
        offset = 0
        while (chunk := self.read_log(task_id, attempt_number, stream, offset)).data:
            yield chunk.data
            if chunk.is_complete:
                return
            offset = chunk.end_offset

    def get_inspector(self) -> Inspector:
        return Inspector(self._get_site_client(), self._open_task_reader)

    # Resource usage

    def list_group_usage(self, groups: Sequence[str] = ()) -> list[GroupUsage]:
        """Return the requested and used resources of `groups`, or of every group."""
        with open_reader(self._run_directory) as reader:
            names = groups or self._get_catalog().plan.groups
            return [summarize_group_usage(name, sample_attempt_usage(reader.database, name)) for name in names]

    def list_attempt_usage(self, group: str) -> list[AttemptUsage]:
        """Return the started attempts of `group` or, if it is large, of a sample that includes the extremes."""
        with open_reader(self._run_directory) as reader:
            return sample_attempt_usage(reader.database, group)

    # Explanations and advice

    def get_run_option(self) -> str:
        """Return " --run DIR" for a suggested command, or "" if the command would select this run by default."""
        return "" if is_default_run(self._run_directory) else f" --run {shlex.quote(str(self.path))}"

    def render_advice(self, message: Message) -> str:
        """Return the text of `message`, with commands that select this run."""
        return render_message(message, run_option=self.get_run_option()) if message else ""

    def explain_state(self, name: str | None = None, *, brief: bool = False) -> Explanation:
        """Explain the site, node, group or task `name`, or the run. `brief` omits a task's parameters and attempts."""
        status, cleanup_markers = self.get_status(), self._run_directory.read_cleanup_markers()
        with self._open_task_reader() as reader:
            describe_staleness = None if brief else partial(self._describe_stale_task, reader.catalog)
            return build_explanation(reader, status, name, cleanup_markers, describe_staleness, is_brief=brief)

    def describe_undeclared_inputs(self, task_id: str) -> str:
        """Return advice if the task failed on a file that is missing from its `inputs`, and otherwise ""."""
        with self._open_task_reader() as reader:
            return self.render_advice(suggest_undeclared_input(reader, reader.find_task_key(task_id)))

    def describe_uncollected_files(self) -> str:
        """Return advice if a group with done tasks declares no `outputs`, and otherwise ""."""
        catalog = self._get_catalog()
        for name, group in self.get_status().groups.items():
            if group.tasks.get("done") and catalog.has_undeclared_outputs(name):
                return self.render_advice(make_reason("locate_files", group=name, task=catalog.format_task_id(name, 1)))
        return ""

    # Actions. Their results are text for the user, with commands that select this run.

    def apply_action(self, action: Action) -> str:
        return actions.apply_action(self._run_directory, action, self._prompt_user, self.get_run_option())

    def plan_resume(self, options: ResumeOptions) -> ResumePlan:
        """Return what `prepare_resume` would do, and change nothing."""
        return resume.plan_resume(self._run_directory, options, self._prompt_user, self.get_run_option())

    def prepare_resume(
        self, options: ResumeOptions | None = None, confirm_plan: resume.ConfirmPlan | None = None
    ) -> ResumePlan:
        """Store the run's edited files, and reset its stale tasks. No engine is started.

        `confirm_plan` receives the plan before anything is changed, and raises to abort.
        """
        self._cached_catalog = None  # the modification time may be too coarse to show this change
        options, run_option = options or ResumeOptions(), self.get_run_option()
        return resume.prepare_resume(self._run_directory, options, confirm_plan, self._prompt_user, run_option)

    def plan_reload(self, files: Sequence[Path] = (), stale_policy: StalePolicy | None = None) -> ResumePlan:
        """Return what `reload_files` would do, and change nothing."""
        if not self.is_engine_running():
            raise self._build_reload_error()
        return resume.plan_reload(self._get_site_client(), files, stale_policy)

    def reload_files(self, files: Sequence[Path] = (), stale_policy: StalePolicy | None = None) -> str:
        """Apply `files`, or by default the run's own files, to the live run, under the rules of `resume`."""
        if (response := resume.reload_files(self._get_site_client(), files, stale_policy)) is None:
            raise self._build_reload_error()
        self._cached_catalog = None
        return response

    def list_configuration_files(self) -> list[Path]:
        """Return the files that `resume` and `reload` read by default."""
        return [Path(file.path) for file in self._get_catalog().current_files if file.is_available]

    def fetch_files(
        self, task_ids: Sequence[str], selection: TaskSelection, report_progress: Callable[[int, int], None]
    ) -> Iterator[FetchResult]:
        """Download the files of `task_ids` or, with none, the site outputs of `selection`."""
        with self._open_task_reader() as reader:
            yield from fetch_task_files(
                self._run_directory, reader, task_ids, selection, self._prompt_user, report_progress
            )

    def remove_site_directories(self, confirm_deletion: cleanup.ConfirmDeletion | None) -> list[str]:
        """Download the remaining logs, then delete the run's directory on each site.

        If the sites have the only copy of any task's file, `confirm_deletion` receives their locations before anything
        is deleted, and raises to abort. With None, the files are not listed.
        """
        run_option = self.get_run_option()
        return cleanup.remove_site_directories(self._run_directory, self._prompt_user, confirm_deletion, run_option)

    # Logins

    def list_login_prompts(self) -> dict[str, LoginPrompt]:
        """Return the pending prompts by site. The call also tells the engine that a user can respond."""
        response = send_optional_request(self._run_directory, ListPromptsRequest())
        return response.login_prompts if response else {}

    def answer_login_prompt(self, site: str, text: str | None) -> None:
        send_request(self._run_directory, AnswerPromptRequest(site, text))

    def request_login(self, site: str) -> None:
        if send_request(self._run_directory, LoginRequest(site)) is None:
            raise RunStateError(
                f"No engine is running, so no login is pending. `sitepilot resume{self.get_run_option()}` prompts "
                "when it connects."
            )

    def _build_reload_error(self) -> RunStateError:
        return RunStateError(f"No engine is running. `sitepilot resume{self.get_run_option()}` applies edited files.")

    def _get_site_client(self) -> SiteClient:
        with self._site_client_lock:
            self._site_client = self._site_client or SiteClient(self._run_directory, self._prompt_user)
            return self._site_client

    def _describe_stale_task(self, catalog: Catalog, key: tuple[str, int]) -> tuple[Message, list[str]]:
        return describe_stale_task(self._get_site_client(), catalog, key)

    def _get_catalog(self) -> Catalog:
        """Return the cached catalog, unless `resume` in another process has replaced it."""
        modified_at = self._run_directory.catalog_directory.stat().st_mtime_ns
        entry = self._cached_catalog
        if entry is None or entry[0] != modified_at:
            entry = self._cached_catalog = (modified_at, Catalog.open(self._run_directory.catalog_directory))
        return entry[1]

    @contextmanager
    def _open_task_reader(self) -> Iterator[TaskReader]:
        with open_reader(self._run_directory) as reader:
            yield TaskReader(reader, self._get_catalog())

    def _get_failure_groups(self, reader: TaskReader) -> list[tuple[FailureView, FailureGroup]]:
        return self._failure_cache.get_or_compute(None, lambda: group_failures(reader, reader.iter_failures()))

    def _build_filters(self, reader: TaskReader, query: TaskQuery) -> list[TaskMask]:
        def build_cause_mask() -> TaskMask:
            groups = [group for view, group in self._get_failure_groups(reader) if view.cause == query.cause]
            return build_task_mask(reader, chain.from_iterable(group.iter_task_keys() for group in groups))

        filters = []
        if query.selection.is_subset:
            validate_selection(reader.catalog, query.selection)
            filters.append(match_tasks(reader.catalog, query.selection))
        if query.cause:
            filters.append(self._cause_mask_cache.get_or_compute(query.cause, build_cause_mask))
        if query.text:
            filters.append(
                self._text_mask_cache.get_or_compute(query.text, lambda: build_text_mask(reader, query.text))
            )
        return filters


def _iter_numbers_starting_with(digits: str) -> Iterator[int]:
    """Yield the task numbers that start with `digits`, in order, or all task numbers if `digits` is not a number."""
    first = int(digits) if digits.isdecimal() and len(digits) <= _MAX_TASK_NUMBER_DIGITS else 0
    if not first:
        return iter(range(1, 10**_MAX_TASK_NUMBER_DIGITS))
    scales = (10**exponent for exponent in range(_MAX_TASK_NUMBER_DIGITS))
    return chain.from_iterable(range(first * scale, (first + 1) * scale) for scale in scales)
