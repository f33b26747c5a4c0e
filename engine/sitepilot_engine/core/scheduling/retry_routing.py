"""Decides whether a site runs a retry, or leaves it to a site on which it is more likely to succeed."""

from functools import cached_property, partial
from itertools import islice

from sitepilot_engine.core import thresholds
from sitepilot_engine.core.health.failure_rates import appears_less_reliable
from sitepilot_engine.core.health.restart_loops import would_be_evicted_again
from sitepilot_engine.core.scheduling.queue_wait import estimate_queue_wait
from sitepilot_engine.core.state.records import Task, TaskGroup
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.site import SiteModel
from sitepilot_engine.core.state.task_table import READY
from sitepilot_engine.core.tasks.failure_similarity import matches_task_failure
from sitepilot_engine.core.tasks.retry_policy import get_charged_failures


class RetryRouter:
    """Routes the retries of one group among `usable_sites`. It caches its results, so it is valid for one event."""

    def __init__(self, state: CoreState, group: TaskGroup, usable_sites: list[SiteModel]) -> None:
        self._state, self._group, self._comparison_group = state, group, group.comparison_group
        self._domains, self._usable_sites = group.comparison_group.domains, usable_sites

    def accepts_retry(self, site: SiteModel, task: Task, avoided_sites: frozenset[str], retry_count: float) -> bool:
        """Return whether the usable `site` should run `task`, while `retry_count` retries wait."""
        excluded_sites = self._group.table.get_excluded_sites(task.index)
        if site.name in excluded_sites or (not excluded_sites and would_be_evicted_again(self._state, site, task)):
            return False
        alternatives = self._list_alternatives(site, task)
        if (target_site := self._group.target_sites.get(task.index)) and not task.attempt:
            return target_site == site.name or all(other.name != target_site for other in alternatives)
        defers_retry = partial(self._defers_retry, task, avoided_sites, retry_count)
        return not defers_retry(site) or all(map(defers_retry, alternatives))  # their preferences can form a cycle

    def _defers_retry(self, task: Task, avoided_sites: frozenset[str], retry_count: float, site: SiteModel) -> bool:
        """Return whether `site` leaves `task` to a better site."""
        alternatives = self._list_alternatives(site, task)
        if is_last_attempt := self._is_last_attempt(site, task):
            risk = self._get_risk(site, task)
            if any(self._get_risk(other, task) < risk for other in alternatives):
                return True
            alternatives = [
                other
                for other in alternatives
                if self._get_risk(other, task) == risk
                or (self._has_longer_queue(site, other) and other not in self._suspect_sites)
            ]
        rank = self._get_rank(site, avoided_sites)
        better_sites = [
            other
            for other in alternatives
            if self._get_rank(other, avoided_sites) < rank or self._has_longer_queue(site, other)
        ]
        if not (is_last_attempt or self._group.table.counts[READY]) and (
            not any(rank[:-1]) or self._is_free_retry(site, task)
        ):
            # The slot would stay idle, and a later attempt can still try another site.
            better_sites = [other for other in better_sites if self._can_start_soon(other)]
        return retry_count <= 2 * sum(other.slot_limit for other in better_sites)

    def _list_alternatives(self, site: SiteModel, task: Task) -> list[SiteModel]:
        excluded_sites = self._group.table.get_excluded_sites(task.index)
        return [
            each
            for each in self._alternatives[site]
            if each.name not in excluded_sites and not would_be_evicted_again(self._state, each, task)
        ]

    @cached_property
    def _alternatives(self) -> dict[SiteModel, list[SiteModel]]:
        """For each site, the others whose queue is short enough to wait for."""
        sites = [site for site in self._usable_sites if not site.submission.error]
        return {
            site: [other for other in sites if other is not site and not self._has_longer_queue(other, site)]
            for site in self._state.sites.values()
        }

    @cached_property
    def _suspect_sites(self) -> set[SiteModel]:
        """The sites with enough unexplained failures that a retry should not be spent on them."""

        def is_suspect(site: SiteModel) -> bool:
            domain = self._domains[site.name]
            failures = islice(domain.consecutive_failures, 20)
            tasks = {failure.task for failure in failures if not matches_task_failure(failure)}
            return domain.is_flaky or len(tasks) >= (2 if domain.done_count else 1)

        return set() if self._comparison_group.fails_everywhere else set(filter(is_suspect, self._usable_sites))

    def _get_rank(self, site: SiteModel, avoided_sites: frozenset[str]) -> tuple[bool, ...]:
        return site in self._suspect_sites, self._is_slow(site), site.name in avoided_sites

    def _get_risk(self, site: SiteModel, task: Task) -> tuple[bool, ...]:
        """Return a sort key for the risk that `site` causes the final failure of `task`."""
        failures, comparison_group = get_charged_failures(task), self._comparison_group
        early_seconds = max(self._state.estimate_task_duration(comparison_group), comparison_group.durations.mean) / 2
        local_failures = [failure for failure in failures if failure.site == site.name]
        is_unexplained = local_failures == failures or any(failure.pending_domain_count for failure in local_failures)
        domain = self._domains[site.name]
        return (
            domain.is_flaky,
            is_unexplained and any(failure.duration < early_seconds for failure in local_failures),
            self._is_less_reliable(site),
            site in self._suspect_sites,
            not domain.done_count,
        )

    def _is_less_reliable(self, site: SiteModel) -> bool:
        domain = self._domains[site.name]
        if domain.failed_count and not domain.done_count and self._comparison_group.has_succeeded:
            return True
        return any(
            site.score < other.score / 2 or appears_less_reliable(domain, self._domains[other.name])
            for other in self._alternatives[site]
        )

    def _is_last_attempt(self, site: SiteModel, task: Task) -> bool:
        """A failure on a flaky site costs no retry, but counts towards MAX_EXTRA_STARTS."""
        if self._comparison_group.fails_everywhere:
            return False
        if len(task.failures) >= thresholds.MAX_EXTRA_STARTS / 2:
            return True
        return len(get_charged_failures(task)) >= self._group.policy.retries and not self._domains[site.name].is_flaky

    def _is_free_retry(self, site: SiteModel, task: Task) -> bool:
        """Return whether `site` refunds a failure, and `task` is not known to fail early by itself."""
        last = task.failures[-1] if task.failures else None
        fails_early = last and self._comparison_group.is_early(last) and matches_task_failure(last)
        return self._domains[site.name].is_flaky and not self._is_slow(site) and not fails_early

    def _is_slow(self, site: SiteModel) -> bool:
        return self._domains[site.name].slowdown >= thresholds.MIN_RELAUNCH_SLOWDOWN

    def _can_start_soon(self, site: SiteModel) -> bool:
        max_wait = max(1, self._state.estimate_task_duration(self._comparison_group))
        return site.free_slots > 0 and estimate_queue_wait(self._state, site) <= max_wait

    def _has_longer_queue(self, site: SiteModel, other: SiteModel) -> bool:
        """Return whether the queue of `site` would delay a retry by more than a task duration, against `other`."""
        state = self._state
        margin = max(state.estimate_task_duration(self._comparison_group), thresholds.DEFAULT_QUEUE_WAIT_SECONDS)
        return estimate_queue_wait(state, site) > estimate_queue_wait(state, other) + margin
