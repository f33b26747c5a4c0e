"""Explains the state of a run, a group, a site or a node, with the evidence and a suggested action."""

import time
from collections import Counter

from sitepilot_engine.errors import NotFoundError, suggest_nearest
from sitepilot_engine.formatting import format_count, format_duration, format_time
from sitepilot_engine.model.reasons import Message, make_reason
from sitepilot_engine.model.states import JobPhase, TaskState
from sitepilot_engine.model.status import GroupStatus, NodeStatus, SiteStatus, Status
from sitepilot_engine.model.views import Explanation
from sitepilot_engine.queries.evidence import MAX_EVIDENCE_ITEMS, describe_stderr, format_events, format_sentence
from sitepilot_engine.queries.task_explanations import StalenessDescriber, explain_task
from sitepilot_engine.store.task_reader import TaskReader

type DomainStatus = SiteStatus | NodeStatus

_MAX_SEARCHED_EVENTS = 500  # of a site, for those that mention one node


def build_explanation(
    reader: TaskReader,
    status: Status,
    name: str | None,
    cleanup_markers: dict[str, int],
    describe_staleness: StalenessDescriber | None,
    *,
    is_brief: bool,
) -> Explanation:
    """Explain the SITE, SITE/NODE, group or task that `name` refers to, or the run if `name` is empty.

    `cleanup_markers`, `describe_staleness` and `is_brief` are passed to `explain_task`.
    """
    if not name:
        return _explain_run(reader, status)
    site_name, separator, node_name = name.partition("/")
    if separator:
        return _explain_node(reader, status, site_name, node_name)
    if name in status.sites:
        return _explain_site(reader, name, status.sites[name])
    if name in status.groups and reader.catalog.format_task_id(name, 1) != name:
        return _explain_group(name, status.groups[name])
    if name not in status.groups and "." not in name:
        hint = suggest_nearest(name, [*status.sites, *status.groups]) or f" The sites are: {', '.join(status.sites)}."
        raise NotFoundError(f'There is no task or site "{name}".{hint}')
    return explain_task(
        reader, status, reader.find_task_key(name), cleanup_markers, describe_staleness, is_brief=is_brief
    )


def _explain_run(reader: TaskReader, status: Status) -> Explanation:
    evidence = [f"Tasks: {_format_task_counts(status.tasks)}."]
    for name, site in sorted(status.sites.items(), key=lambda item: not item[1].advice):
        usage = f"{site.running:,} running and {site.queued:,} queued in {format_count(site.slots, 'slot')}"
        evidence.append(format_sentence(f"{name} ({site.state}, score {site.score:.2f}) has {usage}", site.reason))
    evidence += [
        format_sentence(f"{name} has {group.tasks['waiting']:,} waiting", group.reason)
        for name, group in status.groups.items()
        if group.reason and group.tasks.get("waiting")
    ]
    evidence += [
        format_sentence(f"Job {job.scheduler_id} on {job.site} is stuck", job.reason)
        for job in reader.list_active_jobs()
        if JobPhase(job.state) is JobPhase.STUCK
    ][:MAX_EVIDENCE_ITEMS]
    if status.state == "running":
        reason = format_sentence(status.reason)
    elif status.reason.startswith(status.state):
        reason = format_sentence(f"The run {status.reason}")
    else:
        reason = format_sentence(f"The run is {status.state}", status.reason)
    return Explanation(reason=reason, evidence=evidence, suggestion=status.diagnosis.advice)


def _explain_group(name: str, group: GroupStatus) -> Explanation:
    evidence = []
    if group.reason and group.tasks.get("waiting"):
        evidence.append(format_sentence("Some tasks are waiting", group.reason))
    if group.median_duration:
        evidence.append(f"The median task duration is {format_duration(group.median_duration)}.")
    reason = f"The group {name} has {_format_task_counts(group.tasks)}."
    return Explanation(reason=reason, evidence=evidence, suggestion=make_reason("explain_task", task=f"{name}.1"))


def _explain_site(reader: TaskReader, name: str, site: SiteStatus) -> Explanation:
    capacity = f"{format_count(site.slots, 'slot')}; score {site.score:.2f}"
    evidence = [f"{_format_attempt_counts(site)}, {site.queued:,} queued. {capacity}."]
    if site.stale_since is not None:
        age = format_duration(time.time() - site.stale_since)
        evidence.append(f"The last contact was {age} ago, so these counts may be stale.")
    # On a site with one node, the site's reason is that node's reason.
    evidence += [
        _describe_domain_state(f"Node {node_name}", node)
        for node_name, node in sorted(site.nodes.items(), key=lambda item: item[1].state == "candidate")
        if node.reason not in ("", site.reason)
    ][:MAX_EVIDENCE_ITEMS]
    job_counts = Counter(
        (job.state, job.reason) for job in reader.list_active_jobs() if job.site == name and job.reason
    )
    evidence += [
        format_sentence(f"{format_count(job_count, 'job')} {state}", reason)
        for (state, reason), job_count in job_counts.most_common(MAX_EVIDENCE_ITEMS)
    ]
    evidence += _describe_latest_failure(reader, name)
    evidence += format_events(reader.list_events(site=name, limit=MAX_EVIDENCE_ITEMS))
    suggestion = site.diagnosis.advice or _suggest_thaw(name, site)
    return Explanation(reason=_describe_domain_state(name, site), evidence=evidence, suggestion=suggestion)


def _explain_node(reader: TaskReader, status: Status, site_name: str, node_name: str) -> Explanation:
    if site_name not in status.sites:
        raise NotFoundError(f'There is no site "{site_name}".{suggest_nearest(site_name, status.sites)}')
    nodes = status.sites[site_name].nodes
    if node_name not in nodes:
        hint = suggest_nearest(node_name, nodes)
        raise NotFoundError(f'Nothing has run on a node "{node_name}" of {site_name}.{hint}')
    node, name = nodes[node_name], f"{site_name}/{node_name}"
    site_events = reader.list_events(site=site_name, limit=_MAX_SEARCHED_EVENTS)
    evidence = [
        f"{_format_attempt_counts(node)}.",
        *_describe_latest_failure(reader, site_name, node_name),
        *format_events([event for event in site_events if node_name in event.text][:MAX_EVIDENCE_ITEMS]),
    ]
    reason = _describe_domain_state(name, node)
    return Explanation(reason=reason, evidence=evidence, suggestion=_suggest_thaw(name, node))


def _format_task_counts(task_counts: dict[TaskState, int]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in task_counts.items() if count) or "no tasks"


def _format_attempt_counts(domain: DomainStatus) -> str:
    return f"Attempts: {domain.done:,} done, {domain.failed:,} failed, {domain.running:,} running"


def _describe_domain_state(name: str, domain: DomainStatus) -> str:
    if domain.reason.startswith(domain.state):  # avoids "frozen: frozen ..."
        return format_sentence(f"{name} is {domain.reason}")
    state = "accepts work (state candidate)" if domain.state == "candidate" else f"is {domain.state}"
    return format_sentence(f"{name} {state}", domain.reason)


def _describe_latest_failure(reader: TaskReader, site_name: str, node_name: str = "") -> list[str]:
    if (failure := reader.find_latest_failure(site_name, node_name)) is None:
        return []
    group, task_number, _, _, reason, stderr_tail, ended_at = failure
    heading = f"Its latest failure, {reader.catalog.format_task_id(group, task_number)} at {format_time(ended_at or 0)}"
    return [format_sentence(heading, reason), *describe_stderr(stderr_tail, reason)]


def _suggest_thaw(name: str, domain: DomainStatus) -> Message:
    return make_reason("thaw_domain", domain=name) if domain.state == "frozen" else ""
