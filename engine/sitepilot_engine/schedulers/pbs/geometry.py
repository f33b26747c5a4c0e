"""The nodes of PBS's queues, and the `select` and `nodes` resources that shape a job on them."""

import math
import re
from collections import Counter

from sitepilot_engine.model.batch_jobs import JobRequest, NodeType
from sitepilot_engine.schedulers.adapter import MEBIBYTE
from sitepilot_engine.schedulers.pbs.parser import PbsRecord, parse_bytes, parse_integer


def count_node_types(nodes: list[PbsRecord], queue: str, settings: PbsRecord) -> Counter[NodeType]:
    """Count the nodes of each type that `queue` can use. A queue with dedicated nodes uses only those."""
    usable_nodes = [node for node in nodes if node.get("queue") == queue] or [
        node for node in nodes if "queue" not in node
    ]
    counts: Counter[NodeType] = Counter()
    for node in usable_nodes:
        torque_memory = re.search(r"physmem=(\w+)", node.get("status", ""))
        memory = torque_memory[1] if torque_memory else node.get("resources_available.mem", "")
        gpus = parse_integer(node.get("resources_available.ngpus") or node.get("gpus", "")) or 0
        sharing = node.get("sharing", "")
        is_exclusive = sharing != "ignore_excl" and "excl" in sharing + settings.get("resources_default.place", "")
        if cores := parse_integer(node.get("resources_available.ncpus") or node.get("np", "")):
            counts[NodeType(cores, parse_bytes(memory), gpus, is_exclusive)] += 1
    return counts


def format_select(request: JobRequest, chunk: str = "1") -> str:
    """Return the value of `select` for `request`. The resources that `chunk` states are kept."""
    count, *stated_resources = chunk.split(":") if chunk[:1].isdigit() else ("1", *chunk.split(":"))
    stated_names = {resource.partition("=")[0] for resource in stated_resources}
    chunks = []
    for node_count, rank_count in _divide_ranks(request):
        resources = {
            "ncpus": request.cores * rank_count,
            "mpiprocs": request.ranks and rank_count,
            "ompthreads": request.ranks and request.cores,
            "mem": request.memory and f"{math.ceil(request.memory / MEBIBYTE)}mb",
            "ngpus": request.gpus,
        }
        added_resources = (f"{name}={value}" for name, value in resources.items() if value and name not in stated_names)
        chunks.append(":".join([str(node_count * int(count)), *stated_resources, *added_resources]))
    return "+".join(chunks)


def format_torque_nodes(request: JobRequest, properties: str = "") -> str:
    """Return the value of `nodes` for `request`. `properties` is empty or starts with a colon."""
    gpus = f":gpus={request.gpus}" if request.gpus and "gpus=" not in properties else ""
    return "+".join(
        f"{node_count}:ppn={request.cores * rank_count}{gpus}{properties}"
        for node_count, rank_count in _divide_ranks(request)
    )


def complete_chunk(request: JobRequest, argument: str, *, is_torque: bool) -> str:
    """Add the resources of `request` that are missing from a one-node `select` or `nodes` in qsub's `argument`."""
    if is_torque:
        pattern = r"(?<=nodes=)1((?::(?!ppn=)[^:,+]+)*)(?=,|$)"
        return re.sub(pattern, lambda match: format_torque_nodes(request, match[1]), argument)
    pattern = r"(?<=select=)(?:1|[a-z][^:,+]*)(?::[^,+]*)?(?=,|$)"
    return re.sub(pattern, lambda match: format_select(request, match[0]), argument)


def _divide_ranks(request: JobRequest) -> list[tuple[int, int]]:
    """Return (node count, ranks on each) pairs that spread the ranks evenly."""
    rank_count, fuller_node_count = divmod(request.ranks or request.nodes, request.nodes)
    pairs = [(fuller_node_count, rank_count + 1), (request.nodes - fuller_node_count, rank_count)]
    return [pair for pair in pairs if pair[0]]
