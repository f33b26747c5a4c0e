"""Looks up the site inputs of tasks, and the matches of globs, through a site's session."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from functools import cache
from itertools import batched
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.catalog.parameters.sweeps import SiteGlobExpander
from sitepilot_engine.catalog.templates.placeholders import PathTemplate
from sitepilot_engine.errors import ConfigError
from sitepilot_engine.model.login_prompts import PromptCallback, decline_prompt
from sitepilot_engine.model.plan import Site
from sitepilot_engine.shell_quoting import anchor_at_home
from sitepilot_engine.site_io.session import SiteSession
from sitepilot_engine.staging.script_runner import ScriptRunner
from sitepilot_engine.staging.site_files import LibraryRunner, SiteFileReader, SiteInputVersions
from sitepilot_engine.transport.interface import ConnectionFailure

_TASKS_PER_QUERY = 2000


class SiteInputReader:
    """It is not thread-safe."""

    def __init__(self, expanded_paths: Mapping[str, str], run_script: LibraryRunner) -> None:
        self._paths, self._file_reader = expanded_paths, SiteFileReader(run_script)

    @classmethod
    def from_session(cls, session: SiteSession) -> Self:
        """`session` must have connected."""
        return cls(session.paths, ScriptRunner(session.transport, "/").run_script)

    def iter_versions(
        self, catalog: Catalog, group: str, task_numbers: Iterable[int]
    ) -> Iterator[tuple[int, SiteInputVersions]]:
        """Yield each of `task_numbers`, in order, with the current versions of its site inputs."""
        templates = catalog.compile_site_inputs(group, self._paths)
        for numbers in batched(task_numbers, _TASKS_PER_QUERY, strict=False):
            task_inputs = [templates.render(catalog.get_parameters(group, number)) for number in numbers]
            versions = self._file_reader.read_versions(each for inputs in task_inputs for each in inputs)
            for number, inputs in zip(numbers, task_inputs, strict=True):
                yield number, {each: versions.get(each) for each in inputs}


def find_missing_path(versions: SiteInputVersions) -> str:
    """Return the path of the first missing input, or ""."""
    return next((site_input.path for site_input, version in versions.items() if version is None), "")


def create_glob_expander(prompt_user: PromptCallback | None) -> SiteGlobExpander:
    """Return a function that logs in to a site and expands a glob there, once for each site and glob."""

    @cache
    def expand_glob(site: Site, pattern: str) -> list[str]:
        with closing(SiteSession(replace(site, workdir=""), "", Path())) as session:
            try:
                session.connect(prompt_user or decline_prompt)
                template = PathTemplate(pattern, session.paths)
                file_reader = SiteFileReader(ScriptRunner(session.transport, "/").run_script)
                return file_reader.expand_glob(anchor_at_home(template.render(session.paths)))
            except ConnectionFailure as error:
                raise ConfigError(f"the glob cannot be expanded on {site.name}: {error}") from None

    return expand_glob
