"""Queries a scheduler's limits and compares them with the resource requirements of the task groups."""

from collections.abc import Iterator, Mapping

from sitepilot_engine.errors import suggest_nearest
from sitepilot_engine.formatting import format_count, format_duration, format_size
from sitepilot_engine.model.batch_jobs import SchedulerLimits, SchedulerQueue
from sitepilot_engine.model.job_names import format_job_prefix
from sitepilot_engine.model.plan import ResourceRequirements, Site
from sitepilot_engine.model.scheduler_registry import SchedulerName
from sitepilot_engine.preflight.results import CheckStep
from sitepilot_engine.schedulers.registry import create_adapter
from sitepilot_engine.site_io.scheduler_client import COMMAND_TIMEOUT_SECONDS
from sitepilot_engine.site_io.session import SiteSession


class SchedulerUnresponsiveError(Exception):
    """The scheduler's programs are installed, but its status query fails."""


def query_limits(session: SiteSession, scheduler_name: SchedulerName, queue: str) -> SchedulerLimits:
    """Return the limits for `queue`. Raise SiteUnusableError if programs are missing, or SchedulerUnresponsiveError."""
    adapter, prefix = create_adapter(scheduler_name), format_job_prefix("")
    reply = session.run_script(
        scheduler_name, adapter.build_describe_command(queue), COMMAND_TIMEOUT_SECONDS, adapter.required_programs
    )
    limits = adapter.parse_description(reply, queue)
    if scheduler_name != "local":
        for _ in range(2):  # after a rejected query, an adapter may switch to a simpler command
            reply = session.run_script(
                scheduler_name, adapter.build_status_command(prefix), COMMAND_TIMEOUT_SECONDS, adapter.required_programs
            )
            if adapter.parse_status(reply, prefix) is not None:
                break
        else:
            raise SchedulerUnresponsiveError(reply.error_output or "the status query printed nothing")
    return limits


def find_queue(limits: SchedulerLimits, queue_name: str) -> SchedulerQueue | None:
    """Return the named or default queue. Of a comma-separated list, return the one with the longest walltime."""
    matching_queues = [
        queue for queue in limits.queues if (queue.name in queue_name.split(",") if queue_name else queue.default)
    ]
    return max(matching_queues, key=lambda queue: queue.max_walltime or float("inf"), default=None)


def format_node_size(cores: int, memory: int | None) -> str:
    return format_count(cores, "core") + (f" and {format_size(memory)}" if memory else "")


def check_limits(
    site: Site, limits: SchedulerLimits, queue_name: str, groups: Mapping[str, ResourceRequirements]
) -> Iterator[CheckStep]:
    """Yield the "limits" steps for `groups`, which all use the queue `queue_name`."""
    queue, queue_names = find_queue(limits, queue_name), [queue.name for queue in limits.queues]
    if queue_names and not queue:
        # Only a warning: a queue can be hidden, and a site can route jobs itself.
        message = f'"{queue_name}" is not among the queues' if queue_name else "no queue is the default"
        yield CheckStep(
            "limits",
            "warning",
            f"{message}: {', '.join(queue_names)}",
            f"Set `queue`.{suggest_nearest(queue_name, queue_names)}",
        )
        return
    steps = [
        step
        for group_name, requirements in groups.items()
        for step in _check_group_limits(site, limits, queue, group_name, requirements)
    ]
    facts = []
    if queue:
        walltime_text = f"up to {format_duration(queue.max_walltime)}" if queue.max_walltime else "any walltime"
        facts.append(f"queue {queue.name} allows {walltime_text}")
        if (
            site.max_walltime
            and queue_name == site.queue
            and site.max_walltime > (queue.max_walltime or site.max_walltime)
        ):
            message = f"max_walltime is {format_duration(site.max_walltime)}, but {facts[0]}"
            steps.append(CheckStep("limits", "failed", message, "Lower `max_walltime`, or remove it."))
    if limits.node_cores:
        subject = "most nodes have" if site.is_batch else "it has"
        facts.append(f"{subject} {format_node_size(limits.node_cores, limits.node_memory)}")
    yield from steps or [CheckStep("limits", "ok", "; ".join(facts) or "the scheduler reports no limits")]


def _check_group_limits(
    site: Site,
    limits: SchedulerLimits,
    queue: SchedulerQueue | None,
    group_name: str,
    requirements: ResourceRequirements,
) -> Iterator[CheckStep]:
    walltime, memory = max(requirements.walltime, default=0), max(requirements.memory, default=0)
    if queue and queue.max_walltime and walltime > queue.max_walltime:
        longer_queue_names = [other.name for other in limits.queues if (other.max_walltime or walltime) >= walltime]
        alternative = (
            f'give it another queue: on.{site.name} = {{ queue = "{longer_queue_names[0]}" }}'
            if longer_queue_names
            else "use `checkpoint`"
        )
        requested, allowed = format_duration(walltime), format_duration(queue.max_walltime)
        message = f"{group_name} asks for {requested}, but queue {queue.name} allows {allowed}"
        yield CheckStep("limits", "failed", message, f"Lower its `walltime`, or {alternative}.")
    node_sizes = limits.node_sizes or ([(limits.node_cores, limits.node_memory)] if limits.node_cores else [])
    if node_sizes and not any(
        requirements.cores <= cores and memory <= (node_memory or memory) for cores, node_memory in node_sizes
    ):
        largest_node = format_node_size(
            *max(
                node_sizes, key=lambda node_size: (requirements.cores <= node_size[0], node_size[1] or 0, node_size[0])
            )
        )
        subject = "the largest node has" if limits.node_sizes else "it has" if not queue else "most nodes have"
        yield CheckStep(
            "limits",
            "failed" if limits.node_sizes else "warning",
            f"{group_name} asks for {format_node_size(requirements.cores, memory)}, but {subject} {largest_node}",
            "Lower its `cores` or `memory`, or send it elsewhere with `queue` or `sites`.",
        )
