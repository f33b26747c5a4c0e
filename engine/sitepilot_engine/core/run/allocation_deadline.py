"""Stops the run before the scheduler kills the batch job that the engine runs in."""

from sitepilot_engine.core.jobs.termination import terminate_job
from sitepilot_engine.core.run.shutdown import begin_shutdown
from sitepilot_engine.core.scheduling.allocation import can_end_in_time
from sitepilot_engine.core.state.records import AttemptPhase
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.site import SiteModel
from sitepilot_engine.core.tasks.attempt_control import stop_attempt


def check_allocation_deadline(state: CoreState, site: SiteModel) -> None:
    """Stop the attempts on `site` at its deadline. Those on other sites continue, and `resume` adopts them."""
    if site.stops_at is None or state.shutdown_reason or not state.has_unfinished_tasks:
        return
    if state.now < site.stops_at and not _is_out_of_time(state, site):
        return
    for job in site.jobs.values():
        for attempt in list(job.attempts.values()):
            if not attempt.stop_reason and attempt.phase is not AttemptPhase.COLLECTING:
                stop_attempt(state, attempt, "cancel")
        terminate_job(state, job)
    begin_shutdown(state, "allocation_ending")


def _is_out_of_time(state: CoreState, site: SiteModel) -> bool:
    """Return whether nothing runs, and every ready task needs `site` for longer than it has left."""
    tasks = [] if state.attempts else [task for group in state.iter_ready_groups() if (task := group.find_ready_task())]
    return bool(tasks) and all(
        task.group.config.requirements.keys() == {site.name} and not can_end_in_time(state, site, task)
        for task in tasks
    )
