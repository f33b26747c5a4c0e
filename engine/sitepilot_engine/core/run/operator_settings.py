"""The operator's stored overrides: pause, retries, slots and freezes."""

import re
from math import inf
from typing import Literal

from msgspec.structs import replace

from sitepilot_engine.core.health.circuit_breaker import thaw_domain, update_excluded_nodes
from sitepilot_engine.core.health.consecutive_failures import remove_failures
from sitepilot_engine.core.jobs.termination import drain_job
from sitepilot_engine.core.state.records import FailureDomain
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.site import EvictionHistory, SiteModel
from sitepilot_engine.core.tasks.attempt_control import revoke_all_assignments, revoke_domain_assignments
from sitepilot_engine.core.tasks.retry_policy import update_task_state
from sitepilot_engine.errors import InvalidActionError, NotFoundError, suggest_nearest
from sitepilot_engine.model.plan import Policy
from sitepilot_engine.model.reasons import Reason, make_reason

_MAX_COUNT = 10_000_000  # of retries or slots
_MAX_FREEZE_SECONDS = 3650 * 86400


def set_freeze(state: CoreState, domain_name: str, seconds: float | None) -> Reason:
    if seconds is not None and not 0 < seconds <= _MAX_FREEZE_SECONDS:
        raise InvalidActionError("--for must be above 0 and at most 3650d. Omit it to freeze until `sitepilot thaw`.")
    domain = _find_domain(state, domain_name, allow_unknown_node=True)
    state.settings.frozen[domain.name] = None if seconds is None else state.now + seconds
    apply_settings(state)
    if seconds is None:
        return make_reason("action_freeze", domain=domain_name)
    return make_reason("action_timed_freeze", domain=domain_name, seconds=seconds)


def clear_freeze(state: CoreState, domain_name: str) -> Reason:
    """Thaw a domain, whether the operator or its failures froze it."""
    domain = _find_domain(state, domain_name)
    site = state.sites[domain.site]
    _remove_operator_freeze(state, domain)
    for each in [domain, *site.group_domains] if domain.kind == "site" else [domain]:
        remove_failures(each, set(each.consecutive_failures))
        thaw_domain(state, each, make_reason("operator_request"))
    site.submission.retry_at = 0
    if domain.kind == "site":
        site.evictions = EvictionHistory()
    return make_reason("action_thaw", domain=domain.name)


def set_retries(state: CoreState, retries: int | Literal["on"]) -> Reason:
    if retries != "on" and not 0 <= retries <= _MAX_COUNT:
        raise InvalidActionError(f"retries must be 0 or more (at most {_MAX_COUNT:,}), off or on.")
    state.settings.retries = retries
    apply_settings(state)
    if state.policy.is_at_most_once:
        return make_reason("action_retries_off")
    return make_reason("action_retries", retries=state.policy.retries)


def set_slots(state: CoreState, site_name: str, slot_limit: int) -> Reason:
    site = _find_site(state, site_name)
    if not 0 <= slot_limit <= _MAX_COUNT:
        raise InvalidActionError(f"slots must be 0 or more, and at most {_MAX_COUNT:,}.")
    state.settings.slots[site.name] = slot_limit
    apply_settings(state)
    if site.free_slots < 0:
        revoke_domain_assignments(state, site.domain)
    for job in site.jobs.values():
        if job.slot_count > slot_limit:
            drain_job(state, job)
    return make_reason("action_slots", site=site.name, count=slot_limit)


def set_paused(state: CoreState, *, is_paused: bool) -> Reason:
    state.settings.paused = is_paused
    apply_settings(state)
    return make_reason("action_pause") if is_paused else make_reason("action_unpause")


def apply_settings(state: CoreState) -> None:
    """Apply `state.settings` to the policies, sites and domains."""
    settings = state.settings
    state.policy = _override_retries(state.configured_policy, settings.retries)
    for group in state.groups.values():
        policy = _override_retries(group.config.policy, None if group.config.pins_zero_retries else settings.retries)
        if policy != group.policy:
            group.policy = policy
            state.job_templates.clear()
            for task in list(group.active_tasks.values()):
                update_task_state(state, task)
    for site in state.sites.values():
        site.operator_slot_limit = settings.slots.get(site.name)
        site.update_slot_limit()
    for domain_name, frozen_until in settings.frozen.items():
        site_name, _, node = domain_name.partition("/")
        if site_name in state.sites:
            site = state.sites[site_name]
            domain = site.get_node(node) if node else site.domain
            domain.frozen_until = inf if frozen_until is None else frozen_until
            revoke_domain_assignments(state, domain)
            update_excluded_nodes(state, site)
    if settings.paused:
        revoke_all_assignments(state)


def expire_timed_freezes(state: CoreState) -> None:
    for domain_name, frozen_until in list(state.settings.frozen.items()):
        site_name = domain_name.partition("/")[0]
        if frozen_until is not None and frozen_until <= state.now and site_name in state.sites:
            _remove_operator_freeze(state, _find_domain(state, domain_name))
            reason = make_reason("domain_thawed", domain=domain_name, reason=make_reason("freeze_expired"))
            state.log(reason, site=site_name)


def _override_retries(policy: Policy, retries: int | Literal["on"] | None) -> Policy:
    if retries is None:
        return policy
    return replace(policy, retries=policy.retries or Policy().retries if retries == "on" else retries)


def _find_site(state: CoreState, name: str) -> SiteModel:
    if name not in state.sites:
        suggestion = suggest_nearest(name, state.sites)
        raise NotFoundError(f'There is no site "{name}".{suggestion} The sites: {", ".join(state.sites)}.')
    return state.sites[name]


def _find_domain(state: CoreState, name: str, *, allow_unknown_node: bool = False) -> FailureDomain:
    """Return the domain of SITE or SITE/NODE. `allow_unknown_node` accepts a batch node that has run nothing yet."""
    site_name, _, node = name.partition("/")
    site = _find_site(state, site_name)
    if not node or site.is_only_node(node):
        return site.domain
    if node not in site.nodes and not (allow_unknown_node and site.is_batch and re.fullmatch(r"\w[\w.@-]*", node)):
        known_nodes, suggestion = ", ".join(sorted(site.nodes)[:10]) or "none yet", suggest_nearest(node, site.nodes)
        raise NotFoundError(f'Nothing has run on a node "{node}" of {site_name}.{suggestion} Known: {known_nodes}.')
    return site.get_node(node)


def _remove_operator_freeze(state: CoreState, domain: FailureDomain) -> None:
    state.settings.frozen.pop(domain.name, None)
    site, domain.frozen_until = state.sites[domain.site], None
    has_history = domain.done_count or domain.failed_count or domain.running_attempts or domain.incident
    if domain.kind == "node" and not has_history:
        site.nodes.pop(domain.name.partition("/")[2], None)  # its name may have been misspelt
    update_excluded_nodes(state, site)
