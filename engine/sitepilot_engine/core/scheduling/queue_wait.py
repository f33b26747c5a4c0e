"""Estimates each site's queue wait, and ranks the sites with it."""

from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.site import SiteModel


def rank_sites(state: CoreState) -> list[SiteModel]:
    """Return the sites by expected time to a successful result, lowest first."""
    duration = max((each.durations.median or 0 for each in state.comparison_groups), default=0)
    return sorted(
        state.sites.values(), key=lambda site: (1 + duration + estimate_queue_wait(state, site)) / (0.01 + site.score)
    )


def estimate_queue_wait(state: CoreState, site: SiteModel) -> float:
    """Return the site's expected queue wait, or the wait of its oldest queued attempt if that is longer."""
    oldest = next(iter(site.assigned_attempts.values()), None)
    job = state.jobs.get(oldest.job_id) if oldest else None
    waited_seconds = state.now - job.submitted_at if job and not job.worker_state and job.predecessor_id is None else 0
    return max(site.expected_queue_wait, waited_seconds)
