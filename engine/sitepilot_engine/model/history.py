"""A run's attempts, aggregated into `TIME_STEP_COUNT` equal time steps."""

from array import array

from msgspec import Struct, field

TIME_STEP_COUNT = 200


def create_time_series() -> array[float]:
    """Return a zero for each time step."""
    return array("d", [0]) * TIME_STEP_COUNT


class NodeHistory(Struct):
    running: array[float] = field(default_factory=create_time_series)  # the mean number of running attempts
    failing: array[float] = field(default_factory=create_time_series)  # those of `running` that later failed
    done: array[float] = field(default_factory=create_time_series)  # attempts that ended in the step
    failed: array[float] = field(default_factory=create_time_series)


class SiteHistory(Struct):
    """The lists of durations are sorted, and in seconds."""

    nodes: dict[str, NodeHistory] = {}  # the key "" has the attempts that reached no node
    success_durations: list[float] = []
    failure_durations: list[float] = []
    queue_wait_durations: list[float] = []
    used_core_seconds: float = 0  # by attempts that succeeded or are running
    wasted_core_seconds: float = 0  # by attempts that failed or were killed
    allocated_core_seconds: float = 0  # by jobs, including their idle cores


class GroupHistory(Struct):
    first_started_at: float
    last_ended_at: float
    total_seconds: float  # the sum of its attempts' durations


class RunHistory(Struct):
    started_at: float
    duration_seconds: float
    sites: dict[str, SiteHistory]
    groups: dict[str, GroupHistory]  # those with a started attempt
