"""Shell completion callbacks for the names of runs, sites, nodes, groups and tasks."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import click

from sitepilot_engine.errors import UsageError
lazy from sitepilot_engine.api.run_handle import RunHandle
lazy from sitepilot_engine.api.runs import list_runs, open_run
lazy from sitepilot_engine.api.sites import list_site_names

_MAX_TASKS_PER_GROUP = 100

type CandidateSource = Callable[[click.Context, str], Iterable[str]]
type CompletionCallback = Callable[[click.Context, click.Parameter, str], list[str]]


def _create_callback(*sources: CandidateSource) -> CompletionCallback:
    """Return a click callback that lists the candidates of `sources` that start with the typed prefix."""

    def list_matches(context: click.Context, parameter: click.Parameter, prefix: str) -> list[str]:
        try:
            return [name for source in sources for name in source(context, prefix) if name.startswith(prefix)]
        except UsageError, OSError:
            return []

    return list_matches


def _open_selected_run(context: click.Context) -> RunHandle:
    return open_run(context.params.get("run_path"))


def _get_run_sites(context: click.Context, prefix: str) -> Iterable[str]:
    return _open_selected_run(context).get_status().sites


def _get_configured_sites(context: click.Context, prefix: str) -> Iterable[str]:
    paths = context.params.get("config_paths") or [Path(argument) for argument in context.args]
    if context.command.name == "resume" and not paths:
        return _get_run_sites(context, prefix)
    return list_site_names(paths)


def _iter_failure_domains(context: click.Context, prefix: str) -> Iterator[str]:
    for site_name, site in _open_selected_run(context).get_status().sites.items():
        yield site_name
        yield from (f"{site_name}/{node}" for node in site.nodes)


def _list_task_ids(context: click.Context, prefix: str) -> list[str]:
    return _open_selected_run(context).complete_task_id(prefix, _MAX_TASKS_PER_GROUP)


complete_run = _create_callback(lambda *_: (str(run.path) for run in list_runs()))
complete_site = _create_callback(_get_run_sites)
complete_configured_site = _create_callback(_get_configured_sites)
complete_domain = _create_callback(_iter_failure_domains)
complete_group = _create_callback(lambda context, _: _open_selected_run(context).get_status().groups)
complete_task = _create_callback(_list_task_ids)
# With an empty prefix, the task ids would outnumber the sites.
complete_domain_or_task = _create_callback(
    _iter_failure_domains, lambda context, prefix: _list_task_ids(context, prefix) if prefix else ()
)
