"""Placeholders outside commands and paths: a group's `env` substitutes them, and job-level keys reject them.

A variable with a placeholder is exported before the task's command and omitted from the job's environment, so tasks
with different values can share a packed job.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from shlex import quote

from sitepilot_engine.catalog.task_index import GroupDeclaration
from sitepilot_engine.catalog.templates.command_template import (
    CORES_PLACEHOLDER,
    RANKS_PLACEHOLDER,
    validate_cores_placeholder,
)
from sitepilot_engine.catalog.templates.placeholders import Placeholder, find_parameter_reference, split_template
from sitepilot_engine.config.file_schema import GroupKeys, JobKeys
from sitepilot_engine.config.source_location import KeyLocator, SourceLocation
from sitepilot_engine.errors import ConfigError
from sitepilot_engine.model.plan import Site, Value


class EnvironmentTemplate:
    """The variables that a group and its `on.SITE` set for one site."""

    def __init__(self, keys: GroupKeys, site_name: str, parameter_names: Collection[str]) -> None:
        self.job_variables: dict[str, str] = {}
        self.task_variables: dict[str, tuple[list[str], list[Placeholder]]] = {}
        for variable, value in (keys.env | (keys.on[site_name].env if site_name in keys.on else {})).items():
            try:
                literals, placeholders = split_template(
                    str(value), [*parameter_names, CORES_PLACEHOLDER, RANKS_PLACEHOLDER]
                )
            except ConfigError:  # `validate_group_placeholders` rejects it in a file, but a stored run must resume
                literals, placeholders = [str(value)], []
            if placeholders:
                self.task_variables[variable] = literals, placeholders
            else:
                self.job_variables[variable] = literals[0]

    def render_exports(self, parameters: Mapping[str, Value]) -> str:
        """Return the `export` statement that precedes the command of the task with `parameters`, or ""."""
        assignments = []
        for variable, (literals, placeholders) in self.task_variables.items():
            parts = (
                placeholder.render(parameters) + literal
                for placeholder, literal in zip(placeholders, literals[1:], strict=True)
            )
            assignments.append(f"{variable}={quote(literals[0] + ''.join(parts))}")
        return f"export {' '.join(assignments)}; " if assignments else ""


def extract_exports(command: str) -> str:
    """Return the statement of `render_exports` with which `command` starts, or ""."""
    match = re.match(r"""export(?: \w+=(?:[\w@%+=:,./-]|'[^']*'|"'")+)+; """, command)
    return match[0] if match else ""


def validate_group_placeholders(
    declaration: GroupDeclaration, parameter_names: Collection[str], setups_by_site: Mapping[str, str]
) -> None:
    """Validate the group's `env` and job keys. `setups_by_site` has the merged `setup` for each site."""
    keys, location = declaration.keys, declaration.location
    layers: list[tuple[JobKeys, SourceLocation]] = [
        (keys, location),
        *((site_keys, location / "on" / name) for name, site_keys in keys.on.items()),
    ]
    for layer, layer_location in layers:
        _reject_job_key_placeholders(layer, layer_location.__truediv__, parameter_names)
        for variable, value in layer.env.items():
            with (layer_location / "env" / variable).annotate_errors():
                _, placeholders = split_template(str(value), [*parameter_names, CORES_PLACEHOLDER, RANKS_PLACEHOLDER])
                if any(placeholder.name == CORES_PLACEHOLDER for placeholder in placeholders):
                    validate_cores_placeholder(parameter_names, keys.cores)
    for site_name, setup in setups_by_site.items():
        for variable in EnvironmentTemplate(keys, site_name, parameter_names).task_variables:
            if re.search(rf"\$\{{?{variable}\b", setup):
                raise (location / "env" / variable).build_error(
                    f"this is set for each task, but `setup` reads ${variable} once for a whole job on {site_name}. "
                    "Move that line from `setup` to `command`."
                )


def validate_site_placeholders(site: Site, locate_key: KeyLocator, parameter_names: Collection[str]) -> None:
    """Reject placeholders in the keys of `site`. `parameter_names` are those of the groups that use it."""
    _reject_job_key_placeholders(site, locate_key, parameter_names)
    for variable, value in site.env:
        fix_hint = "Move the variable to a group's `env`, or use a literal value."
        _reject_placeholders([value], locate_key(f"env.{variable}"), parameter_names, fix_hint)
    _reject_placeholders([site.directory], locate_key("directory"), parameter_names, "Use a literal path.")
    for name, path in site.paths:
        _reject_placeholders([path], locate_key(f"paths.{name}"), parameter_names, "Use a variable, such as $USER.")
    for app, path in site.apps:
        _reject_placeholders(
            [path], locate_key(f"apps.{app}"), parameter_names, "Use a literal path, or put it in `command`."
        )


def validate_notify_placeholders(command: str, location: SourceLocation, parameter_names: Collection[str]) -> None:
    _reject_placeholders([command], location, parameter_names, "It runs for the whole run: use $SITEPILOT_MESSAGE.")


def _reject_job_key_placeholders(
    keys: JobKeys | Site, locate_key: KeyLocator, parameter_names: Collection[str]
) -> None:
    fix_hint = "It applies to a whole job: use a literal value, with one group for each value."
    _reject_placeholders([keys.queue or ""], locate_key("queue"), parameter_names, fix_hint)
    _reject_placeholders([keys.account or ""], locate_key("account"), parameter_names, fix_hint)
    _reject_placeholders(keys.directives, locate_key("directives"), parameter_names, fix_hint)
    fix_hint = "It runs once per job: move that line to `command`. To keep literal braces, quote the name: {'name'}."
    _reject_placeholders([keys.setup], locate_key("setup"), parameter_names, fix_hint)


def _reject_placeholders(
    texts: Iterable[str], location: SourceLocation, parameter_names: Collection[str], fix_hint: str
) -> None:
    for text in texts:
        if reference := find_parameter_reference(
            text, {*parameter_names, CORES_PLACEHOLDER, RANKS_PLACEHOLDER, "username"}
        ):
            raise location.build_error(f"{reference} is not substituted in this key. {fix_hint}")
