"""Fits attempts to the size of a site's nodes: whole nodes, MPI ranks, and the capacity of a plain host."""

from math import ceil

from msgspec.structs import replace

from sitepilot_engine.core.state.site import SiteModel
from sitepilot_engine.model import directives
from sitepilot_engine.model.batch_jobs import JobRequest, NodeType
from sitepilot_engine.model.plan import ResourceRequirements
from sitepilot_engine.model.scheduler_registry import SCHEDULERS


def get_queue(site: SiteModel, request: JobRequest) -> str:
    return request.queue or directives.find_queue(site.config.scheduler, request.directives)


def get_node_type(site: SiteModel, request: JobRequest) -> NodeType:
    """Return the node that `request` would run on, as the scheduler describes it. Unknown counts are 0."""
    queue = get_queue(site, request)
    node_type = site.capabilities.node_types.get(queue.partition(",")[0], NodeType(0))
    if queue in site.exclusive_queues or directives.has_exclusive_request(request.directives):
        return replace(node_type, is_exclusive=True)
    return node_type


def has_own_geometry(site: SiteModel, request: JobRequest) -> bool:
    """Return whether a task of `request` needs a job of exactly its shape, and so cannot be packed."""
    return bool(request.ranks) or directives.has_fixed_geometry(site.config.scheduler, request.directives)


def add_ranks(site: SiteModel, request: JobRequest, requirements: ResourceRequirements) -> JobRequest:
    """Return `request` with the task's ranks, on its `nodes` or else on the fewest that hold them."""
    ranks, nodes = requirements.ranks or requirements.nodes, requirements.nodes
    if not nodes and SCHEDULERS[site.config.scheduler].supports_multiple_nodes:
        node_cores = site.config.node_cores or get_node_type(site, request).cores
        nodes = ceil(ranks / max(1, node_cores // request.cores)) if node_cores else 1
    return replace(request, ranks=ranks, nodes=nodes or 1)


def count_slots_on_node(site: SiteModel, request: JobRequest, node_type: NodeType) -> int:
    """Return how many attempts of `request` fit on a node. The site's `node_*` keys override `node_type`."""
    config = site.config
    bounds = [(config.node_cores or node_type.cores) // request.cores]
    if request.gpus:
        bounds.append((config.node_gpus or node_type.gpus) // request.gpus)
    if request.memory:
        bounds.append((config.node_memory or node_type.memory or 0) // request.memory)
    return max(1, min(bounds))


def compute_slot_weight(site: SiteModel, request: JobRequest, memory: float | None) -> int:
    """Return the slots that an attempt uses: on a plain host without `slots`, its share of the cores or memory."""
    config, machine = site.config, get_node_type(site, request)
    if site.is_batch or not config.has_default_slots:
        return 1
    demands = ((request.total_cores, machine.cores), (memory or 0, machine.memory))
    weights = [ceil(config.slots * demand / capacity) for demand, capacity in demands if capacity]
    return min(config.slots, max([1, *weights]))


def count_allocated_cores(site: SiteModel, request: JobRequest) -> int:
    """Return the cores that a batch job of `request` is expected to be charged for."""
    node_type = get_node_type(site, request)
    return max(request.total_cores, node_type.is_exclusive * node_type.cores * request.nodes) if site.is_batch else 0
