"""Predicates that compare a failure with its task's other failures, to tell a task's fault from a domain's."""

from operator import attrgetter

from sitepilot_engine.core import thresholds
from sitepilot_engine.core.state.records import Attempt, Incident


def get_healthy_runtime(failures: list[Attempt]) -> float:
    """Return the seconds that an attempt must run to show that the cause of `failures` does not affect it."""
    if any(map(_has_failed_in_container_setup, failures)):
        return thresholds.MAX_SETUP_SECONDS
    longest_duration = max((failure.duration for failure in failures), default=0)
    return max(thresholds.MIN_HEALTHY_RUNTIME_SECONDS, thresholds.HEALTHY_RUNTIME_FACTOR * longest_duration)


def get_probe_runtime(incident: Incident) -> float:
    """Return the seconds that a probe must run to show that `incident` is over."""
    # By start, because a long attempt from before the incident may fail late, for a cause of its own.
    recent_failures = sorted(
        incident.failures[-thresholds.INCIDENT_NODE_SAMPLE_FAILURES :], key=attrgetter("start_order")
    )
    newest_failures = recent_failures[-thresholds.MIN_CONSECUTIVE_FAILURES :]
    return get_healthy_runtime(newest_failures) if newest_failures else incident.restored_probe_runtime


def has_same_signature(failure: Attempt, other: Attempt) -> bool:
    """Return whether two failures have the same outcome and exit code, and a similar duration."""
    shorter, longer = sorted((failure, other), key=lambda attempt: attempt.duration)
    has_same_result = (failure.outcome, failure.exit_code) == (other.outcome, other.exit_code)
    return has_same_result and longer.duration <= get_healthy_runtime([shorter])


def is_explained_by_task(failure: Attempt) -> bool:
    """Return whether the task's history explains `failure`, which is then no evidence against its domains."""
    return matches_task_failure(failure) or _is_expected_first_failure(failure) or _has_failed_on_other_sites(failure)


def matches_task_failure(failure: Attempt) -> bool:
    """Return whether the task has a failure with the same signature that is certainly its own."""
    return any(
        _is_certain_task_failure(other) and has_same_signature(other, failure) for other in failure.task.failures
    )


def has_recurred_after_probe(failure: Attempt) -> bool:
    """Return whether `failure` repeats one from an incident that a successful probe has rejected."""
    incidents = (other.incident for other in failure.task.failures if has_same_signature(other, failure))
    return any(
        incident and incident.rejected_at <= failure.assigned_at and not incident.is_confirmed for incident in incidents
    )


def _is_expected_first_failure(failure: Attempt) -> bool:
    """Some tasks always fail their first attempt, and succeed at the second."""
    comparison_group = failure.comparison_group
    first_attempts = comparison_group.rates.first_attempts
    return (
        comparison_group.has_succeeded
        and first_attempts.attempts > 2
        and first_attempts.failure_fraction > thresholds.EXPECTED_FIRST_FAILURE_RATE
        and failure.task.failures[:1] == [failure]
    )


def _has_failed_on_other_sites(failure: Attempt) -> bool:
    """A flaky site refunds every retry, so bad tasks accumulate there and would implicate the next site."""
    history = failure.task.failures
    refunded = [other for other in history if other.site != failure.site and other.blame != "task"]
    has_run_longer = any(other.duration > get_healthy_runtime([failure]) for other in history)
    similar_count = sum(not other.incident and has_same_signature(other, failure) for other in refunded)
    return not has_run_longer and similar_count >= 2


def _is_certain_task_failure(failure: Attempt) -> bool:
    """The blame is uncertain in a domain that is flaky."""
    is_domain_unreliable = bool(failure.domains) and failure.group_domain.is_flaky
    return (
        failure.blame == "task"
        and not failure.pending_domain_count
        and not failure.incident
        and not is_domain_unreliable
    )


def _has_failed_in_container_setup(failure: Attempt) -> bool:
    requirements = failure.task.get_requirements(failure.site) if failure.outcome == "setup" else None
    return bool(requirements and requirements.container)
