"""Combines Swift's configuration files into the text of one TOML file."""

import os
import re
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from sitepilot_engine.config import limits
from sitepilot_engine.config.source_location import SourceLocation
from sitepilot_engine.config.text_files import iter_lines, open_text_file
from sitepilot_engine.errors import ConfigError
from sitepilot_engine.importers.conversion import format_comment
from sitepilot_engine.importers.swift import parsers
from sitepilot_engine.importers.swift.parsers import SwiftPool, TransformationEntry
from sitepilot_engine.importers.swift.pools import PoolSection, SiteSection, convert_walltime
from sitepilot_engine.importers.swift.toml_writer import TomlSection

_THROTTLE_PROPERTY = "throttle.score.job.factor"
_DEFAULT_THROTTLE = "0.2"


def convert_swift_files(files: Sequence[Path]) -> str:
    """Return TOML that loads once its unfilled placeholders are replaced. Unsupported settings become comments."""
    pools: list[SwiftPool] = []
    transformations: list[TransformationEntry] = []
    properties: dict[str, str] = {}
    unsupported_settings: list[str] = []
    for path in files:
        location = SourceLocation(os.path.abspath(path))
        with open_text_file(location, limits.MAX_TOML_BYTES) as file, location.annotate_errors():
            text = "".join(iter_lines(file))
            if path.suffix.lower() == ".toml":
                raise ConfigError("this file is already TOML. Pass it to `sitepilot check` or `sitepilot run`.")
            if path.suffix.lower() == ".xml" or text.lstrip().startswith("<"):
                file_pools, other_elements = parsers.parse_pools(text)
                pools += file_pools
                unsupported_settings += map(str, other_elements)
            elif path.suffix.lower() == ".properties" or parsers.is_properties_format(text):
                properties |= parsers.parse_properties(text)
            else:
                transformations += parsers.parse_transformations(text)
    if not (pools or transformations or properties):
        raise ConfigError("There is nothing to import. Name Swift's sites.xml, tc.data or swift.properties.")

    throttle = properties.pop(_THROTTLE_PROPERTY, _DEFAULT_THROTTLE) if pools else _DEFAULT_THROTTLE
    sections: list[SiteSection] = []
    sections_by_handle: dict[str, SiteSection] = {}
    for pool in pools:
        sections.append(PoolSection(_choose_unique_name(pool.handle, sections), pool, throttle))
        sections_by_handle[pool.handle] = sections[-1]
    for transformation in transformations:
        if transformation.site not in sections_by_handle and not pools:
            sections.append(_build_site_without_pool(_choose_unique_name(transformation.site, sections)))
            sections_by_handle[transformation.site] = sections[-1]
        if transformation.site in sections_by_handle:
            _add_transformation(sections_by_handle[transformation.site], transformation)
        else:
            unsupported_settings.append(
                " ".join(
                    [
                        transformation.site,
                        transformation.name,
                        transformation.path,
                        *transformation.extra_fields,
                        "(no such pool)",
                    ]
                )
            )

    header = format_comment(
        f"Imported from {', '.join(path.name for path in files)}. Look for FILL IN and CHECK below."
    )
    footer = "".join(format_comment(f"No equivalent: {text}") for text in unsupported_settings)
    return "\n".join(
        filter(
            None, [header, str(_build_policy_section(properties)) if properties else "", *map(str, sections), footer]
        )
    )


def _choose_unique_name(handle: str, sections: Sequence[TomlSection]) -> str:
    stem = re.sub(r"[^\w.-]+", "-", handle, flags=re.ASCII).strip(".-")[:56] or "site"
    used_names = {section.path[-1] for section in sections}
    return next(
        name
        for suffix_number in count(1)
        if (name := stem if suffix_number == 1 else f"{stem}-{suffix_number}") not in used_names
    )


def _build_site_without_pool(name: str) -> SiteSection:
    section = SiteSection("sites", name)
    if name.lower() not in ("local", "localhost"):  # without `host`, its tasks would run on this machine
        section.set_value("host", "_HOST_", name)
        section.notes.append("tc.data does not give this site's host. Import it together with sites.xml.")
    return section


def _add_transformation(section: SiteSection, transformation: TransformationEntry) -> None:
    section.set_value(
        "apps", {transformation.name: transformation.path}, f"{transformation.name} {transformation.path}"
    )
    for extra_field in transformation.extra_fields:
        walltime_match = re.search(r'maxwalltime\s*=\s*"?([\d:]+)', extra_field, re.IGNORECASE)
        if walltime_match and (walltime := convert_walltime(walltime_match[1])):
            section.notes.append(
                f'{transformation.name} had {extra_field}: in its [[tasks]], write walltime = "{walltime}".'
            )
        else:
            section.unsupported_settings.append(f"{transformation.name} had {extra_field}")


def _build_policy_section(properties: dict[str, str]) -> TomlSection:
    section = TomlSection("policy")
    for key, value in properties.items():
        if key == "execution.retries" and re.fullmatch(r"[0-9]{1,6}", value):
            section.values["retries"] = int(value)
        elif key == "lazy.errors" and value.lower() in ("true", "false"):
            section.values["keep_going"] = value.lower() == "true"
        elif key == _THROTTLE_PROPERTY:
            section.notes.append(f"{key} = {value} sets slots for pools. Import it together with sites.xml.")
        else:
            section.unsupported_settings.append(f"{key} = {value}")
    return section
