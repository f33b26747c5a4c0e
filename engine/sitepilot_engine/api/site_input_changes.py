"""Finds the tasks whose site inputs have changed since their latest attempt."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial

from sitepilot_engine.api.site_client import SiteClient
from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.errors import RunStateError, UsageError
from sitepilot_engine.formatting import format_count
from sitepilot_engine.model.login_prompts import PromptCallback
from sitepilot_engine.model.plan import Site
from sitepilot_engine.model.reasons import Message, make_reason
from sitepilot_engine.model.reruns import StalePolicy
from sitepilot_engine.site_io.session import SiteSession, expand_site_paths
from sitepilot_engine.site_io.site_inputs import SiteInputReader
from sitepilot_engine.staging.shell_scripts import build_script
from sitepilot_engine.staging.site_files import SiteInputVersions, read_recorded_versions, record_versions
from sitepilot_engine.staging.transfer_types import format_path
from sitepilot_engine.store.reader import TaskKey, open_reader
from sitepilot_engine.store.run_directory import RunDirectory
from sitepilot_engine.store.task_results import iter_latest_sites
from sitepilot_engine.transport.interface import ConnectionFailure

type _AttemptIds = dict[str, dict[int, int]]  # by group and task number
type ReaderOpener = Callable[[Site], AbstractContextManager[SiteInputReader]]


@contextmanager
def open_login_reader(
    run_directory: RunDirectory, prompt_user: PromptCallback, site: Site
) -> Iterator[SiteInputReader]:
    """Read through a new login, since `site` may differ from the stored one."""
    with closing(SiteSession(site, run_directory.read_info().id, run_directory.path)) as session:
        session.connect(prompt_user)
        yield SiteInputReader.from_session(session)


@contextmanager
def open_client_reader(client: SiteClient, site: Site) -> Iterator[SiteInputReader]:
    """Read through the login of `client`, which is the engine's while one is running."""
    run_script = partial(client.run_script, site.name)
    yield SiteInputReader(
        expand_site_paths(site, run_script), lambda library, lines: run_script(build_script(library, "/", lines))
    )


class SiteInputChanges:
    """Asks each site on which an attempt read a site input. A missing input is no evidence of a change."""

    def __init__(
        self, run_directory: RunDirectory, catalog: Catalog, open_site: ReaderOpener, only_task: TaskKey | None = None
    ) -> None:
        self.locations: dict[TaskKey, str] = {}  # of a changed input
        self.unchecked_tasks: list[TaskKey] = []  # their site did not answer
        self.notes: list[str] = []
        self._run_directory, self._catalog = run_directory, catalog
        self._touched_versions: dict[int, SiteInputVersions] = {}  # by attempt id, if only mtimes have changed
        self._touched_location = ""
        attempts_by_site = self._list_latest_attempts(only_task)
        self._recorded_versions = read_recorded_versions(run_directory.path) if attempts_by_site else {}
        for site_name, attempt_ids in attempts_by_site.items():
            try:
                with open_site(catalog.plan.sites[site_name]) as reader:
                    self._compare_versions(reader, site_name, attempt_ids)
            except (ConnectionFailure, UsageError) as error:
                self.unchecked_tasks += ((group, number) for group, ids in attempt_ids.items() for number in ids)
                self.notes.append(
                    f"The site inputs on {site_name} were not checked for changes: {str(error).removesuffix('.')}."
                )
        if self._touched_versions:
            self.notes.append(self._describe_touched_inputs())

    @property
    def reasons(self) -> dict[TaskKey, Message]:
        return {key: make_reason("input_changed", path=location) for key, location in self.locations.items()}

    def validate_stale_policy(self, stale_policy: StalePolicy | None) -> None:
        """Raise RunStateError if only mtimes have changed and there is no `stale_policy`: only the user knows why."""
        if self._touched_versions and stale_policy is None:
            raise RunStateError(
                f"{self._describe_touched_inputs()} Nothing was changed. "
                "If the files were only touched, use `--stale keep`; if they were edited, `--stale rerun`."
            )

    def accept_new_mtimes(self) -> None:
        """Record the touched inputs as those that the attempts read, so that no later `resume` asks again."""
        if self._touched_versions:
            record_versions(self._run_directory.path, self._touched_versions)

    def _describe_touched_inputs(self) -> str:
        return (
            f"The site inputs of {format_count(len(self._touched_versions), 'task')} have the same size but a new "
            f"modification time, such as {self._touched_location}."
        )

    def _list_latest_attempts(self, only_task: TaskKey | None) -> dict[str, _AttemptIds]:
        attempts_by_site: dict[str, _AttemptIds] = defaultdict(lambda: defaultdict(dict))
        with open_reader(self._run_directory) as reader:
            for name, group in self._catalog.plan.groups.items():
                if not group.site_inputs or (only_task and only_task[0] != name):
                    continue
                removed_numbers = self._catalog.get_removed_numbers(name)
                for number, attempt_id, site_name in iter_latest_sites(reader.database, name):
                    is_selected = not only_task or only_task[1] == number
                    if is_selected and number not in removed_numbers and site_name in group.requirements:
                        attempts_by_site[site_name][name][number] = attempt_id
        return attempts_by_site

    def _compare_versions(self, reader: SiteInputReader, site_name: str, attempt_ids: _AttemptIds) -> None:
        for group, ids_by_number in attempt_ids.items():
            for number, versions in reader.iter_versions(self._catalog, group, ids_by_number):
                if change := max(self._iter_changes(ids_by_number[number], versions), default=None):
                    has_new_size, path = change
                    location = self.locations[group, number] = f"{format_path(path)} on {site_name}"
                    if not has_new_size:
                        self._touched_versions[ids_by_number[number]] = versions
                        self._touched_location = self._touched_location or location

    def _iter_changes(self, attempt_id: int, versions: SiteInputVersions) -> Iterator[tuple[bool, str]]:
        """Yield, for each changed input, whether more than its mtime differs, and its path."""
        for site_input, version in versions.items():
            old_version = self._recorded_versions.get(attempt_id, {}).get(site_input.name)
            if version and old_version and version != old_version:
                yield version._replace(mtime=old_version.mtime) != old_version, site_input.path
