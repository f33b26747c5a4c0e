"""Converts the output of `qstat -xml` and `qacct -j` to job reports."""

import re
from collections.abc import Iterator, Mapping, Set

from msgspec.structs import replace

from sitepilot_engine.model.batch_jobs import JobReport, TerminationCause
from sitepilot_engine.schedulers.adapter import mark_node_down

_SIGNAL_OFFSET = 128
_SIGKILL_EXIT_STATUS = _SIGNAL_OFFSET + 9
# Values of qacct's `failed`. With any other, the job's script was not started.
_FAILED_NONE, _FAILED_SIGNAL, _FAILED_AFTER_JOB, _FAILED_LIMIT = 0, 17, 100, 37
_FAILED_AFTER_START = {_FAILED_NONE, _FAILED_SIGNAL, _FAILED_AFTER_JOB, _FAILED_LIMIT, 13, 14, 15, 16, 30}
_FAILED_RESCHEDULED = {24, 25}
_FAILED_NODE = {18, 19, 20, 21, 22}
_WALLTIME_TOLERANCE_SECONDS = 1  # ru_wallclock is rounded


def format_scheduler_id(job_number: str, task_id: int | None) -> str:
    """Return `17`, or `17.3` for the array element with the 1-based `task_id`."""
    return f"{job_number}.{task_id}" if task_id else job_number


def parse_seconds(text: str) -> float | None:
    """Convert seconds or `hours:minutes:seconds`, in which a field may be empty. Return None for INFINITY."""
    if not re.fullmatch(r"(?:\d*:){0,3}\d*(?:\.\d+)?", text):
        return None
    parts = reversed(text.split(":"))
    return sum(float(part or 0) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False)) or None


def parse_jobs(xml: str, prefix: str, error_details: str, down_nodes: Set[str]) -> Iterator[JobReport]:
    """Yield a report for each job or array element whose name starts with `prefix`.

    An XML parser would fail on a control character in an unrelated job. `error_details` is the output of `qstat -j`.
    """
    error_reasons = _parse_error_reasons(error_details)
    for entry in re.findall(r"<job_list\b.*?</job_list>", xml, re.DOTALL):
        fields = dict(re.findall(r"<(\w+)>([^<]*)</", entry))
        job_number, name = fields.get("JB_job_number", ""), fields.get("JB_name", "")
        if not (job_number.isdecimal() and name.startswith(prefix) and fields.get("state")):
            continue
        walltime = re.search(r'<hard_request name="h_rt"[^>]*>([^<]*)<', entry)
        node = fields.get("queue_name", "").partition("@")[2]
        for task_id in _expand_task_ids(fields.get("tasks", "")):
            report = JobReport(
                scheduler_id=format_scheduler_id(job_number, task_id),
                name=name,
                array_index=(task_id or 1) - 1,
                state="other",
                raw_state=fields["state"],
                node=node,
                walltime=parse_seconds(walltime[1]) if walltime else None,
            )
            error_reason = error_reasons.get((job_number, task_id or 1), "")
            yield _classify_state(report, error_reason, "predecessor_jobs" in fields, node in down_nodes)


def _expand_task_ids(text: str) -> list[int | None]:
    """Expand a list such as `1,3-7:2`. A job that is no array has the single task id None."""
    return [
        task_id
        for first, last, step in re.findall(r"(\d+)(?:-(\d+)(?::([1-9]\d*))?)?", text)
        for task_id in range(int(first), int(last or first) + 1, int(step or 1))
    ] or [None]


def _parse_error_reasons(error_details: str) -> dict[tuple[str, int], str]:
    """Return the latest `error reason` by job number and task id, without its timestamp and process id."""
    return {
        (section.split(maxsplit=1)[0], int(task_id)): reason
        for section in error_details.split("job_number:")[1:]
        for task_id, reason in re.findall(r"^error reason +(\d+): +(?:.*?\]: )?(.*)", section, re.MULTILINE)
    }


def _classify_state(report: JobReport, error_reason: str, has_predecessor: bool, is_node_down: bool) -> JobReport:
    flags = set(report.raw_state)
    restart_reason = "Grid Engine rescheduled it" if "R" in flags else ""
    if "E" in flags:
        reason = f"Grid Engine could not start it: {error_reason or report.raw_state}"
        return replace(report, state="failed_held", termination_cause="launch", reason=reason)
    if is_node_down:
        return mark_node_down(report, report.node)
    if "d" in flags:
        return replace(report, reason="being deleted")
    if flags & set("sST"):
        return replace(report, reason="suspended")
    if flags & set("rt"):
        return replace(report, state="running", reason=restart_reason, start_count=2 if restart_reason else 1)
    if "h" in flags and has_predecessor:
        return replace(report, state="queued", reason="waiting for the job before it to end")
    if "h" in flags:
        return replace(report, state="held", reason="held in Grid Engine")
    return replace(report, state="queued", reason=restart_reason) if flags & set("qw") else report


def parse_accounting(text: str, queue_walltimes: Mapping[str, float | None]) -> list[JobReport]:
    """Return a report for each job in `text`, which has one record for each start, oldest first."""
    reports: dict[tuple[str, str], JobReport] = {}
    for section in re.split(r"^=+\n", text, flags=re.MULTILINE):
        record = {name: value.strip() for name, value in re.findall(r"^(\w+) +(.*)\n", section, re.MULTILINE)}
        if not {"jobnumber", "jobname", "failed", "exit_status", "ru_wallclock"} <= record.keys():
            continue
        if record.get("pe_taskid", "NONE") != "NONE":
            continue
        task_id = _parse_number(record.get("taskid", ""))
        key = format_scheduler_id(record["jobnumber"], task_id), record["jobname"]
        requested_walltime = re.search(r"\bh_rt=([\d:]+)", record.get("category", ""))
        walltime = (
            parse_seconds(requested_walltime[1]) if requested_walltime else queue_walltimes.get(record.get("qname", ""))
        )
        cause, reason = _parse_termination(record, walltime)
        reports[key] = JobReport(
            scheduler_id=key[0],
            name=key[1],
            array_index=(task_id or 1) - 1,
            state="ended",
            raw_state=f"failed {_parse_number(record['failed'])}",
            reason=reason,
            node=record.get("hostname", ""),
            termination_cause=cause,
            walltime=walltime,
            start_count=(reports[key].start_count if key in reports else 0) + (cause != "launch"),
        )
    return list(reports.values())


def _parse_termination(record: Mapping[str, str], walltime: float | None) -> tuple[TerminationCause, str]:
    failed, exit_status = _parse_number(record["failed"]), _parse_number(record["exit_status"])
    detail = f"(Grid Engine: failed {' '.join(record['failed'].split())})"
    if failed in _FAILED_RESCHEDULED:
        return "preempted", f"rescheduled {detail}"
    if failed in _FAILED_NODE:
        return "node", f"its node lost the job {detail}"
    # Altair's releases have further codes for jobs that execd killed.
    if failed not in _FAILED_AFTER_START and exit_status != _SIGKILL_EXIT_STATUS:
        return "launch", f"the job could not be executed on its node {detail}"
    if exit_status != _SIGKILL_EXIT_STATUS and failed != _FAILED_LIMIT:
        is_signal = exit_status > _SIGNAL_OFFSET
        return "exited", (
            f"killed by signal {exit_status - _SIGNAL_OFFSET}" if is_signal else f"exited with status {exit_status}"
        )
    # One code stands for the limits on walltime, CPU time and memory.
    if walltime and _parse_number(record["ru_wallclock"]) + _WALLTIME_TOLERANCE_SECONDS >= walltime:
        return "walltime", "killed at the end of its walltime"
    if failed == _FAILED_LIMIT:
        return "memory", f"killed at a resource limit {detail}"
    return ("cancelled", "deleted") if failed == _FAILED_AFTER_JOB else ("killed", f"killed by SIGKILL {detail}")


def _parse_number(text: str) -> int:
    """Return the integer at the start of `text`, or 0."""
    return int(number[0]) if (number := re.match(r"\d+", text)) else 0
