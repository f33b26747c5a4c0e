"""The problems of an active run, in the order in which an operator should see them."""

from typing import NamedTuple

from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.task_table import DONE, FAILED, RUNNING
from sitepilot_engine.model.reasons import Diagnosis, Message, Reason, get_reason_code, make_reason, split_reasons

_MIN_SYSTEMATIC_FAILURES = 3
_MIN_ADVISED_QUEUE_SECONDS = 10
_MAX_LISTED_SITES = 3
# By the code of a site's advice or of one of its reasons.
_SITE_PROBLEM_ORDER = (
    "log_in",
    "thaw_after_fix",
    "restart_loop",
    "jobs_stuck",
    "other_advice",
    "jobs_queued",
    "inputs_uploading",
    "uploading",
    "downloading",
)


class RunProblems(NamedTuple):
    reasons: list[Message]
    advice: Message
    site_names: list[str]  # the sites that `reasons` covers
    is_download_bound: bool


def count_tasks(state: CoreState, task_state: int) -> int:
    return sum(group.table.counts[task_state] for group in state.groups.values())


def count_running_attempts(state: CoreState) -> int:
    return sum(len(site.domain.running_attempts) for site in state.sites.values())


def describe_downloads(state: CoreState) -> Message:
    download_count = count_tasks(state, RUNNING) - count_running_attempts(state)
    return make_reason("tasks_collecting", count=download_count) if download_count else ""


def request_failure_cause(reason: Message) -> Reason:
    """Mark `reason` for `queries/current_status.py`, which adds the cause: only the store has all the failures."""
    return make_reason("with_failure_cause", reason=reason, cause="")


def describe_failures(state: CoreState) -> Message:
    """Describe the failed tasks or, if there are none yet, the failed attempts of a group that has never succeeded."""
    if failed_count := count_tasks(state, FAILED):
        ended_count = failed_count + count_tasks(state, DONE)
        return request_failure_cause(make_reason("tasks_failed", count=failed_count, ended_count=ended_count))
    attempts = [
        attempt
        for site in state.sites.values()
        for attempt in site.recent_attempts
        if attempt.blame == "task" and attempt.is_counted and not attempt.comparison_group.has_succeeded
    ]
    if len(attempts) < _MIN_SYSTEMATIC_FAILURES:
        return ""
    attempt_count = sum(domain.failed_count for domain in attempts[-1].comparison_group.domains.values())
    return request_failure_cause(make_reason("attempts_failed", count=attempt_count))


def find_run_problems(state: CoreState, sites: dict[str, Diagnosis]) -> RunProblems:
    """List failures, then the sites' problems in `_SITE_PROBLEM_ORDER`, then a backlog of downloads."""
    ranks = {name: rank for name, site in sites.items() if (rank := _get_problem_rank(site)) is not None}
    site_names = sorted(ranks, key=ranks.__getitem__)
    failures = describe_failures(state)
    reasons = [failures]
    reasons += (
        make_reason("labelled", label=name, reason=sites[name].reason) for name in site_names[:_MAX_LISTED_SITES]
    )
    if len(site_names) > _MAX_LISTED_SITES:
        reasons.append(make_reason("more_sites", count=len(site_names) - _MAX_LISTED_SITES))
    if is_download_bound := count_tasks(state, RUNNING) > 2 * count_running_attempts(state):
        reasons.append(describe_downloads(state))
    inspection = make_reason("inspect_failures") if count_tasks(state, FAILED) else make_reason("inspect_attempts")
    suggestions = [
        make_reason("pause_and_inspect") if _has_systematic_failures(state) else "",
        *(sites[name].advice for name in site_names),
        inspection if failures else "",
        *(_suggest_smaller_request(name, sites[name]) for name in site_names),
    ]
    return RunProblems(reasons, next(filter(None, suggestions), ""), site_names, is_download_bound)


def _get_problem_rank(site: Diagnosis) -> int | None:
    """Return None for a site that has no problem. An operator's freeze is none."""
    codes = set(map(get_reason_code, (site.advice, *split_reasons(site.reason))))
    if get_reason_code(site.advice) not in ("", "thaw"):
        codes.add("other_advice")
    return next((rank for rank, code in enumerate(_SITE_PROBLEM_ORDER) if code in codes), None)


def _has_systematic_failures(state: CoreState) -> bool:
    """Return whether most ended tasks have failed in a group that has more tasks to start."""
    tables = (group.table for group in state.iter_ready_groups())
    return any(table.counts[FAILED] >= max(_MIN_SYSTEMATIC_FAILURES, table.counts[DONE]) for table in tables)


def _suggest_smaller_request(site_name: str, site: Diagnosis) -> Message:
    match split_reasons(site.reason)[0]:
        case Reason("jobs_queued", {"seconds": float(seconds) | int(seconds)}) if seconds >= _MIN_ADVISED_QUEUE_SECONDS:
            return make_reason("shorten_queue_wait", site=site_name)
        case _:
            return ""
