"""A scenario: the true behaviour of its tasks and sites, which the core cannot see."""

from collections.abc import Collection, Sequence
from functools import cached_property
from math import inf
from typing import Literal

from msgspec import Struct

from sitepilot_engine.model.plan import Group, Plan, Policy, ResourceRequirements, Site


class SimulatedTask(Struct, frozen=True):
    duration_seconds: float
    always_fails: bool = False  # it fails at once, everywhere
    transient_failure_count: int = 0  # it runs to its end and fails this many times before it succeeds
    hang_count: int = 0  # it hangs at its start this many times, on any site


class InjectedFault(Struct, frozen=True, kw_only=True):
    # exit: tasks exit 1. refuse: submissions are rejected. down: the scheduler is unreachable. vanish: a job
    # disappears without running. hang: tasks never end. noop: tasks exit 0 at once. crash: the node's jobs die with no
    # record, and it takes no others. disconnect: the engine cannot reach the site, whose jobs continue.
    kind: Literal["exit", "refuse", "down", "vanish", "hang", "noop", "crash", "disconnect"] = "exit"
    start_time: float = 0
    end_time: float = inf
    node: int | None = None  # None: all of them
    group: str = ""  # empty: all of them
    seconds_to_failure: float = 0  # until the task exits
    probability: float = 1  # of the attempts that it applies to

    def applies_to(self, time: float, node: int | None, group: str = "") -> bool:
        return self.start_time <= time < self.end_time and self.node in (None, node) and self.group in ("", group)


class ClusterSpec(Struct, frozen=True, kw_only=True):
    slot_count: int
    node_count: int = 1
    slots_per_node: int = 1_000_000
    queue_wait_seconds: float | None = None  # None: no scheduler
    can_exclude: bool = False
    slowdown_factor: float = 1
    eviction_age_seconds: float = inf  # the age at which the scheduler restarts a job
    faults: tuple[InjectedFault, ...] = ()


class Scenario(Struct, frozen=True, dict=True):
    """It also implements TaskCatalog for the core."""

    groups: dict[str, list[SimulatedTask]]
    clusters: dict[str, ClusterSpec]
    policy: Policy = Policy()
    seed: int = 0
    generation: int = 1
    predecessors: dict[str, str] = {}  # each task of the key's group waits for the same task number of the value's
    engine_crashes: tuple[tuple[float, float], ...] = ()  # the times of each crash and of its `resume`

    @cached_property
    def median_task_duration(self) -> float:
        durations = sorted(task.duration_seconds for tasks in self.groups.values() for task in tasks)
        return durations[len(durations) // 2]

    @cached_property
    def plan(self) -> Plan:
        sites = {
            name: Site(
                name=name, slots=cluster.slot_count, scheduler="local" if cluster.queue_wait_seconds is None else "pbs"
            )
            for name, cluster in self.clusters.items()
        }
        requirements = dict.fromkeys(sites, ResourceRequirements())
        groups = {
            name: Group(
                name=name,
                command="",
                policy=self.policy,
                requirements=requirements,
                after=tuple(filter(None, [self.predecessors.get(name)])),
            )
            for name in self.groups
        }
        return Plan(policy=self.policy, sites=sites, groups=groups)

    def can_start(self, group: str, index: int) -> bool:
        return group not in self.predecessors or self.can_succeed(self.predecessors[group], index)

    def can_succeed(self, group: str, index: int) -> bool:
        task = self.groups[group][index]
        is_within_retries = task.transient_failure_count + task.hang_count <= self.policy.retries
        return not task.always_fails and is_within_retries and self.can_start(group, index)

    def count_tasks(self, group: str) -> int:
        return len(self.groups[group])

    def get_removed_numbers(self, group: str) -> Collection[int]:
        return ()

    def format_task_id(self, group: str, number: int) -> str:
        return f"{group}.{number}"

    def find_task(self, task_id: str) -> tuple[str, int]:
        group, _, number = task_id.rpartition(".")
        return group, int(number)

    def get_dependency_keys(self, group: str, predecessor: str) -> tuple[Sequence[int], Sequence[int]]:
        return range(self.count_tasks(group)), range(self.count_tasks(predecessor))
