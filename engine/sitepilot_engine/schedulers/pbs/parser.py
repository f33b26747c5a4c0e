"""Parses the records of `qstat -f` and `pbsnodes`, and converts job records to job reports."""

import re
from collections.abc import Set

from msgspec.structs import replace

from sitepilot_engine.model.batch_jobs import JobReport, TerminationCause
from sitepilot_engine.schedulers.adapter import mark_node_down

type PbsRecord = dict[str, str]

_ATTRIBUTE_PATTERN = re.compile(r" +([\w.-]+) = ?(.*)")
_ARRAY_INDEX_PATTERN = re.compile(r"\[(\d+)\]")

# The scheduler, not the job, sets a negative exit status. From -8 down, the meaning depends on the dialect.
_NOT_EXECUTED: tuple[TerminationCause, str] = ("launch", "the job could not be executed on its node")
_NODE_RESTARTED: tuple[TerminationCause, str] = ("node", "its node restarted")
_NODE_LOST: tuple[TerminationCause, str] = ("node", "the server lost contact with its node")
_MEMORY_EXCEEDED: tuple[TerminationCause, str] = ("memory", "killed for using more memory than it requested")
_WALLTIME_EXCEEDED: tuple[TerminationCause, str] = ("walltime", "killed at the end of its walltime")
_CPU_TIME_EXCEEDED: tuple[TerminationCause, str] = ("walltime", "killed at its CPU time limit")
_COMMON_EXIT_STATUSES = dict.fromkeys((-1, -2, -3, -7), _NOT_EXECUTED) | dict.fromkeys((-4, -5, -6), _NODE_RESTARTED)
_PBS_EXIT_STATUSES: dict[int, tuple[TerminationCause, str]] = {
    **_COMMON_EXIT_STATUSES,
    **dict.fromkeys((-10, -13, -21, -23, -30), _NOT_EXECUTED),
    **dict.fromkeys((-11, -12, -15, -18), ("preempted", "the scheduler stopped it to run it again")),
    **dict.fromkeys((-14, -20), _NODE_LOST),
    **dict.fromkeys((-16, -17, -22), ("launch", "a site hook rejected it on its node")),
    -19: ("cancelled", "a site hook deleted it"),
    **dict.fromkeys((-24, -25), ("cancelled", "killed for using more cores than it requested")),
    **dict.fromkeys((-26, -27), _MEMORY_EXCEEDED),
    -28: _CPU_TIME_EXCEEDED,
    -29: _WALLTIME_EXCEEDED,
}
_TORQUE_EXIT_STATUSES = {
    **_COMMON_EXIT_STATUSES,
    **dict.fromkeys((-8, -9, -13), _NOT_EXECUTED),
    -10: _MEMORY_EXCEEDED,
    -11: _WALLTIME_EXCEEDED,
    -12: _CPU_TIME_EXCEEDED,
}
_EXIT_STATUS_NO_SHELL = 254
_TORQUE_EXIT_STATUS_DELETED = 271  # SIGTERM; nothing else in the record shows a qdel
_SUBSTATE_DELETED = "91"
_SIGNAL_OFFSET = 128  # for a signal, the job's shell reports 128 + its number and PBS reports 256 + its number

_PENDING_REASONS = {
    "insufficient amount": "waiting for free resources",
    "not enough": "waiting for free resources",
    "limit": "waiting because of a site limit",
    "queue not started": "its queue is stopped",
    "dedicated time": "waiting until planned downtime is over",
    "reservation": "waiting behind a reservation",
    "top job": "waiting behind a job of higher priority",
    "pbs error": "the server failed to start it and will try again",
}
_HOLD_OWNERS = {"u": "a person", "o": "an operator", "s": "the system", "p": "the system, for a bad password"}
_OTHER_STATES = {"E": "exiting", "S": "suspended", "U": "suspended while its node is busy", "M": "at another server"}


def parse_records(text: str, heading: str) -> dict[str, PbsRecord]:
    """Return each record's attributes, keyed by the name after `heading`. A leading tab marks a continuation line."""
    records: dict[str, PbsRecord] = {}
    record: PbsRecord = {}
    for line in text.replace("\n\t", "").split("\n"):
        if attribute := _ATTRIBUTE_PATTERN.fullmatch(line):
            # Keep the first occurrence: a value that contains a newline could imitate a later attribute.
            record.setdefault(attribute[1], attribute[2].strip())
        elif line.startswith(heading) and (name := line.removeprefix(heading).strip()):
            record = records.setdefault(name, {})
    return records


def parse_seconds(text: str) -> float | None:
    if not re.fullmatch(r"(?:\d+:){0,3}\d+(?:\.\d+)?", text):
        return None
    return sum(float(part) * unit for part, unit in zip(reversed(text.split(":")), (1, 60, 3600, 86400), strict=False))


def parse_bytes(text: str) -> int | None:
    size = re.fullmatch(r"(\d+)([kmgtp]?)b?", text.lower())
    return int(size[1]) << 10 * " kmgtp".index(size[2] or " ") if size else None


def parse_jobs(
    records: dict[str, PbsRecord], *, is_torque: bool, down_nodes: Set[str] = frozenset()
) -> list[JobReport]:
    """Return one report per job or array element. Skip the array's parent record, which some commands print."""
    reports = []
    for scheduler_id, record in records.items():
        if "[]" in scheduler_id or "job_state" not in record:
            continue
        name, index_match = record.get("Job_Name", ""), _ARRAY_INDEX_PATTERN.search(scheduler_id)
        nodes = [re.split(r"[/.]", chunk)[0] for chunk in record.get("exec_host", "").split("+")]
        report = JobReport(
            scheduler_id=scheduler_id,
            name=name.removesuffix(f"-{index_match[1]}") if index_match and is_torque else name,
            array_index=int(index_match[1]) if index_match else 0,
            state="other",
            raw_state=record["job_state"],
            node=nodes[0],
            walltime=parse_seconds(record.get("Resource_List.walltime", "")),
            start_count=parse_integer(record.get("start_count" if is_torque else "run_count", "")) or 0,
        )
        down_node = next((node for node in nodes if node in down_nodes), "") if report.raw_state in ("R", "E") else ""
        reports.append(mark_node_down(report, down_node) if down_node else _classify_state(report, record, is_torque))
    return reports


def _classify_state(report: JobReport, record: PbsRecord, is_torque: bool) -> JobReport:
    comment, hold_types = record.get("comment", ""), record.get("Hold_Types", "").strip("n")
    # The elements of a held array stay in state Q.
    match "H" if report.raw_state == "Q" and hold_types else report.raw_state:
        case "R":
            return replace(report, state="running", reason="PBS ran it again" if report.start_count > 1 else "")
        case "F" | "X" | "C":
            cause, description = _parse_termination(record, is_torque)
            return replace(
                report,
                state="ended",
                termination_cause=cause,
                reason=description and _append_comment(description, comment),
            )
        case "H" if "too many failed attempts" in comment:
            return replace(
                report,
                state="failed_held",
                termination_cause="launch",
                reason=_append_comment(_NOT_EXECUTED[1], comment),
            )
        case "H" if "after" in record.get("depend", "") and hold_types in ("", "s"):
            return replace(report, state="queued", reason="waiting for the job before it to end")
        case "H":
            hold_owners = " and ".join(_HOLD_OWNERS[hold_type] for hold_type in hold_types if hold_type in _HOLD_OWNERS)
            return replace(
                report,
                state="held",
                reason=_append_comment(f"held by {hold_owners}" if hold_owners else "held", comment),
            )
        case "Q" if comment.lower().startswith("can never run"):
            return replace(
                report, state="unschedulable", reason=_append_comment("it can never start as submitted", comment)
            )
        case "Q" if comment.startswith("Job run at"):  # a stale comment from the previous start
            return replace(report, state="queued", reason="PBS requeued it")
        case "Q" | "T":
            description = next(
                (wait_reason for keyword, wait_reason in _PENDING_REASONS.items() if keyword in comment.lower()), ""
            )
            return replace(
                report,
                state="queued",
                reason=_append_comment(description, comment) if description else comment,
                overlaps_downtime="dedicated time" in comment.lower(),
            )
        case "W":
            return replace(report, state="queued", reason=_append_comment("waiting for its start time", comment))
    return replace(report, reason=_OTHER_STATES.get(report.raw_state, comment))


def _parse_termination(record: PbsRecord, is_torque: bool) -> tuple[TerminationCause, str]:
    exit_status = parse_integer(record.get("exit_status" if is_torque else "Exit_status", ""))
    comment = record.get("comment", "").lower()
    if comment == "subjob finished":
        exit_status = None  # without history, every finished element has this comment and exit status 0
    if "preempt" in comment or "terminated by scheduler@" in comment:
        return "preempted", "preempted by a job of higher priority"
    if exit_status is not None and exit_status < 0:
        default_termination: tuple[TerminationCause, str] = ("", "ended by the scheduler")
        cause, description = (_TORQUE_EXIT_STATUSES if is_torque else _PBS_EXIT_STATUSES).get(
            exit_status, default_termination
        )
        return cause, f"{description}, exit status {exit_status}"
    # A job that is deleted before its first scheduling cycle has no comment.
    if "terminated" in comment or (
        exit_status is None and not is_torque and record.get("substate") == _SUBSTATE_DELETED
    ):
        return "cancelled", "deleted"
    if exit_status is None:
        return "", ""
    if exit_status == _EXIT_STATUS_NO_SHELL:
        return "launch", f"{_NOT_EXECUTED[1]}, exit status {exit_status}"
    if exit_status <= _SIGNAL_OFFSET:
        return "exited", f"exited with status {exit_status}"
    # Older releases report a kill for an exceeded limit as an ordinary signal.
    for resource, parse_value, termination in (
        ("walltime", parse_seconds, _WALLTIME_EXCEEDED),
        ("mem", parse_bytes, _MEMORY_EXCEEDED),
    ):
        used, allowed = (
            parse_value(record.get(f"{attribute_group}.{resource}", ""))
            for attribute_group in ("resources_used", "Resource_List")
        )
        if used and allowed and used >= allowed:
            return termination
    if is_torque and exit_status == _TORQUE_EXIT_STATUS_DELETED:
        return "cancelled", "deleted"
    return "exited", f"killed by signal {exit_status % _SIGNAL_OFFSET}"


def _append_comment(description: str, comment: str) -> str:
    return f"{description} (PBS: {comment})" if comment else description


def parse_integer(text: str) -> int | None:
    return int(text) if re.fullmatch(r"-?\d+", text) else None
