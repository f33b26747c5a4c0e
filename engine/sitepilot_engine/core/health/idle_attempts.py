"""Reports attempts that use no CPU and write no output. Only `idle_timeout` or a faulty site ends one."""

from itertools import islice

from sitepilot_engine.core import thresholds
from sitepilot_engine.core.state.records import Attempt, ComparisonGroup
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.model.reasons import Diagnosis, make_reason

_SCANNED_ATTEMPTS = 200  # the oldest of each site, which is where hung attempts accumulate


def report_idle_attempt(state: CoreState, attempt: Attempt) -> None:
    """Raise an alert if `attempt` is the 1st, 2nd, 4th... of its group to be idle unexpectedly."""
    comparison_group = attempt.comparison_group
    if not attempt.is_reported_idle and _is_unexpected_idle(attempt):
        attempt.is_reported_idle = True
        comparison_group.idle_attempt_count += 1
        if comparison_group.idle_attempt_count.bit_count() == 1:
            diagnosis = _describe_idle_attempts(state, [attempt])
            alert = make_reason("with_advice", reason=diagnosis.reason, advice=diagnosis.advice)
            state.log(alert, site=attempt.site, task=attempt.task.name, kind="alert")


def diagnose_idle_attempts(state: CoreState) -> Diagnosis | None:
    running_attempts = (site.domain.running_attempts.values() for site in state.sites.values())
    attempts = [attempt for each in running_attempts for attempt in islice(each, _SCANNED_ATTEMPTS)]
    idle_attempts = list(filter(_is_unexpected_idle, attempts))
    return _describe_idle_attempts(state, idle_attempts) if idle_attempts else None


def count_active_successes(comparison_group: ComparisonGroup) -> int:
    """Return the number of recent successes that were long enough to detect idleness; 0 if any was idle."""
    if comparison_group.max_idle_seconds:
        return 0
    successes = (success for domain in comparison_group.domains.values() for success in domain.recent_successes)
    return sum(success.duration >= thresholds.IDLE_DETECTION_SECONDS for success in successes)


def _is_unexpected_idle(attempt: Attempt) -> bool:
    """Return whether `attempt` has no `idle_timeout`, and its idle time far exceeds `max_idle_seconds`."""
    if attempt.idle_since is None or attempt.sampled_at is None or attempt.task.group.policy.idle_timeout:
        return False
    return (
        attempt.sampled_at - attempt.idle_since > thresholds.OVERDUE_FACTOR * attempt.comparison_group.max_idle_seconds
    )


def _describe_idle_attempts(state: CoreState, attempts: list[Attempt]) -> Diagnosis:
    first = min(attempts, key=lambda attempt: attempt.idle_since or 0)
    reason = make_reason(
        "task_idle",
        task=first.task.name,
        site=first.site,
        seconds=state.now - (first.idle_since or 0),
        others=make_reason("other_idle_tasks", count=len(attempts) - 1) if len(attempts) > 1 else "",
    )
    return Diagnosis(reason, make_reason("requeue_idle_task", task=first.task.name))
