"""Finds the jobs of a site that have a free slot and enough walltime for a task."""

from collections.abc import Iterator

from sitepilot_engine.core.state.job import Job
from sitepilot_engine.core.state.records import Task, TaskGroup
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.site import SiteModel
from sitepilot_engine.core.tasks.job_sizing import get_job_template, get_min_remaining_walltime, get_remaining_walltime
from sitepilot_engine.model.batch_jobs import WORKER_PROTOCOL
from sitepilot_engine.model.states import JobPhase


def accepts_attempts(site: SiteModel, job: Job) -> bool:
    node = site.nodes.get(job.node)
    return (
        not job.is_draining
        and job.protocol_version == WORKER_PROTOCOL
        and job.phase is not JobPhase.HELD
        and job.worker_state in ("", "up")
        and job.missing_since is None
        and (node is None or (node.accepts_work and not node.is_throttled and node.probe is None))
        and (site.config.shared_files or not job.name)  # with file transfer, the work is fixed at submission
        and (job.template.is_packed or (job.has_free_slot and not job.started_attempt_count))
    )


def iter_free_slots(
    state: CoreState, site: SiteModel, task: Task, avoided_nodes: set[str], *, include_queued: bool
) -> Iterator[Job]:
    """Yield each job that can run `task`, repeatedly while it has a free slot. The caller fills each slot."""
    for job in list(site.jobs_with_free_slots.get(get_job_template(state, site, task), {}).values()):
        is_available = (include_queued or job.worker_state == "up") and job.predecessor_id is None
        if (
            is_available
            and job.node not in avoided_nodes
            and job.has_free_slot
            and has_enough_walltime(state, site, task.group, job, 0)
        ):
            yield from iter_job_slots(site, job)


def iter_job_slots(site: SiteModel, job: Job | None) -> Iterator[Job]:
    while job and job.has_free_slot and accepts_attempts(site, job):
        yield job


def has_enough_walltime(state: CoreState, site: SiteModel, group: TaskGroup, job: Job, delay_seconds: float) -> bool:
    """Return whether `job` can run a task of `group` that starts after `delay_seconds`."""
    if not job.started_attempt_count and job.has_free_slot and job.is_new_at(state.now):
        return True
    return delay_seconds + get_min_remaining_walltime(group, job.template) <= get_remaining_walltime(state, site, job)


def get_avoided_nodes(site: SiteModel, task: Task) -> set[str]:
    """Return the nodes of `site` on which `task` has failed, or none if the site has no other usable node."""
    if not task.failures:
        return set()
    failed_nodes = {failure.node for failure in task.failures if failure.site == site.name and failure.node}
    has_other_node = any(node.accepts_work and name not in failed_nodes for name, node in site.nodes.items())
    return failed_nodes if has_other_node else set()
