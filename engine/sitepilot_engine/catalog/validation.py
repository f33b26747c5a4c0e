"""Validates commands, paths, dependencies, inputs and outputs before a run starts."""

import os
from collections.abc import Iterable, Iterator
from itertools import batched, chain, groupby, islice, zip_longest
lazy import glob

from sitepilot_engine.catalog.containers import validate_containers
from sitepilot_engine.catalog.groups import format_unknown_name_error
from sitepilot_engine.catalog.output_index import OutputIndex
from sitepilot_engine.catalog.parameters.parameter_space import (
    ParameterSpace,
    ValueRange,
    format_value,
    has_distinct_entries,
    iter_duplicates,
)
from sitepilot_engine.catalog.parameters.row_store import ROW_BATCH_SIZE
from sitepilot_engine.catalog.site_inputs import get_path_names, validate_site_inputs
from sitepilot_engine.catalog.task_index import TaskIndex
from sitepilot_engine.catalog.task_specs import TaskSpecBuilder
from sitepilot_engine.catalog.templates.command_template import validate_command
from sitepilot_engine.catalog.templates.placeholders import PathTemplate, Placeholder
from sitepilot_engine.catalog.templates.task_template import OUTPUT_RETENTIONS
from sitepilot_engine.config.text_files import suggest_nearest_file
from sitepilot_engine.errors import ConfigError
from sitepilot_engine.model.plan import Input, is_external_path


def validate_tasks(
    spec_builder: TaskSpecBuilder,
    groups: Iterable[str],
    previous_builder: TaskSpecBuilder | None,
    *,
    expanded_group: str = "",
) -> None:
    """Validate `groups`, in dependency order. The inputs of tasks that `previous_builder` has need not exist.

    The values of `from_group` sweeps may be unknown or outdated, so only those of `expanded_group` are checked.
    """
    toml_groups = [group for group in groups if not spec_builder.get_template(group).declaration.list_directory]
    deferred_names = {
        group: set(() if group == expanded_group else spec_builder.get_template(group).declaration.get_output_sweeps())
        for group in toml_groups
    }
    for group in toml_groups:
        _validate_sweep_sources(spec_builder, group)
        _validate_group_keys(spec_builder, group)
        declaration = spec_builder.get_template(group).declaration
        validate_containers(declaration, requires_image=not (previous_builder or declaration.keys.after))
        _validate_paths(spec_builder, group)
        _validate_dependencies(spec_builder, group, deferred_names[group])
    _validate_unique_outputs(spec_builder, toml_groups)
    for group in toml_groups:
        with (spec_builder.get_template(group).declaration.location / "inputs").annotate_errors():
            _validate_inputs(spec_builder, group, previous_builder, deferred_names[group])


def _validate_sweep_sources(spec_builder: TaskSpecBuilder, group: str) -> None:
    declaration = spec_builder.get_template(group).declaration
    for name, (source_group, pattern) in declaration.get_output_sweeps().items():
        with (declaration.location / "sweep" / name).annotate_errors():
            if source_group not in spec_builder.task_indexes:
                raise ConfigError(format_unknown_name_error("group", source_group, spec_builder.task_indexes))
            if source_group not in spec_builder.get_upstream_groups(group):
                raise ConfigError(f'`from_group` must name an earlier group. Add "{source_group}" to `after`.')
            outputs = spec_builder.get_output_indexes(source_group)
            if not any(output.may_overlap(os.path.normpath(pattern), is_glob=True) for output in outputs):
                raise ConfigError(f'"{pattern}" can match no output of "{source_group}". Fix it, or those `outputs`.')


def _validate_group_keys(spec_builder: TaskSpecBuilder, group: str) -> None:
    task_template = spec_builder.get_template(group)
    keys, location = task_template.declaration.keys, task_template.declaration.location
    plan, space = spec_builder.plan, spec_builder.task_indexes[group].space
    with (location / "command").annotate_errors():
        validate_command(keys.command, space, keys.cores, get_path_names(plan.sites.values()))
    with (location / "site_inputs").annotate_errors():
        for site_name in plan.groups[group].requirements if keys.site_inputs else ():
            validate_site_inputs(plan.sites[site_name], keys.site_inputs, space.get_parameters(0))
    for key in ("inputs", "site_outputs", "temporary_outputs", "checkpoint", "local_scratch"):
        if keys.directory and getattr(keys, key):
            raise (location / key).build_error(
                "with `directory`, tasks use the existing files in it. Remove one of the keys."
            )
    if any(template.is_glob for template in task_template.checkpoint):
        raise (location / "checkpoint").build_error(
            "a checkpoint cannot be a glob. Name its files, or a directory that contains them."
        )
    if keys.allow_failed and not keys.after:
        raise (location / "allow_failed").build_error("this key requires `after`. Add `after`, or remove this key.")
    if any(entry.path for entry in keys.list_inputs() if entry.source.startswith("@")):
        raise (location / "inputs").build_error("the outputs of a group keep their paths. Remove `path`.")
    for name in (group_input.group for group_input in task_template.group_inputs):
        if name not in spec_builder.task_indexes:
            raise (location / "inputs").build_error(format_unknown_name_error("group", name, spec_builder.task_indexes))
        if name not in keys.after:
            raise (location / "inputs").build_error(
                f'"@{name}" requires a dependency on that group. Add "{name}" to `after`.'
            )
        if not spec_builder.get_template(name).outputs:
            raise (location / "inputs").build_error(
                f'"@{name}" expands to no files. Declare the `outputs` of that group.'
            )


def _validate_paths(spec_builder: TaskSpecBuilder, group: str) -> None:
    task_template, space = spec_builder.get_template(group), spec_builder.task_indexes[group].space
    outputs = task_template.outputs.items()
    if not (task_template.inputs or outputs or task_template.checkpoint):
        return
    for key, templates in (
        ("inputs", [template.destination for template in task_template.inputs if template.destination]),
        *((key, [each for each, kind in outputs if kind == retention]) for key, retention in OUTPUT_RETENTIONS.items()),
        ("checkpoint", task_template.checkpoint),
    ):
        with (task_template.declaration.location / key).annotate_errors():
            for template in templates:
                used_space = space.select_axes(template.parameter_names)
                paths = (
                    [template.render(used_space.get_parameters(0))]
                    if _has_only_path_safe_values(template, used_space)
                    else template.render_all(used_space)
                )
                for path in paths:
                    if is_external_path(path) or path.startswith("~/") or path == ".":
                        raise ConfigError(_format_outside_path_error(template, path, task_template.base_directory))


def _format_outside_path_error(template: PathTemplate, path: str, base_directory: str) -> str:
    subject = f'"{template.raw_text}"' + (f', as "{path}",' if template.placeholders else "")
    if path == ".":
        return f"{subject} is the base directory {base_directory}. Name the files or directories inside it."
    return f"{subject} leads outside {base_directory}. Use a relative path below it, or move the TOML file up."


def _validate_dependencies(spec_builder: TaskSpecBuilder, group: str, deferred_names: set[str]) -> None:
    for name in spec_builder.plan.groups[group].after:
        dependency_keys = spec_builder.get_dependency_keys(group, name)
        if deferred_names.intersection(dependency_keys.shared_parameters):
            continue
        if number := next(dependency_keys.iter_unmatched_numbers(), None):
            parameters = spec_builder.task_indexes[group].locate_task(number)[1]
            values = " and ".join(
                f'{parameter} = "{format_value(parameters[parameter])}"'
                for parameter in dependency_keys.shared_parameters
            )
            raise (spec_builder.get_template(group).declaration.location / "after").build_error(
                f'{spec_builder.format_task_id(group, number)} has {values}, but no task of "{name}" has. '
                "Give both groups the same values, or rename the parameter if they are not related."
            )


def _validate_inputs(
    spec_builder: TaskSpecBuilder, group: str, previous_builder: TaskSpecBuilder | None, deferred_names: set[str]
) -> None:
    task_template, task_index = spec_builder.get_template(group), spec_builder.task_indexes[group]
    previous_index = previous_builder.task_indexes.get(group) if previous_builder else None
    for input_template in task_template.inputs:
        template = input_template.source
        if template.parameter_names & deferred_names or _is_predecessor_output_template(spec_builder, group, template):
            continue
        _validate_producers_are_awaited(spec_builder, group, template)
        paths = template.render_all(task_index.space.select_axes(template.parameter_names))
        if previous_builder and previous_index and template.raw_text in previous_builder.plan.groups[group].inputs:
            paths = _iter_new_paths(template, previous_index, task_index)
        for path, _ in groupby(paths):
            if path == "." and not input_template.is_one_cell:
                raise ConfigError(_format_outside_path_error(template, path, task_template.base_directory))
            task_input = input_template.build_input(path)
            if not (_has_local_match(task_input) or _is_produced_upstream(spec_builder, group, task_input)):
                raise ConfigError(_format_missing_input_error(spec_builder, group, path, template.is_glob))


def _iter_new_paths(template: PathTemplate, previous_index: TaskIndex, task_index: TaskIndex) -> Iterator[str]:
    """Yield the paths of the current tasks that are new, or whose table row has changed the path."""
    is_comparable = template.parameter_names <= set(previous_index.space.names)
    old_paths = previous_index.iter_by_number(template.render_all, "") if is_comparable else ()
    for number, (path, old_path) in enumerate(
        zip_longest(task_index.iter_by_number(template.render_all, ""), old_paths), 1
    ):
        if path != old_path and number not in task_index.removed_numbers:
            yield path


def _has_local_match(task_input: Input) -> bool:
    if task_input.is_glob:
        return any(glob.iglob(task_input.path, root_dir=task_input.base_directory, recursive=True))
    return os.path.exists(os.path.join(task_input.base_directory, task_input.path))


def _is_predecessor_output_template(spec_builder: TaskSpecBuilder, group: str, template: PathTemplate) -> bool:
    """Return whether a direct predecessor declares `template` as an output, so that the awaited tasks produce it."""
    return any(
        (output_index.template.literals, output_index.template.placeholders)
        == (template.literals, template.placeholders)
        for name in spec_builder.plan.groups[group].after
        for output_index in spec_builder.get_output_indexes(name)
    )


def _validate_producers_are_awaited(spec_builder: TaskSpecBuilder, group: str, template: PathTemplate) -> None:
    """Reject an input whose producer the task does not wait for, since the file would be missing or stale."""
    predecessors, task_index = spec_builder.plan.groups[group].after, spec_builder.task_indexes[group]
    indirect_predecessors = {
        output_index.group for name in predecessors for output_index in spec_builder.get_upstream_outputs(name)
    }
    for name in predecessors:
        dependency_keys = spec_builder.get_dependency_keys(group, name)
        if template.is_glob or name in indirect_predecessors or not dependency_keys.shared_parameters:
            continue
        first_path = template.render(task_index.space.get_parameters(0))
        for output_index in spec_builder.get_output_indexes(name):
            if not output_index.find_producer(first_path):
                continue
            for number, path in enumerate(task_index.iter_by_number(template.render_all, ""), 1):
                producer_number = output_index.find_producer(path) if number not in task_index.removed_numbers else None
                if (
                    producer_number
                    and dependency_keys.dependent_keys[number - 1]
                    != dependency_keys.predecessor_keys[producer_number - 1]
                ):
                    raise ConfigError(
                        f'{spec_builder.format_task_id(group, number)} reads "{path}" from '
                        f"{spec_builder.format_task_id(name, producer_number)}, but waits only for tasks with the same "
                        f"{' and '.join(dependency_keys.shared_parameters)}. Rename that parameter in one group."
                    )


def _is_produced_upstream(spec_builder: TaskSpecBuilder, group: str, task_input: Input) -> bool:
    """The matches of a glob in an output directory, or among another glob's files, are unknown before the run."""
    return any(
        output_index.may_overlap(path, is_glob=task_input.is_glob)
        if task_input.is_glob or spec_builder.task_indexes[output_index.group].space.unexpanded_names
        else output_index.find_producer(path) is not None or output_index.has_outputs_in(path)
        for output_index in spec_builder.get_upstream_outputs(group)
        if (path := output_index.get_relative_path(task_input))
    )


def _format_missing_input_error(spec_builder: TaskSpecBuilder, group: str, path: str, is_glob: bool) -> str:
    base_directory = spec_builder.get_template(group).base_directory
    if is_glob:
        return f'nothing matches "{path}" in {base_directory}. Fix the pattern.'
    for name in spec_builder.task_indexes.keys() - {group}:
        if any(output_index.find_producer(path) for output_index in spec_builder.get_output_indexes(name)):
            return f'"{path}" is produced by the group "{name}". Add that group to `after`.'
    fix_hint = suggest_nearest_file(os.path.join(base_directory, path)) or " Create it, or fix the path."
    problem = "does not exist" if is_external_path(path) else f"is not in {base_directory}"
    return f'"{path}" {problem}, and no predecessor produces it.{fix_hint}'


def _has_value_containing(placeholder: Placeholder, space: ParameterSpace, *substrings: str) -> bool:
    """Return whether a value of `placeholder` contains one of `substrings`. NUL matches a value's start or end."""
    axis = space.get_axis(placeholder.name)
    texts = (
        ["0123456789"]
        if isinstance(axis, ValueRange) and axis.has_distinct_digit_values
        else placeholder.render_all(ParameterSpace((axis,)))
    )
    blocks = ("\0".join(("", *batch, "")) for batch in batched(texts, ROW_BATCH_SIZE, strict=False))
    return any(substring in block for block in blocks for substring in substrings)


def _has_only_path_safe_values(template: PathTemplate, space: ParameterSpace) -> bool:
    """Return whether no value in `space` can add, remove or redirect a component of the path."""
    return not any(
        _has_value_containing(placeholder, space, "/", "\0\0", ".\0", "\0~") for placeholder in template.placeholders
    )


def _is_injective(template: PathTemplate, space: ParameterSpace) -> bool:
    """Return True if `template` provably renders a different path for each task of `space`."""
    unmodified_names = [placeholder.name for placeholder in template.placeholders if not placeholder.part]
    return all(
        literal and not _has_value_containing(placeholder, space, literal[0])
        for placeholder, literal in zip(template.placeholders[:-1], template.literals[1:], strict=False)
    ) and all(
        has_distinct_entries(axis, [name for name in axis.names if name in unmodified_names]) for axis in space.axes
    )


class _DeclaredOutput:
    """One entry of a group's `outputs`, with the prefix and suffix that all of its absolute paths share."""

    def __init__(self, spec_builder: TaskSpecBuilder, output_index: OutputIndex) -> None:
        self.output_index, self.path_count = output_index, spec_builder.task_indexes[output_index.group].task_count
        template, space = output_index.template, spec_builder.task_indexes[output_index.group].space
        is_path_safe = _has_only_path_safe_values(template, space)
        self.prefix = os.path.join(output_index.base_directory, template.literals[0]) if is_path_safe else ""
        self.suffix = template.literals[-1] if is_path_safe else ""
        self.is_unique_per_task = is_path_safe and _is_injective(template, space)

    def may_overlap(self, other: _DeclaredOutput) -> bool:
        has_common_prefix = self.prefix.startswith(other.prefix) or other.prefix.startswith(self.prefix)
        return has_common_prefix and (self.suffix.endswith(other.suffix) or other.suffix.endswith(self.suffix))

    def iter_paths(self) -> Iterator[tuple[str, int, str]]:
        base_directory, group = self.output_index.base_directory, self.output_index.group
        return ((f"{base_directory}/{path}", number, group) for path, number in self.output_index.iter_paths())


def _validate_unique_outputs(spec_builder: TaskSpecBuilder, groups: list[str]) -> None:
    """Reject two tasks that declare the same output. Globs are checked at download time instead.

    Paths are enumerated only for the templates that are not provably unique, or if that is cheaper than the proof.
    """
    outputs = [
        _DeclaredOutput(spec_builder, output_index)
        for group in groups
        for output_index in spec_builder.get_output_indexes(group)
        if not output_index.template.is_glob
    ]
    unproven_outputs = [
        output
        for output in outputs
        if output.path_count < len(outputs)
        or not output.is_unique_per_task
        or any(other is not output and output.may_overlap(other) for other in outputs)
    ]

    def iter_entries() -> Iterator[tuple[str, int, str]]:
        return chain.from_iterable(output.iter_paths() for output in unproven_outputs)

    path_count = sum(output.path_count for output in unproven_outputs)
    owners, next_index = iter_entries(), 0
    for path, first_index, duplicate_index in iter_duplicates(
        lambda: (entry[0] for entry in iter_entries()), path_count
    ):
        _, number, group = next(islice(owners, duplicate_index - next_index, None))
        next_index = duplicate_index + 1
        _, first_number, first_group = next(islice(iter_entries(), first_index, None))
        if (first_group, first_number) != (group, number):
            raise (spec_builder.get_template(group).declaration.location / "outputs").build_error(
                f"{spec_builder.format_task_id(first_group, first_number)} and "
                f"{spec_builder.format_task_id(group, number)} both declare "
                f'"{path.removeprefix(spec_builder.get_template(group).base_directory + "/")}". '
                "Make `outputs` unique per task: add the parameters that differ to the path."
            )
