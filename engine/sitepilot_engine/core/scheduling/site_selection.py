"""Decides which sites may run a group, and selects its next task for each."""

from functools import cached_property
from itertools import islice

from sitepilot_engine.core import thresholds
from sitepilot_engine.core.health.duration_comparison import has_trivial_durations, is_comparable_peer
from sitepilot_engine.core.health.restart_loops import exceeds_restart_period
from sitepilot_engine.core.scheduling import data_locality
from sitepilot_engine.core.scheduling.queue_wait import estimate_queue_wait
from sitepilot_engine.core.scheduling.retry_delay import is_new_group_delayed, is_retry_delayed
from sitepilot_engine.core.scheduling.retry_routing import RetryRouter
from sitepilot_engine.core.state.records import Task, TaskGroup
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.site import SiteModel
from sitepilot_engine.core.state.task_table import READY, RETRY_PENDING
from sitepilot_engine.core.tasks.auto_limits import admit_new_task


class SiteSelector:
    """Matches the tasks of one group to sites. It caches its results, so it is valid for one event."""

    def __init__(self, state: CoreState, group: TaskGroup) -> None:
        self._state, self._group, self._domains = state, group, group.comparison_group.domains
        self._candidate_sites = state.get_candidate_sites(group)

    @cached_property
    def retry_router(self) -> RetryRouter:
        return RetryRouter(self._state, self._group, self._usable_sites)

    @cached_property
    def _usable_sites(self) -> list[SiteModel]:
        if self._group.table.excluded_sites:  # any may be the only site of some tasks
            return self._candidate_sites
        sites = (site for site in self._candidate_sites if not exceeds_restart_period(self._state, site, self._group))
        return [site for site in sites if not self.is_too_slow(site)]

    def is_eligible(self, site: SiteModel) -> bool:
        if self._group.table.site_input_checks.get(site.name) == "pending":
            return False
        is_usable = site in self._usable_sites and not self.is_throttled(site)
        return is_usable and not is_new_group_delayed(self._state, self._group, site)

    def is_throttled(self, site: SiteModel) -> bool:
        return site.domain.is_throttled or self._domains[site.name].is_throttled

    def select_task(self, site: SiteModel) -> Task | None:
        """Return the next task for `site`. Retries come first, so that the run does not end with a chain of them."""
        table = self._group.table
        for avoided_sites, indexes in table.retry_queues.items():
            retry_count = len(indexes) if table.counts[READY] else table.counts[RETRY_PENDING]
            tasks = map(self._group.get_task, islice(indexes, thresholds.SAMPLED_RETRIES))
            task = next((each for each in tasks if not is_retry_delayed(self._state, each)), None)
            if task and self.retry_router.accepts_retry(site, task, avoided_sites, retry_count):
                return task
        ready_task = self._select_ready_task(site)
        if ready_task and self._group.estimators and not admit_new_task(ready_task, site.name, self._state.now):
            return None
        if ready_task and table.dependencies and data_locality.has_located_inputs(self._group):
            return self._select_by_data(site, ready_task)
        return ready_task

    def _select_by_data(self, site: SiteModel, first_task: Task) -> Task | None:
        """Return a task whose inputs are on `site`, or else `first_task` if it would start sooner by moving them."""
        if not (nearer := self._find_nearer_site(site, first_task.index)):
            return first_task
        table = self._group.table
        index = table.site_cursors.get(site.name, 0)
        while (index := table.states.find(READY, index)) >= 0 and self._find_nearer_site(site, index):
            index += 1
        table.site_cursors[site.name] = index if index >= 0 else len(table.states)
        if index >= 0:
            return self._group.get_task(index)
        state, (other, transfer_seconds) = self._state, nearer
        wait_seconds = estimate_queue_wait(state, other) + data_locality.estimate_slot_wait(state, other, self._group)
        return first_task if wait_seconds > 1 + estimate_queue_wait(state, site) + transfer_seconds else None

    def _find_nearer_site(self, site: SiteModel, index: int) -> tuple[SiteModel, float] | None:
        """Return a usable site with more of the task's inputs than `site`, and the transfer time that it saves."""
        sizes = data_locality.count_input_bytes(self._group, index)
        for name, size in sizes.most_common():
            if size - sizes[site.name] < thresholds.MIN_LOCALITY_BYTES:
                break
            if (other := self._state.sites.get(name)) and self.is_eligible(other) and not other.submission.error:
                return other, data_locality.estimate_extra_transfer(sizes, site.name, name)
        return None

    def is_too_slow(self, site: SiteModel) -> bool:
        """Return whether faster sites would finish all the ready tasks before `site` finished one."""
        domain = self._domains[site.name]
        if domain.slowdown == 1:
            return False
        faster_sites = [
            (other, peer)
            for other in self._candidate_sites
            if is_comparable_peer(self._state, peer := self._domains[other.name])
            and thresholds.MIN_SLOWDOWN * peer.slowdown < domain.slowdown
            and not has_trivial_durations(peer)
        ]
        if not faster_sites:
            return False
        # The faster sites have the newest durations, which matters in a sorted sweep.
        other, fastest = min(faster_sites, key=lambda pair: pair[1].slowdown)
        seconds = fastest.durations.mean / fastest.slowdown
        throughput = sum(each.slot_limit / (seconds * peer.slowdown) for each, peer in faster_sites)
        delay_seconds = self._group.table.ready_count / throughput + estimate_queue_wait(self._state, other)
        return delay_seconds + thresholds.RELAUNCH_MARGIN * fastest.durations.mean < seconds * domain.slowdown

    def _select_ready_task(self, site: SiteModel) -> Task | None:
        """Return the first ready task, or a later one if the slots of `site` would hold only consecutive tasks.

        A range of long tasks would then be indistinguishable from a slow site.
        """
        group, domain = self._group, self._domains[site.name]
        task = group.find_ready_task()
        completes_range = task and task.index == domain.last_assigned_index + 1
        if (
            task
            and completes_range
            and 0 < site.slot_limit - 1 <= domain.consecutive_index_count
            and len(self._domains) > 1
        ):
            slot_count = sum(self._state.sites[name].slot_limit for name in self._domains)
            return group.get_task(group.table.find_later_ready_index(task.index + slot_count))
        return task
