"""Parses HTCondor's job ClassAds and converts them to job reports."""

import re
from functools import partial
lazy import html

from msgspec.structs import replace

from sitepilot_engine.model.batch_jobs import JobReport, TerminationCause

JOB_ATTRIBUTES = (
    "ClusterId,ProcId,SitepilotName,SitepilotOnce,JobStatus,RemoteHost,LastRemoteHost,NumJobStarts,NumShadowStarts,"
    "NumJobMatches,HoldReason,HoldReasonCode,HoldReasonSubCode,RemoveReason,"
    "VacateReason,LastRejMatchReason,ExitCode,ExitSignal,AllowedJobDuration,AllowedExecuteDuration,"
    "RequestCpus,RequestMemory,RequestGPUs,ShouldTransferFiles,FileSystemDomain"
)
START_ONCE_HOLD_REASON = "sitepilot lets this job start only once"

_JOB_STATUS_NAMES = {
    1: "Idle",
    2: "Running",
    3: "Removed",
    4: "Completed",
    5: "Held",
    6: "Transferring output",
    7: "Suspended",
}

# (HoldReasonCode values, cause, description). Any other hold comes from a user or a policy and may be released.
_FAILURE_HOLDS: tuple[tuple[set[int], TerminationCause, str], ...] = (
    ({46, 47}, "walltime", "the job reached its walltime"),
    ({6, 7, 8, 9, 10, 14, 19, 22, 23, 35, 43, 45, 48, 49}, "launch", "the job could not be launched"),
    ({13, 32}, "launch", "the job's files could not be sent to its node"),
    ({11, 12, 18, 33}, "node", "the job's files could not be transferred from its node"),
)
_HOLD_CODE_OUT_OF_RESOURCES, _HOLD_SUBCODE_DISK = 34, 104
_HOLD_CODE_SUBMITTED_ON_HOLD = 15
_USER_HOLD_CODES = {1, _HOLD_CODE_SUBMITTED_ON_HOLD}  # the first is from condor_hold
_POLICY_HOLD_CODES = {3, 21, 26}  # job, startd and system policies

type ClassAd = dict[str, str]


def parse_ads(text: str) -> list[ClassAd]:
    """Return each job's string and integer attributes. An XML parser would fail on a control character."""
    ads = (
        {name.lower(): html.unescape(value) for name, value in re.findall(r'<a n="(\w+)"><[si]>([^<]*)<', ad)}
        for ad in re.findall(r"<c>(.*?)</c>", text, re.DOTALL)
    )
    return [ad for ad in ads if {"clusterid", "procid", "sitepilotname"} <= ad.keys()]


def get_integer_attribute(ad: ClassAd, name: str) -> int:
    return int(ad[name]) if ad.get(name, "").isdecimal() else 0


def build_job_report(ad: ClassAd, *, is_from_history: bool) -> JobReport:
    """Convert `ad` to a report. `is_from_history` is true for the output of condor_history."""
    raw_state = _JOB_STATUS_NAMES.get(get_integer_attribute(ad, "jobstatus"), f"JobStatus {ad.get('jobstatus')}")
    start_count = _get_start_count(ad)
    base_report = JobReport(
        scheduler_id=f"{ad['clusterid']}.{ad['procid']}",
        name=ad["sitepilotname"],
        array_index=get_integer_attribute(ad, "procid"),
        state="other",
        raw_state=raw_state,
        node=ad.get("remotehost", ad.get("lastremotehost", "")).rpartition("@")[2],
        walltime=get_integer_attribute(ad, "allowedjobduration")
        or get_integer_attribute(ad, "allowedexecuteduration")
        or None,
        start_count=start_count,
    )
    build_report = partial(replace, base_report)
    eviction_reason = _append_reason("HTCondor evicted it", ad.get("vacatereason"))
    match raw_state:
        case "Idle" if start_count and "sitepilotonce" in ad:
            return build_report(state="failed_held", termination_cause="preempted", reason=eviction_reason)
        case "Idle":
            pending_reason = _append_reason(
                "it waits for a free node that matches its requirements", ad.get("lastrejmatchreason")
            )
            return build_report(
                state="queued", reason=f"{eviction_reason}; {pending_reason}" if start_count else pending_reason
            )
        case "Running":
            return build_report(state="running", reason=eviction_reason if start_count > 1 else "")
        case "Held" if ad.get("holdreason") == START_ONCE_HOLD_REASON:
            return build_report(state="failed_held", termination_cause="preempted", reason=eviction_reason)
        case "Held" if _awaits_release(ad):
            return build_report(state="queued", awaits_release=True, reason="it awaits the engine's condor_release")
        case "Held":
            cause, description = _classify_hold(ad)
            reason = _append_reason(description, ad.get("holdreason"))
            return build_report(state="failed_held" if cause else "held", termination_cause=cause, reason=reason)
        case "Completed":
            exit_description = f"was killed by signal {ad['exitsignal']}" if "exitsignal" in ad else "exited"
            exit_description = f"exited with status {ad['exitcode']}" if "exitcode" in ad else exit_description
            return build_report(state="ended", termination_cause="exited", reason=f"the job {exit_description}")
        # A removed job stays in the queue while its processes may be alive.
        case "Removed" if is_from_history or not start_count:
            cause, description = _parse_exceeded_limit(ad.get("removereason", "")) or (
                "cancelled",
                "the job was removed",
            )
            return build_report(
                state="ended", termination_cause=cause, reason=_append_reason(description, ad.get("removereason"))
            )
    return base_report


def _awaits_release(ad: ClassAd) -> bool:
    is_submitted_on_hold = get_integer_attribute(ad, "holdreasoncode") == _HOLD_CODE_SUBMITTED_ON_HOLD
    return is_submitted_on_hold and ad.get("shouldtransferfiles") == "YES"


def _get_start_count(ad: ClassAd) -> int:
    # NumShadowStarts is written before each start, but also when a restarted schedd finds a running job again, so
    # only zero or nonzero is meaningful. NumJobStarts is written minutes late, and a schedd restart can lose it.
    return (
        max(1, get_integer_attribute(ad, "numjobmatches"), get_integer_attribute(ad, "numjobstarts"))
        if get_integer_attribute(ad, "numshadowstarts")
        else 0
    )


def _classify_hold(ad: ClassAd) -> tuple[TerminationCause, str]:
    hold_code = get_integer_attribute(ad, "holdreasoncode")
    for hold_codes, cause, description in _FAILURE_HOLDS:
        if hold_code in hold_codes:
            return cause, description
    if hold_code == _HOLD_CODE_OUT_OF_RESOURCES:
        if get_integer_attribute(ad, "holdreasonsubcode") == _HOLD_SUBCODE_DISK:
            return "disk", "the job used more disk than it was given: raise request_disk in the site's directives"
        return "memory", "the job ran out of memory"
    if hold_code in _POLICY_HOLD_CODES:
        return _parse_exceeded_limit(ad.get("holdreason", "")) or ("", "held by a policy")
    return "", "held by a person" if hold_code in _USER_HOLD_CODES else "held by HTCondor"


def _parse_exceeded_limit(reason: str) -> tuple[TerminationCause, str] | None:
    """Infer the exceeded limit from the text of `reason`: pools enforce limits with their own policy expressions."""
    memory_match = re.search(r"memory|ResidentSetSize", reason, re.IGNORECASE)
    time_match = re.search(r"wall.?(time|clock)|run.?time|time limit", reason, re.IGNORECASE)
    if reason.startswith("via condor_") or bool(memory_match) == bool(time_match):
        return None
    return ("memory", "the job ran out of memory") if memory_match else ("walltime", "the job reached its walltime")


def _append_reason(description: str, scheduler_reason: str | None) -> str:
    return f"{description} ({scheduler_reason.strip()})" if scheduler_reason else description
