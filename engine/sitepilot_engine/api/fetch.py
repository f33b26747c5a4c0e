"""Downloads the files of tasks from their sites, for `sitepilot fetch`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import batched, compress, count
from typing import NamedTuple

from msgspec import Struct

from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.catalog.selection import match_tasks, validate_selection
from sitepilot_engine.formatting import format_count, format_size
from sitepilot_engine.model.login_prompts import PromptCallback
from sitepilot_engine.model.plan import TaskSpec
from sitepilot_engine.model.selection import TaskSelection
from sitepilot_engine.site_io.session import SiteSession
from sitepilot_engine.staging.manifests import DIRECTORY_VERSION, OutputFile, Replica, TaskKey
from sitepilot_engine.staging.replica_store import ReplicaStore
from sitepilot_engine.staging.run_files import RunFiles
from sitepilot_engine.staging.stage_out.fetcher import fetch_attempt_directory, fetch_outputs
from sitepilot_engine.staging.transfer_progress import TransferProgress
from sitepilot_engine.staging.transfer_types import PathRejectedError, TransferFailure, TransferSpec, format_path
from sitepilot_engine.store.run_directory import RunDirectory
from sitepilot_engine.store.run_files import open_run_files
from sitepilot_engine.store.task_reader import TaskReader
from sitepilot_engine.transport.interface import ConnectionFailure

_BATCH_TASK_COUNT = 200  # whose files share round trips and disk flushes

type _Outcome = str | Exception  # a summary, which is empty if there was nothing to fetch


class FetchResult(NamedTuple):
    text: str
    is_error: bool = False


def fetch_task_files(
    run_directory: RunDirectory,
    reader: TaskReader,
    task_ids: Sequence[str],
    selection: TaskSelection,
    prompt_user: PromptCallback,
    report_progress: Callable[[int, int], None],
) -> Iterator[FetchResult]:
    """Yield a result for each task with files to fetch. See `RunHandle.fetch_files`."""
    are_named = bool(task_ids)
    tasks = list(map(reader.find_task_key, task_ids)) or _iter_selected_tasks(reader.catalog, selection)
    with ExitStack() as resources:
        files = resources.enter_context(closing(open_run_files(run_directory, reader.catalog)))
        fetcher = _Fetcher(run_directory, files, prompt_user, TransferProgress(report_progress), resources)
        for keys in batched(tasks, _BATCH_TASK_COUNT, strict=False):
            done_keys = [key for key in keys if reader.get_task_state(*key) == "done"]
            results = fetcher.fetch_site_outputs(done_keys, includes_temporary=are_named)
            for key in keys:
                if key not in results and are_named and (attempt := reader.get_task(key).last_started_attempt):
                    results[key] = fetcher.fetch_attempt(key, attempt.id, attempt.site)
                task_id, result = reader.catalog.format_task_id(*key), results.get(key, "")
                if isinstance(result, Exception):
                    yield FetchResult(f"{task_id}: not fetched: {result}", is_error=True)
                elif result or are_named:
                    yield FetchResult(f"{task_id}: {result or 'nothing to fetch'}")


def _iter_selected_tasks(catalog: Catalog, selection: TaskSelection) -> Iterator[TaskKey]:
    validate_selection(catalog, selection)
    for group, flags in match_tasks(catalog, selection).items():
        if catalog.plan.groups[group].outputs:
            yield from ((group, number) for number in compress(count(1), flags))


class _TaskFetch(Struct):
    transfer: TransferSpec
    site: str  # on which the task ran
    files: list[OutputFile]
    pending_files: list[OutputFile]
    error: Exception | None = None
    is_rejected: bool = False  # the error is in its files, so that no other site is tried

    def get_outcome(self) -> _Outcome:
        if self.pending_files:
            path = format_path(self.pending_files[0].path)
            reason = f"{path} is on no site any more; `sitepilot resume` computes it again"
            return self.error or PathRejectedError("output", reason)
        size = format_size(sum(file.size for file in self.files))
        return f"downloaded {format_count(len(self.files), 'file')}, {size}, to {self.transfer.base_directory}"


class _Fetcher:
    def __init__(
        self,
        run_directory: RunDirectory,
        files: RunFiles,
        prompt_user: PromptCallback,
        progress: TransferProgress,
        resources: ExitStack,
    ) -> None:
        self._run_directory, self._files, self._prompt_user = run_directory, files, prompt_user
        self._progress, self._resources = progress, resources
        self._stores: dict[str, ReplicaStore | ConnectionFailure] = {}

    def fetch_site_outputs(self, keys: Iterable[TaskKey], *, includes_temporary: bool) -> dict[TaskKey, _Outcome]:
        """Download the files of the done tasks `keys`, in one stream from each site."""
        fetches = {key: self._plan_fetch(key, includes_temporary=includes_temporary) for key in keys}
        pending_fetches = [fetch for fetch in fetches.values() if fetch]
        self._progress.begin_transfer(sum(file.size for fetch in pending_fetches for file in fetch.pending_files))
        for site in dict.fromkeys([*(fetch.site for fetch in pending_fetches), *self._files.catalog.plan.sites]):
            self._fetch_from_site(site, [fetch for fetch in pending_fetches if not fetch.is_rejected])
        return {key: fetch.get_outcome() if fetch else "" for key, fetch in fetches.items()}

    def _plan_fetch(self, key: TaskKey, *, includes_temporary: bool) -> _TaskFetch | None:
        files = self._files
        if not (manifest := files.index.get_manifest(*key)):
            return None
        outputs = [
            file
            for file in manifest.files
            if file.retention == "site"
            or (includes_temporary and file.retention == "temporary" and files.find_replicas(file))
            if file.version != DIRECTORY_VERSION and not files.is_downloaded(manifest, file)
        ]
        if not outputs:
            return None
        spec = TaskSpec(command="", outputs=files.catalog.get_outputs(*key))
        transfer = TransferSpec(0, files.catalog.format_task_id(*key), spec, manifest.base_directory, *key)
        return _TaskFetch(transfer, manifest.site, outputs, outputs)

    def _fetch_from_site(self, site: str, fetches: list[_TaskFetch]) -> None:
        """Download the pending files that `site` has."""
        candidates = [(fetch, replicas) for fetch in fetches if (replicas := self._find_replicas(fetch, site))]
        if not candidates:
            return
        try:
            store = self._get_store(site)
            intact = store.verify_replicas({replica for _, pairs in candidates for _, replica in pairs})
            tasks = [
                (fetch.transfer, {file: intact[replica] for file, replica in pairs if replica in intact})
                for fetch, pairs in candidates
            ]
            errors = fetch_outputs(store, self._files, tasks, self._progress)
        except (TransferFailure, ConnectionFailure) as error:
            for fetch, _ in candidates:
                fetch.error = fetch.error or error
            return
        for index, (fetch, _) in enumerate(candidates):
            if index in errors:
                fetch.error, fetch.is_rejected = TransferFailure(errors[index]), True
            else:
                fetch.pending_files = [file for file in fetch.pending_files if file not in tasks[index][1]]

    def _find_replicas(self, fetch: _TaskFetch, site: str) -> list[tuple[OutputFile, Replica]]:
        pairs = ((file, replica) for file in fetch.pending_files for replica in self._files.find_replicas(file))
        return [(file, replica) for file, replica in pairs if replica.site == site]

    def fetch_attempt(self, key: TaskKey, attempt_id: int, site: str) -> _Outcome:
        task_id = self._files.catalog.format_task_id(*key)
        if self._files.catalog.build_task_spec(*key, site).directory:
            return "nothing to fetch, since it ran in an existing directory"
        destination = self._run_directory.path / "fetched" / str(attempt_id)
        transfer = TransferSpec(attempt_id, task_id, TaskSpec(command=""), str(destination), *key)
        self._progress.begin_transfer()
        try:
            store = self._get_store(site)
            file_count = fetch_attempt_directory(store, self._files, transfer, destination, self._progress)
        except (TransferFailure, ConnectionFailure) as error:
            return error
        return f"downloaded {format_count(file_count, 'file')} to {destination}" if file_count else ""

    def _get_store(self, site_name: str) -> ReplicaStore:
        """Log in at most once to each site."""
        if site_name not in self._stores:
            try:
                self._stores[site_name] = self._connect_site(site_name)
            except ConnectionFailure as error:
                self._stores[site_name] = ConnectionFailure(f"{site_name}: {error}")
        if isinstance(store := self._stores[site_name], ConnectionFailure):
            raise store
        return store

    def _connect_site(self, site_name: str) -> ReplicaStore:
        if not (site := self._files.catalog.plan.sites.get(site_name)):
            raise ConnectionFailure("the run no longer has this site")
        session = SiteSession(site, self._run_directory.read_info().id, self._run_directory.path)
        self._resources.enter_context(closing(session)).connect(self._prompt_user)
        root_directory = session.run_script("files", 'cd "$sp_root" 2>/dev/null && pwd || echo "$sp_root"').text
        return ReplicaStore(site_name, session.transport, root_directory.removesuffix("\n"), self._files.index)
