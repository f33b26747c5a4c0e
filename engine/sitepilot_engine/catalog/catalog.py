"""The public interface to a run's configuration: its plan, and each task by group name and task number."""

import os
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path

from sitepilot_engine.catalog.placeholder_syntax import find_placeholder_names
from sitepilot_engine.catalog.snapshot import CatalogSnapshot
from sitepilot_engine.catalog.source_files import select_available_files
from sitepilot_engine.catalog.task_index import COMMAND_LIST_GROUP, TaskIndex
from sitepilot_engine.errors import ConfigError, NotFoundError, suggest_nearest
from sitepilot_engine.model.plan import Input, Output, ResourceVariantIndex, TaskSpec, Value
from sitepilot_engine.model.reasons import Message, make_reason
lazy from sitepilot_engine.catalog.loader import build_next_snapshot
lazy from sitepilot_engine.catalog.open_groups import grow_groups
lazy from sitepilot_engine.catalog.output_sweeps import OutputMatcher, expand_output_sweeps
lazy from sitepilot_engine.catalog.parameters.sweeps import SiteGlobExpander
lazy from sitepilot_engine.catalog.producer_graph import ProducerGraph
lazy from sitepilot_engine.catalog.protected_files import ProtectedFiles
lazy from sitepilot_engine.catalog.site_inputs import SiteInputTemplates
lazy from sitepilot_engine.catalog.source_merger import SourceMerger
lazy from sitepilot_engine.catalog.task_resources import compute_resource_variants
lazy from sitepilot_engine.catalog.task_specs import TaskSpecBuilder
lazy from sitepilot_engine.catalog.validation import validate_tasks
lazy from sitepilot_engine.model.open_groups import OpenGroup


class Catalog:
    """One generation of a run's configuration. `resume` creates the next generation."""

    def __init__(self, snapshot: CatalogSnapshot, toml_texts: Sequence[tuple[str, str]] = ()) -> None:
        self.plan, self.current_files = snapshot.plan, snapshot.current_files
        self.generation, self.reuses_previous_sites = snapshot.generation, snapshot.reuses_previous_sites
        self._snapshot, self._toml_texts, self._task_indexes = snapshot, list(toml_texts), snapshot.task_indexes

    @cached_property
    def _spec_builder(self) -> TaskSpecBuilder:
        return TaskSpecBuilder(self.plan, self._task_indexes)

    @cached_property
    def producer_graph(self) -> ProducerGraph:
        return ProducerGraph(self._spec_builder)

    @classmethod
    def load(
        cls,
        files: Sequence[Path],
        *,
        sites: Sequence[str] = (),
        retries: int | None = None,
        previous_catalog: Catalog | None = None,
        list_directory: str = "",
        expand_site_glob: SiteGlobExpander | None = None,
    ) -> Catalog:
        """Read and validate `files` without writing. With `previous_catalog`, return the run's next generation."""
        catalog = cls._load_files(
            SourceMerger(files, (), list_directory), sites, retries, previous_catalog, expand_site_glob
        )
        if not catalog.plan.groups:
            file_names = ", ".join(map(str, files)) or "No file was given"
            raise ConfigError(f"{file_names}: there are no tasks. Add a [[tasks]] group, or pass a command list.")
        return catalog

    @classmethod
    def load_sites(
        cls, files: Sequence[Path], *, sites: Sequence[str] = (), expand_site_glob: SiteGlobExpander | None = None
    ) -> Catalog:
        """Like `load`, but `files` may be empty and need not declare tasks."""
        return cls._load_files(SourceMerger(files), sites, None, None, expand_site_glob)

    def reload_files(self, sites: Sequence[str] = (), expand_site_glob: SiteGlobExpander | None = None) -> Catalog:
        """Read the run's files again where they exist. Return the next generation, or `self` if nothing has changed."""
        files = select_available_files(self.current_files)
        if not (files or sites):
            return self
        command_list = self._snapshot.declarations.get(COMMAND_LIST_GROUP)
        merger = SourceMerger(
            [Path(file.path) for file in files],
            {file.path for file in files if file.ignores_sites},
            command_list.list_directory if command_list else "",
        )
        return self._load_files(merger, sites or self._snapshot.selected_sites, None, self, expand_site_glob)

    def add_tasks(self, groups: Sequence[OpenGroup]) -> Catalog:
        """Return the next generation, with the tasks of `groups`. No file is read."""
        return Catalog(grow_groups(self._snapshot, groups))

    def expand_group(self, group: str, match_outputs: OutputMatcher) -> Catalog:
        """Return the generation in which the `from_group` sweeps of `group` have their matches, which may be `self`.

        Raise ConfigError if nothing matches, or if the resulting tasks are invalid.
        """
        snapshot = expand_output_sweeps(self._snapshot, group, match_outputs)
        catalog = self if snapshot is self._snapshot else Catalog(snapshot)
        dependents = [name for name, each in self.plan.groups.items() if group in each.after]
        validate_tasks(catalog._spec_builder, [group, *dependents], self._spec_builder, expanded_group=group)
        return catalog

    def is_expanded(self, group: str) -> bool:
        """Return False if `group` has a `from_group` sweep whose matches are unknown."""
        return not (self.plan.groups[group].sweep_sources and self._task_indexes[group].space.unexpanded_names)

    def describe_unexpanded_group(self, group: str) -> Message:
        """Return a sentence that says that `group` is not expanded yet, or "" if it is."""
        if self.is_expanded(group):
            return ""
        reason = make_reason("not_expanded", groups=", ".join(self.plan.groups[group].sweep_sources))
        return make_reason("group_waits", group=group, reason=reason)

    def validate_groups(self, groups: list[str]) -> None:
        validate_tasks(self._spec_builder, groups, None)

    @classmethod
    def _load_files(
        cls,
        merger: SourceMerger,
        sites: Sequence[str],
        retries: int | None,
        previous_catalog: Catalog | None,
        expand_site_glob: SiteGlobExpander | None,
    ) -> Catalog:
        previous = previous_catalog._snapshot if previous_catalog else None
        snapshot = build_next_snapshot(merger, sites, retries, previous, expand_site_glob)
        if previous_catalog and previous and merger.source_files and snapshot.has_same_configuration(previous):
            return previous_catalog
        catalog = cls(snapshot, merger.toml_texts)
        declared_groups = [group for group in catalog.plan.groups if group in merger.groups]
        validate_tasks(
            catalog._spec_builder, declared_groups, previous_catalog._spec_builder if previous_catalog else None
        )
        return catalog

    @classmethod
    def open(cls, directory: Path) -> Catalog:
        """Open the latest generation saved in `directory`. The original files are not needed."""
        return cls(CatalogSnapshot.read(directory))

    def save(self, directory: Path) -> None:
        """Save atomically: after a crash, `directory` has either the previous generation or this one."""
        self._snapshot.save(directory, self._toml_texts)

    def count_tasks(self, group: str) -> int:
        """Return the highest task number of `group`, which includes removed tasks."""
        return self._task_indexes[group].task_count

    def get_removed_numbers(self, group: str) -> Collection[int]:
        """Return the numbers of the tasks of `group` that were removed from the configuration."""
        return self._task_indexes[group].removed_numbers

    def count_current_tasks(self, group: str) -> int:
        """Return the number of tasks of `group`, excluding removed tasks."""
        return self.count_tasks(group) - len(self.get_removed_numbers(group))

    def has_same_tasks(self, other: Catalog) -> bool:
        """Return whether `other` declares the same groups, with the same commands, directories and parameters."""

        def get_group_identities(snapshot: CatalogSnapshot) -> dict[str, object]:
            groups = snapshot.plan.groups
            return {
                name: (
                    groups[name].command,
                    groups[name].base_directory,
                    sweeps := declaration.get_output_sweeps(),
                    [axis for axis in snapshot.task_indexes[name].space.axes if axis.names[0] not in sweeps],
                )
                for name, declaration in snapshot.declarations.items()
            }

        return get_group_identities(self._snapshot) == get_group_identities(other._snapshot)

    def shares_group_with(self, previous: Catalog) -> bool:
        """Return whether this generation declares a group of `previous`.

        All command lists form one group, so they count only if a command of `previous` is still listed.
        """
        return any(
            not declaration.list_directory
            or any(number not in self.get_removed_numbers(name) for number in range(1, previous.count_tasks(name) + 1))
            for name, declaration in self._snapshot.declarations.items()
            if name in previous.plan.groups
        )

    def get_task_files(self) -> set[str]:
        """Return the real paths of the files that declare the run's groups."""
        batches = (batch for task_index in self._task_indexes.values() for batch in task_index.batches)
        return {os.path.realpath(batch.declaration.location.file) for batch in batches}

    def get_configuration_files(self) -> set[str]:
        """Return the real paths of the TOML files and command lists of all generations."""
        return self.get_task_files().union(self._snapshot.source_files)

    def create_protected_files(self) -> ProtectedFiles:
        return ProtectedFiles(TaskSpecBuilder(self.plan, self._task_indexes), self.get_configuration_files())

    def describe_remote_directories(self, group: str) -> list[str]:
        """If `group` is a command list, return a sentence for each remote site that names its working directory."""
        declaration = self._snapshot.declarations.get(group)
        if not (declaration and declaration.list_directory):
            return []
        sites = (self.plan.sites[name] for name in self.plan.groups[group].requirements)
        return [
            f"On {site.name}, the listed commands run in {site.host}:{site.directory or '~ (the home directory)'}. "
            f"No files are transferred. Set sites.{site.name}.directory to use another directory."
            for site in sites
            if site.host
        ]

    def get_used_sites(self) -> list[str]:
        return list(dict.fromkeys(site for group in self.plan.groups.values() for site in group.requirements))

    def has_undeclared_outputs(self, group: str) -> bool:
        """Return whether the tasks of `group` run in new directories from which no file is downloaded."""
        declaration = self._snapshot.declarations.get(group)
        return bool(
            declaration
            and not (declaration.keys.list_outputs() or declaration.keys.directory or declaration.list_directory)
        )

    def get_parameters(self, group: str, number: int) -> dict[str, Value]:
        return self._task_indexes[group].locate_task(number)[1]

    def format_task_id(self, group: str, number: int) -> str:
        return self._task_indexes[group].format_task_id(group, number)

    def find_task(self, task_id: str) -> tuple[str, int]:
        """Return the group and number of `task_id`. Raise NotFoundError if there is no such task."""
        group, _, digits = task_id.rpartition(".")
        if not (digits.isdecimal() and len(digits) < 20):
            group, digits = task_id, ""
        if group not in self._task_indexes:
            fix_hint = (
                suggest_nearest(group, self._task_indexes) or f" The groups are: {', '.join(self._task_indexes)}."
            )
            raise NotFoundError(f'There is no task "{task_id}".{fix_hint}')
        number = int(digits) if digits else self._task_indexes[group].parameterless_number
        if not 1 <= number <= self.count_tasks(group):
            first_id, last_id = self.format_task_id(group, 1), self.format_task_id(group, self.count_tasks(group))
            range_description = (
                f"has the one task {first_id}" if first_id == last_id else f"has the tasks {first_id} to {last_id}"
            )
            raise NotFoundError(f'There is no task "{task_id}". The group {range_description}.')
        return group, number

    def get_task_index(self, group: str) -> TaskIndex:
        return self._task_indexes[group]

    def build_task_spec(self, group: str, number: int, site: str) -> TaskSpec:
        """Render one task for `site`."""
        return self._spec_builder.build_task_spec(group, number, site)

    def get_inputs(self, group: str, number: int) -> tuple[Input, ...]:
        batch_index, parameters = self._task_indexes[group].locate_task(number)
        return self._spec_builder.get_template(group, batch_index).render_inputs(parameters)

    def get_outputs(self, group: str, number: int) -> tuple[Output, ...]:
        batch_index, parameters = self._task_indexes[group].locate_task(number)
        return self._spec_builder.get_template(group, batch_index).render_outputs(parameters)

    def build_variant_index(self, group: str) -> ResourceVariantIndex:
        """Index the resources of `group`, which depend on its parameters."""
        variants = compute_resource_variants(
            self._spec_builder.get_template(group).declaration.keys, self._task_indexes[group]
        )
        return ResourceVariantIndex(variants, partial(self._spec_builder.get_requirements, group))

    def compile_site_inputs(self, group: str, site_paths: Mapping[str, str]) -> SiteInputTemplates:
        """`site_paths` are the `paths` of one site, with their variables expanded."""
        space, raw_paths = self._task_indexes[group].space, self.plan.groups[group].site_inputs
        known_paths = [path for path in raw_paths if space.unexpanded_names.isdisjoint(find_placeholder_names(path))]
        return SiteInputTemplates(known_paths, space.names, site_paths)

    def set_expanded_paths(self, site: str, site_paths: Mapping[str, str]) -> None:
        """Render commands for `site` with `site_paths`, in which its session has expanded the variables."""
        self._spec_builder.expanded_paths[site] = site_paths

    def get_dependency_keys(self, group: str, predecessor: str) -> tuple[Sequence[int], Sequence[int]]:
        """Return the keys of `group` and `predecessor`, indexed by task number - 1.

        A task waits for the predecessor tasks that have its key.
        """
        dependency_keys = self._spec_builder.get_dependency_keys(group, predecessor)
        return dependency_keys.dependent_keys, dependency_keys.predecessor_keys

    def get_predecessor_numbers(self, group: str, number: int, predecessor: str) -> Sequence[int]:
        """Return the tasks of `predecessor` that task `number` of `group` waits for."""
        return self._spec_builder.get_dependency_keys(group, predecessor).get_predecessor_numbers(number)
