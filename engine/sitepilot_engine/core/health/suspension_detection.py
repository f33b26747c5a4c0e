"""Tells a slow job from a suspended one, whose attempts appear overdue although they have not been running."""

from sitepilot_engine.core import thresholds
from sitepilot_engine.core.commands import ControlWorker
from sitepilot_engine.core.state.job import Heartbeat, Job
from sitepilot_engine.core.state.run import CoreState


def check_job_was_active(state: CoreState, job: Job | None, min_seconds: float) -> bool:
    """Return whether `job` has run unsuspended for `min_seconds`. If that is unknown, ping its worker."""
    if job is None or not state.sites[job.site].config.shared_files:
        return True
    heartbeat = job.heartbeat = job.heartbeat or Heartbeat()
    if state.now - heartbeat.replied_at <= thresholds.HEARTBEAT_SECONDS:
        # A suspension that ends just after a new connection's first ping does not show in the reply's latency.
        connected_seconds = state.now - state.sites[job.site].connection.connected_at
        is_observed = connected_seconds >= thresholds.HEARTBEAT_SECONDS + min(min_seconds, thresholds.HEARTBEAT_SECONDS)
        return is_observed and state.now - heartbeat.resumed_at >= min_seconds
    if heartbeat.requested_at is None:
        heartbeat.requested_at = state.now
        state.commands.append(ControlWorker(job.site, job.id, "ping"))
    unanswered_seconds = state.sites[job.site].connection.last_polled_at - heartbeat.requested_at
    return unanswered_seconds > max(thresholds.HEARTBEAT_TIMEOUT_SECONDS, min_seconds)


def record_ping_reply(state: CoreState, job: Job) -> None:
    if (heartbeat := job.heartbeat) and heartbeat.requested_at is not None:
        latency = state.now - heartbeat.requested_at
        # On a slow file system every reply is late, so only a sudden increase indicates a suspension.
        expected_latency = thresholds.HEARTBEAT_SECONDS + state.sites[job.site].get_control_latency(job, state.now)
        if latency > max(expected_latency, 2 * heartbeat.latency):
            heartbeat.resumed_at = state.now
        heartbeat.requested_at, heartbeat.replied_at, heartbeat.latency = None, state.now, latency
