"""Maps Slurm's job states and pending reasons to scheduler-independent ones."""

import re
from typing import Literal

from sitepilot_engine.model.batch_jobs import TerminationCause

type PendingState = Literal["queued", "held", "unschedulable", "failed_held"]

# A job in any other state, including an unknown one, is alive.
FINAL_STATES: dict[str, tuple[TerminationCause, str]] = {
    "COMPLETED": ("exited", "the job exited"),
    "FAILED": ("exited", "the job exited"),
    "TIMEOUT": ("walltime", "the job reached its walltime"),
    "DEADLINE": ("cancelled", "the job could not finish before its deadline"),
    "OUT_OF_MEMORY": ("memory", "the job ran out of memory"),
    "PREEMPTED": ("preempted", "the job was preempted"),
    "CANCELLED": ("cancelled", "the job was cancelled"),
    "NODE_FAIL": ("node", "the job's node failed"),
    "BOOT_FAIL": ("node", "the job's node could not boot"),
}

RESERVED_NODES_PATTERN = "ReqNodeNotAvail, (May be r|R)eserved"  # for maintenance, or for other jobs

# (pattern, state, description). The first pattern that matches the start of the reason applies.
_PENDING_REASONS: tuple[tuple[str, PendingState, str], ...] = (
    ("JobHeldUser", "held", "held by its owner"),
    ("JobHeldAdmin", "held", "held by an administrator"),
    ("job.requeued.in.held", "held", "requeued and held"),
    (
        "launch.failed|user.env.retrieval.failed|JobHoldMaxRequeue",
        "failed_held",
        "Slurm could not launch it and will not retry",
    ),
    ("PartitionTimeLimit", "unschedulable", "its walltime is above the queue's limit"),
    (
        "PartitionConfig|BadConstraints|MaxMemPerLimit",
        "unschedulable",
        "no node of the queue has the requested resources",
    ),
    ("DependencyNeverSatisfied", "unschedulable", "it waits for a job that cannot end as required"),
    ("InvalidAccount|AccountNotAllowed", "unschedulable", "its account may not use this queue"),
    ("InvalidQOS|QOSNotAllowed", "unschedulable", "its QOS may not use this queue"),
    (r"(QOS|Assoc)Max\w+Per(Job|Node)", "unschedulable", "its request exceeds a per-job limit"),
    ("QOSMin", "unschedulable", "its request is below the queue's minimum"),
    ("MaxPoweredUpNodes", "queued", "no more nodes may be powered up"),
    ("QOS|Assoc|Max|AccountingPolicy", "queued", "the user or the account is at a limit"),
    ("Priority", "queued", "other jobs have a higher priority"),
    ("Resources", "queued", "it waits for free resources"),
    ("Dependency", "queued", "it waits for an earlier job to end"),
    ("BeginTime", "queued", "its earliest start time is in the future"),
    ("JobArrayTaskLimit", "queued", "its array is at its limit of running jobs"),
    ("Partition(Down|Inactive)", "queued", "the queue is stopped"),
    # Slurm also reports this while nodes are down, so the job is not unschedulable.
    ("PartitionNodeLimit", "queued", "the queue's nodes are down, or the job's node count is outside its limits"),
    (RESERVED_NODES_PATTERN, "queued", "it would not end before its nodes are reserved"),
    ("ReqNodeNotAvail|NodeDown|Nodes required", "queued", "the nodes that it needs are down or reserved"),
    ("Reservation(Deleted|Invalid)", "unschedulable", "its reservation does not exist"),
    ("Reservation", "queued", "its reservation is not open"),
    ("Licenses", "queued", "it waits for a licence"),
    ("Cleaning", "queued", "its previous run is being cleaned up"),
    ("None|SchedDefer", "queued", "Slurm has not evaluated it yet"),
)


def parse_pending_reason(reason: str) -> tuple[PendingState, str]:
    """Return the state and the description for squeue's `reason` field of a pending job."""
    for pattern, state, description in _PENDING_REASONS:
        if re.match(pattern, reason):
            return state, f"{description} ({reason})"
    return "queued", reason


def parse_final_state(state: str, exit_status: str) -> tuple[TerminationCause, str]:
    """Return the termination cause and its description.

    `exit_status` is `code:signal` or, from an older squeue, a wait(2) status.
    """
    cause, description = FINAL_STATES[state]
    if cause == "exited" and exit_status:
        exit_code, signal_number = (
            map(int, exit_status.split(":")) if ":" in exit_status else divmod(int(exit_status), 256)
        )
        # After a failed launch the status is a Slurm error number. The usual one, 4021, decodes as signal 53.
        if (exit_code and signal_number) or signal_number == 53:
            cause, description = "launch", "the job could not be launched: its node may not see the work directory"
        elif signal_number:
            cause = "killed" if signal_number & 127 == 9 else cause
            description = f"the job was killed by signal {signal_number & 127}"
        else:
            description += f" with status {exit_code}"
    return cause, f"{description} ({state})"


def parse_time_limit(time_limit: str) -> float | None:
    """Convert `[[days-]hours:]minutes:seconds` to seconds. Return None for a keyword such as UNLIMITED."""
    if not (match := re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", time_limit)):
        return None
    days, hours, minutes, seconds = map(int, match.groups("0"))
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
