"""Queries the configuration of a Grid Engine cell: its queues, hosts, parallel environments and resources."""

import re
from collections import Counter

from msgspec import Struct

from sitepilot_engine.model.batch_jobs import NodeSize
from sitepilot_engine.schedulers.gridengine.parser import parse_seconds
from sitepilot_engine.schedulers.shell_commands import build_sections_command, split_sections

SINGLE_NODE_RULE = "$pe_slots"
# In order of preference. A resource's type does not identify it: sites also define scratch space as MEMORY.
_MEMORY_RESOURCE_NAMES = ("m_mem_free", "mem", "h_rss", "h_vmem", "h_data", "virtual_free", "mem_free", "memory")
_GPU_RESOURCE_NAMES = ("gpu", "gpus", "ngpus", "gpu_card", "cuda")
_MAX_HOST_LINES = 20_000
_QUERIES = (
    "qstat -help | head -n 1",
    "qconf -sconf",
    'qconf -sq "$(qselect -U "$(id -un)" | cut -d @ -f 1 | sort -u | paste -s -d , -)"',
    'for name in $(qconf -spl); do qconf -sp "$name"; done',
    "qconf -sc",
    "qconf -sprjl",
    f"qhost -q -xml | grep -E \"<host |'(mem_total|slots)'\" | head -n {_MAX_HOST_LINES}",
)
DESCRIBE_COMMAND = build_sections_command(_QUERIES)


class Resource(Struct, frozen=True):
    """A row of `qconf -sc`."""

    name: str
    shortcut: str
    value_type: str
    operator: str
    requestable: str  # YES, NO or FORCED
    consumable: str  # NO; YES, for each slot; JOB or HOST

    @property
    def is_per_slot(self) -> bool:
        return self.consumable == "YES"


class Cell(Struct, frozen=True, kw_only=True):
    """What the user may request. The default is a cell that has not responded."""

    version: str = ""
    max_array_size: int = 0  # 0 is unlimited
    queue_walltimes: dict[str, float | None] = {}
    queue_environments: dict[str, set[str]] = {}  # the parallel environments of each queue
    allocation_rules: dict[str, str] = {}  # by parallel environment
    resources: tuple[Resource, ...] = ()
    projects: frozenset[str] = frozenset()
    hosts: tuple[tuple[int | None, dict[str, int]], ...] = ()  # memory in bytes, and slots by queue
    has_all_hosts: bool = False

    def select_queues(self, queue: str) -> list[str]:
        """Return the known queues that `-q queue` names. Without `queue`, a job may run in any."""
        names = {name.partition("@")[0] for name in queue.split(",")}
        return [name for name in self.queue_walltimes if not queue or name in names]

    def count_node_sizes(self, queue: str) -> Counter[NodeSize]:
        queues = self.select_queues(queue)
        return Counter(
            (slot_count, memory)
            for memory, slots in self.hosts
            if (slot_count := max((slots.get(name, 0) for name in queues), default=0))
        )

    def find_environment(self, queue: str, *allocation_rules: str) -> str | None:
        """Return a parallel environment of `queue` with the first of `allocation_rules` that any has."""
        queues = self.select_queues(queue)
        queue_counts = Counter(name for each in queues for name in self.queue_environments[each])
        candidates = [
            (allocation_rules.index(rule), -queue_counts[name], name != "smp", name)
            for name, rule in self.allocation_rules.items()
            if rule in allocation_rules and (queue_counts[name] or not queues)
        ]
        return min(candidates)[-1] if candidates else None

    def find_resource(self, *names: str) -> Resource | None:
        """Return the resource among `names` that is mandatory, or else consumable, or else first."""
        return min(
            (resource for name in names for resource in self.resources if name in (resource.name, resource.shortcut)),
            key=lambda resource: (resource.requestable != "FORCED", resource.consumable == "NO"),
            default=None,
        )

    def find_memory_resource(self) -> Resource | None:
        """Return the resource that reserves memory or, if there is none, `mem_free`, which only selects a host."""
        resource = self.find_resource(*_MEMORY_RESOURCE_NAMES)
        is_reserving = resource and (resource.consumable != "NO" or resource.requestable == "FORCED")
        return resource if is_reserving else self.find_resource("mem_free")

    def find_gpu_resource(self) -> Resource | None:
        return self.find_resource(*_GPU_RESOURCE_NAMES)


def parse_cell(text: str) -> Cell:
    """Parse the output of DESCRIBE_COMMAND."""
    banner, settings, queues, environments, resources, projects, hosts = split_sections(text, len(_QUERIES))
    if not (array_limit := re.search(r"^max_aj_tasks +(\d+)", settings, re.MULTILINE)):
        return Cell()
    queue_objects = _parse_objects(queues, "qname")
    return Cell(
        version=banner.strip(),
        max_array_size=int(array_limit[1]),
        queue_walltimes={name: _parse_walltime(queue.get("h_rt", "")) for name, queue in queue_objects.items()},
        queue_environments={
            name: set(_split_values(queue.get("pe_list", ""))) for name, queue in queue_objects.items()
        },
        allocation_rules={
            name: environment.get("allocation_rule", "")
            for name, environment in _parse_objects(environments, "pe_name").items()
        },
        resources=tuple(
            Resource(*fields[:6])
            for fields in map(str.split, resources.splitlines())
            if len(fields) > 6 and fields[4] in ("YES", "FORCED")
        ),
        projects=frozenset(line for line in projects.splitlines() if " " not in line),
        hosts=tuple(map(_parse_host, hosts.split("<host ")[1:])),
        has_all_hosts=hosts.count("\n") < _MAX_HOST_LINES,
    )


def _parse_objects(text: str, name_attribute: str) -> dict[str, dict[str, str]]:
    """Return the attributes of each object that qconf printed, keyed by its first attribute, `name_attribute`."""
    objects: dict[str, dict[str, str]] = {}
    attributes: dict[str, str] = {}
    for name, value in re.findall(r"^(\w+) +(.*)", text.replace("\\\n", ""), re.MULTILINE):
        if name == name_attribute:
            attributes = objects.setdefault(value.strip(), {})
        attributes[name] = value.strip()
    return objects


def _split_values(attribute: str) -> list[str]:
    """Return the values of a queue's attribute, including those for some hosts only, as in `a,[@big=b]`."""
    return re.findall(r"[^\s,\]]+", re.sub(r"\[[^=]*=", " ", attribute))


def _parse_walltime(attribute: str) -> float | None:
    """Return the longest limit on any host, or None if one is INFINITY."""
    limits = [parse_seconds(value) for value in _split_values(attribute)]
    return max(filter(None, limits)) if limits and all(limits) else None


def _parse_host(text: str) -> tuple[int | None, dict[str, int]]:
    size = re.search(r"name='mem_total'>([\d.]+)([KMGT])<", text)
    memory = int(float(size[1]) * 1024 ** " KMGT".index(size[2])) if size else None
    return memory, {queue: int(count) for queue, count in re.findall(r"qname='([^']+)' name='slots'>(\d+)<", text)}
