"""Gives the sweeps that have `from_group` their values, which are paths among an earlier group's outputs."""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from sitepilot_engine.catalog.parameters.parameter_space import ParameterSpace
from sitepilot_engine.catalog.parameters.sweeps import build_glob_axis
from sitepilot_engine.catalog.snapshot import CatalogSnapshot
from sitepilot_engine.catalog.task_index import GroupDeclaration, OutputSweep
from sitepilot_engine.config import limits

type OutputMatcher = Callable[[OutputSweep], Iterable[str]]  # yields each matching path once


def expand_output_sweeps(previous: CatalogSnapshot, group: str, match_outputs: OutputMatcher) -> CatalogSnapshot:
    """Return the next generation, or `previous` if `group` already has these matches."""
    declaration, task_index = previous.declarations[group], previous.task_indexes[group]
    axes = []
    for name, sweep in declaration.get_output_sweeps().items():
        with (declaration.location / "sweep" / name).annotate_errors():
            description = f'"{sweep.pattern}" among the outputs of {sweep.source_group}'
            axes.append(build_glob_axis(name, match_outputs(sweep), description))
    space = task_index.space.replace_axes(axes)
    if space == task_index.space:
        return previous
    task_count = space.size + sum(
        previous.task_indexes[name].space.size for name in previous.declarations if name != group
    )
    if task_count > limits.MAX_TASKS:
        raise declaration.location.build_error(
            f"the run would have {task_count:,} tasks; the limit is {limits.MAX_TASKS:,}. Produce fewer files."
        )
    task_indexes = previous.task_indexes | {group: task_index.build_next_generation(declaration, space)}
    return replace(previous, generation=previous.generation + 1, task_indexes=task_indexes)


def keep_expansions(previous: CatalogSnapshot, declaration: GroupDeclaration, space: ParameterSpace) -> ParameterSpace:
    """Return `space` with the values that `previous` has for each `from_group` sweep that is unedited."""
    group = declaration.keys.name
    if not (space.unexpanded_names and group in previous.declarations):
        return space
    unedited_sweeps = declaration.get_output_sweeps().items() & previous.declarations[group].get_output_sweeps().items()
    return space.replace_axes(previous.task_indexes[group].space.get_axis(name) for name, _ in unedited_sweeps)
