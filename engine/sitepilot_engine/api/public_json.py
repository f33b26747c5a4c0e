"""The documents that `status --json` and `why --json` print.

A field of the stored status is public only if it is listed here, so storage can change without changing the output.
"""

from typing import Any

import msgspec

from sitepilot_engine.model.status import GroupStatus, NodeStatus, SiteStatus, Status
lazy from sitepilot_engine.model.views import Explanation

type JsonObject = dict[str, Any]


def build_status_json(status: Status) -> JsonObject:
    return {
        "state": status.state,
        "policy": msgspec.to_builtins(status.policy),
        "tasks": status.tasks,
        "sites": {name: _build_site_json(site) for name, site in status.sites.items()},
        "groups": {name: _build_group_json(group) for name, group in status.groups.items()},
        "reason": status.reason,
        "advice": status.advice,
        "started": status.started,
        "updated": status.updated,
        "rate": status.rate,
        "remaining": status.remaining,
        "stuck": status.stuck_job_count,
    }


def build_explanation_json(explanation: Explanation) -> JsonObject:
    return {"reason": explanation.reason, "evidence": explanation.evidence, "advice": explanation.advice}


def _build_site_json(site: SiteStatus) -> JsonObject:
    return {
        "state": site.state,
        "score": site.score,
        "reason": site.reason,
        "queued": site.queued,
        "running": site.running,
        "done": site.done,
        "failed": site.failed,
        "slots": site.slots,
        "scheduler": site.scheduler,
        "host": site.host,
        "advice": site.advice,
        "connected": site.connected,
        "stale_since": site.stale_since,
        "needs_login": site.needs_login,
        "alone_for": site.queued_work_seconds,
        "root": site.root_directory,
        "nodes": {name: _build_node_json(node) for name, node in site.nodes.items()},
    }


def _build_node_json(node: NodeStatus) -> JsonObject:
    return {
        "state": node.state,
        "reason": node.reason,
        "running": node.running,
        "done": node.done,
        "failed": node.failed,
    }


def _build_group_json(group: GroupStatus) -> JsonObject:
    return {
        "tasks": group.tasks,
        "reason": group.reason,
        "task_length": group.median_duration,
        "overdue_after": group.overdue_threshold,
    }
