"""A group's compiled command and path templates, from which each task is rendered."""

from collections.abc import Sequence

from sitepilot_engine.catalog.task_index import GroupDeclaration
from sitepilot_engine.catalog.templates.command_template import (
    CORES_PLACEHOLDER,
    RANKS_PLACEHOLDER,
    CommandTemplate,
    compile_command,
    substitute_apps,
)
from sitepilot_engine.catalog.templates.environment_template import EnvironmentTemplate
from sitepilot_engine.catalog.templates.input_template import InputTemplate
from sitepilot_engine.catalog.templates.placeholders import PathTemplate
from sitepilot_engine.config.sites import resolve_site_path
from sitepilot_engine.model.plan import Input, Output, ResourceRequirements, Retention, Site, TaskSpec, Value

OUTPUT_RETENTIONS: dict[str, Retention] = {"outputs": "local", "site_outputs": "site", "temporary_outputs": "temporary"}


class TaskTemplate:
    def __init__(self, declaration: GroupDeclaration, parameter_names: tuple[str, ...]) -> None:
        self.declaration, self._parameter_names = declaration, parameter_names
        keys = declaration.keys
        self.base_directory = declaration.location.directory
        entries = keys.list_inputs()
        self.group_inputs = [
            Input(self.base_directory, entry.source, is_writable=entry.writable, group=entry.source[1:])
            for entry in entries
            if entry.source.startswith("@")
        ]
        with (declaration.location / "inputs").annotate_errors():
            self.inputs = [
                InputTemplate(entry, self.base_directory, parameter_names)
                for entry in entries
                if not entry.source.startswith("@")
            ]
        self.outputs = {
            template: retention
            for key, retention in OUTPUT_RETENTIONS.items()
            for template in self._compile_paths(key, getattr(keys, key))
        }
        self.checkpoint = self._compile_paths("checkpoint", keys.checkpoint)
        self.directory = (
            self._compile_paths("directory", [keys.directory], allows_globs=False)[0] if keys.directory else None
        )
        self._commands: dict[str, CommandTemplate] = {}
        self._environments: dict[str, EnvironmentTemplate] = {}

    def _compile_paths(self, key: str, paths: Sequence[str], *, allows_globs: bool = True) -> list[PathTemplate]:
        with (self.declaration.location / key).annotate_errors():
            return [
                PathTemplate(raw_path, self._parameter_names, allows_globs=allows_globs)
                for raw_path in dict.fromkeys(paths)
            ]

    def render_inputs(self, parameters: dict[str, Value]) -> tuple[Input, ...]:
        return (*filter(None, [template.render(parameters) for template in self.inputs]), *self.group_inputs)

    def render_outputs(self, parameters: dict[str, Value]) -> tuple[Output, ...]:
        return tuple(
            [Output(each.render(parameters), each.is_glob, retention) for each, retention in self.outputs.items()]
        )

    def build_task_spec(self, parameters: dict[str, Value], site: Site, requirements: ResourceRequirements) -> TaskSpec:
        if list_directory := self.declaration.list_directory:
            command = substitute_apps(str(parameters["command"]), dict(site.apps))
            return TaskSpec(command=command, directory=site.directory or ("~" if site.host else list_directory))
        if site.name not in self._commands:
            names = (*self._parameter_names, *dict(site.paths))
            self._commands[site.name] = compile_command(self.declaration.keys.command, names, dict(site.apps))
            self._environments[site.name] = EnvironmentTemplate(self.declaration.keys, site.name, names)
        values = {
            RANKS_PLACEHOLDER: requirements.ranks or requirements.nodes or 1,
            **parameters,
            CORES_PLACEHOLDER: requirements.cores,
        }
        return TaskSpec(
            command=self._environments[site.name].render_exports(values) + self._commands[site.name].render(values),
            directory=resolve_site_path(self.directory.render(parameters), site.host, self.base_directory)
            if self.directory
            else "",
            inputs=self.render_inputs(parameters) if self.declaration.keys.inputs else (),
            outputs=self.render_outputs(parameters) if self.outputs else (),
            local_scratch=self.declaration.keys.local_scratch,
            checkpoint=tuple([template.render(parameters) for template in self.checkpoint]),
        )
