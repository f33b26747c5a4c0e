"""Tracks the connection to each site, and the state of the local disk."""

from sitepilot_engine.core.commands import SetExcludedNodes
from sitepilot_engine.core.events import LocalDiskChanged, SiteConnected, SiteDisconnected
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.site import SiteModel
from sitepilot_engine.model.reasons import make_reason


def get_sites_to_connect(state: CoreState) -> list[str]:
    """Return the unused sites that have jobs or possible work. Any other site costs no login."""
    return [
        site.name
        for site in state.sites.values()
        if site.connection.state == "unused" and (site.jobs or site.domain.live_count or _has_work(state, site))
    ]


def handle_site_connecting(site: SiteModel) -> None:
    if not site.connection.is_up:
        site.connection.state = "connecting"


def handle_site_connected(state: CoreState, site: SiteModel, event: SiteConnected) -> None:
    connection = site.connection
    if connection.state == "connecting":
        state.shutdown_progress_at = state.now
    elif connection.is_unreachable:
        state.log(make_reason("site_connected", site=site.name), site=site.name)
    connection.state, connection.error_message, connection.root_directory = "up", "", event.root_directory
    site.connection.connected_at = state.now
    state.set_capabilities(site, event.capabilities)
    site.polling.completed_at = 0 if site.jobs else state.now
    state.commands.append(SetExcludedNodes(site.name, site.excluded_nodes))
    _restart_timeouts(state, site)


def handle_site_disconnected(state: CoreState, site: SiteModel, event: SiteDisconnected) -> None:
    connection = site.connection
    if event.needs_login and connection.state != "needs login":
        state.log(make_reason("site_needs_login", site=site.name, error=event.reason), site=site.name, kind="alert")
    elif not event.needs_login and connection.state != "down":
        state.log(make_reason("labelled", label=site.name, reason=event.reason), site=site.name)
    connection.state, connection.error_message = "needs login" if event.needs_login else "down", event.reason


def handle_resume_from_suspend(state: CoreState) -> None:
    state.stalled_since, state.shutdown_progress_at = None, state.now
    for site in state.sites.values():
        _restart_timeouts(state, site)


def handle_local_disk_changed(state: CoreState, event: LocalDiskChanged) -> None:
    if not event.error:
        state.disk_errors.pop(event.source, None)
        return
    if not state.disk_errors:
        state.log(event.error, kind="alert")
    state.disk_errors[event.source] = event.error


def _has_work(state: CoreState, site: SiteModel) -> bool:
    is_used = site.group_domains and not state.is_offline
    return bool(is_used) and any(site.name in group.config.requirements for group in state.iter_unfinished_groups())


def _restart_timeouts(state: CoreState, site: SiteModel) -> None:
    """Time during which the engine could not poll `site` counts towards no timeout."""
    for job in site.watched_jobs.values():
        if job.missing_since is not None and job.missing_since > 0:
            job.missing_since = state.now
    for attempt in state.stopping_attempts.values():
        if attempt.site == site.name:
            attempt.stop_requested_at = state.now
