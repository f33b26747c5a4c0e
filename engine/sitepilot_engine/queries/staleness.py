"""Compares the fingerprint that a task's attempt ran under with the task's current one, and names what has changed."""

import sqlite3
from collections.abc import Iterator
from functools import cache, lru_cache

import msgspec

from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.catalog.definitions import (
    PREDECESSOR_PREFIX,
    Definition,
    DefinitionBuilder,
    may_define_differently,
)
from sitepilot_engine.catalog.task_index import SITE_KEY_PREFIX
from sitepilot_engine.model.plan import Group, Input
from sitepilot_engine.model.reasons import Message, make_reason
from sitepilot_engine.staging.manifests import AttemptRecord, ResolvedInput
from sitepilot_engine.staging.run_files import RunFiles
from sitepilot_engine.staging.transfer_types import InputUnavailableError, PathRejectedError, format_path
from sitepilot_engine.store import task_results
from sitepilot_engine.store.task_results import LatestAttempt

_CACHE_SIZE = 1024


def has_files(group: Group) -> bool:
    """Return whether the attempts of `group` may have a record of their files. A container's image is an input."""
    return bool(group.inputs or group.outputs or any(each.container for each in group.requirements.values()))


class StalenessChecker:
    """Each check returns the first change that it finds, or "" if there is none.

    `stored_catalog` is the run's, and `catalog` is the same or its unsaved successor. Without `files`, or without a
    record of an attempt's files, as in a format-1 run, those files count as current.
    """

    def __init__(
        self, database: sqlite3.Connection, stored_catalog: Catalog, catalog: Catalog, files: RunFiles | None
    ) -> None:
        self._database, self._catalog, self._files = database, catalog, files
        self._stored_definitions, self._definitions = DefinitionBuilder(stored_catalog), DefinitionBuilder(catalog)
        self._is_redefined = cache(lambda group: may_define_differently(stored_catalog, catalog, group))
        self._get_input_groups = cache(self._find_input_groups)
        self._latest_successes: dict[tuple[str, str, int], tuple[int, int, float] | None] = {}
        self._get_listing = lru_cache(_CACHE_SIZE)(files.index.get_listing) if files else None

    def can_be_stale(self, group: str) -> bool:
        """Return False if no task of `group` needs a check."""
        config = self._catalog.plan.groups[group]
        has_dependencies = has_files(config) or bool(config.after)
        return has_dependencies or self._is_redefined(group) or task_results.has_replaced_definitions(self._database)

    def check_task(self, group: str, number: int) -> Message:
        """Check the latest attempt of one task. A task without one has no result to keep."""
        if not (attempt := next(task_results.iter_latest_attempts(self._database, group, number), None)):
            return make_reason("not_done")
        files = self._get_files(group)
        return self.check_attempt(group, attempt, files.index.get_attempt_record(attempt.id) if files else None)

    def iter_attempts(self, group: str) -> Iterator[tuple[LatestAttempt, AttemptRecord | None]]:
        """Yield the latest attempt of each task of `group`, with the record of its files."""
        files = self._get_files(group)
        records = files.index.iter_attempt_records(group) if files else iter(())
        record = None
        for attempt in task_results.iter_latest_attempts(self._database, group):
            record = record or next(records, None)
            while record and (record.task_number, record.attempt_id) < attempt[:2]:
                record = next(records, None)
            yield attempt, record if record and record.attempt_id == attempt.id else None

    def check_attempt(self, group: str, attempt: LatestAttempt, record: AttemptRecord | None) -> Message:
        # The versions of an attempt's inputs tell whether these predecessors have changed anything that it read.
        input_groups = self._get_input_groups(group) if record else frozenset()
        change = self._check_definition(group, attempt, input_groups)
        if not change and record:
            change = self._check_inputs(group, attempt.site, record) or (
                self._check_outputs(record) if attempt.is_success else ""
            )
        return change or self._check_predecessor_order(group, attempt, input_groups)

    def _get_files(self, group: str) -> RunFiles | None:
        return self._files if has_files(self._catalog.plan.groups[group]) else None

    def _check_definition(self, group: str, attempt: LatestAttempt, input_groups: frozenset[str]) -> Message:
        if attempt.definition:
            old_definition: Definition = msgspec.json.decode(attempt.definition)
        elif self._is_redefined(group):
            old_definition = self._stored_definitions.build_definition(group, attempt.task_number)
        else:
            return ""
        definition = self._definitions.build_definition(group, attempt.task_number)
        for key in definition | old_definition:
            if definition.get(key) == old_definition.get(key) or not self._is_key_effective(group, attempt.site, key):
                continue
            if (predecessor := key.removeprefix(PREDECESSOR_PREFIX)) == key:
                return make_reason("definition_changed", key=key)
            if key in definition and key in old_definition and predecessor not in input_groups:
                return make_reason("predecessors_changed", group=predecessor)
        return ""

    def _is_key_effective(self, group: str, site: str, key: str) -> bool:
        """A key of `on.SITE` affects only the attempts on that site, and only while `group` may use the site."""
        if not key.startswith(SITE_KEY_PREFIX):
            return True
        is_own_site = key.rpartition(".")[0] == SITE_KEY_PREFIX + site
        return is_own_site and site in self._catalog.plan.groups[group].requirements

    def _check_inputs(self, group: str, site: str, record: AttemptRecord) -> Message:
        """An input that is unreadable, or not produced yet, is no evidence of a change."""
        assert self._files
        if not record.inputs:  # the attempt has none, or started in format 1
            return ""
        requirements = self._catalog.plan.groups[group].requirements.get(site)
        if requirements and requirements.container:
            inputs = self._catalog.build_task_spec(group, record.task_number, site).inputs
        else:
            inputs = self._catalog.get_inputs(group, record.task_number)
        is_root = not self._catalog.plan.groups[group].after
        for task_input in inputs:
            if is_root and self._is_unchanged_file(task_input, record):
                continue
            try:
                [resolved] = self._files.resolver.resolve_inputs(group, record.task_number, (task_input,))
            except InputUnavailableError:
                continue
            except PathRejectedError as error:
                return make_reason("input_unresolvable", error=error.transfer_error.reason)
            if resolved[:2] not in record.inputs and (change := self._describe_input_change(resolved, record)):
                is_renamed_file = task_input.destination and resolved.is_single_file
                return make_reason("input_changed", path=format_path(task_input.path)) if is_renamed_file else change
        return ""

    def _is_unchanged_file(self, task_input: Input, record: AttemptRecord) -> bool:
        """A shortcut for a plain file that no task produces. It saves the resolver's time, and the memory of a pin."""
        assert self._files
        if task_input.is_glob or task_input.destination or task_input.is_external:
            return False
        try:
            version = self._files.digests.get_version(f"{task_input.base_directory}/{task_input.path}")
        except OSError:
            return False
        return (task_input.path, version) in record.inputs

    def _describe_input_change(self, resolved: ResolvedInput, record: AttemptRecord) -> Message:
        """Name the first file that differs, other than by the attempt's own update of it."""
        assert self._get_listing
        old_version = dict(record.inputs).get(resolved.name, "")
        old_versions = self._get_listing(old_version) or {resolved.name: old_version}
        own_outputs = {file.path: file.version for file in record.manifest.files} if record.manifest else {}
        versions = {file.path: file.version for file in resolved.files}
        for path in versions | old_versions:
            version = versions.get(path)
            if version != old_versions.get(path) and not (version and version == own_outputs.get(path)):
                if path == resolved.name:
                    return make_reason("input_changed", path=format_path(path))
                change = "was removed" if version is None else "changed" if path in old_versions else "was added"
                return make_reason("input_file_changed", path=format_path(path), change=change, name=resolved.name)
        return ""

    def _check_outputs(self, record: AttemptRecord) -> Message:
        """A temporary output is computed again only when a consumer needs it."""
        assert self._files
        for file in self._files.find_lost_outputs(record.manifest) if record.manifest else ():
            if file.retention != "temporary":
                return make_reason("output_lost", path=format_path(file.path))
        return ""

    def _check_predecessor_order(self, group: str, attempt: LatestAttempt, input_groups: frozenset[str]) -> Message:
        """Detect a later success of a predecessor whose effect on the task no declared input shows."""
        catalog = self._catalog
        for predecessor in catalog.plan.groups[group].after:
            if predecessor in input_groups:
                continue
            key = (group, predecessor, catalog.get_dependency_keys(group, predecessor)[0][attempt.task_number - 1])
            if key not in self._latest_successes:
                numbers = catalog.get_predecessor_numbers(group, attempt.task_number, predecessor)
                self._latest_successes[key] = task_results.find_latest_success(self._database, predecessor, numbers)
            if success := self._latest_successes[key]:
                number, attempt_id, ended_at = success
                if attempt_id > attempt.id or ended_at > attempt.assigned_at:
                    return make_reason("predecessor_ran_later", task=catalog.format_task_id(predecessor, number))
        return ""

    def _find_input_groups(self, group: str) -> frozenset[str]:
        """Return the upstream groups whose outputs `group` declares as inputs."""
        catalog, removed_numbers = self._catalog, self._catalog.get_removed_numbers(group)
        number = next((each for each in range(1, catalog.count_tasks(group)) if each not in removed_numbers), None)
        names = set()
        for task_input in catalog.get_inputs(group, number or catalog.count_tasks(group)):
            if task_input.group:
                names.add(task_input.group)
            else:
                names.update(
                    output.group for output, _ in catalog.producer_graph.iter_overlapping_outputs(group, task_input)
                )
        return frozenset(names)
