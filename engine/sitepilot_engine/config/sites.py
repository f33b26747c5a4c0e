"""Validates a site's merged keys and converts them to a `Site`."""

import os
import re
from typing import Any

import msgspec
from msgspec import UNSET

from sitepilot_engine.config.file_schema import JobKeys, SiteKeys
from sitepilot_engine.config.source_location import KeyLocator, SourceLocation
from sitepilot_engine.config.units import parse_duration, parse_size
from sitepilot_engine.errors import suggest_nearest
from sitepilot_engine.model.plan import PYTHON_VARIABLE, Site
from sitepilot_engine.model.scheduler_registry import FILE_TRANSFER_SCHEDULER_NAMES, SCHEDULERS
from sitepilot_engine.shell_quoting import VARIABLE_PATTERN, anchor_at_home, get_home_prefix

LOCAL_SITE_NAME = "local"  # this machine, which needs no configuration
# The sites that `--site` can name without a file. Each has the name of its scheduler.
BUILT_IN_SITE_NAMES = (LOCAL_SITE_NAME, "allocation")
DEFAULT_REMOTE_SLOTS = 4  # an SSH host without a scheduler may have other users
DEFAULT_BATCH_SLOTS = 32
# Text such as _HOST_, which a site template or `sitepilot import` leaves for the user to replace.
UNFILLED_PLACEHOLDER_PATTERN = re.compile(r"(?<![A-Za-z0-9_])_[A-Z][A-Z_]*_(?![A-Za-z0-9_])")
_NAME_PATTERN = re.compile(r"\w[\w.-]{0,63}", re.ASCII)


def validate_name(name: str, location: SourceLocation) -> None:
    if not _NAME_PATTERN.fullmatch(name):
        raise location.build_error(
            "a name is up to 64 ASCII letters, digits, _, . or -, with no . or - first. Rename it."
        )


def parse_seconds(duration: str | float, location: SourceLocation) -> float:
    """Return `duration` in seconds. It is a number of seconds, or a string with units."""
    with location.annotate_errors():
        return parse_duration(duration) if isinstance(duration, str) else duration


def validate_job_keys(keys: JobKeys, locate_key: KeyLocator) -> None:
    """Reject line breaks and invalid variable names, which would become commands in a job script."""
    for key, texts in {"queue": [keys.queue], "account": [keys.account], "directives": keys.directives}.items():
        if any(text and re.search(r"[\x00-\x08\x0a-\x1f\x7f]", text) for text in texts):
            raise locate_key(key).build_error(
                "the value must be one line. Give each directive as its own item of `directives`."
            )
    for name, value in keys.env.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise locate_key("env").build_error(
                f'"{name}" is not a valid variable name. Use letters, digits and _, and no digit first.'
            )
        if re.search(rf"(?:^|:)\$(?:{name}|\{{{name}\}})(?::|$)", str(value)):
            raise locate_key("env").build_error(
                f"values are literal, so ${name} is not expanded. Put `export {name}=…` in `setup`."
            )


def create_default_site(name: str = LOCAL_SITE_NAME) -> Site:
    return resolve_site(name, {"scheduler": name}, lambda key: SourceLocation(""))


def resolve_site(name: str, table: dict[str, Any], locate_key: KeyLocator) -> Site:
    """Validate the TOML `table` of site `name`, and apply defaults, units and relative paths."""
    keys = msgspec.convert(table, SiteKeys)
    validate_name(name, locate_key(""))
    validate_job_keys(keys, locate_key)
    _validate_site_keys(keys, locate_key)
    if "scheduler" not in table and (key := next(filter(table.get, ("queue", "account", "directives")), None)):
        host_description = f"on {keys.host} itself" if keys.host else "on this machine"
        raise locate_key(key).build_error(
            f"this key requires a scheduler; without one, tasks would run {host_description}. Add `scheduler`."
        )
    values: dict[str, Any] = keys.get_explicit_values()
    for key in values.keys() & {
        "ahead",
        "max_walltime",
        "status_interval",
        "min_status_interval",
        "kill_grace",
        "file_grace",
    }:
        values[key] = parse_seconds(values[key], locate_key(key))
        if not values[key] and key in ("max_walltime", "status_interval"):
            raise locate_key(key).build_error("the duration must be greater than zero.")
    if keys.node_memory is not UNSET:
        with locate_key("node_memory").annotate_errors():
            values["node_memory"] = parse_size(keys.node_memory)
    if keys.ssh_config:
        values["ssh_config"] = locate_key("ssh_config").resolve_path(keys.ssh_config)
    if keys.workdir and not keys.host and not keys.workdir.startswith("~") and not VARIABLE_PATTERN.match(keys.workdir):
        values["workdir"] = locate_key("workdir").resolve_path(keys.workdir)
    if keys.directory:
        values["directory"] = resolve_site_path(keys.directory, keys.host, locate_key("directory").directory)
    variables = keys.env | ({PYTHON_VARIABLE: values.pop("python")} if "python" in values else {})
    values["env"] = tuple((variable, str(value)) for variable, value in variables.items())
    values["apps"] = tuple(
        (app, resolve_site_path(path, keys.host, locate_key(f"apps.{app}").directory) if "/" in path else path)
        for app, path in keys.apps.items()
    )
    values["paths"] = tuple(
        (
            name,
            path
            if VARIABLE_PATTERN.match(path)
            else resolve_site_path(path, keys.host, locate_key(f"paths.{name}").directory),
        )
        for name, path in keys.paths.items()
    )
    unscheduled_slot_count = DEFAULT_REMOTE_SLOTS if keys.host else os.process_cpu_count() or 1
    values.setdefault("slots", unscheduled_slot_count if keys.scheduler == "local" else DEFAULT_BATCH_SLOTS)
    return Site(name=name, has_default_slots=keys.slots is UNSET, **values)


def resolve_site_path(path: str, host: str, local_directory: str) -> str:
    """Resolve a relative `path` against the home directory on `host` or, without a host, against `local_directory`."""
    return (
        anchor_at_home(path)
        if host or os.path.isabs(path) or get_home_prefix(path)
        else os.path.normpath(os.path.join(local_directory, path))
    )


def _validate_site_keys(keys: SiteKeys, locate_key: KeyLocator) -> None:
    for key in ("host", "workdir", "directory", "queue", "account"):
        text = getattr(keys, key) or ""
        if placeholder := UNFILLED_PLACEHOLDER_PATTERN.search(text):
            raise locate_key(key).build_error(
                f"{placeholder[0]} is an unfilled placeholder. Replace it with this site's {key}."
            )
        if "\n" in text:
            raise locate_key(key).build_error("the value must be one line.")
    if keys.host and not re.fullmatch(r"[\w\[][\w.@:%+\[\]/\\-]*", keys.host):
        raise locate_key("host").build_error(
            f'"{keys.host}" is not a host. Write an alias of your SSH config, or user@host.'
        )
    for placeholder_name in re.findall(r"(?<!\$)\{([^{}]*)\}", keys.workdir):
        if placeholder_name != "username":
            raise locate_key("workdir").build_error(
                f"only {{username}} is allowed in this key, not {{{placeholder_name}}}."
                f"{suggest_nearest(placeholder_name, ['username'])}"
            )
    if keys.workdir.startswith("~") and not get_home_prefix(keys.workdir.replace("~{username}", "~", 1)):
        raise locate_key("workdir").build_error(
            f'"{keys.workdir}" must start with ~/ or ~USER/. Write ./~ for a literal tilde.'
        )
    if not keys.shared_files and keys.scheduler not in FILE_TRANSFER_SCHEDULER_NAMES:
        scheduler_names = " or ".join(f'"{name}"' for name in FILE_TRANSFER_SCHEDULER_NAMES)
        raise locate_key("shared_files").build_error(
            f"only scheduler = {scheduler_names} works without shared files. Remove this key."
        )
    if keys.job_nodes and not SCHEDULERS[keys.scheduler].supports_job_nodes:
        scheduler_names = " or ".join(f'"{name}"' for name, entry in SCHEDULERS.items() if entry.supports_job_nodes)
        raise locate_key("job_nodes").build_error(f"this key requires scheduler = {scheduler_names}. Remove it.")
    for key in ("host", "queue", "account", "directives", "ahead") if keys.scheduler == "allocation" else ():
        if getattr(keys, key):
            raise locate_key(key).build_error(
                'scheduler = "allocation" uses the job that sitepilot runs in, and submits none. Remove this key.'
            )
    for name, path in keys.paths.items():
        if not re.fullmatch(r"(?!(?:cores|ranks)$)[^\W\d][\w-]*", name) or not re.fullmatch(r"[^\0\n]+", path):
            raise locate_key(f"paths.{name}").build_error(
                'expected a placeholder name other than cores and ranks, and a path: { reads = "$SCRATCH/reads" }.'
            )
    for app, path in keys.apps.items():
        if not re.fullmatch(r"[\w.+:@%-]+", app) or not path:
            raise locate_key(f"apps.{app}").build_error(
                'expected a program name and its path, such as { blastn = "/opt/bin/blastn" }.'
            )
