"""Checks which tasks have their `site_inputs` on each site, and that every task has them on some site."""

import threading
from collections.abc import Iterator

from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.formatting import format_count
from sitepilot_engine.preflight.results import CheckStep
from sitepilot_engine.site_io.session import SiteSession
from sitepilot_engine.site_io.site_inputs import SiteInputReader, find_missing_path

_STEP_NAME = "site inputs"


class SiteInputCheck:
    """The checks of all sites share one instance."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._lock = threading.Lock()
        self._missing_paths: dict[str, dict[str, dict[int, str]]] = {}  # by group, site and task number

    def iter_steps(self, session: SiteSession) -> Iterator[CheckStep]:
        reader = SiteInputReader.from_session(session)
        for name, group in self._catalog.plan.groups.items():
            if group.site_inputs and session.site.name in group.requirements:
                task_numbers = range(1, self._catalog.count_tasks(name) + 1)
                versions_by_task = reader.iter_versions(self._catalog, name, task_numbers)
                missing_paths = {
                    number: path for number, versions in versions_by_task if (path := find_missing_path(versions))
                }
                yield from self._evaluate_group(name, session.site.name, missing_paths)

    def _evaluate_group(self, name: str, site_name: str, missing_paths: dict[int, str]) -> Iterator[CheckStep]:
        """The site that reports last also reports the tasks that no site can run."""
        group, task_count = self._catalog.plan.groups[name], self._catalog.count_tasks(name)
        with self._lock:
            paths_by_site = self._missing_paths[name] = self._missing_paths.get(name, {}) | {site_name: missing_paths}
        message = f"present for {task_count - len(missing_paths):,} of {format_count(task_count, 'task')} of {name}"
        if not missing_paths:
            yield CheckStep(_STEP_NAME, "ok", message)
        elif len(group.requirements) > 1:
            message += f"; {site_name} lacks {next(iter(missing_paths.values()))}"
            yield CheckStep(_STEP_NAME, "warning", message, "The other tasks can run only on other sites.")
        numbers = [number for number in missing_paths if all(number in paths for paths in paths_by_site.values())]
        if numbers and len(paths_by_site) == len(group.requirements):
            locations = ", ".join(f"{site} lacks {paths[numbers[0]]}" for site, paths in sorted(paths_by_site.items()))
            yield CheckStep(
                _STEP_NAME,
                "warning" if group.after else "failed",  # a predecessor may write them
                f"no site has those of {format_count(len(numbers), 'task')}, such as "
                f"{self._catalog.format_task_id(name, numbers[0])}: {locations}",
                "Copy the files to a site, or fix `site_inputs` or the site's `paths`.",
            )
