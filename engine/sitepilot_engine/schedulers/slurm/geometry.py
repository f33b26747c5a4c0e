"""The nodes of Slurm's partitions, and the options and variables that shape a job on them."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from sitepilot_engine.model.batch_jobs import JobRequest, NodeType
from sitepilot_engine.model.directives import has_slurm_task_layout
from sitepilot_engine.schedulers.adapter import MEBIBYTE

NODE_TYPES_QUERY = "sinfo --noheader --exact --format='@type %P %h %c %z %m %D %G'"

_NODE_TYPE_PATTERN = re.compile(r"^@type ([^\s*]+)(\*?) (\S+) (\d+) (\d+):(\d+):(\d+) (\d+) (\d+) (\S*)$", re.MULTILINE)
# The options whose variable is not SBATCH_ followed by the long name.
_VARIABLE_SUFFIXES = {
    "-A": "ACCOUNT",
    "-C": "CONSTRAINT",
    "-G": "GPUS",
    "-M": "CLUSTERS",
    "-m": "DISTRIBUTION",
    "-p": "PARTITION",
    "-q": "QOS",
    "-t": "TIMELIMIT",
    "--time": "TIMELIMIT",
    "--mem": "MEM_PER_NODE",
}
_MEMORY_SUFFIXES = {"MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU"}  # mutually exclusive


def parse_node_types(output: str, *, allocates_whole_nodes: bool) -> dict[str, NodeType]:
    """Return the most common node of each partition. Hardware threads do not count as cores."""
    counts: dict[str, Counter[NodeType]] = defaultdict(Counter)
    for name, is_default, sharing, *numbers, resources in _NODE_TYPE_PATTERN.findall(output):
        cpus, sockets, cores_per_socket, _, mebibytes, node_count = map(int, numbers)
        node_type = NodeType(
            min(cpus, sockets * cores_per_socket),
            mebibytes * MEBIBYTE if mebibytes > 1 else None,
            sum(map(int, re.findall(r"(?:^|,)gpu(?::[^:,(]+)?:(\d+)(?![\w:])", resources))),
            is_exclusive=sharing == "EXCLUSIVE" or (allocates_whole_nodes and not sharing.startswith("FORCE")),
        )
        for queue in (name, "") if is_default else (name,):
            counts[queue][node_type] += node_count
    return {queue: counter.most_common(1)[0][0] for queue, counter in counts.items()}


def list_geometry_options(request: JobRequest) -> list[str]:
    """sbatch lowers a directive's node count to `--ntasks`, so a directive's layout replaces both options."""
    options = []
    if request.ranks or not has_slurm_task_layout(request.directives):
        options += [f"--nodes={request.nodes}", f"--ntasks={request.ranks or request.nodes}"]
        if request.nodes > 1:
            options.append(f"--ntasks-per-node={request.ranks_per_node}")
    if not any("--cpus-per-gpu" in directive for directive in request.directives):
        options.append(f"--cpus-per-task={request.cores}")
    return options


def list_overriding_variables(lines: Sequence[str]) -> list[str]:
    """Return the SBATCH_* variables that would override the options in the `#SBATCH` `lines`."""
    options = re.findall(r"(?:^|\s)(--[a-z][a-z-]*|-[A-Za-z])", " ".join(lines))
    suffixes = {_VARIABLE_SUFFIXES.get(option, option[2:].upper().replace("-", "_")) for option in options}
    if suffixes & _MEMORY_SUFFIXES:
        suffixes |= _MEMORY_SUFFIXES
    return [f"SBATCH_{suffix}" for suffix in sorted(suffixes) if suffix]
