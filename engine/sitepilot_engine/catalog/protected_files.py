"""Identifies the local files that a run reads: configuration files, tables and task inputs."""

import os
from collections.abc import Collection
from functools import cached_property

from sitepilot_engine.catalog.output_index import OutputIndex
from sitepilot_engine.catalog.task_specs import TaskSpecBuilder


class ProtectedFiles:
    """Every `path` argument is absolute, with the symbolic links in its directories resolved."""

    def __init__(self, spec_builder: TaskSpecBuilder, configuration_files: Collection[str]) -> None:
        self._spec_builder = spec_builder
        self._configuration_files = configuration_files
        self._groups = list(filter(spec_builder.has_current_tasks, spec_builder.task_indexes))

    def is_definition_file(self, path: str) -> bool:
        """Return whether `path` is one of the run's TOML files, command lists or tables."""
        return os.path.realpath(path) in self._definition_files

    def find_readers(self, path: str) -> list[str]:
        """Return the groups with an entry in `inputs` that matches `path` or a directory above it."""
        readers = []
        for group, real_base, input_index in self._input_indexes:
            if path.startswith(real_base) and input_index.find_producer(path.removeprefix(real_base)) is not None:
                readers.append(group)
        return readers

    def is_downstream(self, group: str, producer_group: str) -> bool:
        """Return whether `group` depends on the outputs of `producer_group`, directly or transitively."""
        return any(output.group == producer_group for output in self._spec_builder.get_upstream_outputs(group))

    @cached_property
    def _definition_files(self) -> set[str]:
        declarations = [self._spec_builder.get_template(group).declaration for group in self._groups]
        tables = (
            declaration.location.resolve_path(declaration.keys.table)
            for declaration in declarations
            if isinstance(declaration.keys.table, str)
        )
        return {*self._configuration_files, *map(os.path.realpath, tables)}

    @cached_property
    def _input_indexes(self) -> list[tuple[str, str, OutputIndex]]:
        indexes = []
        for group in self._groups:
            task_template, task_index = self._spec_builder.get_template(group), self._spec_builder.task_indexes[group]
            real_base = os.path.join(os.path.realpath(task_template.base_directory), "")
            indexes += [
                (group, real_base, OutputIndex(group, task_template.base_directory, template.source, task_index))
                for template in task_template.inputs
            ]
        return indexes
