"""Reduces a request that packing enlarged, after the scheduler has refused it or cannot start it."""

import re
from math import inf

from msgspec.structs import replace

from sitepilot_engine.core.state.job import Job
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.site import LimitedResource, RequestLimit, SiteModel
from sitepilot_engine.model.batch_jobs import JobRequest, JobTemplate
from sitepilot_engine.model.reasons import make_reason

_MAINTENANCE_LIMIT_SECONDS = 3600  # until an extended walltime is tried again
_SIZE_LIMIT_PATTERN = re.compile(r"(?i)cpu|core|mem|gres|gpu|tres|billing|node")
_UNRELATED_ERROR_PATTERN = re.compile(r"(?i)(invalid|unknown) (account|partition|qos|queue)|has no queues")


def limit_slot_count(state: CoreState, site: SiteModel, template: JobTemplate, slot_count: int) -> int:
    return int(min(slot_count, _get_maximum(state, site, template, "slots")))


def limit_walltime(state: CoreState, site: SiteModel, template: JobTemplate, request: JobRequest) -> JobRequest:
    """Return `request` with its walltime reduced to the learned limit, but never below that of `template`."""
    if not (request.walltime and template.request.walltime):
        return request
    maximum = max(template.request.walltime, _get_maximum(state, site, template, "walltime"))
    return replace(request, walltime=min(request.walltime, maximum))


def reduce_rejected_request(state: CoreState, job: Job, scheduler_reason: str) -> bool:
    """Limit the jobs that follow the rejected `job`. Return False if packing cannot have caused the rejection."""
    if _UNRELATED_ERROR_PATTERN.search(scheduler_reason):
        return False
    is_extended = _is_walltime_extended(state, job)
    if job.slot_count > 1 and (not is_extended or _SIZE_LIMIT_PATTERN.search(scheduler_reason)):
        _set_limit(state, job, "slots", job.slot_count // 2, scheduler_reason)
    elif is_extended:
        _set_limit(state, job, "walltime", job.template.request.walltime or inf, scheduler_reason)
    else:  # packing was not the cause, so the limits that were inferred for this request are wrong
        for resource in ("slots", "walltime"):
            state.sites[job.site].request_limits.pop(_get_key(job.template, resource), None)
        return False
    return True


def shorten_blocked_request(state: CoreState, job: Job, scheduler_reason: str) -> bool:
    """Limit the walltime for a while, because `job` overlaps a downtime. Return False if it was not extended."""
    if not _is_walltime_extended(state, job):
        return False
    walltime, expires_at = job.template.request.walltime or inf, state.now + _MAINTENANCE_LIMIT_SECONDS
    _set_limit(state, job, "walltime", walltime, scheduler_reason, expires_at)
    return True


def _is_walltime_extended(state: CoreState, job: Job) -> bool:
    """Schedulers round a walltime up to minutes. If a job exceeds a limit that it was given, a directive set it."""
    walltime = job.template.request.walltime or inf
    limit = state.sites[job.site].request_limits.get(_get_key(job.template, "walltime"))
    was_limited = limit and limit.maximum <= walltime and limit.is_active_at(job.submitted_at)
    return (job.walltime_limit or 0) >= walltime + 60 and not was_limited


def _get_key(template: JobTemplate, resource: LimitedResource) -> tuple[LimitedResource, JobRequest]:
    """A walltime limit applies to a whole queue, and a slot limit to tasks of one size."""
    request = template.request
    if resource == "slots":
        return resource, replace(request, walltime=None)
    return resource, JobRequest(queue=request.queue, account=request.account, directives=request.directives)


def _get_maximum(state: CoreState, site: SiteModel, template: JobTemplate, resource: LimitedResource) -> float:
    # A probe requests what one task needs, but fills a node that it would be allocated anyway.
    if site.is_batch and site.domain.state != "candidate" and not (template.fills_node and resource == "slots"):
        return 1
    limit = site.request_limits.get(_get_key(template, resource)) if site.request_limits else None
    return limit.maximum if limit and limit.is_active_at(state.now) else inf


def _set_limit(
    state: CoreState,
    job: Job,
    resource: LimitedResource,
    maximum: float,
    scheduler_reason: str,
    expires_at: float | None = None,
) -> None:
    site, key = state.sites[job.site], _get_key(job.template, resource)
    if maximum < _get_maximum(state, site, job.template, resource):
        site.request_limits[key] = RequestLimit(*key, maximum, state.now, expires_at)
        if resource == "slots":
            reason = make_reason("slots_limited", site=site.name, maximum=maximum, scheduler_reason=scheduler_reason)
        else:
            reason = make_reason("walltime_limited", site=site.name, maximum=maximum, scheduler_reason=scheduler_reason)
        state.log(reason, site=site.name)
