"""Prefers the site that holds most of a task's input bytes, unless moving them would start the task sooner."""

from collections import Counter

from sitepilot_engine.core import thresholds
from sitepilot_engine.core.events import OutputsStored
from sitepilot_engine.core.state.records import TaskGroup
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.site import SiteModel


def handle_outputs_stored(state: CoreState, event: OutputsStored) -> None:
    if len(state.sites) > 1:
        state.groups[event.group].output_locations.set_location(event.task_number, event.site, event.size)


def has_located_inputs(group: TaskGroup) -> bool:
    return any(producer.output_locations for producer, _ in group.list_input_producers())


def count_input_bytes(group: TaskGroup, index: int) -> Counter[str]:
    """Return the size of the outputs that the task may read, also those of indirect predecessors, by site."""
    sizes = Counter[str]()
    for producer, get_task_numbers in group.list_input_producers():
        if producer.output_locations:
            sizes.update(producer.output_locations.count_bytes(get_task_numbers(index + 1)))
    return sizes


def estimate_extra_transfer(sizes: Counter[str], site_name: str, other_name: str) -> float:
    """Return how many seconds longer inputs with `sizes` take to reach `site_name` than `other_name`."""
    return (sizes[other_name] - sizes[site_name]) / thresholds.TRANSFER_BYTES_PER_SECOND


def estimate_slot_wait(state: CoreState, site: SiteModel, group: TaskGroup) -> float:
    """Return the seconds until `site` would have a slot for the last ready task of `group`."""
    if site.free_slots > 0:
        return 0
    oldest = next(iter(site.domain.running_attempts.values()), None)
    duration = max(state.estimate_task_duration(group.comparison_group), state.now - oldest.start_time if oldest else 0)
    backlog_count = group.table.ready_count + len(site.assigned_attempts)
    return duration * max(1, backlog_count / site.slot_limit)
