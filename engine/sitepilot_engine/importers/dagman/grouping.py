"""Partitions jobs into groups whose dependencies `after` can express exactly."""

import os
import re
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter

from sitepilot_engine.importers.dagman.dag_parser import DagNode
from sitepilot_engine.importers.dagman.job_translation import TranslatedJob


@dataclass(eq=False)
class JobGroup:
    """A task waits for the predecessors with its key, so the parent sets of two nodes are equal or disjoint."""

    jobs: list[TranslatedJob] = field(default_factory=list)
    name: str = ""
    # For each predecessor group: from each of its nodes that is a parent, to the parent set that contains it.
    parent_sets: dict[JobGroup, dict[DagNode, frozenset[DagNode]]] = field(default_factory=dict)

    def add_jobs(self, jobs: list[TranslatedJob], parent_sets: dict[JobGroup, frozenset[DagNode]]) -> bool:
        """Add one node's `jobs` and return True, unless its `parent_sets` partly overlap another node's."""
        for predecessor, parents in parent_sets.items():
            known_sets = self.parent_sets.get(predecessor, {})
            if any(known_sets.get(parent, parents) is not parents for parent in parents):
                return False
        for predecessor, parents in parent_sets.items():
            self.parent_sets.setdefault(predecessor, {}).update(dict.fromkeys(parents, parents))
        self.jobs += jobs
        return True


def group_jobs(jobs_by_node: dict[DagNode, list[TranslatedJob]]) -> list[JobGroup]:
    """Return named groups in topological order. Raise ConfigError if the nodes have a cycle."""
    groups: list[JobGroup] = []
    candidates: dict[Hashable, list[JobGroup]] = {}
    groups_by_node: dict[DagNode, list[JobGroup]] = {}
    interned_sets: dict[frozenset[DagNode], frozenset[DagNode]] = {}  # so that equal sets compare by identity
    for node in _sort_nodes(list(jobs_by_node)):
        parents_by_group: dict[JobGroup, set[DagNode]] = {}
        for parent in node.parents:
            for group in groups_by_node[parent]:
                parents_by_group.setdefault(group, set()).add(parent)
        parent_sets = {
            group: interned_sets.setdefault(frozen := frozenset(parents), frozen)
            for group, parents in parents_by_group.items()
        }
        jobs_by_shape: dict[Hashable, list[TranslatedJob]] = {}
        for job in jobs_by_node[node]:
            jobs_by_shape.setdefault(_get_shape(job), []).append(job)
        groups_by_node[node] = []
        for shape, jobs in jobs_by_shape.items():
            similar_groups = candidates.setdefault((shape, frozenset(parent_sets)), [])
            for group in similar_groups:
                if group.add_jobs(jobs, parent_sets):
                    break
            else:
                group = JobGroup()
                group.add_jobs(jobs, parent_sets)
                similar_groups.append(group)
                groups.append(group)
            groups_by_node[node].append(group)
    _name_groups(groups)
    return groups


def _sort_nodes(nodes: list[DagNode]) -> list[DagNode]:
    """Return `nodes` by depth, and within each depth in file order."""
    positions = {node: position for position, node in enumerate(nodes)}
    sorter = TopologicalSorter({node: node.parents for node in nodes})
    try:
        sorter.prepare()
    except CycleError as error:
        cycle: list[DagNode] = error.args[1]
        names = " -> ".join(node.name for node in cycle[:10])
        raise cycle[1].parents[cycle[0]].build_error(f"the nodes form a cycle: {names}. Remove a dependency.") from None
    sorted_nodes: list[DagNode] = []
    while ready_nodes := sorter.get_ready():
        sorted_nodes += sorted(ready_nodes, key=positions.__getitem__)
        sorter.done(*ready_nodes)
    return sorted_nodes


def _get_shape(job: TranslatedJob) -> Hashable:
    """Jobs with equal shapes differ only in text that a table can hold."""
    description_line = job.node.submit_lines[0] if job.node.submit_lines else None
    counts = (len(job.inputs), len(job.outputs), bool(job.directory), job.output_globs)
    return (description_line, counts, *job.command[::2], tuple(job.env), tuple(job.variables), *job.group_keys.items())


def _name_groups(groups: list[JobGroup]) -> None:
    """Name a group after its only node, or else after its submit file."""
    name_counts: Counter[str] = Counter()
    used_names = set()
    for group in groups:
        node = group.jobs[0].node
        is_shared = node is not group.jobs[-1].node and node.submit_lines
        stem = os.path.splitext(os.path.basename(node.submit_lines[0].path))[0] if is_shared else node.name
        base_name = group.name = re.sub(r"\W", "_", stem, flags=re.ASCII).strip("_")[:40] or "node"
        while group.name in used_names:
            name_counts[base_name] += 1
            group.name = f"{base_name}_{name_counts[base_name] + 1}"
        used_names.add(group.name)
