"""What a user's directives say about the shape of a job."""

import re
from collections.abc import Sequence

# By scheduler. One node with one task is the default shape, so a directive that says so fixes nothing.
_SLURM_TASK_LAYOUT = r"(?:^|\s)(?:--(?:nodes|ntasks(?:-per-\w+)?|tasks-per-node)[= ]|-[Nn])\s*(?!1(?:\s|$))\d"
_GEOMETRY_PATTERNS = {
    "slurm": rf"{_SLURM_TASK_LAYOUT}|(?:^|\s)(?:--cpus-per-(?:task|gpu)[= ]|-c)\s*\d",
    "pbs": r"(?:\b|-l)(?:ncpus|mpiprocs|ppn|procs)=|(?:\b|-l)(?:select|nodes)=(?:(?!1\b)\d|\S*\+)",
    "gridengine": r"(?:^|\s)-pe\s+\S+\s+\d",
    "lsf": r"(?:^|\s)-(?:n|nnodes)\s*\d",
    "htcondor": r"(?i)\brequest_?cpus\s*=",
}
_EXCLUSIVE_PATTERN = re.compile(r"(?:^|\s)--exclusive(?:\s|$)|place=\S*excl|\bnaccesspolicy=singlejob")
_QUEUE_PATTERNS = {"slurm": r"(?:^|\s)(?:--partition[= ]|-p)\s*(\S+)", "pbs": r"(?:^|\s)-q\s*(\S+)"}


def has_fixed_geometry(scheduler: str, directives: Sequence[str]) -> bool:
    """Return whether `directives` set the job's nodes, processes or cores."""
    return scheduler in _GEOMETRY_PATTERNS and bool(re.search(_GEOMETRY_PATTERNS[scheduler], " ".join(directives)))


def has_slurm_task_layout(directives: Sequence[str]) -> bool:
    """Return whether `directives` request several nodes or tasks from Slurm."""
    return bool(re.search(_SLURM_TASK_LAYOUT, " ".join(directives)))


def has_exclusive_request(directives: Sequence[str]) -> bool:
    return bool(_EXCLUSIVE_PATTERN.search(" ".join(directives)))


def find_queue(scheduler: str, directives: Sequence[str]) -> str:
    """Return the last queue that `directives` name, or an empty string."""
    queues = re.findall(_QUEUE_PATTERNS[scheduler], " ".join(directives)) if scheduler in _QUEUE_PATTERNS else []
    return queues[-1] if queues else ""
