"""Converts attempts and jobs to and from rows. Stored names appear only here, so a rename cannot change the format."""

from functools import lru_cache
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import field

from sitepilot_engine.core.state.job import Job, TerminationStep, WorkerState
from sitepilot_engine.core.state.records import Attempt, Task
from sitepilot_engine.model.batch_jobs import JobTemplate
from sitepilot_engine.model.reasons import join_reasons, render_message
from sitepilot_engine.model.states import JobPhase

type Row = tuple[Any, ...]

# From a column to the attribute that is stored in it unchanged.
_ATTEMPT_ATTRIBUTES = {
    "id": "id",
    "site": "site",
    "job_id": "job_id",
    "generation": "generation",
    "assigned_at": "assigned_at",
    "node": "node",
    "started_at": "started_at",
    "ended_at": "ended_at",
    "exit_code": "exit_code",
    "outcome": "outcome",
    "blame": "blame",
    "rule_id": "rule_id",
    "stderr": "stderr",
    "stop_reason": "stop_reason",
    "is_counted": "is_counted",
    "pending_outcome": "pending_outcome",
    "memory_limit": "memory_limit",
    "walltime_limit": "walltime_limit",
    "cpu_seconds": "cpu_seconds",
    "max_rss_bytes": "max_rss_bytes",
    "idle_since": "idle_since",
    "sampled_at": "sampled_at",
}
_JOB_ATTRIBUTES = {
    "id": "id",
    "site": "site",
    "name": "name",
    "array_index": "array_index",
    "scheduler_id": "scheduler_id",
    "node": "node",
    "slot_count": "slot_count",
    "submitted_at": "submitted_at",
    "started_at": "started_at",
    "ended_at": "ended_at",
    "protocol": "protocol_version",
    "allocated_cores": "allocated_cores",
}
ATTEMPT_COLUMNS = ("task_group", "task_number", "reason", "evidence", *_ATTEMPT_ATTRIBUTES)
MUTABLE_ATTEMPT_COLUMNS = tuple(name for name in ATTEMPT_COLUMNS if name not in ("task_group", "task_number", "id"))
JOB_COLUMNS = ("state", "reason", "cores", "recovery_state", *_JOB_ATTRIBUTES)


class _JobRecoveryState(msgspec.Struct):
    """The fields of a job that only its adoption needs."""

    template: JobTemplate = field(name="shape")
    walltime_limit: float | None = field(name="span")
    predecessor_id: int | None = field(name="follows")
    worker_state: WorkerState = field(name="worker")
    signalled_at: float | None = field(name="signalled")
    started_attempt_count: int = field(name="starts")
    is_draining: bool = field(name="closed")
    termination_step: TerminationStep = field(name="rung")
    is_forced: bool = field(name="force")
    journal_offset: int = field(name="read")
    step_started_at: float | None = None
    assigned_nodes: tuple[str, ...] = field(name="assigned_nodes", default=())
    is_released: bool = field(name="is_released", default=False)


_get_attempt_values = attrgetter(*_ATTEMPT_ATTRIBUTES.values())
_get_job_values = attrgetter(*_JOB_ATTRIBUTES.values())
_get_recovery_values = attrgetter(*_JobRecoveryState.__struct_fields__)
_render_reason = lru_cache(256)(render_message)  # most attempts end for the same reason


def encode_attempt(attempt: Attempt) -> Row:
    """Return the values of ATTEMPT_COLUMNS."""
    task, evidence = attempt.task, render_message(join_reasons(attempt.evidence)) if attempt.evidence else ""
    return (task.group.name, task.index + 1, _render_reason(attempt.reason), evidence, *_get_attempt_values(attempt))


def decode_attempt(row: Row, task: Task) -> Attempt:
    _, _, reason, evidence, *values = row
    fields = dict(zip(_ATTEMPT_ATTRIBUTES.values(), values, strict=True))
    return Attempt(task=task, reason=reason, evidence=(evidence,) if evidence else (), **fields)


def encode_job(job: Job) -> Row:
    """Return the values of JOB_COLUMNS."""
    recovery_state = msgspec.json.encode(_JobRecoveryState(*_get_recovery_values(job)))
    cores = job.template.request.total_cores
    return (job.phase.value, render_message(job.reason), cores, recovery_state, *_get_job_values(job))


def decode_job(row: Row) -> Job:
    phase, reason, _, recovery_state, *values = row
    fields = dict(zip(_JOB_ATTRIBUTES.values(), values, strict=True))
    fields |= msgspec.structs.asdict(msgspec.json.decode(recovery_state, type=_JobRecoveryState))
    return Job(phase=JobPhase(phase), reason=reason, **fields)
