"""Derives a run's current status from the stored one, which is absent at first and stale after a crash."""

from collections.abc import Callable

from sitepilot_engine.model.reasons import (
    Diagnosis,
    Message,
    Reason,
    join_reasons,
    make_reason,
    render_message,
    split_reasons,
)
from sitepilot_engine.model.states import TASK_STATES
from sitepilot_engine.model.status import ExitCode, GroupStatus, SiteStatus, Status
lazy from sitepilot_engine.catalog.catalog import Catalog


def build_initial_status(catalog: Catalog, started_at: float) -> Status:
    """Return the status of a run whose engine has not stored one yet."""
    task_counts = {group: catalog.count_current_tasks(group) for group in catalog.plan.groups}
    return Status(
        state="running",
        policy=catalog.plan.policy,
        tasks={"waiting": sum(task_counts.values())},
        sites={
            name: SiteStatus(
                state="candidate",
                score=site.initial_score,
                reason="",
                queued=0,
                running=0,
                done=0,
                failed=0,
                slots=site.slots,
                scheduler=site.scheduler,
                host=site.host,
            )
            for name, site in catalog.plan.sites.items()
        },
        groups={
            group: GroupStatus(
                tasks=dict.fromkeys(TASK_STATES, 0) | {"waiting": task_count},
                reason="",
                median_duration=None,
                overdue_threshold=None,
            )
            for group, task_count in task_counts.items()
        },
        reason="starting",
        advice="",
        started=started_at,
        updated=started_at,
        rate=0,
        remaining=None,
    )


def normalize_status(status: Status, *, is_engine_running: bool) -> None:
    """Fill in every task count and diagnosis of `status`, and mark it as stopped if its engine was killed."""
    status.tasks = {state: status.tasks.get(state, 0) for state in TASK_STATES}
    subjects: list[Status | SiteStatus] = [status, *status.sites.values()]
    for subject in subjects:
        if subject.advice and not subject.diagnosis.advice:  # format 1 stored only text
            subject.diagnosis = Diagnosis(subject.reason, make_reason("stored_advice", text=subject.advice))
    if status.state in ("running", "paused") and not is_engine_running:
        if task_count := status.tasks["queued"] + status.tasks["running"]:
            reason, advice = make_reason("engine_stopped_with_tasks", count=task_count), make_reason("resume_or_cancel")
        else:
            reason, advice = make_reason("engine_stopped"), make_reason("resume")
        status.state, status.rate, status.remaining = "stopped", 0, None
        status.diagnosis = Diagnosis(reason, advice)
        status.reason, status.advice = render_message(reason), render_message(advice)
    if status.exit_code is None and not is_engine_running:  # it was killed, or it stored format 1
        status.exit_code = ExitCode.WORK_REMAINING
        if status.state == "finished":
            status.exit_code = ExitCode(sum(status.tasks.values()) != status.tasks["done"])


def add_failure_cause(status: Status, describe_cause: Callable[[], Message]) -> None:
    """Complete the part of the diagnosis of `status`, if any, for which the core has requested the failures' cause."""
    parts = list(split_reasons(status.diagnosis.reason))
    for index, part in enumerate(parts):
        match part:
            case Reason("with_failure_cause", arguments):
                parts[index] = make_reason("with_failure_cause", reason=arguments["reason"], cause=describe_cause())
                status.diagnosis = Diagnosis(join_reasons(parts), status.diagnosis.advice)
                status.reason = render_message(status.diagnosis.reason)
