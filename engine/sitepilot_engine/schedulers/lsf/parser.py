"""Parses the output of `bjobs -json`, `bqueues -l`, `bhosts -w` and `lshosts -w`."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping

import msgspec
from msgspec.structs import replace

from sitepilot_engine.model.batch_jobs import JobReport, NodeSize, SchedulerQueue, TerminationCause
from sitepilot_engine.schedulers.adapter import mark_node_down

type JobRecord = Mapping[str, str]

# bjobs prints the description of a TERM_ keyword, and some releases the keyword too.
_TERMINATION_CAUSES: tuple[tuple[str, TerminationCause], ...] = (
    (r"TERM_(RUNLIMIT|CPULIMIT|DEADLINE)|run time limit|CPU usage limit|deadline", "walltime"),
    (r"TERM_(MEMLIMIT|SWAP)|(memory|swap) usage limit", "memory"),
    (r"TERM_(PREEMPT|REQUEUE|LOAD|WINDOW)|preemption|requeued|load exceeds|run window", "preempted"),
    (r"TERM_(CWD_NOTEXIST|PRE_EXEC)|working directory|pre-exec", "launch"),
    (r"TERM_(ZOMBIE|REMOVE_HUNG_JOB)|LSF is not available|removed from LSF", "node"),
    (r"TERM_EXTERNAL_SIGNAL|signal external", "killed"),
    (r"TERM_(FORCE_)?(OWNER|ADMIN)|TERM_BUCKET_KILL|killed by (owner|root)|bkill", "cancelled"),
)
_NEVER_STARTS_PATTERN = re.compile(r"invalid or never satisfied|no suitable host", re.IGNORECASE)


class _JobList(msgspec.Struct, rename="upper"):
    records: list[dict[str, str]] = []


def format_scheduler_id(job_number: str, element_number: int | None) -> str:
    """Return `17`, or `17[3]` for the array element with the 1-based `element_number`."""
    return f"{job_number}[{element_number}]" if element_number else job_number


def parse_jobs(text: str) -> list[JobReport] | None:
    """Return a report for each job in the JSON document in `text`, or None if that is missing or truncated."""
    if not (document := re.search(r'\{\s*"COMMAND".*\}', text, re.DOTALL)):
        return None
    try:
        records = msgspec.json.decode(document[0], type=_JobList).records
    except msgspec.DecodeError:
        return None
    return [_build_job_report(record) for record in records if {"JOBID", "STAT", "JOB_NAME"} <= record.keys()]


def _build_job_report(record: JobRecord) -> JobReport:
    element = re.fullmatch(r"(.*)\[(\d+)\]", record["JOB_NAME"])
    node = re.search(r"(?:\d+\*)?(\w[\w.-]*)", record.get("EXEC_HOST", ""))  # such as 4*n1:4*n2
    report = JobReport(
        scheduler_id=format_scheduler_id(record["JOBID"], int(element[2]) if element else None),
        name=element[1] if element else record["JOB_NAME"],
        array_index=int(element[2]) - 1 if element else 0,
        state="other",
        raw_state=record["STAT"],
        node=node[1] if node else "",
        walltime=_parse_run_limit(record.get("RUNTIMELIMIT", "")),
    )
    pending_reason = record.get("PEND_REASON", "").strip(" ;-")
    match report.raw_state:
        case "RUN":
            return replace(report, state="running")
        case "PEND" | "WAIT" | "PROV":
            is_unschedulable = _NEVER_STARTS_PATTERN.search(pending_reason)
            return replace(report, state="unschedulable" if is_unschedulable else "queued", reason=pending_reason)
        case "PSUSP":
            return replace(report, state="held", reason=pending_reason or "suspended while pending")
        case "USUSP" | "SSUSP":
            return replace(report, reason="suspended")
        case "UNKWN" | "ZOMBI":
            return mark_node_down(report, report.node)
        case "DONE":
            return replace(report, state="ended", termination_cause="exited", reason="exited with status 0")
        case "EXIT":
            cause, reason = _parse_termination(record)
            return replace(report, state="ended", termination_cause=cause, reason=reason)
    return report


def _parse_run_limit(text: str) -> float | None:
    """Convert minutes, as in `90.0/hostA`, or the `01:30:00` of LSB_HMS_TIME_FORMAT to seconds."""
    if clock_time := re.match(r"(\d+):(\d+):(\d+)", text):
        hours, minutes, seconds = map(int, clock_time.groups())
        return (hours * 60 + minutes) * 60 + seconds
    return float(number[0]) * 60 or None if (number := re.match(r"\d+(?:\.\d+)?", text)) else None


def _parse_termination(record: JobRecord) -> tuple[TerminationCause, str]:
    exit_reason, exit_code = record.get("EXIT_REASON", "").strip(" -"), record.get("EXIT_CODE", "")
    for pattern, cause in _TERMINATION_CAUSES:
        if re.search(pattern, exit_reason):
            return cause, exit_reason
    return ("exited", f"exited with status {exit_code}") if exit_code.isdecimal() else ("", exit_reason)


def iter_queues(bqueues_output: str) -> Iterator[SchedulerQueue]:
    for section in re.split(r"^QUEUE: *", bqueues_output, flags=re.MULTILINE)[1:]:
        # Limits under DEFAULT LIMITS are no maximum. That heading exists only together with MAXIMUM LIMITS.
        maximum_limits = re.sub(r"DEFAULT LIMITS:.*?(?:MAXIMUM LIMITS:|SCHEDULING PARAM)", "", section, flags=re.DOTALL)
        run_limit = re.search(r"^ *RUNLIMIT\b.*\n *([\d.]+) min", maximum_limits, re.MULTILINE)
        yield SchedulerQueue(
            name=section.partition("\n")[0].strip(),
            default=bool(re.search(r"This is (?:the|one of the) default queue", " ".join(section.split()))),
            max_walltime=float(run_limit[1]) * 60 if run_limit else None,
        )


def count_node_sizes(bhosts_output: str, lshosts_output: str) -> Counter[NodeSize]:
    """Count the hosts of each size: the slots that bhosts prints under MAX, and the memory that lshosts prints."""
    memory_by_host = {
        host: int(float(amount) * 1024 ** " KMGT".index(unit))
        for host, amount, unit in re.findall(r"^(\S+)(?: +\S+){4} +([\d.]+)([KMGT])", lshosts_output, re.MULTILINE)
    }
    return Counter(
        (int(slot_count), memory_by_host.get(host))
        for host, slot_count in re.findall(r"^(\S+) +\S+ +\S+ +([1-9]\d*) +\d", bhosts_output, re.MULTILINE)
    )
