"""Lays out the dependency graph of the groups, and finds the group that limits the run."""

import math
from collections.abc import Mapping, Sequence

from sitepilot_engine.model.status import GroupStatus

type Predecessors = Mapping[str, Sequence[str]]  # by group, in topological order

NODE_MARKER = "●"
MAX_LANE_COUNT = 10


def draw_graph(predecessors: Predecessors) -> dict[str, str]:
    """Return one row of text for each group, with NODE_MARKER at its node.

    A group occupies a vertical lane until its last dependent. With more than MAX_LANE_COUNT open lanes, a group gets
    none, and the rows of its dependents end with "…".
    """
    last_dependents = {predecessor: group for group, names in predecessors.items() for predecessor in names}
    lanes: list[str | None] = [None] * (MAX_LANE_COUNT + 1)  # the last one is never occupied
    rows = {}
    for group, names in predecessors.items():
        edge_lanes = [index for index, owner in enumerate(lanes) if owner in names]
        free_lanes = [index for index in range(MAX_LANE_COUNT) if lanes[index] is None] or [MAX_LANE_COUNT]
        node_lane = next((index for index in free_lanes if index > max(edge_lanes, default=-1)), free_lanes[0])
        left, right = min([node_lane, *edge_lanes]), max([node_lane, *edge_lanes])
        row = ""
        for index, owner in enumerate(lanes):
            if index == node_lane:
                row += NODE_MARKER
            elif owner and owner in names:
                is_closed = last_dependents[owner] == group
                row += ("╰┴╯" if is_closed else "├┼┤")[(index > left) + (index == right)]
                lanes[index] = None if is_closed else owner
            else:
                row += "│" if owner else "─" if left < index < right else " "
            row += "─" if left <= index < right else " "
        if group in last_dependents and node_lane < MAX_LANE_COUNT:
            lanes[node_lane] = group
        rows[group] = row.rstrip() + ("…" if len(edge_lanes) < len(names) else "")
    return rows


def find_limiting_group(predecessors: Predecessors, groups: Mapping[str, GroupStatus]) -> str | None:
    """Return the active group with the most remaining time on the critical path, or else that path's first group.

    The critical path is the chain of unfinished groups with the most remaining time. Return None if there is none.
    """
    slot_count = max(sum(group.tasks.get("running", 0) for group in groups.values()), 1)
    default_duration = max((group.median_duration or 0 for group in groups.values()), default=0) or 1
    remaining_seconds = {
        name: math.ceil(task_count / slot_count) * (group.median_duration or default_duration)
        for name, group in groups.items()
        if (task_count := group.tasks.get("waiting", 0) + _count_active_tasks(group))
    }
    path_seconds: dict[str, float] = {}  # of the longest path that ends with the group
    path_predecessors: dict[str, str | None] = {}

    def find_longest_path(names: Sequence[str]) -> str | None:
        return max((name for name in names if name in path_seconds), key=path_seconds.__getitem__, default=None)

    for name, names in predecessors.items():
        if name in remaining_seconds:
            path_predecessors[name] = predecessor = find_longest_path(names)
            path_seconds[name] = remaining_seconds[name] + (path_seconds[predecessor] if predecessor else 0)
    path, current = [], find_longest_path(list(path_seconds))
    while current:
        path.append(current)
        current = path_predecessors[current]
    active_names = [name for name in path if _count_active_tasks(groups[name])]
    return max(active_names or path[-1:], key=remaining_seconds.__getitem__, default=None)


def _count_active_tasks(group: GroupStatus) -> int:
    return group.tasks.get("queued", 0) + group.tasks.get("running", 0)
