"""Expands `from_group` sweeps from the manifests of their producers."""

import posixpath
from collections.abc import Callable
from functools import partial

from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.catalog.task_index import OutputSweep
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.task_table import DONE
from sitepilot_engine.core.tasks.expansion import ExpansionResult, apply_expansion, decide_expansion
from sitepilot_engine.errors import ConfigError
from sitepilot_engine.staging.manifests import DIRECTORY_VERSION
from sitepilot_engine.staging.path_patterns import compile_glob, get_parent, iter_ancestors
from sitepilot_engine.staging.run_files import RunFiles


def expand_due_groups(
    state: CoreState, catalog: Catalog, get_files: Callable[[], RunFiles], replace_catalog: Callable[[Catalog], None]
) -> None:
    """Expand each pending group whose producers have ended.

    Tasks are released only by a pass that finds the stored catalog current, so a crash at any point is harmless.
    """
    match_outputs = partial(_match_outputs, state, get_files)
    while True:
        next_catalog, results = _expand_groups(state, catalog, match_outputs)
        if not results:
            return
        if next_catalog is catalog:
            for name, result in results.items():
                apply_expansion(state, state.groups[name], result)
        else:
            replace_catalog(catalog := next_catalog)


def _expand_groups(
    state: CoreState, catalog: Catalog, match_outputs: Callable[[OutputSweep], set[str]]
) -> tuple[Catalog, dict[str, ExpansionResult]]:
    """Return the catalog with the due groups expanded, and the result of each. `state` is not changed."""
    results: dict[str, ExpansionResult] = {}
    for name in (table.name for table in state.table_index.expandable_tables if table.expansion == "pending"):
        expansion = decide_expansion(state, state.groups[name], results, is_expanded=catalog.is_expanded(name))
        if expansion == "pending":
            continue
        results[name] = ExpansionResult(expansion)
        if expansion == "current":
            try:
                catalog = catalog.expand_group(name, match_outputs)
            except ConfigError as error:
                results[name] = ExpansionResult("failed", str(error).removesuffix("."))
    return catalog, results


def _match_outputs(state: CoreState, get_files: Callable[[], RunFiles], sweep: OutputSweep) -> set[str]:
    """Return the matching files and directories of the done tasks. A final slash matches only directories."""
    run_files, paths = get_files(), set[str]()
    for index in state.groups[sweep.source_group].table.find_indexes(DONE):
        for file in run_files.get_manifest(sweep.source_group, index + 1).files:
            is_excluded = sweep.pattern.endswith("/") and file.version != DIRECTORY_VERSION
            paths.update(iter_ancestors(get_parent(file.path) if is_excluded else file.path))
    return set(filter(compile_glob(posixpath.normpath(sweep.pattern)).match, paths - {"."}))
