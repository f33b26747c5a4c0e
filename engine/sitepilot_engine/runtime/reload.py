"""Applies edited files to a live run, under the rules of `resume`."""

from functools import partial
from pathlib import Path

from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.core.tasks.attempt_control import revoke_all_assignments
from sitepilot_engine.core.tasks.verification import apply_resets
from sitepilot_engine.errors import RunStateError
from sitepilot_engine.model.reasons import make_reason
from sitepilot_engine.model.reruns import ResumeOptions
from sitepilot_engine.model.rpc_messages import ReloadRequest
from sitepilot_engine.queries.rerun_planner import plan_reruns
from sitepilot_engine.runtime.event_loop import Engine, LoopCall
from sitepilot_engine.site_io.site_inputs import create_glob_expander
from sitepilot_engine.store.reader import open_reader

_CONNECTION_KEYS = ("host", "scheduler", "workdir", "paths", "shared_files", "ssh_config", "transport")


def load_live_catalog(previous: Catalog, request: ReloadRequest) -> Catalog:
    """Return the catalog that `request` gives a live run. Raise UsageError if only `resume` can apply it."""
    expand_site_glob = create_glob_expander(None)
    if request.files:
        files = list(map(Path, request.files))
        catalog = Catalog.load(
            files,
            previous_catalog=previous,
            list_directory=request.working_directory,
            expand_site_glob=expand_site_glob,
        )
    else:
        catalog = previous.reload_files((), expand_site_glob)
    for name, old_site in previous.plan.sites.items():
        for key in _CONNECTION_KEYS:
            if getattr(old_site, key) != getattr(catalog.plan.sites[name], key):
                raise RunStateError(
                    f"sites.{name}.{key} has changed, which a live run cannot apply. "
                    "Give the new site another name, or change it with `sitepilot resume` once the engine has stopped."
                )
    return catalog


def prepare_reload(engine: Engine, request: ReloadRequest) -> LoopCall:
    """Read the files on the caller's thread, and return the call that applies them on the event loop."""
    previous = engine.catalog
    return partial(_apply_reload, engine, previous, load_live_catalog(previous, request), request)


def _apply_reload(engine: Engine, previous: Catalog, catalog: Catalog, request: ReloadRequest) -> str:
    """Plan again, since tasks may have ended after the client's preview. That preview has cached the file digests."""
    if engine.catalog is not previous:
        raise RunStateError("Another command has just changed the run's configuration. Repeat this one.")
    engine.flush_changes()
    with open_reader(engine.run_directory) as reader:
        options = ResumeOptions(stale_policy=request.stale_policy, selection=reader.read_selection())
    known_changes = {
        (group, number): make_reason("input_changed", path=location)
        for group, number, location in request.changed_site_inputs
    }
    plan, resets = plan_reruns(engine.run_directory, previous, catalog, options, known_changes)
    plan.validate_stale_policy(request.stale_policy)
    engine.replace_catalog(catalog)
    revoke_all_assignments(engine.state)  # they may have other resources, or inputs that are still being uploaded
    apply_resets(engine.state, resets)
    return "The run has reloaded its files."
