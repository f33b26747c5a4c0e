"""Divides the batch job that the engine runs in: a node runs one job at a time, until shortly before the walltime."""

from sitepilot_engine.core.state.records import Task
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.site import SiteModel
from sitepilot_engine.core.tasks.job_sizing import get_job_template, get_min_remaining_walltime
from sitepilot_engine.model.batch_jobs import EnclosingAllocation, JobRequest


def select_nodes(
    site: SiteModel, allocation: EnclosingAllocation, request: JobRequest, avoided_nodes: set[str]
) -> tuple[str, ...] | None:
    """Return the nodes for a job of `request`: None while they are busy, and empty if the allocation is too small."""
    if len(site.jobs) >= len(allocation.cores_by_node) > 0:
        return None
    nodes = [name for name, cores in allocation.cores_by_node.items() if cores >= request.cores_per_node]
    if len(nodes) < request.nodes:
        return ()
    unwanted_nodes = {*site.excluded_nodes, *avoided_nodes}
    if len(healthy_nodes := [name for name in nodes if name not in unwanted_nodes]) >= request.nodes:
        nodes = healthy_nodes
    busy_nodes = {name for job in site.jobs.values() for name in job.assigned_nodes}
    free_nodes = [name for name in nodes if name not in busy_nodes]
    return tuple(free_nodes[: request.nodes]) if len(free_nodes) >= request.nodes else None


def can_end_in_time(state: CoreState, site: SiteModel, task: Task) -> bool:
    """Return whether `task`, if it starts now, is expected to end before the run must leave `site`."""
    if site.stops_at is None:
        return True
    return state.now + get_min_remaining_walltime(task.group, get_job_template(state, site, task)) <= site.stops_at
