"""Converts a Swift pool to a [sites.NAME] table."""

import math
import re
from decimal import Decimal
from typing import Any

from msgspec import ValidationError

from sitepilot_engine.config.file_schema import MAX_COUNT
from sitepilot_engine.config.sites import UNFILLED_PLACEHOLDER_PATTERN, resolve_site
from sitepilot_engine.config.source_location import SourceLocation
from sitepilot_engine.errors import ConfigError
from sitepilot_engine.importers.swift.parsers import PoolElement, SwiftPool
from sitepilot_engine.importers.swift.toml_writer import TomlSection
from sitepilot_engine.model.scheduler_registry import BATCH_SCHEDULER_NAMES, SCHEDULERS

_SCHEDULERS_BY_PROVIDER = {provider: name for name, entry in SCHEDULERS.items() for provider in entry.swift_providers}
_GLOBUS_PROVIDERS = ("gt2", "gt4", "gt5", "gram", "globus")
_SSH_PROVIDERS = ("ssh", "ssh-cl")
_URL_PATTERN = re.compile(r"(?:[\w+-]+://)?([^/:]*)(?::(\d+))?(?:/(?:jobmanager-(\w+))?)?")
_NUMBER_PATTERN = re.compile(r"[+-]?(\d{1,12}\.?\d{0,12}|\.\d{1,12})([eE][+-]?\d)?", re.ASCII)


def convert_walltime(raw_text: str) -> str | None:
    """Convert Swift's M, H:M or H:M:S to H:MM:SS, or return None. "2" is two minutes, and "10:00" is ten hours."""
    if not re.fullmatch(r"\d{1,6}(:\d{1,6}){0,2}", raw_text, re.ASCII):
        return None
    parts = [int(part) for part in raw_text.split(":")]
    total_seconds = (
        parts[0] * 60
        if len(parts) == 1
        else sum(part * unit_seconds for part, unit_seconds in zip(parts, (3600, 60, 1), strict=False))
    )
    return f"{total_seconds // 3600}:{total_seconds // 60 % 60:02d}:{total_seconds % 60:02d}"


class SiteSection(TomlSection):
    def set_value(self, key: str, value: Any, source: object) -> None:
        """Set `key`, extending a list or table. If the loader would reject `value`, record `source` as unsupported."""
        filled_value = UNFILLED_PLACEHOLDER_PATTERN.sub("value", value) if isinstance(value, str) else value
        try:
            resolve_site("site", {"scheduler": "htcondor", key: filled_value}, lambda key: SourceLocation("/"))
        except ConfigError, ValidationError:
            self.unsupported_settings.append(str(source))
            return
        if isinstance(value, dict):
            self.values.setdefault(key, {}).update(value)
        elif isinstance(value, list):
            self.values.setdefault(key, []).extend(value)
        else:
            self.values[key] = value
        if placeholder := UNFILLED_PLACEHOLDER_PATTERN.search(value if isinstance(value, str) else ""):
            self.notes.append(f"FILL IN: replace {placeholder[0]} in {key}.")


class PoolSection(SiteSection):
    def __init__(self, name: str, pool: SwiftPool, default_throttle: str) -> None:
        """Convert `pool`. `default_throttle` applies if it has no jobThrottle profile."""
        super().__init__("sites", name)
        self._uses_pilot_jobs = False
        if name != pool.handle:
            self.notes.append(f'In Swift this was the pool "{pool.handle}".')
        execution = next((child for child in pool.elements if child.tag in ("execution", "jobmanager")), None)
        self._convert_execution(execution)
        self._profiles = {
            (child.attributes.get("namespace", "").lower(), child.attributes.get("key", "").lower()): child.text
            for child in pool.elements
            if child.tag == "profile"
        }
        self._convert_throttle(self._profiles.get(("karajan", "jobthrottle"), default_throttle))
        for element in pool.elements:
            if element.tag == "workdirectory" and element.text:
                self.set_value("workdir", _convert_variables(element.text), element)
            elif element.tag == "profile":
                self._convert_profile(element)
            elif element is not execution:
                self.unsupported_settings.append(str(element))

    def _convert_execution(self, element: PoolElement | None) -> None:
        attributes = element.attributes if element else {}
        provider = "gt2" if element and element.tag == "jobmanager" else attributes.get("provider", "").lower()
        *access_methods, job_manager = attributes.get("jobmanager", "").lower().split(":")
        self._uses_pilot_jobs = provider.startswith("coaster")
        access_method = (access_methods[0] if access_methods else "local") if self._uses_pilot_jobs else provider
        url = _URL_PATTERN.match(attributes.get("url", ""))
        assert url  # every part is optional
        is_remote = access_method in _GLOBUS_PROVIDERS + _SSH_PROVIDERS
        job_manager = (job_manager or (url[3] or "local").lower()) if is_remote or self._uses_pilot_jobs else provider
        if job_manager in _SCHEDULERS_BY_PROVIDER:
            self.values["scheduler"] = _SCHEDULERS_BY_PROVIDER[job_manager]
        else:
            self.values["scheduler"] = "_SCHEDULER_"
            self.notes.append(
                f'FILL IN: replace _SCHEDULER_. "{job_manager}" is not supported; '
                f"use one of {', '.join(BATCH_SCHEDULER_NAMES)}."
            )
        if is_remote or provider == "coaster-persistent":
            self.set_value("host", "_HOST_" if url[1].lower() in ("", "none") else _convert_variables(url[1]), element)
            if "host" not in self.values:
                self.set_value("host", "_HOST_", element)
        if access_method in _GLOBUS_PROVIDERS:
            self.notes.append("CHECK: this was a Globus gateway. Set host to the machine that you log in to by SSH.")
        elif is_remote and url[2] not in (None, "22"):
            self.notes.append(f"CHECK: Swift used port {url[2]}. Give this host that Port in ~/.ssh/config.")
        if element:
            self.notes.append(f"From {element}")

    def _convert_throttle(self, throttle: str) -> None:
        if _NUMBER_PATTERN.fullmatch(throttle) and Decimal(throttle) >= 0:
            self.values["slots"] = min(math.ceil(Decimal(throttle) * 100 + 1), MAX_COUNT)
            self.notes.append(f"slots is the maximum that jobThrottle = {throttle} allowed.")
        else:
            self.notes.append(f"CHECK: jobThrottle was {throttle}. Set slots to the maximum of concurrent tasks.")
        capacity_factors = [
            self._profiles.get(("globus", "slots"), "20"),
            self._profiles.get(("globus", "maxnodes"), ""),
            self._profiles.get(("globus", "jobspernode")) or self._profiles.get(("globus", "workerspernode"), "1"),
        ]
        if self._uses_pilot_jobs and all(map(_is_positive_integer, capacity_factors)):
            pilot_capacity = math.prod(map(int, capacity_factors))
            if pilot_capacity < self.values.get("slots", MAX_COUNT):
                self.notes.append(
                    f"CHECK: its pilot jobs ran only {pilot_capacity} tasks at once (slots x maxNodes x jobsPerNode)."
                )

    def _convert_profile(self, element: PoolElement) -> None:
        key, value = element.attributes.get("key", ""), element.text
        scheduler = self.values["scheduler"]
        family, _, option = key.partition(".")
        has_batch_pilots = self._uses_pilot_jobs and scheduler != "local"
        match element.attributes.get("namespace", "").lower(), key.lower():
            case "karajan", "jobthrottle":
                pass
            case "karajan", "initialscore" if _NUMBER_PATTERN.fullmatch(value):
                # Swift's weight is 100 ** x, for an x from -1 to 1.
                self.set_value("initial_score", round(0.5 + math.atan(float(value) / 5) / math.pi, 2), element)
            case "env", _:
                self.set_value("env", {key: value}, element)
                if "{env." in value:
                    self.notes.append(f"CHECK: {key} is not expanded. Replace its {{env.…}} with the value.")
            case "globus", "queue" | "project" as lower_key if value:
                self.set_value("queue" if lower_key == "queue" else "account", _convert_variables(value), element)
            case "globus", "maxwalltime" if convert_walltime(value):
                self.notes.append(f'{key} = {value}: in each [[tasks]], write walltime = "{convert_walltime(value)}".')
            case "globus", "maxtime" if has_batch_pilots and _is_positive_integer(value):
                self.set_value("max_walltime", f"{value}s", element)
            case "globus", "jobspernode" | "workerspernode" if has_batch_pilots and _is_positive_integer(value):
                self.set_value("node_cores", int(value), element)
            case "globus", "jobtype" if scheduler == "htcondor" and value.lower() == "nonshared":
                self.set_value("shared_files", False, element)
            case "globus", "slurm.exclusive" if scheduler == "slurm":
                if value.lower() == "true":
                    self.set_value("directives", ["--exclusive"], element)
                else:
                    self.notes.append(f"{key} = {value}: nodes are shared unless a directive says otherwise.")
            case "globus", _ if option and (family.lower(), scheduler) == ("condor", "htcondor"):
                self.set_value("directives", [f"{option} = {value}"], element)
            case "globus", _ if option and family.lower() == scheduler == "slurm":
                self.set_value("directives", [f"--{option}={value}" if value else f"--{option}"], element)
            case _:
                self.unsupported_settings.append(str(element))


def _is_positive_integer(text: str) -> bool:
    return re.fullmatch(r"[1-9][0-9]{0,8}", text) is not None


def _convert_variables(text: str) -> str:
    """Convert Swift's variables in `text` to ~ or {username}, and all others to unfilled placeholders."""
    text = re.sub(r"\A\{(?:env\.HOME|user\.home)\}", "~", text)
    text = re.sub(r"\{(?:env\.USER|env\.LOGNAME|user\.name)\}", "{username}", text) if "/" in text else text
    return re.sub(r"\{(?!username\})(?:env\.)?([^{}]*)\}", _format_unfilled_placeholder, text)


def _format_unfilled_placeholder(match: re.Match[str]) -> str:
    return f"_{re.sub('[^A-Z]+', '_', match[1].upper()).strip('_') or 'VALUE'}_"
