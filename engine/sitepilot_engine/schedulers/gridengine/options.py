"""Converts a submission to qsub's options, with the parallel environments and resources that the cell defines."""

import math
import re
from itertools import pairwise

from sitepilot_engine.model.batch_jobs import JobRequest
from sitepilot_engine.schedulers.adapter import MEBIBYTE, Submission
from sitepilot_engine.schedulers.gridengine.cell import SINGLE_NODE_RULE, Cell, Resource
from sitepilot_engine.schedulers.shell_commands import InvalidRequestError, split_directives

# These undo what a site's or a user's sge_request file may set. A directive overrides them.
_DEFAULT_OPTIONS = ("-S", "/bin/sh", "-m", "n", "-now", "n")
_MANDATORY_OPTIONS = ("-terse", "-b", "n", "-sync", "n", "-j", "y")


class _Directives:
    """The user's options. `-pe NAME` and `-l MEMORY_RESOURCE` without an amount select what sitepilot fills in."""

    def __init__(self, request: JobRequest, cell: Cell) -> None:
        self.arguments = split_directives(request.directives, "#$")
        self.environment = ""
        self.memory_resource: Resource | None = None
        self.resources: dict[str, str] = {}  # by full name
        for index, (option, value) in reversed(list(enumerate(pairwise(self.arguments)))):
            if option == "-pe" and not re.fullmatch(r"-?\d[\d,-]*", "".join(self.arguments[index + 2 : index + 3])):
                self.environment = value
                del self.arguments[index : index + 2]
            elif option == "-l" and (resource := cell.find_resource(value)) and resource.value_type == "MEMORY":
                self.memory_resource = resource
                del self.arguments[index : index + 2]
            elif option == "-l":
                for name, _, amount in (item.partition("=") for item in value.split(",")):
                    self.resources.setdefault(known.name if (known := cell.find_resource(name)) else name, amount)


def build_qsub_options(submission: Submission, cell: Cell) -> list[str]:
    """Return all options but the log's path. Raise InvalidRequestError if the job could never start."""
    request = submission.request
    directives = _Directives(request, cell)
    options = list(_DEFAULT_OPTIONS)
    if request.queue:
        options += ["-q", request.queue]
    if request.account:
        options += ["-P" if request.account in cell.projects else "-A", request.account]
    slots_per_node = request.cores_per_node
    if "-pe" in directives.arguments:
        slot_range = directives.arguments[directives.arguments.index("-pe") + 2]
        slots_per_node = math.ceil(int(re.findall(r"\d+", slot_range)[0]) / request.nodes) or 1
    elif request.total_cores > 1 or request.ranks:
        options += [
            "-pe",
            directives.environment or _select_environment(request, cell),
            str(slots_per_node * request.nodes),
        ]
    for name, amount in _build_resources(request, cell, directives, slots_per_node).items():
        if name not in directives.resources:
            options += ["-l", f"{name}={amount}"]
    options += [*directives.arguments, *_MANDATORY_OPTIONS]
    options += ["-N", submission.name, "-r", "y" if request.restarts else "n"]
    if submission.array_size > 1:
        options += ["-t", f"1-{submission.array_size}"]
    if submission.predecessor_id:
        options += ["-hold_jid", submission.predecessor_id.partition(".")[0]]
    if submission.excluded_nodes:
        allowed_hosts = f"({hosts})&" if (hosts := directives.resources.get("hostname")) else ""
        options += ["-hard", "-l", f"hostname={allowed_hosts}!({'|'.join(submission.excluded_nodes)})"]
    return options


def _select_environment(request: JobRequest, cell: Cell) -> str:
    # qsub accepts a job that fits no node, and `-w e` also rejects every job that requests a load value.
    slot_count = request.cores_per_node
    largest_node = max((cores for cores, _ in cell.count_node_sizes(request.queue)), default=0)
    if cell.has_all_hosts and 0 < largest_node < slot_count:
        raise InvalidRequestError(f"it needs {slot_count} slots on one node, and the largest has {largest_node}")
    # $fill_up and $round_robin would spread the slots over any number of nodes.
    allocation_rules = (SINGLE_NODE_RULE, str(slot_count)) if request.nodes == 1 else (str(slot_count),)
    if environment := cell.find_environment(request.queue, *allocation_rules):
        return environment
    raise InvalidRequestError(
        f"no parallel environment has the allocation_rule {' or '.join(allocation_rules)}; "
        'name one with directives = ["-pe NAME"]'
    )


def _build_resources(request: JobRequest, cell: Cell, directives: _Directives, slots_per_node: int) -> dict[str, str]:
    resources = {}
    if request.walltime:
        limits = [cell.queue_walltimes[name] or math.inf for name in cell.select_queues(request.queue)]
        if limits and request.walltime > max(limits) and "h_rt" not in directives.resources:
            raise InvalidRequestError(f"h_rt={request.walltime:.0f} exceeds the queue's limit of {max(limits):.0f} s")
        resources["h_rt"] = str(math.ceil(request.walltime))
    if request.memory and (memory := directives.memory_resource or cell.find_memory_resource()):
        # execd multiplies a limit such as h_vmem by the slots, whether or not it is consumable.
        is_per_slot = memory.is_per_slot or (memory.consumable == "NO" and memory.name.startswith(("h_", "s_")))
        resources[memory.name] = f"{math.ceil(request.memory / MEBIBYTE / (slots_per_node if is_per_slot else 1))}M"
    if request.gpus:
        if gpus := cell.find_gpu_resource():
            resources[gpus.name] = str(math.ceil(request.gpus / (slots_per_node if gpus.is_per_slot else 1)))
        elif not directives.resources:
            raise InvalidRequestError('no resource is named gpu; request GPUs with directives = ["-l NAME=COUNT"]')
    return resources
