"""Renders a group's `site_inputs`, and selects the sites that define the `paths` that it uses."""

import re
from collections.abc import Collection, Mapping

from msgspec import UNSET

from sitepilot_engine.catalog.placeholder_syntax import find_placeholder_names
from sitepilot_engine.catalog.task_index import GroupDeclaration
from sitepilot_engine.catalog.templates.placeholders import PathTemplate
from sitepilot_engine.config.file_schema import GroupKeys, SweepKeys
from sitepilot_engine.errors import ConfigError
from sitepilot_engine.model.plan import Site, SiteInput, Value
from sitepilot_engine.shell_quoting import get_home_prefix


class SiteInputTemplates:
    """The site inputs of one group on a site whose `paths` are `site_paths`."""

    def __init__(
        self, raw_paths: Collection[str], parameter_names: Collection[str], site_paths: Mapping[str, str]
    ) -> None:
        self._site_paths = site_paths
        self._templates = [PathTemplate(raw_path, [*parameter_names, *site_paths]) for raw_path in raw_paths]

    def render(self, parameters: Mapping[str, Value]) -> list[SiteInput]:
        """An input that is one empty cell is left out."""
        values = {**self._site_paths, **parameters}
        return [
            SiteInput(template.raw_text, path, template.is_glob)
            for template in self._templates
            if (path := template.render(values)) != "."
        ]


def validate_site_inputs(site: Site, raw_paths: Collection[str], parameters: Mapping[str, Value]) -> None:
    """Reject a path of the task with `parameters` that is relative: a task's directory starts empty."""
    absolute_paths = {name: f"/{name}" for name, _ in site.paths}
    for site_input in SiteInputTemplates(raw_paths, parameters, absolute_paths).render(parameters):
        if not (site_input.path.startswith("/") or get_home_prefix(site_input.path)):
            raise ConfigError(
                f'"{site_input.path}" is not an absolute path. Start it with /, ~ or a placeholder from the site\'s '
                "`paths`, which may contain variables."
            )


def find_implicit_site_inputs(keys: GroupKeys) -> dict[str, str]:
    """Map the placeholder of each glob on a site to that site, if the command has it and `site_inputs` does not."""
    sites = {
        f"{{{name}}}": sweep.site
        for name, sweep in keys.sweep.items()
        if isinstance(sweep, SweepKeys) and sweep.site is not UNSET
    }
    return {text: site for text, site in sites.items() if text in keys.command and text not in keys.site_inputs}


def get_path_names(sites: Collection[Site]) -> list[str]:
    return list(dict.fromkeys(name for site in sites for name, _ in site.paths))


def select_group_sites(
    declaration: GroupDeclaration,
    parameter_names: Collection[str],
    sites: Mapping[str, Site],
    path_names: Collection[str],
) -> dict[str, Site]:
    """Return the `sites` that the group allows, and that define each of `path_names` that it uses."""
    keys, location = declaration.keys, declaration.location
    allowed_names = (find_implicit_site_inputs(keys).values() or sites) if keys.sites is UNSET else keys.sites
    sites = {name: site for name, site in sites.items() if name in allowed_names}
    if not path_names or declaration.list_directory:
        return dict(sites)
    undefined_names = {}
    for name, site in sites.items():
        env = keys.env | (keys.on[name].env if name in keys.on else {})
        texts = (re.sub(r"\$\{\w+\}", "", str(text)) for text in (keys.command, *keys.site_inputs, *env.values()))
        used_names = find_placeholder_names(*texts).intersection(path_names)
        if ambiguous_names := used_names.intersection(parameter_names):
            raise location.build_error(
                f"{{{min(ambiguous_names)}}} is a parameter and one of a site's `paths`. Rename one."
            )
        undefined_names[name] = used_names.difference(dict(site.paths))
    if sites and all(undefined_names.values()):
        missing_keys = " or ".join(f"sites.{name}.paths.{min(names)}" for name, names in undefined_names.items())
        raise location.build_error(f"none of its sites has the `paths` that it uses. Set {missing_keys}.")
    return {name: site for name, site in sites.items() if not undefined_names[name]}
