"""Renders task specifications on demand, and indexes the dependencies and outputs of groups."""

from collections.abc import Mapping

from msgspec.structs import replace

from sitepilot_engine.catalog.containers import add_container
from sitepilot_engine.catalog.dependencies import DependencyKeys
from sitepilot_engine.catalog.groups import resolve_requirements
from sitepilot_engine.catalog.output_index import OutputIndex
from sitepilot_engine.catalog.site_inputs import SiteInputTemplates
from sitepilot_engine.catalog.task_index import TaskIndex
from sitepilot_engine.catalog.task_resources import substitute_resources
from sitepilot_engine.catalog.templates.task_template import TaskTemplate
from sitepilot_engine.model.plan import Plan, ResourceRequirements, TaskSpec


class TaskSpecBuilder:
    def __init__(self, plan: Plan, task_indexes: dict[str, TaskIndex]) -> None:
        self.plan, self.task_indexes = plan, task_indexes
        self.expanded_paths: dict[str, Mapping[str, str]] = {}  # by site
        self._templates: dict[tuple[str, int], TaskTemplate] = {}
        self._dependency_keys: dict[tuple[str, str], DependencyKeys] = {}
        self._output_indexes: dict[str, list[OutputIndex]] = {}
        self._upstream_outputs: dict[str, list[OutputIndex]] = {}

    def format_task_id(self, group: str, number: int) -> str:
        return self.task_indexes[group].format_task_id(group, number)

    def get_template(self, group: str, batch_index: int | None = None) -> TaskTemplate:
        """Return the template of batch `batch_index`, or by default that of the group's current tasks."""
        task_index = self.task_indexes[group]
        if batch_index is None:
            batch_index = next(
                index for index, batch in enumerate(task_index.batches) if task_index.has_current_parameters(batch)
            )
        if (group, batch_index) not in self._templates:
            self._templates[group, batch_index] = TaskTemplate(
                task_index.batches[batch_index].declaration, task_index.batches[batch_index].space.names
            )
        return self._templates[group, batch_index]

    def get_dependency_keys(self, group: str, predecessor: str) -> DependencyKeys:
        if (group, predecessor) not in self._dependency_keys:
            self._dependency_keys[group, predecessor] = DependencyKeys(
                self.task_indexes[group], self.task_indexes[predecessor]
            )
        return self._dependency_keys[group, predecessor]

    def get_output_indexes(self, group: str) -> list[OutputIndex]:
        if group not in self._output_indexes:
            task_template = self.get_template(group)
            self._output_indexes[group] = [
                OutputIndex(group, task_template.base_directory, template, self.task_indexes[group])
                for template in task_template.outputs
            ]
        return self._output_indexes[group]

    def has_current_tasks(self, group: str) -> bool:
        return self.task_indexes[group].task_count > len(self.task_indexes[group].removed_numbers)

    def get_upstream_groups(self, group: str) -> list[str]:
        """Return the direct and transitive predecessors of `group`, nearest first."""
        names = list(self.plan.groups[group].after)
        visited_names = set(names)
        for name in names:
            names += [predecessor for predecessor in self.plan.groups[name].after if predecessor not in visited_names]
            visited_names.update(self.plan.groups[name].after)
        return names

    def get_upstream_outputs(self, group: str) -> list[OutputIndex]:
        """Return the outputs of `get_upstream_groups`, in that order."""
        if group not in self._upstream_outputs:
            self._upstream_outputs[group] = [
                output_index
                for name in self.get_upstream_groups(group)
                for output_index in self.get_output_indexes(name)
            ]
        return self._upstream_outputs[group]

    def get_requirements(self, group: str, number: int, site: str) -> ResourceRequirements | None:
        """Return None if the group cannot use `site`. A removed task has the group's largest resources."""
        config, task_index = self.plan.groups[group], self.task_indexes[group]
        if not config.has_task_resources or site not in config.requirements or number in task_index.removed_numbers:
            return config.requirements.get(site)
        declaration, parameters = self.get_template(group).declaration, task_index.locate_task(number)[1]
        keys = substitute_resources(declaration.keys, parameters)
        return resolve_requirements(keys, declaration.location, [self.plan.sites[site]], parameters)[site]

    def build_task_spec(self, group: str, number: int, site: str) -> TaskSpec:
        batch_index, parameters = self.task_indexes[group].locate_task(number)
        task_template = self.get_template(group, batch_index)
        requirements = self.get_requirements(group, number, site)
        if site_paths := self.plan.sites[site].paths:
            parameters = {**self.expanded_paths.get(site, dict(site_paths)), **parameters}
        spec = task_template.build_task_spec(parameters, self.plan.sites[site], requirements or ResourceRequirements())
        config = self.plan.groups[group]
        if requirements and requirements.container:
            site_inputs = SiteInputTemplates(config.site_inputs, parameters, {}).render(parameters)
            spec = add_container(spec, requirements, task_template.base_directory, site_inputs)
        return replace(spec, strict_shell=config.policy.strict_shell, has_site_inputs=bool(config.site_inputs))
